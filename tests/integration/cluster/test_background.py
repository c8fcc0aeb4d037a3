"""Cells in the background: their output, their faults, `wait`, `interrupt` and taking turns."""

import os
import re
import signal

import pytest
from long_runs import FOREVER, LOOP, finish, in_background, under_way

SHOWS = """
print('first'); dn.log(loss=2.0)
display({'text/html': '<b>rich</b>', 'text/plain': 'rich'}, raw=True)
hold('%s')
dn.log(loss=1.0); print('last', rank)
"""


@pytest.fixture(autouse=True)
def _loop(ranks):
    ranks.ddp(LOOP)


def saved(cell):
    """What the notebook's file would hold, without the empty displays that a status leaves."""
    found = [o.get("text") or o["data"] for o in cell.outputs]
    texts = (repr(each) for each in found if each != {"text/plain": ""})
    return sorted(re.sub(r'data-frame-of=".*?"', "", text) for text in texts)


def test_output_stays_under_its_cell_and_ends_as_that_of_a_normal_one(ranks):
    cell = in_background(ranks, SHOWS % "shown").later("rich").later("loss")
    assert "%ddp wait follows it" in cell.text
    other = ranks.begin("import time, os\nwhile not os.path.exists('local'): time.sleep(0.01)")
    ranks.open("shown")
    cell.later(lambda cell: cell.bundles("image/png"))
    ranks.open("local")
    assert other.finish().outputs == []
    again = ranks.run("%ddp wait")
    assert saved(cell) == saved(again) == saved(ranks.ddp(SHOWS % "shown"))
    assert saved(ranks.run("%ddp wait")) == saved(cell)  # for a cell in the foreground too


def test_a_fault_is_repaired_at_once_and_raised_once(ranks):
    cell = in_background(ranks, "train(model, opt)\nassert rank != last\ntrain(model, opt)")
    cell.later(lambda cell: cell.error)
    assert cell.error["ename"] == "RankError"
    assert "The group was formed again" in cell.traceback
    assert cell.bundles("text/html")
    assert "failed" in ranks.run("%ddp status").text
    text = ranks.fault("ran = True", "raised", [ranks.last])
    assert "was not run: run it again" in text
    assert ranks.values("'ran' in dir()") == [False] * ranks.n
    ranks.assert_trains_on()


def test_the_lines_in_a_failed_cells_report_work_the_first_time(ranks):
    in_background(ranks, "assert rank").later(lambda cell: cell.error)
    cell = ranks.begin("%ddp debug")
    ranks.answer("q")
    assert cell.finish().error is None
    failed = in_background(ranks, "step = rank; assert rank").later(lambda cell: cell.error)
    assert "Running" not in failed.text
    assert "Synced step" in ranks.run("%ddp sync step").text
    ranks.assert_sums()


def test_a_sync_that_has_waited_for_a_cell_which_fails_is_not_run(ranks):
    in_background(ranks, "hold('fail now'); assert rank")
    cell = ranks.begin("%ddp sync").wait_for("which runs in the background")
    ranks.open("fail now")
    assert "was not run" in cell.finish().traceback


def test_wait_ends_as_the_cell_did_and_settles_its_error(ranks):
    in_background(ranks, "print('before')\nif rank: dist.barrier()")
    for _ in range(2):
        assert "before" in (cell := ranks.fail("%ddp wait")).text
        assert "deadlock" in cell.traceback
    ranks.assert_sums()


def test_interrupting_wait_leaves_the_run_and_interrupt_stops_it(ranks):
    cell = under_way(ranks)
    waiting = ranks.begin("%ddp wait").wait_for("under way")
    ranks.interrupt()
    assert "goes on in the background" in waiting.finish().traceback
    ranks.fail("import ddp_notebook; ddp_notebook.current().wait(0.05)", "TimeoutError")
    assert "the cell was interrupted" in ranks.run("%ddp interrupt").text
    assert cell.later(lambda cell: cell.error).error["ename"] == "KeyboardInterrupt"
    ranks.fail("%ddp wait", "KeyboardInterrupt")
    assert "No cell is running" in ranks.run("%ddp interrupt").text
    ranks.assert_trains_on()


@pytest.mark.parametrize("code", ["%%ddp\nseen = step", "%ddp pull step", "%ddp sync step"])
def test_what_needs_the_ranks_waits_its_turn_and_says_so(ranks, code):
    under_way(ranks)
    cell = ranks.begin(code).wait_for("which runs in the background")
    ranks.interrupt()
    assert "was not run" in cell.finish().traceback
    cell = ranks.begin(code).wait_for("which runs in the background")
    ranks.open("stop")
    assert cell.finish().error is None
    assert "Waiting" not in cell.text


@pytest.mark.parametrize("tail", ["", "hold('stop')"])
def test_status_logs_splits_and_metrics_do_not_wait(ranks, tail):
    code = "clear('stop'); train(model, opt); dn.log(loss=1.5); print('under way')\n" + tail
    under_way(ranks, code + FOREVER * (not tail)).later("loss")
    assert "is running in the background" in ranks.run("%ddp status").text
    assert "under way" in ranks.run("%ddp logs").text
    assert "3 splits" in ranks.run("%ddp splits model").text
    assert ranks.value("_dn.current().metrics().to_dict()['loss']['mean']") == [1.5]
    assert ranks.value("_dn.current().status().to_dict()['last_cell']['outcome']") == "running"
    finish(ranks)


def test_the_api_returns_from_wait_what_run_would_have(ranks):
    assert ranks.value("_dn.current().run('print(rank)', background=True, rank0_first=True)") == []
    assert ranks.value("[o.text for o in _dn.current().wait()]") == [f"{r}\n" for r in ranks.all]


@pytest.mark.slow
def test_a_timeout_and_an_input_box_work_in_the_background(ranks):
    in_background(ranks, "time.sleep(1000)", "--timeout 0.2")
    assert "timeout after 0.2 s" in ranks.fail("%ddp wait").traceback
    cell = in_background(ranks, "print('got', input('name?'))", "--ranks 0")
    cell.later("%ddp wait shows its input box")
    waiting = ranks.begin("%ddp wait")
    assert ranks.answer("me") == ["[rank 0] name?"]
    assert "got me" in waiting.finish().text
    cell.later("got me")


def test_flags_that_do_not_go_together_are_refused_with_advice_that_works(ranks):
    assert "do not go together" in ranks.refuse("%%ddp --now --background\npass")
    text = ranks.refuse("%%ddp --background --pull answer\nanswer = 42")
    in_background(ranks, "answer = 42")
    ranks.run(text.rpartition("instead: ")[2])
    assert ranks.value("answer") == 42


@pytest.mark.parametrize("how", ["kill", "restart"])
@pytest.mark.slow
def test_a_rank_that_ends_in_the_background_is_replaced(ranks, how):
    pid, cell = ranks.pids()[1], under_way(ranks)
    if how == "kill":
        os.kill(pid, signal.SIGKILL)
        assert "rank 1 died" in cell.later(lambda cell: cell.error).traceback
        text = ranks.fail("%%ddp\npass").traceback
    else:
        text = ranks.run("%ddp restart --ranks 1").text
    ranks.follow(text, "%ddp sync")
    ranks.assert_equal()


THREAD = """
def work():
    global step
    use_device()
    while go_on():
        train(plain, plain_opt); step += 1
clear('stop'); step = 0
plain = DDP(Net().to(device)); plain_opt = torch.optim.Adam(plain.parameters())
thread = threading.Thread(target=work); thread.start()
"""


def test_a_users_training_thread_is_neither_waited_for_nor_judged(ranks):
    assert ranks.ddp(THREAD).lines == []
    for _ in range(15):
        assert ranks.ddp("before = step\nwhile step == before: time.sleep(0.001)").lines == []
        assert ranks.ddp("pass").lines == []
    error = ranks.fail("%%ddp\nassert rank").traceback
    assert "formed again" not in error
    assert "diverged" not in error
    ranks.run("%ddp pull step")
    assert ranks.values("thread.is_alive()") == [True] * ranks.n
    ranks.open("stop")
    assert ranks.ddp("thread.join()").lines == []
    ranks.assert_equal("(step, digest(plain, plain_opt))")
    ranks.ddp("del plain, plain_opt")


def test_an_idle_pool_thread_that_once_trained_turns_no_repair_off(ranks):
    ranks.ddp(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(1, initializer=use_device)\n"
        "pool.submit(train, model, opt).result()"
    )
    code = "model(batch()).sum().backward()\nassert rank\nopt.step(); dist.barrier()"
    assert "Copied" in ranks.fault(code, "raised", [0])
    ranks.assert_equal()
