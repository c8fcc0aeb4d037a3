"""Forks children, keeps track of their descendants, and ends them by their process ids."""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable

import psutil

from ddp_notebook._compat.psutil_process import process

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031  # a Python that was built for an old glibc, as by conda, lacks the name
_GRACE_SECONDS = 4.0  # lets an idle rank flush its files and run its exit handlers
_KILL_SECONDS = 5.0
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

_wakeup_pipe: list[int] = []


class Child:
    """A process that this one has forked."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        """Its exit code, once it has ended. A negative one is a signal."""
        if self._code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def send_signal(self, number: int) -> None:
        """Send a signal, unless the child has ended and its id may have been reused."""
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)


def fork() -> Child | None:
    """Fork. Returns the child in the parent, and None in the child."""
    with warnings.catch_warnings():  # the only other threads are ZeroMQ's, which a child never uses
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    return Child(pid) if pid else None


def freeze_in_forks() -> None:
    """Keep this process's forks, such as a DataLoader's workers, from collecting its garbage.

    A fork that frees a DDP model on a GPU aborts, since it may not use CUDA. In a notebook such
    garbage is common: each cell that makes a model again leaves the last one in a cycle.
    """
    os.register_at_fork(after_in_child=gc.freeze)


def listen_for_signals(on_end: Callable[..., object]) -> int:
    """Handle the signals that ask for an end. Returns a pipe that any signal makes readable."""
    _close_wakeup_pipe()
    read, write = _wakeup_pipe[:] = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in ENDING_SIGNALS:
        signal.signal(number, on_end)
    return read


def forget_signals() -> None:
    """Restore the signal handlers of a new interpreter."""
    _close_wakeup_pipe()
    for number in (signal.SIGCHLD, *ENDING_SIGNALS):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _close_wakeup_pipe() -> None:
    signal.set_wakeup_fd(-1)
    while _wakeup_pipe:
        os.close(_wakeup_pipe.pop())


def move_to(cwd: str | None, path: Iterable[str]) -> None:
    """Change to the notebook's folder, if this host has it, and add its entries of `sys.path`."""
    with contextlib.suppress(OSError):
        os.chdir(cwd or ".")
    sys.path[:0] = [entry for entry in path if entry not in sys.path]


def _prctl(option: int, value: int) -> bool:
    """Returns false if Linux refuses."""
    return sys.platform != "linux" or not ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def may_adopt_orphans() -> bool:
    """Whether no sandbox forbids `adopt_orphans`. Call it only in a process that adopts none."""
    return _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def adopt_orphans() -> None:
    """On Linux, stay the ancestor of every descendant, even one whose parent has exited."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(number: int) -> None:
    """On Linux, have the kernel send this signal if our parent is killed."""
    _prctl(_PR_SET_PDEATHSIG, number)


def large_pipe(size: int) -> tuple[int, int]:
    """A pipe that holds up to `size` bytes, and whose reading end never blocks."""
    read, write = os.pipe()
    os.set_blocking(read, False)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(write, _F_SETPIPE_SZ, size)
    return read, write


def reap_orphans(child: Child) -> None:
    """Collect adopted processes that have ended, leaving `child`'s exit code to its owner."""
    for orphan in process().children():
        if orphan.pid != child.pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan.pid, os.WNOHANG)


def end(child: Child) -> None:
    """End a nanny's child, and every process that it has started."""
    # Listed before the child goes: without adoption some cannot be found afterwards.
    members = _descendants()
    child.send_signal(signal.SIGTERM)
    child.wait(_GRACE_SECONDS)
    deadline = time.monotonic() + _KILL_SECONDS
    while (members := _running(members | _descendants())) and time.monotonic() < deadline:
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        child.wait(_KILL_SECONDS)
        time.sleep(0.005)
    reap_orphans(child)


def _descendants() -> set[psutil.Process]:
    """The processes under this nanny, and the orphans in the session that it leads."""
    nanny = process()
    found = set(nanny.children(recursive=True))
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != nanny.pid and os.getsid(pid) == nanny.pid:
                member = process(pid)
                found |= {member, *member.children(recursive=True)}
    return found


def _running(members: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Without those that have ended. Under a PID 1 that reaps nothing they stay as zombies."""
    found = set()
    for member in members:
        with contextlib.suppress(psutil.Error):
            # One whose main thread has ended looks like a zombie too.
            ended = member.status() == psutil.STATUS_ZOMBIE and member.num_threads() < 2
            if member.is_running() and not ended:
                found.add(member)
    return found
