"""The ranks in a container that allows little. These run under tests/sandbox.py."""

import ctypes
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from faults import Ranks
from harness import Kernel, alive, until
from sandbox import CGROUP

pytestmark = pytest.mark.sandboxed

LOSSES = ["A CPU quota allows 1 of", "/dev/shm has only", "folder is read-only", "no subreaper"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("sandbox"), "gloo") as started:
        yield started


def test_the_sandbox_denies_what_it_says():
    libc = ctypes.CDLL(None)
    assert libc.prctl(36, 1, 0, 0, 0) == libc.ptrace(0, 0, 0, 0) == -1
    assert libc.syscall(438, libc.syscall(434, os.getpid(), 0), 1, 0) == -1  # pidfd_getfd
    assert [name for name in ("stat", "meminfo", "net") if Path("/proc", name).exists()] == []
    assert shutil.disk_usage("/dev/shm").total == 64 << 20
    assert not os.access(Path.home(), os.W_OK)


def test_each_loss_is_said_once_and_at_the_start(ranks):
    assert [ranks.started.count(loss) for loss in LOSSES] == [1] * len(LOSSES), ranks.started
    cell = ranks.ddp("import matplotlib.pyplot as plt\nplt.plot([1, 2]); dn.log(loss=1.0)")
    assert len(cell.bundles("image/png")) == 2
    assert "matplotlib" not in cell.text.lower()
    text = ranks.fault("if rank == last: os._exit(3)\ndist.barrier()", "died", [ranks.last])
    assert not any(loss in text for loss in LOSSES)
    ranks.follow(text, "%ddp sync")
    ranks.assert_equal()
    assert ranks.run("%ddp status").text.count("MiB RAM") == ranks.n


def test_the_quota_decides_the_threads(kernel):
    kernel.run("%ddp start -n 1")
    kernel.ddp("import torch._inductor.config")
    assert kernel.values("(torch.get_num_threads(), torch._inductor.config.compile_threads)") == [
        (1, 1)
    ]


def test_the_memory_limit_decides_the_ranks(kernel):
    limit = CGROUP / "memory.max"
    before = limit.read_text()
    try:
        limit.write_text(str(300 << 20))
        assert "Use at most -n 1" in kernel.refuse("%ddp start -n 2")
        assert "300 MiB, has room for 1 rank and not 2" in kernel.run("%ddp start").text
        assert kernel.values("world_size") == [1]
    finally:
        limit.write_text(before)
    assert "Started 2 ranks" in kernel.run("%ddp restart").text


def test_large_values_travel_without_shared_memory(ranks):
    ranks.run("import torch; big = torch.arange(25_000_000)\n%ddp push big")
    ranks.ddp("big += rank")
    ranks.run("%ddp sync big --from 1\n%ddp pull big --rank 2\n")
    assert ranks.value("big[-1].item()") == 25_000_000


def test_a_loader_that_fills_shared_memory_gets_advice_that_works(ranks):
    code = "big = dn.loader(torch.ones(3, 20_000_000), num_workers=1)\nseen = len(list(big))"
    text = ranks.fault(code, "raised", [0], "--ranks 0")
    advice = re.search(r"Hint: /dev/shm is full.*?(num_workers=\d)", text, re.DOTALL)[1]
    ranks.ddp(code.replace("num_workers=1", advice))
    assert ranks.values("seen") == [1] * ranks.n
    ranks.assert_equal()


CHILDREN = """
import subprocess
own = subprocess.Popen(['sleep', '600'], start_new_session=True).pid
orphan = int(subprocess.check_output('sleep 600 >/dev/null 2>&1 & echo $!', shell=True))
"""


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_nothing_is_left_running(tmp_path, ending):
    with Kernel(tmp_path) as kernel:
        kernel.ddp(CHILDREN)
        started = [psutil.Process(pid) for own in kernel.values("(own, orphan)") for pid in own]
        assert [each.ppid() == 1 for each in started] == [False, True] * 2
        started += kernel.descendants()
        if ending == "stop":
            kernel.run("%ddp stop")
            assert alive(started) == []
        else:
            kernel.process.send_signal(signal.SIGKILL)
            until(lambda: not alive(started), "the ranks and their children to end")
