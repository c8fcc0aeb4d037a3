"""Lets a kept agent on another host outlive the `ssh` that has launched it."""

import contextlib
import os
import signal

from ddp_notebook.agent import processes


class Daemon:
    """Forks as it is made. The parent stands in for the child until `detach`, and then exits.

    So ssh sees an agent that fails to start, and afterwards has no process to take down with it.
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
