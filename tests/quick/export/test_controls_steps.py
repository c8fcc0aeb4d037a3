"""Where a line that a button has run goes in a script, since no cell holds it."""

import math

import pytest

from ddp_notebook.export import selection
from ddp_notebook.records.journal import CONTROL, Journal, Step

CELLS = {"top": "import os", "make": "model = Net()", "train": "fit(model)"}
WRAP, OTHER = "model = wrap(model, cap=2)", "model = wrap(model, cap=4)"


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([WRAP], ["top", "make", "train", WRAP]),
        ([WRAP, "train"], ["top", "make", WRAP, "train"]),
        ([WRAP, OTHER, "train"], ["top", "make", OTHER, "train"]),
        ([WRAP, "top", "train"], ["top", "make", WRAP, "train"]),
        ([WRAP, "make", "train"], ["top", "make", "train"]),
    ],
)
def test_a_buttons_line_is_in_the_script_after_a_save(later, expected):
    journal = Journal()
    for each in [*CELLS, *later]:
        if each in CELLS:
            journal.begin_cell(each, (), CELLS[each])
            journal.record(Step(each, CELLS[each], ending="finished"))
        else:
            journal.record(Step(each, each, ending="finished", cell=f"{CONTROL}Apply"))
    saved = [selection.SavedCell(name, code, [Step(name, code)]) for name, code in CELLS.items()]
    chosen = selection.from_notebook(saved, journal.entries(), math.inf)
    assert [entry.label for entry in chosen.entries] == expected


@pytest.mark.parametrize(
    "more",
    [
        {"train": "from x import wrap\nfit(model)"},
        {"train": "model = fit(model)"},
        {"unwrap": "model = model.module"},
        {"second": "model = Big()\nfit(model)"},
    ],
)
def test_a_click_before_the_training_stays_there_whatever_later_cells_assign(more):
    journal, cells = Journal(), CELLS | more
    for name, code in cells.items():
        if name == "train":
            journal.record(Step(WRAP, WRAP, ending="finished", cell=f"{CONTROL}Apply"))
        journal.begin_cell(name, (), code)
        journal.record(Step(name, code, ending="finished"))
    saved = [selection.SavedCell(name, code, [Step(name, code)]) for name, code in cells.items()]
    chosen = selection.from_notebook(saved, journal.entries(), math.inf)
    assert [entry.label for entry in chosen.entries][:4] == ["top", "make", WRAP, "train"]
