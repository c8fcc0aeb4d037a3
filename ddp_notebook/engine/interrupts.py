"""Raising in the main thread, at a moment when that breaks nothing.

An exception that lands in an import, in `__exit__` or halfway through `optimizer.step()` leaves
the process in a state that no later cell can mend. Those moments pass, so we wait for them.
"""

import asyncio
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ddp_notebook.engine.outlet import Outlet
from ddp_notebook.engine.shell import RankShell
from ddp_notebook.training.internals import never_compile

_POKE = signal.SIGURG  # ignored by default, and unlike SIGUSR1 no job scheduler wants it
_POKE_SECONDS = 0.005
_BOUNDARY_SECONDS = 1.0  # how long a training loop gets to reach its next forward
_DELICATE_SECONDS = 10.0

_DELICATE_FUNCTIONS = {"__enter__", "__exit__", "__del__"}
_DELICATE_FILES = ("<frozen importlib._bootstrap>", os.path.join("torch", "optim", "optimizer.py"))
# These switch global state, but stay on the stack while the user's code runs under them.
_DELICATE_ON_TOP = ("contextlib.py", os.path.join("torch", "_dynamo", "eval_frame.py"))


@dataclass
class _Order:
    job: int
    error: type[BaseException]
    not_before: float  # except at a step boundary
    careful_until: float


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """A stack, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


class Interrupts:
    """Delivers orders to stop, from the side thread or from a plain SIGINT."""

    def __init__(self) -> None:
        self._order: _Order | None = None
        self._job: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self._heard = (-1, 0)  # the job, and how many Interrupts it has had
        self._last_boundary = -math.inf
        self._ordered = threading.Event()
        self._pid = os.getpid()
        threading.Thread(target=self._poke, name="ddp_notebook-poke", daemon=True).start()
        self._unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    @contextlib.contextmanager
    def during(self, job: int) -> Iterator[None]:
        """Let this job be stopped. Libraries replace signal handlers, so ours go in each time."""
        self.listen()
        self._last_boundary = -math.inf
        self._job, self._task = job, asyncio.current_task()
        self._ordered.set()  # an order may have overtaken its job
        try:
            yield
        finally:
            self._job = self._task = None
            if self._order and self._order.job <= job:
                self._order = None

    def listen(self) -> None:
        """Install the signal handlers."""
        signal.signal(_POKE, self._on_poke)
        signal.signal(signal.SIGINT, self._on_sigint)

    def interrupt(self, job: int, times: int) -> None:
        """Order a KeyboardInterrupt. The first waits for a good moment; a later one does not."""
        if (job, times) > self._heard:
            self._heard = (job, times)
            now = time.monotonic()
            training = times == 1 and now - self._last_boundary < 2 * _BOUNDARY_SECONDS
            self._order = _Order(
                job,
                KeyboardInterrupt,
                not_before=now + (_BOUNDARY_SECONDS if training else 0),
                careful_until=now + (_DELICATE_SECONDS if times == 1 else _BOUNDARY_SECONDS),
            )
            self._ordered.set()

    def was_interrupted(self, job: int) -> bool:
        """Whether the job was ordered to stop."""
        return self._heard[0] == job

    def at_boundary(self) -> None:
        """Called before each DDP forward. Ranks that stop here have all done the same steps."""
        if threading.current_thread() is threading.main_thread():
            self._last_boundary = time.monotonic()
            self.check()

    def check(self) -> None:
        """Raise now, if there is an order for the running job."""
        order = self._order
        if order and order.job == self._job and os.getpid() == self._pid:
            self._order = None
            raise order.error

    def _poke(self) -> None:
        while self._ordered.wait():
            self._ordered.clear()
            while (order := self._order) and order.job == self._job:
                signal.pthread_kill(threading.main_thread().ident or 0, _POKE)
                time.sleep(_POKE_SECONDS)

    @never_compile
    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            raise KeyboardInterrupt  # a forked worker
        if self._job is not None:
            self.interrupt(self._job, 1)
            self._on_poke(number, frame)

    @never_compile
    def _on_poke(self, number: int, frame: FrameType | None) -> None:
        order, now = self._order, time.monotonic()
        if not order or order.job != self._job or now < order.not_before:
            return
        stack = []
        for code in (each.f_code for each in frames(frame)):
            if code is RankShell.run_statement.__code__:
                break
            stack.append(code)
        else:
            if self._task and stack and stack[0].co_name == "select":  # the cell awaits
                self._order = None
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            return
        if any(code is Outlet._exchange.__code__ or code.co_filename == __file__ for code in stack):
            return
        delicate = any(
            code.co_name in _DELICATE_FUNCTIONS or code.co_filename.endswith(_DELICATE_FILES)
            for code in stack
        ) or any(code.co_filename.endswith(_DELICATE_ON_TOP) for code in stack[:1])
        if not delicate or now > order.careful_until:
            self.check()

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a weak reference's callback, so order it again."""
        if unraisable.exc_type is KeyboardInterrupt and self._job is not None:
            self._order = _Order(self._job, KeyboardInterrupt, 0, 0)
            self._ordered.set()
        else:
            self._unraisable(unraisable)
