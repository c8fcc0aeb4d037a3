"""An error leads with its cause and the user's own frames, and its hint mends it at once."""

import os
import re
import signal

import pytest
from harness import until

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 3)
    def forward(self, x):
        return self.first(x)
def step(model, width):
    return model(torch.ones(4, width))"""


@pytest.mark.parametrize(
    ("making", "cause", "innermost"),
    [
        ("dn.wrap(Net(), compile={'backend': 'aot_eager'})", "a and b must have same", "step"),
        ("dn.wrap(Net(), compile=False)", "mat1 and mat2 shapes", "forward"),
    ],
)
def test_a_wrong_shape(pair, making, cause, innermost):
    pair.ddp(f"{NET}\nmodel = {making}")
    cell = pair.fail("%%ddp\nstep(model, 5)")
    lines = cell.traceback.splitlines()
    assert lines[0] == "RankError: ranks 0-1 raised RuntimeError"
    assert len(lines) + len(cell.lines) < 25, cell.text + cell.traceback
    assert f"RuntimeError: {cause}" in (lines[3] if innermost == "step" else lines[-1])
    assert re.search(r"in step\n(.*\n)+.* frames in torch …\n.*in forward\n", cell.traceback)
    assert "_call_impl" in pair.run("%ddp logs").text
    debugger = pair.begin("%ddp debug")
    pair.answer("p list({'width', 'self'} & set(locals()))", "q")
    assert f"){innermost}()" in debugger.finish().text
    assert str(["width" if innermost == "step" else "self"]) in debugger.lines


def test_a_wrong_shape_after_a_right_one_has_numbers_and_no_symbols(pair):
    pair.ddp(f"{NET}\nmodel = dn.wrap(Net(), compile={{'backend': 'aot_eager'}})")
    pair.ddp("step(model, 8).sum().backward()")
    assert "[4, 5] X [8, 3]" in pair.fail("%%ddp\nstep(model, 5)").traceback


def test_a_name_error_lists_all_that_the_notebook_has_and_push_says_what_it_sent(pair):
    pair.run("""import torch
lr, data, scale, later, unused = 0.5, torch.ones(4, 3), 2, 'stale', 0
def halve(x): return x / scale""")
    pair.ddp("class Job:\n    def run(self): return halve(data)")
    code = (
        "%%ddp\nrate = lr\ndata = data + 1\nlater = Job().run().sum().item()\nprint(later * rate)"
    )
    line = re.search(r"%ddp push .*", pair.fail(code).traceback)[0]
    assert line == "%ddp push lr data halve"
    said = pair.run(line).text
    assert "Pushed lr (float), data (float32[4, 3]), halve (function) to ranks 0-1" in said
    assert pair.run(code).lines == ["6.0"]


def test_local_with_a_comment_shows_its_result(pair):
    assert pair.run("%%local  # in the notebook\n6 * 7").lines == ["42"]


def test_shift_tab_asks_the_cells_first_rank(pair):
    pair.ddp("""
def only_there(batch, rate=rank):
    'Its docstring.'
class Costly:
    value = property(lambda self: dist.barrier())
costly = Costly()""")
    assert "only_there(batch, rate=1)" in pair.help("%%ddp --ranks 1\nonly_there(")
    assert "in_features" in pair.help("%%ddp\nnn.Linear(3, ")
    assert pair.help("%%ddp\ncostly.value") == pair.help("only_there(") == ""
    assert "Return the number of items" in pair.help("len(")


def test_status_has_what_a_closed_page_missed(pair):
    def status():
        return pair.value("_dn.current().status().to_dict()")

    pair.ddp("kept = 5")
    assert status()["last_cell"]["outcome"] == "finished"
    report = pair.fail("%%ddp\n1 / rank").traceback.removeprefix("RankError: ")
    assert report in pair.run("%ddp status").text
    os.kill(pair.pids()[1], signal.SIGKILL)
    until(lambda: "died" in status()["ranks"][1]["state"], "the death to be noticed")
    cell = pair.fail("%%ddp\npass")
    assert "--ranks" not in cell.traceback
    assert "rank 0  idle" in cell.traceback
    pair.ddp("pass")
    text = pair.run("%ddp status").text
    assert ("replaced and not synced" in text, status()["unsynced"]) == (True, [1])
    pair.run(re.search(r"%ddp sync .*", text)[0])
    assert (status()["unsynced"], pair.values("kept")) == ([], [5, 5])
