"""Starting and stopping, and what is left behind."""

import os
import subprocess
import sys

import nbclient
import nbformat
import pexpect
import pytest
from harness import DEADLINE, Kernel, alive, slow_but, until


def test_loading_imports_nothing_heavy():
    code = (
        "import sys; from IPython import InteractiveShell\n"
        "InteractiveShell.instance().run_line_magic('load_ext', 'ddp_notebook')\n"
        "print(sorted({'torch', 'ipyparallel', 'zmq', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_first_cell_starts_then_restart_and_stop(kernel):
    assert "No ranks" in kernel.run("%ddp status").text
    cell = kernel.begin("%%ddp\nx = 1; print('ran')").wait_for("Starting the ranks")
    assert cell.finish().lines[-1] == "ran"
    assert "Starting" not in cell.text
    old = kernel.descendants()
    kernel.run("%ddp restart -n 1 --env 'GREETING=a b; $HOME'")
    assert not alive(old)
    assert kernel.values("('x' in dir(), __import__('os').environ['GREETING'])") == [
        (False, "a b; $HOME")
    ]
    kernel.ddp("unflushed = open('note', 'w'); unflushed.write('kept');")
    kernel.run("%ddp stop")
    assert kernel.descendants() == []
    assert (kernel.cwd / "note").read_text() == "kept"


def test_python_api_leaves_no_files(tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "tmp"
    home.mkdir()
    scratch.mkdir()
    code = (
        "import ddp_notebook as dn\nwith dn.start(2, device='cpu') as cluster:\n"
        "    assert dn.current() is cluster\n"
        "    assert [o.text for o in cluster.run('rank * 7')] == ['0\\n', '7\\n']\n"
        "try: cluster.run('1')\nexcept RuntimeError as error: print(error)"
    )
    env = {**os.environ, "HOME": str(home), "TMPDIR": str(scratch)}
    del env["IPYTHONDIR"]
    out = subprocess.check_output(
        [sys.executable, "-c", code], env=env, text=True, timeout=DEADLINE
    )
    assert "[rank 1] 7" in out
    assert "were stopped" in out
    assert [*home.iterdir(), *scratch.iterdir()] == []


def test_failed_start_shows_the_cause(kernel):
    cell = kernel.fail("%ddp start --device cpu --env GLOO_SOCKET_IFNAME=nowhere0", "ClusterError")
    assert "nowhere0" in cell.traceback
    assert kernel.descendants() == []
    assert "No ranks" in kernel.run("%ddp").text


def test_rank_that_dies_while_starting(kernel):
    (kernel.cwd / "sitecustomize.py").write_text(
        "import os, sys\nif os.environ.get('RANK') == '1' and 'engine.main' in sys.orig_argv[-1]:\n"
        "    print('bad driver'); os._exit(3)"
    )
    cell = kernel.begin(f"%ddp start -n 2 --env PYTHONPATH={kernel.cwd}").finish()
    assert "Rank 1 died: exit code 3" in cell.traceback
    assert "bad driver" in cell.traceback
    assert kernel.descendants() == []


def test_a_nanny_that_cannot_fork_says_why(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\ndef fork(real=os.fork):\n"
        "    if sys._getframe(2).f_code.co_filename.endswith('nanny.py'):\n"
        "        raise BlockingIOError(11, 'Resource temporarily unavailable')\n"
        "    return real()\nos.fork = fork"
    )
    with Kernel(tmp_path, {"PYTHONPATH": str(tmp_path)}) as kernel:
        cell = kernel.fail("%ddp start -n 2 --device cpu", "ClusterError")
        assert "BlockingIOError: [Errno 11] Resource temporarily unavailable" in cell.traceback
        assert kernel.descendants() == []


@pytest.mark.parametrize("stage", ["loading torch", "0 of 2 are up"])
def test_interrupted_start(kernel, stage):
    cell = kernel.begin("%ddp start -n 2 --env PYTHONHASHSEED=0").wait_for(stage)
    kernel.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert kernel.descendants() == []


@pytest.mark.slow
def test_two_notebooks_start_at_once(kernel, tmp_path):
    with Kernel(tmp_path) as other:
        cells = [each.begin("%ddp start -n 2 --device cpu") for each in (kernel, other)]
        assert [cell.finish().error for cell in cells] == [None, None]
        assert kernel.values("rank") == other.values("rank") == [0, 1]


STUCK = """%%ddp
import ctypes, signal, subprocess
from torch._inductor.compile_worker.subproc_pool import SubprocPool
signal.signal(signal.SIGTERM, signal.SIG_IGN)
workers = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
compilers = SubprocPool(1)
subprocess.run('sleep 600 &', shell=True, start_new_session=True)
dist.barrier()
print('stuck')
dist.barrier() if rank else ctypes.PyDLL(None).sleep(600)  # the second holds the GIL
"""


@pytest.mark.parametrize("how", slow_but(["kill", "restart"], "kill"))
def test_nothing_outlives_the_kernel(kernel, how):
    kernel.run("%ddp start -n 2 --device cpu")
    folder = kernel.roster().folder
    kernel.begin(STUCK).wait_for("stuck")
    descendants = kernel.descendants()
    assert [p.name() for p in descendants].count("sleep") == 2
    kernel.process.kill() if how == "kill" else kernel.manager.restart_kernel()
    until(lambda: not alive(descendants), "every process to end", 10)
    assert not os.path.exists(folder)


def test_nbclient_saves_the_output(tmp_path):
    sources = ["%load_ext ddp_notebook", "%%ddp\nprint('same'); rank", "%%ddp\n1 / rank"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook, cwd=tmp_path, allow_errors=True, timeout=DEADLINE)
    saved = nbformat.reads(nbformat.writes(notebook), 4)
    nbformat.validate(saved)
    assert "".join(o.get("text", "") for o in saved.cells[1].outputs).startswith("same\n[rank 0] 0")
    assert "ZeroDivisionError" in "".join(saved.cells[2].outputs[-1].traceback)


def test_terminal_ipython(tmp_path):
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "IPython", "--simple-prompt", "--colors=nocolor", "--ext=ddp_notebook"],
        cwd=tmp_path,
        encoding="utf-8",
        timeout=DEADLINE,
    )

    def ddp(code):
        terminal.expect(r"In \[\d+\]")
        terminal.sendline(f"get_ipython().run_cell_magic('ddp', '', {code!r})")

    try:
        ddp("print('mine', rank)")
        terminal.expect_exact("[rank 1] mine 1")
        ddp("import time; print('go' * 2); time.sleep(600)")
        terminal.expect_exact("gogo")
        terminal.sendintr()
        terminal.expect_exact("KeyboardInterrupt")
        ddp("1 / rank")
        terminal.expect_exact("ZeroDivisionError")
    finally:
        terminal.close(force=True)
