"""Kept ranks: they outlive their kernel, can be attached to, and are never hidden."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from faults import MODEL, SETUP
from harness import Kernel, alive, until
from long_runs import COUNTING, LOOP, Keeping, finish, under_way


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Keeping(tmp_path_factory.mktemp("kept")) as keeping:
        keeping.started = keeping.kernel.run("%ddp start -n 2 --device cpu --keep 1h --name gpt")
        keeping.kernel.ddp(SETUP + MODEL + LOOP)
        yield keeping


@pytest.fixture
def own(tmp_path):
    with Keeping(tmp_path) as keeping:
        yield keeping


def test_start_and_status_name_kept_ranks_and_only_their_owner_can_read_the_file(shared):
    assert "kept as gpt" in shared.started.text
    assert "idle for 1h" in shared.kernel.run("%ddp status").text
    [folder] = shared.folders()
    assert {stat.S_IMODE(p.stat().st_mode) & 0o077 for p in [folder, *folder.iterdir()]} == {0}
    assert json.loads((folder / "connection.json").read_text())["format"] == 1
    assert f"attached to process {shared.kernel.process.pid}" in shared.terminal("list").stdout
    assert "Keeping the running ranks" in shared.kernel.run("%ddp start --keep 1h").text


@pytest.mark.parametrize("flags", ["--background", ""])
def test_training_goes_on_after_a_kill_and_attach_finds_all_that_was_missed(shared, flags):
    shared.kernel.begin(f"%%ddp {flags}\n{COUNTING}").later("under way")
    shared.kill_kernel()
    shared.await_steps(30)
    assert "They are working now" in shared.terminal("status").stdout
    assert "gpt: 2 ranks" in shared.kernel.run("%ddp status").text
    attached = shared.kernel.run("%ddp attach").later("line 30")
    assert "After step" in shared.kernel.ddp("dist.barrier()", "--now").text
    lines = [line for line in finish(shared.kernel).lines if "line" in line]
    [steps, _] = shared.kernel.values("step")
    assert [int(line.split()[-1]) for line in lines] == list(range(10, steps + 1, 10))
    chart = shared.kernel.value("_dn.current().metrics().to_dict()['count']")
    assert chart["min"] == chart["max"] == list(range(1, steps + 1))
    assert attached.later(lambda cell: cell.bundles("image/png")).error is None
    shared.kernel.run("%ddp export kept.py --force")
    script = (shared.kernel.cwd / "kept.py").read_text()
    assert "class Net" in script
    assert "dn.log(count=step)" in script


def test_a_fault_waits_with_the_state_intact_and_is_reported_on_attach(shared):
    under_way(shared.kernel, COUNTING)
    shared.kill_kernel()
    (shared.cwd / "fault").touch()
    until((shared.cwd / "raised").exists, "the fault")
    until(lambda: "idle or blocked" in shared.terminal("status", "gpt").stdout, "the status")
    attached = shared.kernel.run("%ddp attach gpt").later(lambda cell: cell.error)
    assert "rank 1 raised ZeroDivisionError" in attached.traceback
    assert "was not run" in shared.kernel.fail("%%ddp\npass").traceback
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1
    assert shared.kernel.ddp("train(model, opt, 2)").lines == []


# Makes the kernel stand still in one function, so that it can be killed just there.
HALT = """
import threading
from ddp_notebook.coordinator.jobs import runner, supervisor
def halt(*_, **__): open('halted', 'w').close(); threading.Event().wait()
{} = halt"""
RAISES = "\nif rank: 1 / 0\ntrain(model, opt)", "raised", [1]
SKIPS = "\nif rank: train(model, opt)", "deadlock", [0]
OVERRUNS = "--timeout 1\nif rank == 0: hold('never')\ndist.barrier()", "timeout", [0]


@pytest.mark.parametrize(
    ("place", "cell", "kind", "culprits"),
    [
        ("runner.Runner._conclude", *SKIPS),
        pytest.param("runner.Runner._conclude", *RAISES, marks=pytest.mark.slow),
        pytest.param("runner.Runner._conclude", *OVERRUNS, marks=pytest.mark.slow),
        pytest.param("supervisor.abort", *SKIPS, marks=pytest.mark.slow),
        pytest.param("supervisor.requests.interrupt", *OVERRUNS, marks=pytest.mark.slow),
    ],
)
def test_a_kill_while_a_cell_is_being_stopped_keeps_the_verdict(
    shared, place, cell, kind, culprits
):
    shared.kernel.run(HALT.format(place))
    shared.kernel.begin(f"%%ddp {cell}")
    until((shared.cwd / "halted").exists, place)
    (shared.cwd / "halted").unlink()
    shared.kill_kernel()
    shared.kernel.run("import sys\n%ddp attach")
    report = shared.kernel.fail("%ddp wait").traceback
    found = shared.kernel.value("(sys.last_value.kind, sys.last_value.culprits)")
    assert found == (kind, culprits), report
    assert "waited for" in report
    assert shared.kernel.ddp("train(model, opt, 2)").lines == []
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1


@pytest.mark.slow
def test_a_rank_that_died_meanwhile_is_replaced_on_attach(shared):
    pid = shared.kernel.pids()[0]
    under_way(shared.kernel, COUNTING)
    shared.kill_kernel()
    os.kill(pid, signal.SIGKILL)
    shared.kernel.run("%ddp attach")
    assert "rank 0 died" in shared.kernel.fail("%ddp wait").traceback
    shared.kernel.run("%ddp sync --from 1")
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1


@pytest.mark.slow
def test_a_kill_during_a_pause_lets_the_run_go_on(shared):
    under_way(shared.kernel, COUNTING)
    shared.kernel.begin("%%ddp --now\nprint('ready'); hold('killed')").wait_for("ready")
    shared.kill_kernel()
    (shared.cwd / "killed").touch()
    shared.await_steps(5)
    shared.kernel.run("%ddp attach")
    finish(shared.kernel)


@pytest.mark.parametrize(
    ("code", "ending"),
    [("hold('never')", "interrupt"), ("hold('gone')\nif rank: dist.all_reduce(x)", "wait")],
)
@pytest.mark.slow
def test_a_pause_that_a_kill_leaves_broken_ends_the_run_with_its_state(shared, code, ending):
    under_way(shared.kernel, COUNTING)
    cell = shared.kernel.begin(f"%%ddp --now\nthen = digest(model, opt); print('ready')\n{code}")
    cell.wait_for("ready")
    shared.kill_kernel()
    (shared.cwd / "gone").touch()
    shared.kernel.run("%ddp attach")
    cell = shared.kernel.begin(f"%ddp {ending}").finish()
    assert "was interrupted" in cell.text or "deadlock" in cell.traceback
    (shared.cwd / "gone").unlink()
    assert shared.kernel.values("digest(model, opt) == then") == [True, True]
    assert shared.kernel.ddp("train(model, opt, 2)").lines == []


def test_one_kernel_is_attached_at_a_time_and_taking_over_is_explicit(shared):
    first, cell = shared.kernel, under_way(shared.kernel)
    assert "python -m ddp_notebook stop gpt --force" in shared.terminal("stop").stderr
    with Kernel(shared.cwd, shared.env) as second:
        assert "Choose another --name" in second.refuse("%ddp start --keep 1h --name gpt")
        assert "gpt: 2 ranks" in second.refuse("%ddp attach other")
        text = second.fail("%ddp attach", "ClusterError").traceback
        assert f"process {first.process.pid}" in text
        second.run(text.splitlines()[-1])
        cell.later("Another process has taken the ranks")
        finish(second)
        text = first.fail("%%ddp\npass", "ClusterError").traceback
        first.run(text.splitlines()[-1])
    assert first.values("step > 2") == [True, True]
    assert "Already attached" in first.run("%ddp attach").text


@pytest.mark.slow
def test_a_with_block_leaves_kept_ranks_running(shared):
    under_way(shared.kernel, COUNTING)
    shared.kill_kernel()
    assert "In[" in shared.kernel.fail("%ddp wait", "ClusterError").traceback  # it names the run
    look = "import ddp_notebook as dn\nwith dn.attach() as ranks: ranks.pull('step', now=True)"
    shared.kernel.run(look)
    shared.await_steps(5)
    shared.kernel.run("%ddp attach")
    finish(shared.kernel)


def test_another_version_refuses_to_attach_and_harms_nothing(shared):
    shared.kill_kernel()
    path = shared.folders()[0] / "connection.json"
    whole = json.loads(path.read_text())
    path.write_text(json.dumps(whole | {"software": "Python 3.9 and ddp_notebook 0"}))
    assert (
        "was started with Python 3.9" in shared.kernel.fail("%ddp attach", "ClusterError").traceback
    )
    path.write_text(json.dumps({"format": 2, "name": "gpt"}))
    assert "has format 2" in shared.kernel.fail("%ddp attach", "ClusterError").traceback
    assert "has format 2" in shared.terminal("list").stdout
    path.write_text(json.dumps(whole))
    shared.kernel.run("%ddp attach")
    shared.kernel.ddp("train(model, opt)")


def test_ranks_end_once_they_have_been_idle_for_long_enough_and_not_before(own):
    own.kernel.run("%ddp start -n 2 --device cpu --keep 1s")
    processes = own.processes()
    code = "import os, time\nprint('under way')\nbegan = time.time()\n"
    code += "while time.time() - began < 5: time.sleep(0.1)\nopen(f'ended{rank}', 'w').close()\n"
    under_way(own.kernel, code + "if rank: dist.barrier()  # a fault does not hold them for good")
    own.kill_kernel()
    until(lambda: not alive(processes), "the ranks to end")
    assert sorted(path.name for path in own.cwd.glob("ended*")) == ["ended0", "ended1"]
    assert own.terminal("list").stdout == "No ranks are kept.\n"
    assert own.folders() == []
    assert "no kept ranks" in own.kernel.fail("%ddp attach", "ClusterError").traceback


@pytest.mark.slow
def test_a_kernel_restart_leaves_them_and_a_terminal_stops_them(own):
    own.kernel.run("%ddp start -n 1 --device cpu --keep 12h")
    before = own.processes()
    own.kernel.run("%ddp restart")
    until(lambda: not alive(before), "the first ranks to end")
    processes = own.processes()
    assert own.kernel.descendants() == []  # which VS Code would kill
    own.kernel.manager.shutdown_kernel()
    own.kill_kernel()
    assert "run1: 1 rank on cpu" in own.kernel.run("%ddp start -n 1 --device cpu").text
    assert "%ddp stop" in own.kernel.fail("%ddp attach", "ClusterError").traceback
    assert own.terminal("stop", "run1").stdout == "Stopped run1.\n"
    until(lambda: not alive(processes), "the ranks to end")
    assert own.folders() == []


def test_a_stale_file_with_a_reused_pid_is_harmless(own):
    sample = Path(__file__).parents[2] / "compatibility/samples/connection_1.json"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        folder = Path(own.env["JUPYTER_RUNTIME_DIR"], "ddp_notebook", "kept-stale")
        folder.mkdir(parents=True)
        pids = {"agent_pid": bystander.pid, "notebook_pid": bystander.pid}
        stale = json.loads(sample.read_text()) | pids
        (folder / "connection.json").write_text(json.dumps(stale))
        assert "started from workstation" in own.terminal("list").stdout
        assert "so stop it there" in own.terminal("stop").stderr
        (folder / "connection.json").write_text(json.dumps(stale | {"machine": os.uname()[1]}))
        assert "no kept ranks" in own.terminal("stop", "--force").stderr
        assert bystander.poll() is None
        bystander.communicate(b"\n")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--keep 12", "with its unit"),
        ("--name a", "Add --keep"),
        ("--keep 1h --name a/b", "letters"),
    ],
)
@pytest.mark.slow
def test_bad_flags_are_refused(shared, flags, advice):
    with Kernel(shared.cwd, shared.env) as kernel:
        assert advice in kernel.refuse(f"%ddp start {flags}")


@pytest.mark.slow
def test_stop_ends_a_run_in_the_background_and_leaves_nothing(own):
    own.kernel.run("%ddp start -n 1 --device cpu --keep 1h")
    processes = own.processes()
    cell = under_way(own.kernel, "import time; print('under way'); time.sleep(1000)")
    own.kernel.run("%ddp stop")
    cell.later("The ranks were stopped.")
    until(lambda: not alive(processes), "the ranks to end")
    assert own.folders() == []
