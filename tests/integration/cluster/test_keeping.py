"""Kept ranks: they outlive their kernel, can be attached to, and are never hidden."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from faults import MODEL, SETUP
from harness import Kernel, alive, until
from long_runs import COUNTING, LOOP, Keeping, finish, under_way

from ddp_notebook import protocol
from ddp_notebook.protocol import greeting

SAMPLE = Path(__file__).parents[2] / "compatibility/samples/connection_1.json"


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
    assert json.loads((folder / "connection.json").read_text())["format"] == 2
    assert f"attached to process {shared.kernel.process.pid}" in shared.terminal("list").stdout
    assert "Keeping the running ranks" in shared.kernel.run("%ddp start --keep 1h").text


@pytest.mark.parametrize("flags", ["--background", ""])
def test_training_goes_on_after_a_kill_and_attach_finds_all_that_was_missed(shared, flags):
    shared.kernel.begin(f"%%ddp {flags}\n{COUNTING}").later("under way")
    shared.kill_kernel()
    shared.await_steps(30)
    status = shared.terminal("status").stdout
    assert re.search(r"not attached; In\[\d+\] is running", status), status
    assert re.search(r"^line \d+0$", status, re.MULTILINE), status
    assert "gpt: 2 ranks" in shared.kernel.run("%ddp status").text
    assert "Nothing was stopped" in (text := shared.kernel.run("%ddp stop").text)
    assert "gpt: 2 ranks" in text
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


def await_status(keeping, words):
    def said():
        return words in (text := keeping.terminal("status").stdout) and text

    return until(said, f"a status with {words!r}")


@pytest.mark.parametrize("flags", ["--background", ""])
def test_a_fault_is_repaired_with_no_kernel_and_status_names_it(shared, flags):
    shared.kernel.begin(f"%%ddp {flags}\n{COUNTING}").later("under way")
    shared.kill_kernel()
    (shared.cwd / "fault").touch()
    status = await_status(shared, "The group was formed again")
    assert "rank 1 raised ZeroDivisionError" in status
    assert "The ranks are idle, and end in 1h" in status
    assert "] failed" in shared.terminal("list").stdout
    assert "has failed: rank 1 raised" in shared.kernel.run("%ddp attach gpt").text
    assert "was not run" in shared.kernel.fail("%%ddp\npass").traceback
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1
    assert shared.kernel.ddp("train(model, opt, 2)").lines == []


def test_a_rank_that_dies_with_no_kernel_is_replaced_and_the_sync_line_works_at_once(shared):
    pid = shared.kernel.pids()[0]
    under_way(shared.kernel, COUNTING)
    shared.kill_kernel()
    os.kill(pid, signal.SIGKILL)
    status = await_status(shared, "%ddp sync --from 1")
    assert "rank 0 died" in status
    shared.kernel.run("%ddp attach\n%ddp sync --from 1")
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1


def test_a_timeout_passes_with_no_kernel(shared):
    code = "print('under way')\nif rank == 0: hold('never')\ndist.barrier()"
    under_way(shared.kernel, code, "--timeout 2")
    shared.kill_kernel()
    await_status(shared, "timeout after 2 s")
    shared.kernel.run("%ddp attach")
    shared.kernel.fail("%ddp wait")


@pytest.mark.parametrize("restart", [True, False])
def test_a_foreground_cell_goes_on_when_jupyter_ends_the_kernel(shared, restart):
    shared.kernel.begin(f"%%ddp\n{COUNTING}").wait_for("under way")
    shared.kernel.manager.shutdown_kernel(restart=restart)  # which interrupts it first
    shared.kill_kernel()
    shared.await_steps(30)
    assert "goes on here" in shared.kernel.run("%ddp attach").text
    finish(shared.kernel)


def test_an_interrupt_still_stops_a_kept_cell(shared):
    cell = shared.kernel.begin(f"%%ddp\n{COUNTING}").wait_for("under way")
    shared.kernel.interrupt()
    assert "the cell was interrupted" in cell.finish().traceback


def test_a_killed_coordinator_is_replaced_with_no_kernel_and_its_cell_is_supervised(shared):
    shared.kernel.run("%env SET_LATE=yes")
    under_way(shared.kernel, COUNTING)
    until((shared.folders()[0] / "journal.json").exists, "the journal")
    until(lambda: "SET_LATE" in shared.roster().changes.env, "the roster")
    shared.kill_kernel()
    shared.kill_coordinator()
    shared.await_steps(30)
    (shared.cwd / "fault").touch()
    assert "rank 1 raised ZeroDivisionError" in await_status(shared, "The group was formed again")
    shared.kernel.run("%ddp attach")
    assert "coordinator was killed" in shared.kernel.fail("%ddp wait").text
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1
    assert "Started a new process" in shared.kernel.fail("%%ddp\nif rank: os._exit(3)").traceback
    shared.kernel.run("%ddp sync --from 0\n%ddp export killed.py --force")
    assert "class Net" in (shared.cwd / "killed.py").read_text()
    assert shared.kernel.values("os.environ['SET_LATE']") == ["yes", "yes"]


def test_retries_go_on_with_no_kernel_and_under_another_coordinator(shared):
    code = "print('under way'); hold('unattended')\nif rank and not os.path.exists('died'):\n"
    code += "    open('died', 'w').close(); os._exit(3)\ndist.barrier(); print('got', own)"
    shared.kernel.ddp("own = 10 * rank")
    under_way(shared.kernel, code, "--retries 1")
    shared.kill_kernel()
    shared.kill_coordinator()
    (shared.cwd / "unattended").touch()
    status = await_status(shared, "] finished")
    assert "Retry 1 of 1" in status
    assert "[rank 1] got 10" in status
    shared.kernel.run("%ddp attach")


@pytest.mark.slow
def test_a_kill_during_a_pause_lets_the_run_go_on(shared):
    under_way(shared.kernel, COUNTING)
    shared.kernel.begin("%%ddp --now\nprint('ready'); hold('killed')").wait_for("ready")
    shared.kill_kernel()
    (shared.cwd / "killed").touch()
    shared.await_steps(5)
    shared.kernel.run("%ddp attach")
    finish(shared.kernel)


@pytest.mark.slow
def test_a_pause_that_has_lost_its_kernel_is_still_supervised(shared):
    under_way(shared.kernel, COUNTING)
    code = "print('ready'); hold('gone')\nif rank: dist.all_reduce(x)"
    shared.kernel.begin(f"%%ddp --now\n{code}").wait_for("ready")
    shared.kill_kernel()
    (shared.cwd / "gone").touch()
    shared.await_steps(5)
    shared.kernel.run("%ddp attach")
    shared.kernel.begin("%%ddp --now\nprint('ready'); hold('never')").wait_for("ready")
    shared.kill_kernel()
    shared.kernel.run("%ddp attach")
    assert "was interrupted" in shared.kernel.run("%ddp interrupt").text
    assert shared.kernel.ddp("train(model, opt, 2)").lines == []
    assert len(set(shared.kernel.values("digest(model, opt)"))) == 1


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


def test_another_protocol_python_or_format_is_refused_and_harms_nothing(shared):
    shared.kill_kernel()
    defaults = "from ddp_notebook.protocol.greeting import Hello\n"
    defaults += "Hello.__init__.__defaults__ = (*Hello.__init__.__defaults__[:-2], %d, %r)"
    for version, python in [(protocol.VERSION + 1, greeting.PYTHON), (protocol.VERSION, "3.9")]:
        shared.kernel.run(defaults % (version, python))
        text = shared.kernel.fail("%ddp attach", "ClusterError").traceback
        assert f"this kernel has Python {python} with protocol {version}" in text
        assert "not attached" in shared.kernel.run("%ddp status").text
    shared.kernel.run(defaults % (protocol.VERSION, greeting.PYTHON))
    path = shared.folders()[0] / "connection.json"
    whole = path.read_text()
    path.write_text(json.dumps({"format": 3, "name": "gpt"}))
    assert "has format 3" in shared.kernel.fail("%ddp attach", "ClusterError").traceback
    assert "has format 3" in shared.terminal("list").stdout
    path.write_text(whole)
    shared.kernel.run("%ddp attach")
    shared.kernel.ddp("train(model, opt)")


def test_an_upgrade_changes_nothing_for_kept_ranks_and_locks_nobody_out(own):
    package = own.cwd / "site" / "ddp_notebook"
    shutil.copytree(Path(protocol.__file__).parents[1], package)
    with Kernel(own.cwd, own.env | {"PYTHONPATH": str(package.parent)}) as old:
        old.run("%ddp start -n 2 --device cpu --keep 1h")
        assert old.value("_dn.__file__") == str(package / "__init__.py")
        old.ddp("kept = rank")
    shutil.rmtree(package)
    own.kernel.run("%ddp attach")
    own.kernel.fail("%%ddp\nimport os\nif rank: os._exit(1)")
    own.kernel.run("%ddp sync --from 0")
    own.kernel.ddp("ddp_notebook.save('ckpt', kept=kept); ddp_notebook.log(loss=1)")
    assert {Path(each).parents[2] for each in own.kernel.values("ddp_notebook.__file__")} == {
        *own.folders()
    }


def test_ranks_end_once_they_have_been_idle_for_long_enough_and_leave_a_report(own):
    own.kernel.run("%ddp start -n 2 --device cpu --keep 1s")
    processes = own.processes()
    code = "import os, time\nprint('under way')\nbegan = time.time()\n"
    code += "while time.time() - began < 4: time.sleep(0.1)\nopen(f'ended{rank}', 'w').close()\n"
    code += "print(*['flood' * 20] * 50_000, 'last words', sep='\\n')\n"
    code += "ddp_notebook.log(loss=2.5)\n"
    under_way(own.kernel, code + "if rank: dist.barrier()  # a fault does not hold them for good")
    own.kill_kernel()
    until(lambda: not alive(processes), "the ranks to end")
    assert sorted(path.name for path in own.cwd.glob("ended*")) == ["ended0", "ended1"]
    [folder] = own.folders()
    assert {p.name: stat.S_IMODE(p.stat().st_mode) for p in folder.iterdir()} == {
        "connection.json": 0o600,
        "report.json": 0o600,
    }
    assert (folder / "report.json").stat().st_size < 100_000
    assert re.search(r"ended \d{4}.*failed", own.terminal("list").stdout)
    attached = own.kernel.fail("%ddp attach", "ClusterError")
    assert "have ended" in attached.traceback
    assert attached.bundles("image/png")
    for text in (attached.text, own.terminal("status").stdout):
        for words in ("last words", "2.5", "rank 0 never joined barrier"):
            assert words in text
    assert "hold their devices" not in (text := own.kernel.run("%ddp status").text)
    assert "%ddp attach run1 shows what is left" in text
    assert "now removed" in own.terminal("stop").stdout
    assert own.folders() == []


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


def test_ranks_in_format_1_are_listed_and_stopped(own):
    folder = Path(own.env["JUPYTER_RUNTIME_DIR"], "ddp_notebook", "kept-old")
    folder.mkdir(parents=True)
    agent = "import fcntl; fcntl.lockf(held := open('agent.lock', 'w'), 2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", agent], cwd=folder, **pipes) as process:
        process.stdout.readline()
        here = {"agent_pid": process.pid, "machine": os.uname()[1]}
        (folder / "connection.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | here))
        assert "run1: 1 rank on cpu" in own.terminal("list").stdout
        assert "4322" in own.terminal("status").stdout
        text = own.kernel.fail("%ddp attach", "ClusterError").traceback
        assert own.terminal(*text.split()[-2:]).stdout == "Stopped run1.\n"
        assert process.wait() == -signal.SIGTERM
    assert own.folders() == []


def test_a_stale_file_with_a_reused_pid_is_harmless(own):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        folder = Path(own.env["JUPYTER_RUNTIME_DIR"], "ddp_notebook", "kept-stale")
        folder.mkdir(parents=True)
        pids = {"agent_pid": bystander.pid, "notebook_pid": bystander.pid}
        stale = json.loads(SAMPLE.read_text()) | pids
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


def test_a_map_whose_kernel_is_killed_ends_after_its_running_items(own):
    own.kernel.run("%ddp start -n 2 --device cpu --keep 1h")
    own.kernel.run("""
import os, time, ddp_notebook
def work(n):
    while not os.path.exists('killed'): time.sleep(0.01)""")
    own.kernel.begin("ddp_notebook.current().map(work, range(9))").wait_for("work(1)")
    own.kill_kernel()
    (own.cwd / "killed").touch()
    own.kernel.run("%ddp attach")
    assert own.kernel.values("dist.get_world_size()") == [2, 2]
