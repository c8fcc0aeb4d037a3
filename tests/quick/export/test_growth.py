"""An export's work grows in step with the cells. Work is counted in lines of ours that run."""

import math
import sys
from pathlib import Path

import pytest

from ddp_notebook.export import script, selection
from ddp_notebook.export.selection import SavedCell
from ddp_notebook.records.journal import Journal, LocalCell, Step
from ddp_notebook.records.launch import Placement, Settings

# Each gives the nth part of a notebook: the notebook's own cell, and a step's fields.
NOTEBOOKS = {
    "plain cells": lambda n: ("", {"code": f"v{n} = {n}"}),
    "one name": lambda n: ("", {"code": f"v = v + {n}"}),
    "pushes": lambda n: (f"d{n} = list()", {"pushed": {f"d{n}": None}}),
    "pushes of one name": lambda n: (f"d = list([{n}])", {"pushed": {"d": None}}),
    "pushes of one value": lambda n: (f"print(d, {n})" if n else "d = []", {"pushed": {"d": None}}),
    "--local cells": lambda n: (
        f"%%ddp --local\ndef f{n}(): return {n}",
        {"code": f"def f{n}(): return {n}", "pushed": {f"f{n}": None}},
    ),
    "repairs": lambda n: ("", {"code": f"v{n} = {n}", "ranks": (1,) if n % 2 else None}),
}


def journal_of(part, length):
    journal = Journal()
    for n in range(length):
        own, fields = part(n)
        journal.begin_cell(str(n), source=f"%%ddp\n{fields}  # {n}")
        journal.history += [LocalCell(f"In[{n}]", own), LocalCell(f"In[{n}]", "%%ddp\npass")]
        journal.record(Step(f"In[{n}]", ending="finished", **fields), replaced=[1])
    return journal


def written(entries):
    return script.write(entries, [""], Settings("cpu"), Placement(("cpu",), "gloo", ""))


def lines_run(function, *args):
    count, folder, before = 0, str(Path(script.__file__).parent), sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(folder) else None)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("part", NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_four_times_the_runs_take_four_times_the_work(part):
    def export(entries):
        assert written(selection.from_runs(entries).entries).text

    few, many = (lines_run(export, journal_of(part, n).entries()) for n in (20, 80))
    assert many < 4.4 * few


@pytest.mark.parametrize("saved_at", [0, math.inf])
@pytest.mark.parametrize("with_ids", [False, True])
def test_so_does_a_saved_notebook_that_has_half_of_the_cells(with_ids, saved_at):
    def work(length):
        entries = journal_of(NOTEBOOKS["plain cells"], length).entries()
        cells = [SavedCell(e.cell_id if with_ids else None, *e.sources, e.steps) for e in entries]
        return lines_run(selection.from_notebook, cells[::2], entries, saved_at)

    assert work(400) < 4.4 * work(100)


def test_a_value_may_be_made_by_a_long_chain_of_cells():
    journal, length = Journal(), sys.getrecursionlimit() // 2
    journal.history += [LocalCell("In[0]", "d = 0")] + [LocalCell("In[1]", "d = d + 1")] * length
    journal.record(Step("In[2]", pushed={"d": None}, ending="finished"))
    assert written(journal.entries()).text.count("d = d + 1") == length


def test_pushes_share_one_history():
    journal = journal_of(NOTEBOOKS["pushes"], 3)
    assert all(entry.steps[0].history is journal.history for entry in journal.entries())
