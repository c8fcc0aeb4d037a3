"""From the journal to a script."""

import ast
import math
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.export import python, script, selection, training
from ddp_notebook.records.effects import RankEffects, RunId
from ddp_notebook.records.journal import Journal, Step, literals
from ddp_notebook.records.launch import Placement, Settings


def exported(*runs):
    """The script after these runs, each a cell's id and its step's code or fields."""
    journal = Journal()
    for cell_id, step in runs:
        journal.begin_cell(cell_id)
        if step is not None:
            fields = step if isinstance(step, dict) else {"code": step}
            journal.record(Step(cell_id or "cell", **{"ending": "finished", **fields}))
    entries = selection.from_runs(journal.entries()).entries
    placement = Placement(("cpu",) * 2, "gloo", "")
    return script.write(entries, ["torchrun t.py"], Settings(), placement, runs=journal.runs)


def statements(made):
    body = made.text.partition("# ---- ")[2].splitlines()[1:-2]
    return [line for line in body if line and not line.startswith("#")]


def test_each_cells_latest_version_in_a_working_order():
    made = exported(
        ("uses", {"code": "b = a", "ending": "raised"}),
        ("defines", "a = 1"),
        ("uses", "b = a"),
        ("broken", "old = 1"),
        ("moved", "away = 1"),
        ("newer", "c = 3"),
        ("defines", "a = c"),
        ("broken", {"code": "new = 1 / 0", "ending": "raised"}),
        ("moved", None),
    )
    assert statements(made) == ["c = 3", "a = c", "b = a"]
    assert made.flags == ["defines: it ran 2 times, and here its last version runs once."]


@given(st.lists(st.permutations("abcd"), min_size=1, max_size=3))
def test_the_last_run_of_all_cells_gives_the_order(sweeps):
    made = exported(*((name, f"{name} = 1") for sweep in sweeps for name in sweep))
    assert [line[0] for line in statements(made)] == list(sweeps[-1])


@pytest.mark.parametrize("again", ["make", "define", "wrap"])
def test_a_cell_that_ran_again_stays_before_those_that_need_it(again):
    cells = {"define": "def f(): return model", "make": "model = [f]", "wrap": "model += [f]"}
    made = exported(*cells.items(), (again, cells[again]))
    assert statements(made) == list(cells.values())


def test_without_ids_cells_are_told_by_their_text():
    made = exported((None, "a = 1"), (None, "a += 1"), (None, "a += 2"), (None, "a += 1"))
    assert statements(made) == ["a = 1", "a += 2", "a += 1"]
    assert len(made.flags) == 1


@pytest.mark.parametrize(
    ("code", "kept", "flag"),
    [
        ("%time x = 1", ["x = 1"], None),
        ("%%time\nfor x in 'a':\n    %time y = x", ["for x in 'a':", "    y = x"], None),
        ("for x in 'é':\n    !ls", ["for x in 'é':", "    pass  # (left out) !ls"], "!ls needs"),
        ("files = !ls\n", [], "!ls needs"),
        ("%%bash\nls\n'", [], "%%bash needs"),
        ("dist.init_process_group(\n'gloo'); x = 1", ["pass; x = 1"], None),
        ("from __future__ import annotations\nx: y = 1; y = 2", ["x: y = 1; y = 2"], None),
        ("def f():\n    return unknown", ["def f():", "    return unknown"], "defines unknown"),
        ("dist.destroy_process_group(dist.group.WORLD)", [], None),
        ("await rank", ["await rank"], "asyncio.run"),
    ],
)
def test_what_a_script_cannot_have(code, kept, flag):
    made = exported(("cell", code))
    assert statements(made) == kept
    assert [flag in each for each in made.flags] == ([True] if flag else [])
    compile(made.text, "t.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@given(st.text("ab \n#", max_size=12))
def test_indenting_changes_no_string(text):
    code = f"x = '''{text}'''\ny = (f'''{text}{{x}}''',\n1)"
    [block] = ast.parse(f"if 1:\n{python.indent(code)}").body
    assert list(map(ast.dump, block.body)) == list(map(ast.dump, ast.parse(code).body))


def test_cells_with_effects_end_together():
    made = exported(("a", "import os"), ("b", {"code": "os.sync()", "ranks": (0,)}), ("c", "dir()"))
    assert [line.partition("  #")[0] for line in statements(made)] == [
        "import os",
        "if torch.distributed.get_rank() == 0:",
        "    os.sync()",
        "torch.distributed.barrier()",
        "dir()",
    ]


@pytest.mark.parametrize(
    ("paused_for", "changed"),
    [
        (Step("", "opt.param_groups[0]['lr'] /= 10"), "opt"),
        (Step("", "enough = True"), "enough"),
        (Step("", pushed={"enough": "True"}), "enough"),
        (Step("", "import os\nfor x in val: print(opt, enough, x)"), None),
    ],
)
def test_a_script_stops_at_once_if_a_pause_changed_the_program(paused_for, changed):
    loop = "while not enough:\n    for x in train: opt.step(x, os)"
    made = exported(("loop", loop), ("now", {"command": "%%ddp --now", "paused_for": paused_for}))
    first = ast.parse(made.text).body[0]
    assert isinstance(first, ast.Raise) == bool(changed)
    assert not changed or f"now changed {changed} with --now" in ast.unparse(first)


@pytest.mark.parametrize(
    ("now", "stops"),
    [
        ("for x, y in val:\n    loss = model(x)", False),
        ("total = 0\nfor x, y in val:\n    total += model(x)", False),
        ("loss = shown = model(x)", False),
        ("lr = 2", True),
        ("decay = 2", True),
        ("later = 2", True),
        ("cfg.rate = 2", True),
        ("for n, group in enumerate(opt.param_groups):\n    group['lr'] /= 10", True),
    ],
)
def test_only_what_the_paused_cell_and_later_ones_read_counts(now, stops):
    made = exported(
        ("look", "print(model(x).shape, shown)\nopt = make(cfg)\ndef rate(): return decay"),
        (
            "loop",
            "lr = total = 0\nfor x, y in train:\n    loss = opt(x, lr, rate()); total += loss",
        ),
        ("now", {"command": "%%ddp --now", "paused_for": Step("", now)}),
        ("end", "print(x, loss, later)"),
    )
    assert ("raise SystemExit" in made.text) == stops


def test_deleting_a_stops_line_leaves_the_whole_script():
    loop = ("loop", "while not enough: pass")

    def with_a_pause(code):
        return exported(loop, ("now", {"command": "%%ddp --now", "paused_for": Step("", code)}))

    stopping = with_a_pause("enough = True")
    with pytest.raises(SystemExit, match="delete this raise") as stop:
        exec(stopping.text, {})
    assert stopping.stops == [stop.value.code]
    rest = re.sub(r"(?m)^raise .*\n", "", stopping.text)
    assert ast.dump(ast.parse(rest)) == ast.dump(ast.parse(with_a_pause("print(1)").text))


def test_cells_with_one_text_and_no_ids_each_stand_for_one_run():
    journal, earlier = Journal(), frozenset()
    for job in range(3):
        own = frozenset([RunId(job, "cell")])
        journal.begin_cell(None, source="fit()")
        journal.record(Step("cell", "fit()", ending="finished", effects=RankEffects(own, earlier)))
        earlier = own
    for places in (1, 2, 3):
        cells = [selection.SavedCell(None, "fit()", [])] * places
        chosen = selection.from_notebook(cells, journal.entries(), math.inf)
        assert training.complete(chosen, journal.runs) == []
        assert len(chosen.entries) == 3


def test_accelerate_joins_a_scripts_cpu_ranks(monkeypatch):
    environ = {}
    text = exported(("cell", "pass")).text
    opening = text[text.index("if torch.cuda") : text.index("dist.init_process_group")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    exec(opening, {"torch": torch, "os": SimpleNamespace(environ=environ)})
    assert environ == {"ACCELERATE_USE_CPU": "true"}


def test_only_plain_values_are_written_out():
    values = {"a": {"lr": 0.1}, "b": float("nan"), "c": [object()], "d": 10**5000, "e": "'\n"}
    assert literals(values) == {"a": "{'lr': 0.1}", "b": None, "c": None, "d": None, "e": '"\'\\n"'}


@pytest.mark.parametrize("call", ["evaluate", "train"])
def test_a_trainer_that_evaluates_gets_the_import_that_keeps_ddp_on(call):
    made = exported(("a", "from trl import SFTTrainer"), ("b", f"SFTTrainer().{call}()"))
    opening = made.text.partition("# ---- ")[0]
    assert ("import ddp_notebook.integrations" in opening) == (call == "evaluate")
