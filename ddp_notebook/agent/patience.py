"""Decides how long an agent keeps its ranks once it has lost its coordinator."""

import contextlib
import time

import psutil

from ddp_notebook._compat.psutil_process import process
from ddp_notebook.protocol import home
from ddp_notebook.protocol.home import Home

_GRACE_SECONDS = 15.0  # for a coordinator that was killed to be started again
_RESTART_SECONDS = 5.0


class Patience:
    """An agent's wait for its coordinator.

    The agent on the coordinator's machine has that one's `folder`, and holds a lock there. It waits
    for as long as the notebook lives, which starts another coordinator. If it is kept, it starts
    one itself.
    """

    def __init__(self, folder: str | None, notebook_pid: int | None) -> None:
        self._home = Home(folder) if folder else None
        self._notebook = process(notebook_pid) if notebook_pid else None
        self._seconds, self._kept = _GRACE_SECONDS, False
        self._heard_at = self._started_at = time.monotonic() - _RESTART_SECONDS
        if self._home:
            home.acquire(self._home.agent_lock)

    def keep(self, seconds: float) -> None:
        self._seconds, self._kept = seconds + _GRACE_SECONDS, True

    def is_over(self, *, connected: bool) -> bool:
        now = time.monotonic()
        if self._home and self._home.process:
            self._home.process.poll()  # so that it leaves no zombie
        if connected:
            self._heard_at = now
            return False
        if self._home and not self._home.roster.exists():
            return True
        if self._notebook:
            return not _lives(self._notebook)
        if self._home and self._kept and now - self._started_at > _RESTART_SECONDS:
            self._started_at = now
            with contextlib.suppress(OSError):
                if not home.is_held(self._home.lock):
                    self._home.start().close()
        return now - self._heard_at > self._seconds


def _lives(notebook: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return notebook.is_running() and notebook.status() != psutil.STATUS_ZOMBIE
    return False
