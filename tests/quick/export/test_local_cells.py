"""A script makes pushed values with the notebook's own cells, or stops and says why.

The cells run in a real IPython shell with the magics loaded. Only the ranks are stand-ins.
"""

import contextlib
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook.cluster import magic_api
from ddp_notebook.export import script
from ddp_notebook.export.runtime import sampled_checksum
from ddp_notebook.magics import extension
from ddp_notebook.records.launch import Placement, Settings


class Notebook:
    def __init__(self):
        self.shell = InteractiveShell.instance()
        self.variables = self.shell.user_ns

    @property
    def journal(self):
        return self.shell.magics_manager.registry["DDPMagics"]._journal

    def run(self, *cells):
        """A pair is a %%ddp cell that pushes its first item."""
        for cell in cells:
            if not isinstance(cell, str):
                names = ",".join(cell[0].split())
                cell = f"%%ddp {names and f'--push {names}'}\n{cell[1]}"
            self.shell.run_cell(cell, store_history=True, cell_id=str(self.shell.execution_count))
        return self

    def export(self, entries=None):
        placement = Placement(("cpu",), "gloo", "")
        return script.write(entries or self.journal.entries(), [""], Settings("cpu"), placement)

    def result(self, text=None):
        """`result` after the script's cells have run in this process, with other random states."""
        text = text or self.export().text
        lines = text[text.index("\ndist.init_process_group") :].splitlines()[2:-2]
        names = {"torch": torch, "sys": sys, "device": "the rank's", "__name__": "__main__"}
        random.seed(), np.random.seed(), torch.seed()
        exec("\n".join(line for line in lines if "barrier" not in line), names)
        return names["result"]


@pytest.fixture
def unloaded(monkeypatch, tmp_path):
    @contextlib.contextmanager
    def recording(keeper, step, steering=""):
        step.label, step.ending = "step", "finished"
        yield
        keeper.journal.record(step)

    def nothing(*args, **keywords):
        return contextlib.nullcontext()

    cluster = SimpleNamespace(world_size=2, push=nothing, run=nothing)
    monkeypatch.setattr(magic_api, "started", lambda: cluster)
    monkeypatch.setattr(magic_api, "turn", nothing)
    monkeypatch.setattr(magic_api, "push_and_say", nothing)
    monkeypatch.setattr(magic_api.JournalKeeper, "recording", recording)
    monkeypatch.setattr("ddp_notebook.current", lambda: SimpleNamespace(pull_many=pulled))
    monkeypatch.setattr("ddp_notebook.records.journal._LITERAL_CHARS", 0)  # no value is written out
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)
    states = random.getstate(), np.random.get_state()
    InteractiveShell.clear_instance()
    with torch.random.fork_rng([]):
        yield Notebook()
    InteractiveShell.clear_instance()
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    random.setstate(states[0]), np.random.set_state(states[1])


def pulled(names, **options):
    return {name: ["pulled"] for name in names}


@pytest.fixture
def nb(unloaded):
    extension.load(unloaded.shell)
    return unloaded


RNG = "import numpy as np\nrng = np.random.default_rng(0)"
UNTIDY = [
    ["n = 2", "1 / 0 # unrelated", "data = [n]", "n = 5"],
    ["data = [1]", "data = [2]", "data.append(3)", "data[0] += 2", "print(data, no)"],
    ["data = [1]", "data = data * 2", "data += [2]\ndata"],
    ["def grow(x): x.append(2)", "data = [1]", "print(grow(data))"],
    ["data = [1]\ndef grow(): data.append(2)", "none = grow()"],
    ["def make():\n    global data\n    data = [1]", "make()"],
    ["data = [[1]]", "for row in data:\n    row.append(2)"],
    ["data = [1]", "alias = data", "alias.append(2)"],
    ["inner = [1]", "data = [inner]", "inner.append(2)"],
    ["class T:\n    def go(self): self.x.append(2)", "data = [1]", "t = T(); t.x = data", "t.go()"],
    ["class C: n = 1", "C.n = 2", "data = [C.n]"],
    ["from math import *\ndata = [sqrt(4)]"],
    ["import os\ndata = [1]", "os.makedirs('a/b'); os.mkdir('c'); print(data)"],
    ["from pathlib import Path\ndata = [1]", "(Path('a') / 'b').mkdir(parents=True); print(data)"],
    ["it = iter(range(9))", "first = next(it)", "data = [next(it)]"],
    ["%load_ext ddp_notebook\nimport math", "data = [math.floor(1.5)]"],
    ["import ddp_notebook as dn\nc = dn.current()\nprint(c)\nn = 3", "data = [n]"],
    ["data = [1]", "if not data: data = [2]"],
    ["data = [1]", "data = lod()"],
    ["data = lod()", "%%time\ndata = [1]"],
    ["data = [1]", "\n\ndata = [2]\ndata.apend(3)\ndata = [4]"],
    ["from math import *", "%%local\ndata = [floor(2.5)]"],
    ["tmp = 1\ndata = [2]", "data.append(1); del tmp"],
    ["data = [1]", "%%ddp --pull w --push data\nw = 1"],
    ["%ddp pull w", "data = [1]", "print(data, w)"],
    ["%%ddp --local\ndata = [1]", ("", "data.append('on the ranks')")],
    [RNG, "train = rng.normal(size=9)", "data = rng.normal(size=9).tolist()"],
    [RNG, "train = rng.normal(size=9)\ntrian", "data = rng.normal(size=9).tolist()"],
    ["import random\nrandom.seed(1)", "x = random.gauss(0, 1)", "data = [random.gauss(0, 1)]"],
    [
        "import torch\ntorch.manual_seed(0)",
        "torch.nn.Linear(2, 2)",
        "data = torch.rand(2).tolist()",
    ],
    [
        "import numpy.random as r\nr.seed(1)",
        "r.beta(1, 1)",
        "r.beta(1, 1)",
        "data = [r.beta(1, 1)]",
    ],
    ["import torch", "torch.set_default_dtype(torch.float64)", "data = [torch.tensor(0.1).item()]"],
]


@pytest.mark.parametrize("cells", UNTIDY, ids=str)
def test_the_script_makes_what_the_notebook_pushed(nb, cells):
    nb.run(*cells, ("data", "result = data"))
    torch.set_default_dtype(torch.float32)
    assert nb.result() == nb.variables["data"]
    assert torch.get_default_dtype() == torch.float32


def test_so_it_does_with_cells_that_ran_before_the_magics_were_loaded(unloaded):
    unloaded.run("import random", "random.seed(2)", "data = []", "random.random()")
    unloaded.run("%load_ext ddp_notebook\ndata.append(random.random())", ("data", "result = data"))
    assert unloaded.result() == unloaded.variables["data"]


def test_torch_needs_no_seed(nb):
    torch.seed()
    nb.run("import torch", "torch.rand(2)", "data = torch.rand(2)", ("data", "result = data"))
    assert nb.result().equal(nb.variables["data"])


def test_cells_that_only_share_constants_and_modules_are_not_brought(nb):
    nb.run("import os\nn = 2\ndef twice(x): return [x, x]", "print('precious', os.sep, twice(n))")
    nb.run("data = twice(os.sep * n)", ("data", "pass"), "print('precious', data)")
    assert "precious" not in nb.export().text


def test_a_packages_earlier_imports_are_brought(nb):
    nb.run("import xml.dom", "import xml.sax", "data = [xml.dom.XML_NAMESPACE]", ("data", "pass"))
    assert "import xml.dom\n" in nb.export().text


def test_cells_may_rebind_any_name(nb):
    nb.run("data = [0.5]\ncopy = sys = zip = dict = len = abs = typing = data", ("data", "pass"))
    assert nb.run("zip.append(1)", ("data", "result = data")).result() == [0.5, 1]


def test_a_function_gets_the_globals_that_it_had_at_the_push(nb):
    nb.run("k = 1\ndef f(): return k * m + own", "k = 2", "m = 10")
    assert nb.run(("", "own = 1"), ("f", "result = f()")).result() == 21


@pytest.mark.parametrize(
    "cells",
    [[("", "k = 3"), ("f", "result = f()")], [("f", "pass"), ("", "k = 3\nresult = f()")]],
)
def test_a_function_never_takes_the_ranks_variable_for_the_notebooks(nb, cells):
    text = nb.run("k = 2\ndef f(): return k", *cells).export().text
    with pytest.raises(SystemExit, match=r"f reads the notebook's k: .* rename it"):
        nb.result(text)
    assert nb.result(text.replace("k = 3", "other = 3")) == 2


def test_the_ranks_keep_their_own_variables(nb):
    nb.run(("", "n = 1"), "n, device = 2, 'cpu'\ndata = [n, device]", ("data", "n = 7"))
    nb.run("more = [n]", ("more", "result = data, more, n, device"))
    assert nb.result() == ([2, "cpu"], [2], 7, "the rank's")


def test_a_class_from_a_local_cell_is_the_ranks_own(nb):
    nb.run("%%ddp --local\nclass C: pass\nn = len('a')", ("", "Theirs = C"), "data = [C(), n]")
    assert nb.run(("data", "result = type(data[0]) is Theirs")).result()


def test_the_ranks_and_the_notebook_each_change_their_own_copy(nb):
    nb.run("data = list('a')", ("data", "data.append('b'); first = data"), "data.append('c')")
    assert nb.run(("data", "result = first, data")).result() == (["a", "b"], ["a", "c"])
    assert nb.export().text.count("list('a')") == 1


def test_pushes_may_be_exported_in_another_order_and_twice(nb):
    nb.run(("", "result = []"), "data = [1]", ("data", "result += data; data.clear()"))
    start, first, second = nb.run("data.append(2)", ("data", "result += data")).journal.entries()
    assert nb.result(nb.export([start, second, first, first]).text) == [1, 2, 1, 1]


def test_a_cell_may_push_in_its_middle(nb):
    nb.run("a = [1]\n%ddp push a\na.append(2)\nb = a\n%ddp push b\nb.append(3)", "c = b")
    assert nb.run(("c", "result = a, b, c")).result() == ([1], [1, 2], [1, 2, 3])


def test_random_numbers_are_the_notebooks_and_the_ranks_keep_theirs(nb):
    nb.run(("", "torch.manual_seed(5)"), "import torch\ntorch.manual_seed(3)", "a = torch.rand(2)")
    nb.run(("a", "pass"), "b = torch.rand(2)", ("b", "result = a, b, torch.rand(2)"))
    expected = [nb.variables["a"], nb.variables["b"], torch.rand(2, generator=torch.manual_seed(5))]
    torch.testing.assert_close(list(nb.result()), expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["data = [1]", "%ddp pull data"],
        ["%%ddp --pull w\nw = 1", "data = [w]"],
        ["import ddp_notebook as dn", "data = [dn.current().pull_many('w')]"],
        ["data = [1]", "for data in [[2]]: 1 / 0"],
        ["open('other.py', 'w').write('theirs = 1')", "%run other.py", "data = [theirs]"],
    ],
)
def test_it_stops_at_a_value_that_no_cell_can_make_and_the_advice_works(nb, cells):
    made = nb.run(*cells, ("data", "result = data")).export()
    assert "Define it here, since" in made.flags[-1]
    with pytest.raises(SystemExit, match=r"data was pushed .* Define it here"):
        nb.result()
    assert nb.result(made.text.replace("\nraise SystemExit(", "\ndata = 5  # ")) == 5


@pytest.mark.parametrize(
    ("cells", "mended"),
    [
        (["import numpy as np", "data = np.random.default_rng().normal(size=9999)"], "data[:] = 1"),
        (["import random\nrandom.seed()", "data = random.sample(range(99), 99)"], "data.sort()"),
        (["%ddp pull w", "data = [1]", "data.extend(w)"], "data = [1, 'pulled']"),
        (["import os\ndata = os.listdir()", "os.mkdir('new')"], "data = []"),
    ],
)
def test_it_stops_at_a_value_that_comes_out_differently_and_the_advice_works(nb, cells, mended):
    text = nb.run(*cells, ("data", "result = len(data)")).export().text
    with pytest.raises(SystemExit, match="Rank 0: data is not what it was in the notebook"):
        nb.result()
    unchecked = "\n".join(line for line in text.split("\n") if ".check('data'" not in line)
    assert nb.result(unchecked) > 0
    nb.journal.clear()
    assert nb.run(mended, ("data", "result = len(data)")).result() == len(nb.variables["data"])


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize(
    "cells",
    [
        ["class CFG: x = [1, 2]", "CFG.x.remove(2)"],
        ["class CFG: pass", "setattr(CFG, 'x', [1])"],
        ["class CFG: x = 0\ndef debug(): CFG.x = [1]", "debug()"],
        ["class Base: x = []\nclass CFG(Base): pass", "Base.x.append(1)"],
        ["from math import *\nclass CFG: x = [sqrt(1)]"],
    ],
)
def test_a_config_class_has_the_changes_that_cells_made(unloaded, cells, observed):
    load = "%load_ext ddp_notebook"
    unloaded.run(*([load, *cells] if observed else [*cells, load]), ("CFG", "result = CFG.x"))
    assert unloaded.result() == [1]


@pytest.mark.parametrize(
    "cell",
    [
        "class data: x = ids",
        "data = DataLoader(Subset(range(99), ids))",
        "data = DataLoader(range(99), sampler=SubsetRandomSampler(ids))",
        "import datasets\ndata = datasets.Dataset.from_dict({'a': range(99)}).select(ids)",
        "class C:\n    def __init__(self): self._ids, self.me = ids, self\ndata = C()",
        "data = (lambda own: lambda: own)(ids)",
        "import functools\ndata = functools.partial(max, ids)",
        "import pathlib\ndata = pathlib.Path(str(ids))",
    ],
)
def test_the_check_follows_what_holds_the_values(nb, cell):
    if "datasets" in cell:
        pytest.importorskip("datasets")
    nb.run("from torch.utils.data import DataLoader, Subset, SubsetRandomSampler\nimport random")
    nb.run("ids = random.Random(1).sample(range(99), 9)", cell, ("data", "result = 1"))
    made = nb.export()
    assert made.flags[-1].endswith("and checks it.")
    assert nb.result()
    with pytest.raises(SystemExit, match="data is not what it was"):
        nb.result(made.text.replace("Random(1)", "Random(2)"))


def test_the_mark_names_what_is_not_checked(nb):
    nb.run("import random\ndata = [random.Random()]", ("data", "pass"))
    assert nb.export().flags[-1].endswith("and cannot check what its Random holds.")


def test_a_cell_may_display_and_plot(nb):
    matplotlib = pytest.importorskip("matplotlib")
    nb.run("data = [1]", "display(data)", ("data", "from IPython.display import display"))
    assert "from IPython.display import display" in nb.export().text.partition("# ---- ")[0]
    nb.journal.clear()
    nb.run(
        "import matplotlib", "data = [matplotlib.rcParams['backend'][:0]]", ("data", "result = 1")
    )
    matplotlib.use("svg")
    assert nb.result()
    assert matplotlib.get_backend() == "agg"


def values(seed):
    pandas = pytest.importorskip("pandas")
    torch.manual_seed(seed)
    x = torch.randn(5000, 3)
    words = [str(n) for n in x[:, 0].argsort().tolist()]
    frame = pandas.DataFrame({"word": words, "time": 1e18})
    tensors = x, x.T, x.bfloat16(), x > 0, x * 1e-12, x.log(), torch.complex(x, x), x.argsort(0)
    arrays = x.numpy(), x.numpy().T, np.array(words), x.numpy().argsort(0), frame, frame["word"]
    data = torch.utils.data.Subset(torch.utils.data.TensorDataset(x), [0])
    containers = words, {*words[:9]}, dict(enumerate(words)), x.tolist(), SimpleNamespace(x=x)
    return [*tensors, *arrays, data, torch.nn.Sequential(torch.nn.Linear(2, 2)), *containers]


def test_a_checksum_tells_values_apart():
    with torch.random.fork_rng([]):
        for one, same, other in zip(values(0), values(0), values(1), strict=True):
            (exact, total, norm), theirs = sampled_checksum(one), sampled_checksum(other)
            assert sampled_checksum(same) == (exact, total, norm)
            assert exact != theirs[0] or abs(total - theirs[1]) > 1e-4 * norm, type(one)


def test_rounding_does_not_stop_a_script(nb):
    nb.run("import torch\ndata = torch.linspace(0, 9, 999) * 1.0", ("data", "result = data"))
    assert not nb.result(nb.export().text.replace("* 1.0", "* 1.000001")).equal(
        nb.variables["data"]
    )


def test_observing_a_cell_keeps_no_value_alive(nb):
    nb.run(
        "import weakref\nclass C: pass\nc = C(); ref = weakref.ref(c)", "del c; gone = not ref()"
    )
    assert nb.variables["gone"]
