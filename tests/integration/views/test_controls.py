"""When an error's card and the buttons are shown, and what a late click does."""

import pytest
from harness import ANSI, until

# Stands in for a widget manager's answer. The panels then stay, as if a click had been quicker.
ANSWER = """
import ddp_notebook as dn
from ddp_notebook.cluster import controls
from ddp_notebook.views.controls.panel import Panel
panels = []
Panel.show_while = lambda self, is_current: panels.append(self)
def answer():
    controls._probe._answered(None)
    return panels[-1]
"""


@pytest.fixture
def click(pair):
    def run(panel):
        pair.run(f"{panel}._buttons[0].click()")
        until(lambda: not pair.value(f"{panel}._busy.locked()"), "the action's end")
        return pair.value(f"{panel}._text")

    pair.run(ANSWER)
    return run


def test_a_healthy_cell_loads_no_widgets(pair):
    assert pair.ddp("pass").outputs == []
    assert pair.value("'ipywidgets' in sys.modules") is False


def test_one_card_and_a_line_or_for_a_runner_the_whole_text(pair):
    cell = pair.fail("%%ddp\n1 / rank")
    assert len(cell.bundles("text/html")) == 1
    assert ANSI.sub("", *cell.error["traceback"]) == "RankError: rank 0 raised ZeroDivisionError"
    assert cell.traceback == f"RankError: {cell.error['evalue']}"
    assert cell.bundles("application/vnd.jupyter.widget-view+json") == []  # nothing has answered
    headless = pair.begin("%%ddp\n1 / rank", allow_stdin=False).finish()
    assert headless.bundles("text/html") == []
    assert "1 / rank" in "".join(headless.error["traceback"])


@pytest.mark.parametrize(
    "code", ["run('1 / rank')", "call(lambda: 1 / rank)", "map(lambda x: 1 / x, [0, 1])"]
)
def test_only_an_error_that_is_not_caught_shows_a_card(pair, code):
    code = f"__import__('ddp_notebook').current().{code}"
    assert pair.run(f"try: {code}\nexcept Exception: pass").bundles("text/html") == []
    assert len(pair.fail(code).bundles("text/html")) == 1


def test_sync_does_nothing_once_the_ranks_have_been_used(pair, click):
    pair.ddp("kept = 1")
    pair.fail("%%ddp\nif rank: os._exit(3)")
    pair.run("old = answer()")
    pair.ddp("kept = 2 + rank")
    assert "Nothing was run" in click("old")
    assert pair.values("kept") == [2, 3]
    pair.run("%ddp sync --from 0")


def test_debug_does_not_open_a_later_error(pair, click):
    pair.fail("%%ddp\n1 / rank")
    pair.run("old = answer()")
    pair.fail("%%ddp\n[1][1 - rank]")
    assert "Nothing was run" in click("old")


def test_stop_stops_only_its_own_run_and_outlasts_a_pause(pair, click):
    loop = "while not os.path.exists('{}'): opt.step(); time.sleep(0.01)"
    pair.ddp("opt = torch.optim.SGD(nn.Linear(1, 1).parameters())")
    pair.ddp(loop.format("first"), "--background")
    pair.run("old = answer()")
    (pair.cwd / "first").touch()
    running = pair.ddp(loop.format("second"), "--background")
    pair.run("new = answer()")
    assert "already ended" in click("old")
    pair.ddp("pass", "--now")
    assert "interrupted" in click("new")
    assert running.later(lambda cell: cell.error).error["ename"] == "KeyboardInterrupt"
