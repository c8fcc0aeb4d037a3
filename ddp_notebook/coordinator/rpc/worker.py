"""The coordinator's record of one process, and of the requests sent to it."""

import contextlib
import signal
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

import psutil

from ddp_notebook._compat.psutil_process import process
from ddp_notebook.records.launch import HOST_LOST
from ddp_notebook.records.messages import Paused, Reply
from ddp_notebook.records.requests import MainRequest, T

if TYPE_CHECKING:
    from ddp_notebook.coordinator.launch.hosts import Host


@dataclass
class Call(Generic[T]):
    """A sent request."""

    reply: Reply[T] | None = None


@dataclass(eq=False)
class Worker:
    """One process, a rank or the controller, and its nanny."""

    name: str
    rank: int
    host: "Host"
    pid: int | None = None
    listening: bool = False  # its side thread has connected
    exit_code: int | None = None
    pending: dict[int, Call[Any]] = field(default_factory=dict)
    queued: dict[int, MainRequest[Any]] = field(default_factory=dict)  # unanswered, via controller
    last_call: Call[Any] | None = None
    paused: Paused | None = None  # its answer to the last `pause_at`
    in_pause: bool = False  # requests for its main thread go to the paused job

    @property
    def busy(self) -> bool:
        """Whether its main thread has a request that it has not answered."""
        return self.last_call is not None and not self.last_call.reply

    @property
    def stopped(self) -> bool:
        """Whether it is on this machine, and a signal such as SIGSTOP has suspended it."""
        with contextlib.suppress(psutil.Error):
            if self.pid and not self.host.group.remote:
                return process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def nanny_gone(self) -> bool:
        """Whether its nanny has ended, or is out of reach."""
        return self.name in self.host.gone or self.host.lost

    @property
    def dead(self) -> bool:
        if self.exit_code is None and self.nanny_gone:  # it does not outlive its nanny
            self.exit_code = HOST_LOST if self.host.lost else -signal.SIGKILL
        return self.exit_code is not None
