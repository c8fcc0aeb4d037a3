"""A script makes pushed values with the notebook's own cells."""

import pytest
import torch

from ddp_notebook.export import script
from ddp_notebook.records.journal import Journal, LocalCell, Step
from ddp_notebook.records.launch import Placement, Settings


def exported(*cells):
    """A pair is a %%ddp cell that pushes its first item. A cell that begins with ! has raised."""
    journal = Journal()
    for number, cell in enumerate(cells):
        journal.begin_cell(str(number))
        if isinstance(cell, str):
            journal.history.append(LocalCell(f"In[{number}]", cell.lstrip("!"), cell[0] == "!"))
        else:
            journal.history.append(LocalCell(f"In[{number}]", f"%%ddp\n{cell[1]}"))
            pushed = dict.fromkeys(cell[0].split())
            journal.record(Step(f"In[{number}]", cell[1], pushed=pushed, ending="finished"))
    return script.write(journal.entries(), [""], Settings("cpu"), Placement(("cpu",), "gloo", ""))


def result(*cells):
    """`result` after the script's cells have run in this process."""
    text = exported(*cells).text
    lines = text[text.index("\ndist.init_process_group") :].splitlines()[2:-2]
    names = {"torch": torch, "device": "the rank's"}
    exec("\n".join(line for line in lines if "barrier" not in line), names)
    return names["result"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["n = 2", "1 / 0 # unrelated", "data = [n]", "n = 5"], [2]),
        (["data = [1]", "data = [2]", "data.append(3)", "data[0] += 2", "print(data, no)"], [4, 3]),
        (["data = [1]", "data = data * 2", "data += [2]\ndata"], [1, 1, 2]),
        (["def grow(x): x.append(2)", "data = [1]", "grow(data)"], [1, 2]),
        (["data = [[1]]", "for row in data:\n    row.append(2)"], [[1, 2]]),
        (["%load_ext ddp_notebook\nimport math\n%ddp start", "data = [math.floor(1.5)]"], [1]),
        (["import ddp_notebook as dn\nc = dn.start(2)\nc.run('')\nn = 3", "data = [n]"], [3]),
        (["data = [1, 2]", "last = data.pop()", "n = len(data) / 0"], [1]),
        (["data = [1]\ndef grow(): data.append(2)", "none = grow()"], [1, 2]),
        (["data = [1]\ndef grow(x): x.append(2)", "print(grow(data))"], [1, 2]),
        (["data = [1]", "if not data: data = [2]"], [1]),
        (["data = [1 / 0]", "if True: data = [2]\nelse: data = [3]"], [2]),
        (["!data = lod()", "%%time\ndata = [1]"], [1]),
        (["from math import *", "%%local\ndata = [floor(2.5)]"], [2]),
    ],
)
def test_the_cells_that_made_a_value_are_brought(cells, expected):
    assert result(*cells, ("data", "result = data")) == expected


def test_a_function_gets_the_globals_that_it_had_at_the_push():
    cells = ["k = 1\ndef f(): return k * m + own", "k = 2", "m = 10"]
    assert result(*cells, ("", "own = 1"), ("f", "result = f()")) == 21


def test_the_ranks_keep_their_own_variables():
    cells = [("", "n = 1"), "n, device = 2, 'cpu'\ndata = [n, device]"]
    assert result(*cells, ("data", "result = data, n, device")) == ([2, "cpu"], 1, "the rank's")


def test_a_second_push_replaces_what_the_ranks_have_changed():
    cells = ["data = list('a')", ("data", "data.append('b')"), ("data", "result = data")]
    assert result(*cells) == ["a"]
    assert exported(*cells).text.count("list('a')") == 1
    assert result(*cells[:2], "n = list()", ("data n", "result = data + n")) == ["a"]


def test_draws_between_a_seed_and_a_value_are_made_again():
    cells = ["import torch\ndef noise(): return torch.rand(1)", "torch.rand(1) / no"]
    cells += ["torch.manual_seed(0)", "a = torch.rand(3)", "b = noise()", "x = torch.rand(2)"]
    found = result(*cells, ("x", "result = x"))
    torch.manual_seed(0)
    assert found.equal([torch.rand(n) for n in (3, 1, 2)][-1])


def test_random_numbers_are_the_notebooks_and_the_ranks_keep_theirs():
    local = ["import torch\ntorch.manual_seed(3)\nunused = 1 / 0", "a = torch.rand(2)"]
    local += [("a", "pass"), "b = torch.rand(2)"]
    found = result(("", "torch.manual_seed(5)"), *local, ("b", "result = a, b, torch.rand(2)"))
    torch.manual_seed(3)
    expected = [torch.rand(2), torch.rand(2), torch.rand(2, generator=torch.manual_seed(5))]
    torch.testing.assert_close(list(found), expected)


def test_only_seeds_and_settings_come_from_cells_that_use_the_same_module():
    cells = ["import os", "os.remove('precious')", "data = [os.sep]", ("data", "pass")]
    assert "precious" not in exported(*cells).text


@pytest.mark.parametrize(
    "cells",
    [
        ["data = [1]", "%ddp pull data"],
        ["%%ddp --pull w\nw = 1", "data = [w]"],
        ["import ddp_notebook as dn", "data = [dn.current().pull('w')]"],
        ["data = [1]", "!data = [2]; 1 / 0"],
        ["%run other.py", "data = [theirs]"],
    ],
)
def test_where_it_cannot_tell_it_says_so(cells):
    made = exported(*cells, ("data", "pass"))
    assert "# data = ..." in made.text
    assert "Define it here, since" in made.flags[0]
