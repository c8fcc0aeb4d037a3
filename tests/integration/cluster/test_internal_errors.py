"""Bugs of our own: they are logged and shown with our frames, and they abandon no job."""

import contextlib
import re

import pytest
from harness import Kernel

from ddp_notebook.logs import BUG

SUM = "(lambda x: (dist.all_reduce(x), x.item())[1])(torch.ones(1))"
BREAK = """
import importlib, unittest.mock
def broken(*args, **kwargs): return {}["planted"]
planted = unittest.mock.patch("ddp_notebook.%s", broken)
_ = planted.start()
"""
# It shows text, a display and a chart, and goes on until the notebook has had to draw a status.
BUSY_CELL = """
from IPython.display import display
print("hello"); display({"text/html": "<b>x</b>"}, raw=True); dn.log(loss=1.0)
finished = rank
if rank == 1: raise ValueError("the user's own")
dist.barrier()
"""
UNATTENDED = """
from ddp_notebook.records import jobs, requests
supervisor = session.runner.begin(requests.run_cell(jobs.Cell(%r, 'alone')), [0, 1])
def ended(): supervisor.step(); return not supervisor.job.active
session.rpc.wait(ended, 60)
result = supervisor.job.state.name, [each.absent for each in supervisor.job.evidence.blockages]
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("pair")) as started:
        started.before_coordinator()
        started.run("%ddp start -n 2 --device cpu")
        started.ddp("import ddp_notebook as dn")
        yield started


@contextlib.contextmanager
def planted(run, target):
    """Make a function of ours raise, wherever `run` runs code."""
    run(BREAK % target)
    try:
        yield
    finally:
        run("_ = planted.stop()")


@pytest.mark.parametrize(
    "target",
    [
        "coordinator.output.routing.Transcripts.write",
        "coordinator.output.routing.Transcripts.plot",
        "coordinator.output.routing.Transcripts.refresh",
        "coordinator.output.log_files.Logs.write",
        "coordinator.jobs.supervisor.status_text",
        "coordinator.recovery.concluding.judge",
        "views.chart.live_chart.LiveChart.finish",
        "views.output.screen.Screen.write",
    ],
)
def test_a_job_is_recovered_though_a_view_or_a_handler_raises(pair, target):
    pair.ddp("finished = None")
    pair.in_coordinator("import ddp_notebook.logs; ddp_notebook.logs._reported.clear()")
    with planted(pair.in_coordinator, target):
        cell = pair.fail(f"%%ddp\n{BUSY_CELL}")
    assert "The group was formed again" in cell.traceback
    assert pair.values(f"(finished, {SUM})") == [(0, 2.0), (1, 2.0)]
    assert "KeyError: 'planted'" in pair.run("%ddp logs").text


def test_a_job_that_its_supervisor_drops_is_taken_up_by_the_next_cell(pair):
    with planted(pair.in_coordinator, "coordinator.jobs.job.Job.note_poll"):
        cell = pair.fail("%%ddp\nkept = rank\nif rank == 0: dist.barrier()", "ClusterError")
    assert "supervisor.py" in cell.traceback
    assert BUG in cell.traceback
    assert pair.values(f"(kept, {SUM})") == [(0, 2.0), (1, 2.0)]


def test_a_job_can_be_driven_by_any_thread(pair):
    assert pair.in_coordinator(UNATTENDED % "if rank == 0: dist.barrier()") == (
        "RECOVERING",
        [(1,)],
    )
    assert pair.values(SUM) == [2.0, 2.0]


def test_a_job_that_ended_unattended_is_repaired_from_its_own_evidence(pair):
    pair.ddp("net = dn.wrap(torch.nn.Linear(2, 1), compile=False)")
    pair.ddp("opt = torch.optim.SGD(net.parameters(), lr=1)")
    code = "net(torch.ones(2)).sum().backward(); 1 / rank; opt.step(); dist.barrier()"
    pair.in_coordinator(UNATTENDED % code)
    assert "Copied" in pair.ddp("pass").text
    first, second = pair.values("dn.unwrap(net).bias.item()")
    assert first == second


def test_a_request_that_cannot_be_sent_is_an_error_and_no_wait(pair):
    with planted(pair.in_coordinator, "_compat.ipp_client.DirectQueue.send"):
        cell = pair.begin("%ddp pull rank").finish()
    assert "KeyError: 'planted'" in cell.traceback
    assert pair.values(SUM) == [2.0, 2.0]


def test_a_bug_in_a_job_of_ours_shows_its_frames(pair):
    pair.ddp("value = rank")
    with planted(pair.ddp, "engine.features.transfer.payloads.unpack"):
        cell = pair.fail("%ddp sync value")
    assert "state_sync.py" in cell.traceback
    assert cell.traceback.count(BUG) == 1
    pair.run("%ddp sync value")
    assert pair.values("value") == [0, 0]


def test_a_path_that_cannot_be_written_is_no_bug_of_ours(pair):
    pair.ddp("pass")
    cell = pair.begin("%ddp export ~no_such_user/a.py").finish()
    assert "Choose another path" in cell.text + cell.traceback


def test_a_bug_in_a_handler_on_a_rank_shows_its_frames(pair):
    with planted(pair.ddp, "engine.features.transfer.exchange.pack"):
        cell = pair.begin("%ddp pull rank").finish()
    for expected in ("On rank 0", "exchange.py", "KeyError: 'planted'", BUG):
        assert expected in cell.traceback
    assert re.search(r"rank-0\S* ddp_notebook: Internal error", pair.run("%ddp logs").text)


def test_a_bug_in_a_helper_shows_its_frames_and_a_users_error_does_not(pair):
    pair.ddp("batches = dn.loader(range(4)); del batches.sampler._pad")
    ours = pair.fail("%%ddp\nlist(batches)").traceback
    assert "loaders.py" in ours
    assert BUG in ours
    for code in ("1 / 0", "dn.wrap(3)", "dn.log(loss='x')", "dn.loader(range(4), colour=1)"):
        assert BUG not in pair.fail(f"%%ddp\n{code}").traceback


def test_every_kind_of_process_logs_and_the_users_handlers_get_none_of_it(kernel):
    kernel.run("import logging; logging.basicConfig(level=logging.DEBUG)")
    shown = kernel.run("%ddp start -n 2 --device cpu").text
    shown += kernel.fail("%%ddp\nimport os\nif rank: os._exit(3)\ndist.barrier()").text
    assert "ddp_notebook." not in shown
    log = kernel.run("%ddp logs").text.partition("ddp_notebook's own log")[2]
    for process in ("coordinator", r"agent-\S+", r"rank-1-\d+/nanny", r"rank-0-\d+"):
        assert re.search(rf"\d {process} ddp_notebook", log), log
    assert "RUNNING -> STOPPING" in log


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("wrap(object())", "Give a variable's name"),
        ("wrap(['net'])", "Give a variable's name"),
        ("sync(['model', 'ema'])", "Give a variable's name"),
        ("splits(object())", "Give a variable's name"),
        ("pull(object())", "Give a variable's name"),
        ("pull_many('model')", "Give a list of names"),
        ("run('1', first_line='a')", "first_line: 'a' is not a whole number"),
        ("restart(gpu=1)", "There is no setting 'gpu'"),
    ],
)
def test_a_bad_argument_is_not_called_our_bug(pair, call, words):
    pair.ddp("kept = rank")
    code = f"import ddp_notebook; ddp_notebook.current().{call}"
    traceback = pair.fail(code, "ArgumentError").traceback
    assert words in traceback
    assert BUG not in traceback
    assert pair.value("ddp_notebook.current().gather('kept')") == [0, 1]
