"""What the ranks notice of a cell, and which runs a script then repeats."""

import math
import weakref

import pytest

from ddp_notebook.engine.jobs.lineage import Lineage
from ddp_notebook.engine.jobs.pause_changes import StateComparison
from ddp_notebook.export import pauses, python, selection, training
from ddp_notebook.records.effects import Changes, RankEffects, RunId
from ddp_notebook.records.journal import Journal, Step

IMPORTS = "import copy, random, types, numpy as np, torch\nfrom torch import nn\n"
ODD = """
class Odd(torch.optim.Optimizer):
    def __init__(self): pass
odd = Odd()
"""


class Variables:
    def __init__(self, code):
        self.namespace = {"__name__": "__main__"}
        self.run(IMPORTS + code)

    def run(self, code):
        exec(code, self.namespace)

    def own(self):
        return {name: v for name, v in self.namespace.items() if not name.startswith("__")}


@pytest.mark.parametrize(
    ("value", "code", "changes"),
    [
        ("np.ones(3)", "x[0] = 5", True),
        ("{}", "x['lr'] = 0.1", True),
        ("types.SimpleNamespace()", "x.stop = True", True),
        ("set()", "x.add(1)", True),
        ("[0] * 50_000", "x.append(1)", True),
        ("[0] * 10_000", "x[77] = 1", True),
        ("iter(range(9))", "next(x)", True),
        ("torch.Generator()", "torch.randn(2, generator=x)", True),
        ("np.random.default_rng()", "x.random()", True),
        ("random.Random()", "x.random()", True),
        ("torch.ones(3)", "x.data.mul_(2)", True),
        ("nn.Linear(2, 2)", "x.register_forward_hook(lambda *_: None)", True),
        ("nn.Linear(2, 2)", "x.register_forward_hook(lambda *_: None).remove()", False),
        ("nn.Linear(2, 2)", "x(torch.ones(2)); x.eval()", False),
        ("torch.default_generator", "torch.randn(2)", False),
        ("{'a': [np.ones(3), {1}, torch.ones(2)]}", "repr(x)", False),
    ],
)
def test_a_change_in_a_pause_is_seen_even_beside_an_odd_object(value, code, changes):
    variables = Variables(f"{ODD}x = {value}")
    comparison = StateComparison(variables, code)
    variables.run(code)
    assert comparison.changes(read_values=True) == Changes(in_place=frozenset("x" * changes))


@pytest.mark.parametrize("value", ["big", "[big]", "nn.ParameterList([big])"])
def test_a_comparison_keeps_nothing_alive(value):
    variables = Variables(f"big = nn.Parameter(torch.ones(9)); x = {value}")
    big, comparison = weakref.ref(variables.namespace["big"]), StateComparison(variables, "")
    variables.run("del big, x")
    assert big() is None
    assert comparison.changes(read_values=True).rebound == {"big", "x"}


def test_a_comparison_does_not_read_all_the_data():
    comparison = StateComparison(Variables("x = [[0] * 10_000 for _ in range(200)]"), "x")
    assert sum(len(each.members) for each in comparison._objects.values()) < 21_000


class Trained:
    """A model that the first run has trained."""

    def __init__(self, model="model"):
        self.variables = Variables(
            "model = nn.Linear(9, 9); init = copy.deepcopy(model.state_dict())\n"
            "trainer = types.SimpleNamespace(model=nn.Linear(9, 9))"
        )
        self.lineage, self.model = Lineage(self.variables), model
        self.train(1)
        self.lineage.held()

    def train(self, job, *, new_optimizer=True):
        if new_optimizer:
            self.variables.run(f"opt = torch.optim.Adam({self.model}.parameters())")
        opt = self.variables.namespace["opt"]
        self.lineage.before_first_step(opt, opt.param_groups[0]["params"])
        self.variables.run(f"{self.model}(torch.ones(9)).sum().backward(); opt.step()")
        self.lineage.mark(opt.param_groups[0]["params"], RunId(job, ""))
        return {run.job for run in self.lineage.end_run(read_values=True)}

    def holders_after(self, *cells):
        for code in cells:
            self.variables.run(code)
            held = self.lineage.held()
        return {name for name, _ in held}


RELOAD = ["sd = model.state_dict(); model = nn.Linear(9, 9)", "model.load_state_dict(sd)"]


@pytest.mark.parametrize("cells", [["model = copy.deepcopy(model)"], RELOAD, ["\n".join(RELOAD)]])
def test_a_copy_has_the_training_of_its_original(cells):
    assert Trained().holders_after(*cells) == {"model"}
    trained = Trained()
    trained.variables.run("\n".join(cells))
    assert trained.train(2) == {1}


@pytest.mark.parametrize(
    ("code", "new_optimizer", "builds_on"),
    [
        ("model.load_state_dict(init)", True, set()),
        ("model.load_state_dict(init)", False, {1}),
        ("model.bias.data.copy_(init['bias'])", True, {1}),
    ],
)
def test_only_a_full_reset_undoes_training(code, new_optimizer, builds_on):
    trained = Trained()
    trained.variables.run(code)
    assert trained.train(2, new_optimizer=new_optimizer) == builds_on


def test_a_model_that_is_replaced_inside_an_object():
    trained = Trained("trainer.model")
    assert trained.holders_after("pass") == {"trainer"}
    assert trained.holders_after("trainer.model = nn.Linear(9, 9)") == set()


CELLS = {
    "B": "model = Net()",
    "T": "train(model)",
    "M": "more(model)",
    "E": "scheduler.step(evaluate(model))",
    "I": "import math\ndef train(model): pass",
}


@pytest.mark.parametrize(
    ("ran", "saved", "script"),
    [
        ("BTETE", None, "BTETE"),
        ("BTETE", "BTE", "BTETE"),
        ("BTETETE", None, "BTETETE"),
        ("BTETET", None, "BTETET"),
        ("BTEME", None, "BTEME"),
        ("BTEEM", "BTEM", "BTEEM"),
        ("BTEME", "BTEM", "BTEM"),
        ("BTEE", None, "BTE"),
        ("BTEBTE", None, "BTE"),
        ("IBTIT", None, "BITT"),
        ("IBTIT", "IBT", "IBTT"),
    ],
)
def test_the_runs_between_trainings_are_repeated(ran, saved, script):
    journal, last = Journal(), frozenset()
    for job, cell in enumerate(ran):
        own = frozenset([RunId(job, cell)] if cell in "TM" else [])
        effects = RankEffects(own, last if own else frozenset())
        last = frozenset() if cell == "B" else own or last
        journal.begin_cell(cell, source=CELLS[cell])
        journal.record(Step(cell, CELLS[cell], ending="finished", effects=effects))
    chosen = selection.from_runs(journal.entries())
    if saved:
        cells = [selection.SavedCell(cell, CELLS[cell], []) for cell in saved]
        chosen = selection.from_notebook(cells, journal.entries(), math.inf)
    assert training.complete(chosen, journal.runs) == []
    assert "".join(entry.label for entry in chosen.entries) == script


def stops_after_appending(loop, times=1):
    journal = Journal()
    journal.record(Step("loop", loop, ending="finished"))
    entries, effects = journal.entries(), RankEffects(changes=Changes(in_place=frozenset("x")))
    for _ in range(times):
        journal.record(Step("now", paused_for=Step("", "x.append(1)"), effects=effects))
    return list(pauses.stops(entries, [loop], journal.runs))


def test_a_list_counts_only_if_the_script_reads_it():
    assert stops_after_appending("while go(): x.append(fit())") == []
    assert len(stops_after_appending("while len(x) < 9: x.append(fit())")) == 1


def test_a_cell_is_analyzed_once_for_all_pauses(monkeypatch):
    needed, calls = python.global_names.needed, []
    monkeypatch.setattr(python.global_names, "needed", lambda c: calls.append(c) or needed(c))
    assert len(stops_after_appending("while x: once()", times=50)) == 50
    assert len(calls) < 5
