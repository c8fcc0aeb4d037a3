"""push, pull and gather."""

import re

import psutil
import pytest
from harness import until

NET = """
import torch, torch.nn.functional as F
from torch import nn
SCALE = {scale}
def squash(x): return F.relu(x) * SCALE
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.b.weight = self.a.weight
    def forward(self, x): return squash(self.b(self.a(x)))
    def version(self): return {version}, SCALE
"""


def test_plain_values_load_no_torch_into_the_notebook(pair):
    pair.run("settings = {'lr': 0.1}")
    pair.ddp("mine = [rank, settings['lr']]", "--push settings --pull mine")
    assert pair.value("(mine, _dn.current().gather('mine'))") == (
        [0, 0.1],
        [[0, 0.1], [1, 0.1]],
    )
    pair.ddp("mine = 'one'", "--ranks 1 --pull mine")
    assert pair.value("(mine, 'torch' in sys.modules)") == ("one", False)


def test_a_model_goes_out_is_trained_and_comes_home(pair):
    pair.run(NET.format(scale=2, version=1) + "model = Net(); before = model.a.bias.clone()")
    pair.run("forward = Net.forward")
    train = """
        opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        (model(torch.ones(2, 4) + rank) + model.module.a.bias).sum().backward(); opt.step()"""
    cell = pair.ddp(train, "--push model --wrap model --pull model,opt")
    assert "model: 1 split" in cell.text
    assert pair.values("type(model).__name__") == ["CompiledDDP"] * 2
    pair.run("""
        assert type(model) is Net and Net.forward is forward
        assert list(model.state_dict()) == ['a.weight', 'a.bias', 'b.weight', 'b.bias']
        assert model.a.weight is model.b.weight is opt.param_groups[0]['params'][0]
        assert not torch.equal(before, model.a.bias)""")
    assert pair.values("model.module.a.bias.tolist()")[1] == pair.value("model.a.bias.tolist()")


def test_redefinitions_travel_both_ways(pair):
    for scale, version in ((2, 1), (3, 1), (3, 2)):
        pair.run(NET.format(scale=scale, version=version) + "net = Net()\n%ddp push net")
        assert pair.values("net.version()") == [(version, scale)] * 2
    pair.run("SCALE = 4\n%ddp push net")
    assert pair.values("net.version()") == [(2, 4)] * 2
    pair.run(NET.format(scale=4, version=2) + "%ddp pull net\nassert type(net) is Net")

    pair.ddp(NET.format(scale=5, version=3) + "net = Net()", "--pull net")
    assert pair.value("(net.version(), Net().version(), SCALE)") == ((3, 5), (2, 4), 4)
    pair.ddp(NET.format(scale=6, version=4) + "net = Net()", "--local --pull net")
    pair.run("assert type(net) is Net\n%ddp push net")
    assert pair.values("type(net) is Net") == [True] * 2


def test_a_function_keeps_its_constants(pair):
    pair.ddp("base = 99")
    pair.run("base, device = 10, 'cuda:3'\ndef f(): return base / 1, device\n%ddp push f")
    assert pair.values("(f(), base)") == [((10, "cpu"), 99)] * 2
    pair.run("def f(): return base / 0\n%ddp push f")
    assert "return base / 0" in pair.fail("%%ddp\nf()").traceback


def test_a_function_that_works_on_state_uses_the_ranks(pair):
    pair.run("""
        history, times = [], 2
        def helper(): return rank * times
        def train():
            global best
            history.append(best := helper())
        %ddp push history""")
    assert "uses the ranks' own history." in pair.ddp("train()", "--push train").text
    pair.run("times = 3")
    pair.ddp("train()", "--push train")
    assert pair.values("(history, best)") == [([0, 0], 0), ([2, 3], 3)]
    pair.run("opt = torch.optim.SGD(Net().parameters())")
    assert "opt went without its model" in pair.run("%ddp push opt").text


def test_what_a_pushed_value_needs_can_be_pickled_there(pair):
    pair.run("""
        import collections, types
        Sample = collections.namedtuple('Sample', 'x')
        class Samples(list):
            def __getitem__(self, i): return Sample(i)
        samples = Samples([0, 0])""")
    pair.ddp("got = list(torch.utils.data.DataLoader(samples, num_workers=1))", "--push samples")
    assert pair.values("[int(each.x) for each in got]") == [[0, 1]] * 2

    scaled = "class Scaled:\n    def __call__(self): return conf.scale"
    pair.ddp(f"import types\nconf = types.SimpleNamespace(scale=1)\n{scaled}", "--local")
    pair.run("conf.scale = 10; scaled = Scaled()")
    assert "uses the ranks' own conf." in pair.run("%ddp push scaled").text
    pair.run("%ddp push conf")
    assert pair.values("scaled()") == [10, 10]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("Path('val')", "Path('train')"),
        ("torch.float16", "torch.bfloat16"),
        ("torch.relu", "torch.tanh"),
        ("re.compile('a')", "re.compile('b')"),
        ("functools.partial(round, ndigits=1)", "functools.partial(round, ndigits=2)"),
        ("{'a'}", "{'b'}"),
        ("list(range(100))", "list(range(1, 101))"),
        ("torch.zeros(100)", "torch.ones(100)"),
        ("torch.zeros(2_000_000)", "torch.ones(2_000_000)"),  # too large to compare
    ],
)
def test_a_class_is_the_same_only_if_its_values_are(pair, theirs, ours):
    source = """import functools, re, torch
from pathlib import Path
class Reader:
    setting = {}
    def read(self): return repr(type(self).setting)[:50].partition(' at ')[0]
"""
    pair.ddp(source.format(theirs))
    pair.run(source.format(ours) + "reader = Reader()\n%ddp push reader")
    assert pair.values("(reader.read(), type(reader) is Reader)")[0] == (
        pair.value("reader.read()"),
        False,
    )
    pair.ddp(source.format(ours), "--push reader")
    pair.run("%ddp push reader")
    assert pair.values("type(reader) is Reader") == ["2_000_000" not in ours] * 2


def test_a_class_reads_the_notebooks_constants(pair):
    source = """import abc, dataclasses, enum, functools, torch, typing
from pathlib import Path
ROOT = Path({!r})
class Mode(enum.Enum): FAST = 1
@dataclasses.dataclass(frozen=True)
class Options:
    mode: Mode = Mode.FAST
    tags: tuple = dataclasses.field(default_factory=tuple)
class Row(typing.NamedTuple): x: int
class Files(abc.ABC):
    @functools.cached_property
    def options(self): return Options(), Row(1)
    @torch.no_grad()
    def first(self): return str(ROOT / 'a')
"""
    pair.ddp(source.format("val"))
    pair.run(source.format("train") + "files = Files()\n%ddp push files")
    assert pair.values("(files.first(), str(ROOT))") == [("train/a", "val")] * 2
    pair.ddp(source.format("train"), "--local")
    pair.run("files = Files(); files.options\n%ddp push files")
    assert pair.values("(type(files), *map(type, files.options)) == (Files, Options, Row)")[0]


def test_the_names_that_ranks_are_given_stay_their_own(pair):
    pair.run("rank, local_rank, world_size, device, alpha = 8, 8, 8, 'cuda:1', 16")
    for name in ("rank", "local_rank", "world_size"):
        text = pair.refuse(f"%%ddp --push alpha,{name}\npass")
        assert f"its own {name}, which {name} = 8 would overwrite" in text
    assert pair.values("'alpha' in globals()") == [False] * 2
    assignment, line = re.search("another name: (.*), and then (.*)", text).groups()
    pair.run(f"{assignment}\n{line}")
    assert "keeps its own device" in pair.run("%ddp push alpha device").text
    assert pair.values("(rank, world_size, str(device), alpha, my_world_size)") == [
        (rank, 2, "cpu", 16, 8) for rank in (0, 1)
    ]
    pair.run("del rank, local_rank, world_size, device")


def test_lists_in_flags_may_have_spaces(pair):
    pair.run("a, b, c = 1, 2, 3")
    pair.ddp("d = a + b + c; e = rank", "--push a, b , c --ranks 0, 1 --pull d ,e  # both")
    assert (pair.value("(d, e)"), pair.values("e")) == ((6, 0), [0, 1])


@pytest.mark.parametrize(
    "wrapping",
    [
        "torch.compile(DDP(m))",
        "DDP(torch.compile(m))",
        "m.a = torch.compile(m.a); m.b.compile(); m.forward = torch.compile(m.forward); DDP(m)",
    ],
)
def test_a_pulled_model_has_no_wrappers(pair, wrapping):
    *before, last = wrapping.split("; ")
    pair.ddp(NET.format(scale=1, version=1), "--local")
    pair.ddp("from torch.nn.parallel import DistributedDataParallel as DDP\nm = Net()")
    pair.ddp("\n".join([*before, f"both = {{'model': {last}}}"]), "--pull both")
    pair.run("""
        m = both['model']
        assert type(m) is Net and type(m.a) is nn.Linear and m.forward.__self__ is m
        Net().load_state_dict(m.state_dict())""")


def test_odd_tensors_survive_and_are_each_ranks_own(pair):
    pair.run("""
        import numpy as np, torch
        base = torch.arange(24.0).reshape(4, 6)
        odd = dict(
            base=base, view=base.T[1::2], half=base.bfloat16(), eighth=base.to(torch.float8_e4m3fn),
            flags=base > 5, empty=base[:0].clone(), number=torch.tensor(7), conj=(base * 1j).conj(),
            sparse=base.to_sparse(), grown=base.clone().requires_grad_() * 2, array=np.arange(9),
        )
        sent = odd
        %ddp push odd""")
    pair.ddp("odd['view'][0, 0] = 100 + rank; odd['array'][0] = rank; odd['empty'].resize_(3)")
    assert pair.values("(odd['base'][0, 1].item(), int(odd['array'][0]))") == [(100, 0), (101, 1)]
    pair.ddp("odd['view'][0, 0] = 1; odd['empty'].resize_(0, 6)", "--pull odd")
    pair.run("""
        for name in set(sent) - {'array'}:
            torch.testing.assert_close(odd[name], sent[name], rtol=0, atol=0, check_stride=True)
        assert odd['view'].data_ptr() == odd['base'].data_ptr() + 4
        assert odd['array'].flags.writeable""")


@pytest.mark.slow
def test_a_value_over_four_gibibytes_with_progress_and_an_interrupt(pair):
    if psutil.virtual_memory().available < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    pair.run(
        "import torch\nbig = torch.empty(2**32 + 9, dtype=torch.uint8); big[-2] = 7; big[5] = 3"
    )
    cell = pair.begin("%ddp push big").wait_for("Pushing big |")
    pair.interrupt()
    assert "Nothing was pushed" in cell.finish().traceback
    assert pair.values("'big' in globals()") == [False] * 2
    assert "Pushed big: 4 GiB" in pair.ddp("big[-1] = 9", "--ranks 1 --push big").text
    pair.run("del big\n%ddp pull big --rank 1")
    assert pair.value("(len(big), big[[5, -2, -1]].tolist())") == (2**32 + 9, [3, 7, 9])
    pair.ddp("del big", "--ranks 1 --local")
    sizes = pair.value(
        "[r['memory']['resident'] for r in _dn.current().status().to_dict()['ranks']]"
    )
    assert max(*sizes, pair.process.memory_info().rss) < 2 << 30


def test_an_interrupt_that_is_too_late_to_undo_a_push_still_stops_the_cell(pair):
    pair.ddp("""
class Slow:
    def __del__(self):
        open('assigning', 'w').close()
        while not os.path.exists('interrupted'): time.sleep(0.01)
late = Slow()""")
    cell = pair.begin("import ddp_notebook\nddp_notebook.current().push({'late': 1}); print('on')")
    until((pair.cwd / "assigning").exists, "the push to be assigned")
    pair.interrupt()
    (pair.cwd / "interrupted").touch()
    assert (cell.finish().error["ename"], cell.lines) == ("KeyboardInterrupt", [])
    assert pair.values("late") == [1, 1]


def test_nothing_is_half_assigned(pair):
    pair.ddp("import threading\nfine, lock = 'rank', threading.Lock()")
    pair.run("""
        import os, threading
        fine, lock = 'notebook', threading.Lock()
        class Picky:
            def __reduce__(self): return eval, ("1 / (int(__import__('os').environ['RANK']) - 1)",)
        picky = Picky()""")
    for line, words in {
        "%ddp push fine lock": "lock cannot be pickled",
        "%ddp push fine picky": "On rank 1: picky could not be loaded (ZeroDivisionError",
        "%%ddp --push fine,finer\nfine = 1": "no variable 'finer'",
        "%ddp pull fine lock": "On rank 0: lock cannot be pickled",
        "%ddp pull fine finer --rank 1": "On rank 1: there is no variable 'finer'",
        "%%ddp --wrap fine\nfine = 1": "--wrap fine: it is a str",
        "%%ddp --wrap absent\nfine = 1": "add --push absent",
        "%%ddp --wrap fine --ranks 0\nfine = 1": "--wrap needs every rank",
    }.items():
        assert words in pair.refuse(line)
    assert (pair.value("fine"), pair.values("fine")) == ("notebook", ["rank"] * 2)
