"""Keeping track of a child's descendants, and ending them by their ids."""

import contextlib
import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 4.0  # lets an idle rank flush its files and run its exit handlers
_KILL_SECONDS = 5.0


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """On Linux, stay the ancestor of every descendant, even one whose parent has exited."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """On Linux, have the kernel end this process if its warden is killed."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def roomy_pipe(size: int) -> tuple[int, int]:
    """A pipe that holds up to `size` bytes, and whose reading end never blocks."""
    read, write = os.pipe()
    os.set_blocking(read, False)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, size)
    return read, write


def reap_orphans(child: "subprocess.Popen[bytes]") -> None:
    """Collect adopted processes that have ended, leaving `child`'s exit code to its owner."""
    for process in psutil.Process().children():
        if process.pid != child.pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)


def end(child: "subprocess.Popen[bytes]") -> None:
    """End `child` and all its descendants."""
    warden = psutil.Process()
    # Listed before the child goes: without adoption they cannot be found afterwards.
    members = warden.children(recursive=True)
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    deadline = time.monotonic() + _KILL_SECONDS
    while members and time.monotonic() < deadline:
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_KILL_SECONDS)
        psutil.wait_procs([p for p in members if p.pid != child.pid], timeout=0.1)
        members = warden.children(recursive=True)
