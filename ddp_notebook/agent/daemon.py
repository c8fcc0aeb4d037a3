"""Lets a kept agent outlive whatever launched it, and decides when its ranks expire."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterable

from ddp_notebook.agent import processes
from ddp_notebook.records.launch import idle_file


class Daemon:
    """Forks as it is made. The parent stands in for the child until `detach`, and then exits.

    So the notebook or ssh sees an agent that fails to start, and afterwards has no process that it
    could take down with it.
    """

    def __init__(self) -> None:
        read, self._write = os.pipe()
        if (child := processes.fork()) is None:
            os.close(read)
            os.setsid()
            os.register_at_fork(after_in_child=self._let_go)
            return
        os.close(self._write)
        for number in processes.ENDING_SIGNALS:
            signal.signal(number, lambda *_: child.send_signal(signal.SIGTERM))
        if os.read(read, 1):
            os._exit(0)
        os._exit(abs(os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])) or 1)

    def detach(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write, b".")
        self._let_go()

    def _let_go(self) -> None:
        """Close all that leads to the parent. ssh stays while any process has its pipes."""
        write, self._write = self._write, -1
        if write >= 0:
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(nothing, descriptor)
            os.close(nothing)
            os.close(write)


class Expiry:
    """The time after which idle ranks end, once no notebook attends them.

    While the agent lives it holds a lock on the file `lock`, from which others can tell that.
    """

    def __init__(self, seconds: float, folder: str, lock: str | None) -> None:
        self._seconds, self._folder, self._in_use_at = seconds, folder, time.monotonic()
        self._idle = False
        if lock:
            fcntl.lockf(os.open(lock, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)

    @property
    def seconds_left(self) -> float | None:
        """None while the ranks are in use."""
        return self._in_use_at + self._seconds - time.monotonic() if self._idle else None

    def look(self, attended: bool, ranks: Iterable[str]) -> None:
        """Note whether these ranks, by their names, are in use now."""
        with contextlib.suppress(OSError):  # a cleaner of /tmp may have removed it
            os.makedirs(self._folder, 0o700, exist_ok=True)
        self._idle = not attended and all(idle_file(self._folder, n).exists() for n in ranks)
        if not self._idle:
            self._in_use_at = time.monotonic()
