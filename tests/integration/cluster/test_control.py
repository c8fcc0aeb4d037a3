"""Control always comes back, and an Interrupt breaks nothing."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest
from harness import Kernel, alive, until

MODEL = """
import os, time, ddp_notebook as dn
model = dn.wrap(torch.nn.Linear(4, 4), compile=False); opt = torch.optim.Adam(model.parameters())
def train(): opt.zero_grad(); model(torch.randn(2, 4)).sum().backward(); opt.step()
train(); kept = rank
"""
WEIGHTS = "model.module.weight.tolist()"


@pytest.fixture
def trained(pair):
    pair.ddp(MODEL)
    return pair


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def rank_process(kernel, rank):
    return psutil.Process(kernel.pids()[rank])


def assert_trains(kernel):
    kernel.ddp("train()")
    first, *others = kernel.values(WEIGHTS)
    assert others == [first] * len(others)


def test_an_interrupt_during_an_import_that_a_pull_makes(trained):
    (trained.cwd / "slow.py").write_text("""
import os, time
if 'RANK' not in os.environ:
    print('importing', flush=True)
    while not os.path.exists('go'): time.sleep(0.01)
    open('imported', 'a').write('once')
class Box: pass""")
    trained.ddp("import slow; box = slow.Box()")
    cell = trained.begin("%ddp pull box").wait_for("importing")
    trained.interrupt()
    (trained.cwd / "go").touch()
    assert "Nothing was pulled" in cell.finish().traceback
    assert (trained.cwd / "imported").read_text() == "once"
    trained.run("%ddp pull box")


def test_interrupts_while_the_first_pull_imports_torch(trained):
    trained.run("""
import os, signal, sys
class Presser:
    def find_spec(self, name, *_):
        if name in ('torch._tensor', 'torch.nn', 'torch.optim'): os.kill(os.getpid(), signal.SIGINT)
assert 'torch' not in sys.modules
sys.meta_path.insert(0, Presser())""")
    trained.fail("%ddp pull model", "KeyboardInterrupt")
    trained.run("del sys.meta_path[0]\n%ddp pull model")
    assert trained.value("model.weight.tolist()") == trained.values(WEIGHTS)[0]


@pytest.mark.parametrize("how", ["interrupt", "timeout"])
def test_a_repair_that_waits_for_a_stopped_rank(trained, how):
    stopped = rank_process(trained, 1)
    with suspended(stopped):
        flags = "--timeout 5" if how == "timeout" else ""
        cell = trained.begin(f"%%ddp --ranks 0 {flags}\nopt.step(); 1 / 0")
        if how == "interrupt":
            cell.wait_for(f"Waiting for rank 1 (stopped by a signal: kill -CONT {stopped.pid})")
            trained.interrupt()
        report = cell.finish().traceback
        assert "ZeroDivisionError" in report
        assert "The repair is not finished" in report
        assert trained.value("_dn.current().pull('kept')") == 0
        subprocess.run(re.search(r"kill -CONT \d+", report)[0], shell=True, check=True)
    assert "model have diverged" in trained.ddp("pass").text
    trained.run("%ddp sync")
    assert_trains(trained)


@pytest.mark.parametrize("line", ["push value", "pull kept --rank 1", "sync", "splits"])
def test_a_command_that_waits_for_a_stopped_rank(trained, line):
    trained.run("value = 1")
    with suspended(rank_process(trained, 1)):
        cell = trained.begin(f"%ddp {line}").wait_for("Waiting for rank 1")
        trained.interrupt()
        assert cell.finish().error["ename"] == "KeyboardInterrupt"
        assert "ddp_notebook/" not in cell.traceback
        assert "Waiting" not in cell.text
    assert trained.values("('value' in globals(), kept)") == [(False, 0), (False, 1)]
    assert_trains(trained)


def test_a_rank_that_stays_stopped_can_be_replaced(trained):
    with suspended(rank_process(trained, 1)):
        cell = trained.begin("%%ddp --ranks 0\nopt.step(); 1 / 0").wait_for("Waiting for rank 1")
        trained.interrupt()
        text = trained.run(re.search(r"%ddp restart --ranks \S+", cell.finish().traceback)[0]).text
    trained.run(re.search("%ddp sync .*", text)[0])
    assert_trains(trained)


def test_a_replacement_that_is_interrupted_goes_on_with_the_next_cell(trained):
    trained.ddp("sub = dist.new_group([0, 1])")
    with suspended(rank_process(trained, 0).parent().parent()):
        cell = trained.begin("%%ddp\nif rank: os._exit(7)").wait_for(
            "Waiting for the host of rank 1"
        )
        trained.interrupt()
        assert "The repair is not finished" in cell.finish().traceback
    trained.run(re.search("%ddp sync .*", trained.fail("%%ddp\npass").traceback)[0])
    trained.ddp("dist.barrier(sub)")
    assert_trains(trained)


def test_a_rank_is_replaced_after_the_temporary_folder_has_gone(trained):
    shutil.rmtree(trained.roster().folder)
    report = trained.fail("%%ddp\nif rank: os._exit(7)").traceback
    trained.run(re.search("%ddp sync .*", report)[0])
    assert_trains(trained)
    trained.ddp("print('logged')")
    assert "logged" in trained.run("%ddp logs --rank 0").text


def test_the_status_shows_right_after_a_replacement(trained):
    trained.run("%ddp restart --ranks 1\n%ddp sync --from 0")
    cell = trained.begin("%%ddp\ntime.sleep(600)").wait_for("Running for", 20)
    trained.interrupt()
    cell.finish()


def test_a_bad_display_is_the_ranks_own_error(trained):
    assert "data must be a dict" in trained.fail("%%ddp\ndisplay('hi', raw=True)").traceback
    assert trained.ddp("display({'text/plain': 5}, raw=True); print('on')").lines == ["5", "on"]


def test_displays_have_a_size_limit(trained):
    show = "display({'text/html': f'{rank}{i}' * (%d << 19)}, raw=True)"
    cell = trained.ddp(f"i = 0; {show % 50}; print('on')")
    assert "a display of 50 MiB is left out" in cell.text
    assert cell.bytes < 100_000
    cell = trained.ddp(f"for i in range(10): {show % 5}")
    assert "may have 32 MiB in all" in cell.text
    assert len(cell.bundles("text/html")) == 6


@pytest.mark.slow
def test_the_ranks_outlive_the_controller(kernel):
    kernel.run("%ddp start -n 2 --device cpu")
    kernel.ddp(MODEL)
    [controller] = [each.pid for each in kernel.roster().workers if each.rank == -1]
    cell = kernel.begin(
        "%%ddp\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.01)\nkept += 2"
    )
    cell.wait_for("ready")
    os.kill(controller, signal.SIGKILL)
    (kernel.cwd / "go").touch()
    assert cell.finish().error is None
    until(lambda: "controller died" in kernel.ddp("pass").text, "the warning")
    assert kernel.value("_dn.current().gather('kept')") == [2, 3]
    kernel.fail("%%ddp\nif rank: dist.barrier()")
    assert_trains(kernel)

    assert "%ddp restart" in kernel.fail("%%ddp\nif rank: os._exit(1)").traceback
    kernel.run("%ddp pull model --rank 0\n%ddp restart")
    assert kernel.values("rank") == [0, 1]


def test_ranks_that_die_together_are_all_culprits(kernel):
    kernel.run("%ddp start -n 3 --device cpu")
    kernel.ddp(MODEL)
    report = kernel.fail("%%ddp\nif rank: os.kill(os.getpid(), 9)\ntrain()").traceback
    assert kernel.value("sys.last_value.culprits") == [1, 2]
    kernel.run(re.search("%ddp sync .*", report)[0])
    assert_trains(kernel)


@pytest.mark.slow
def test_rapid_interrupts_during_a_restart_leak_nothing(kernel):
    for stage in ("loading torch", "are up"):
        kernel.run("%ddp start -n 2 --device cpu")
        cell = kernel.begin("%ddp restart --env PYTHONHASHSEED=0").wait_for(stage)
        descendants = kernel.descendants()
        for _ in range(50):
            kernel.process.send_signal(signal.SIGINT)
        assert cell.finish().error["ename"] == "KeyboardInterrupt"
        kernel.run("%ddp stop")
        assert alive(descendants) == kernel.descendants() == []


def test_too_few_descriptors(kernel):
    kernel.run("""
import psutil, resource
resource.setrlimit(7, (psutil.Process().num_fds() + 30, resource.getrlimit(7)[1]))""")
    text = kernel.fail("%ddp start -n 2 --device cpu", "ClusterError").traceback
    kernel.run(re.search("import resource.*", text)[0])
    kernel.run("%ddp start -n 2 --device cpu")


def test_a_temporary_folder_with_no_room(tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", small]).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        with Kernel(tmp_path, {"TMPDIR": str(small)}) as kernel:
            text = kernel.fail("%ddp start -n 2 --device cpu", "ClusterError").traceback
            assert f"{small}: No space left on device" in text
            kernel.run(re.search("%env .*", text)[0].replace("PATH", str(tmp_path)))
            kernel.run("%ddp start -n 2 --device cpu")
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


def test_an_interrupt_that_lands_in_a_finalizer_is_not_lost(pair):
    pair.run(
        "import signal\nclass Fragile:\n"
        "    def __del__(self): signal.raise_signal(signal.SIGINT)\n"
        "class Pickled:\n"
        "    def __reduce__(self):\n"
        "        Fragile()\n"
        "        signal.sigtimedwait([], 60)\n"
        "        return int, ()\n"
        "never_sent = Pickled()"
    )
    assert "Nothing was pushed" in pair.fail("%ddp push never_sent", "KeyboardInterrupt").traceback
    assert pair.values("'never_sent' in dir()") == [False, False]
