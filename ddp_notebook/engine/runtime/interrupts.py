"""Raises KeyboardInterrupt in the main thread, at a moment when that corrupts nothing.

An exception that lands in an import, in `__exit__` or halfway through `optimizer.step()` leaves a
state that no later cell can repair. So a signal handler looks at the stack, and retries if need be.
"""

import _thread
import asyncio
import contextlib
import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch.optim import Optimizer

from ddp_notebook._compat import torch_frames
from ddp_notebook._compat.patching import never_compile
from ddp_notebook.engine.runtime.nanny_link import NannyLink
from ddp_notebook.engine.runtime.tracebacks import frames
from ddp_notebook.logs import PACKAGE
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.listener import StepListener

_SIGNAL = signal.SIGURG  # ignored by default, and unlike SIGUSR1 no job scheduler wants it
_SIGNAL_SECONDS = 0.005
_BOUNDARY_SECONDS = 1.0  # how long a training loop gets to reach its next forward
_CRITICAL_SECONDS = 10.0
_REMEMBERED_JOBS = 8

_CRITICAL_FUNCTIONS = {"__enter__", "__exit__", "__del__"}
_IMPORTING = "<frozen importlib._bootstrap>"


@dataclass
class _Order:
    job: int
    error: type[BaseException] | None  # None only calls `after_release`
    not_before: float  # except at a step boundary
    careful_until: float


class Aborted(BaseException):
    """The error that ends a cell after an abort. `except Exception` must not catch it."""


def outside_the_cell(work: Callable[[], None]) -> None:
    """Do our own work within a cell's statement. An Interrupt lands only in a cell it runs."""
    work()


class Interrupts(StepListener):
    """The handler of orders to stop a job, from the side thread or from a plain SIGINT.

    An Interrupt lands only under a call of `statement`, the code that runs a cell's statement, and
    never under code from the file `never_in`.
    """

    def __init__(self, statement: CodeType, *, never_in: str) -> None:
        self._statement, self._never_in = statement, never_in
        self._order: _Order | None = None
        self._job: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self._heard: dict[int, int] = {}  # how many Interrupts the latest jobs have had
        self._paused_job: int | None = None  # beneath the running one
        self._paused_and_stopped: int | None = None
        self._released: int | None = None
        self._freed: int | None = None  # the released job, if this rank was a waiter in it
        self._handled = 0
        # Runs on the main thread of a released job, before any more of the user's code.
        self.after_release: Callable[[], None] = lambda: None
        self.on_signal: Callable[[FrameType | None], None] = lambda _: None
        self._last_boundary = -math.inf
        self._signal_delays: queue.SimpleQueue[float] = (
            queue.SimpleQueue()
        )  # safe in a signal handler
        self._pid = os.getpid()
        threading.Thread(target=self._send_signals, name="ddp_notebook-signal", daemon=True).start()
        self.listen()
        self._unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    @contextlib.contextmanager
    def during(self, job: int) -> Iterator[None]:
        """Let this job be stopped. Libraries replace signal handlers, so it sets ours again.

        It may run in a pause of another job.
        """
        self.listen()
        self._last_boundary = -math.inf
        outer, self._paused_job = (self._job, self._task), self._job
        self._job, self._task = job, asyncio.current_task()
        if self._order:  # it has overtaken its job
            self._signal_delays.put(0)
        try:
            yield
        finally:
            self._job, self._task = outer
            if self._order and self._job != self._order.job <= job:
                self._order = None
            self._paused_job = None
            if (stopped := self._paused_and_stopped) is not None:
                self._order = _Order(stopped, KeyboardInterrupt, 0, 0)
                self._paused_and_stopped = None

    def _innermost(self, job: int) -> int:
        """The job itself, or the one that runs in its pause. That is stopped first, and then it."""
        if job != self._paused_job or self._job is None:
            return job
        self._paused_and_stopped = job
        self._heard.setdefault(job, 0)
        return self._job

    def listen(self) -> None:
        signal.signal(_SIGNAL, self._on_signal)
        signal.signal(signal.SIGINT, self._on_sigint)

    def interrupt(self, job: int, times: int) -> None:
        """Order a KeyboardInterrupt. The first waits for a good moment; a later one does not."""
        if times > self._heard.get(job, 0):
            self._heard = dict(list(self._heard.items())[-_REMEMBERED_JOBS:]) | {job: times}
            now = time.monotonic()
            training = times == 1 and now - self._last_boundary < 2 * _BOUNDARY_SECONDS
            not_before = now + (_BOUNDARY_SECONDS if training else 0)
            careful_until = now + (_CRITICAL_SECONDS if times == 1 else _BOUNDARY_SECONDS)
            self._order = _Order(self._innermost(job), KeyboardInterrupt, not_before, careful_until)
            self._signal_delays.put(0)

    def release(self, job: int, *, waiter: bool) -> None:
        """Announce an abort. A `waiter` raises once its call returns, since that may give garbage.

        Any other rank works on, until its next collective, DDP forward or optimizer step.
        """
        job = self._innermost(job)
        if job != self._job or job == (self._freed if waiter else self._released):
            return
        self._released = job
        if waiter:
            self._freed = job
            self._order = _Order(job, Aborted, 0, time.monotonic() + _CRITICAL_SECONDS)
        elif self._order is None:
            self._order = _Order(job, None, 0, math.inf)
        # From this thread, so that it is pending before the caller lets the wait return.
        self.signal_main_thread()

    def signal_main_thread(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def guard(self) -> None:
        """Raise if the running job was released, since its collectives may have given garbage."""
        if self._released is not None and self._released == self._job:
            if threading.current_thread() is threading.main_thread():  # else it has yet to hear
                self._order = None
            self._after_release()
            raise Aborted("a collective that this rank was in could never complete")

    def after_wait(self) -> None:
        """Called after a wait for the device. Raises in a waiter, unless it is cleaning up."""
        if self._released != self._job or self._is_in_rollback(sys._getframe()):
            return
        self._after_release()
        if sys.exception() is None and self._freed is not None and self._freed == self._job:
            self.guard()

    def _is_in_rollback(self, frame: FrameType | None) -> bool:
        """The rollback must not be left halfway, nor entered again while it holds its lock."""
        return any(each.f_code.co_filename == self._never_in for each in frames(frame))

    def _after_release(self) -> None:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and self._released is not None and self._released == self._job:
            self.after_release()

    def probe(self) -> int:
        """Signal the main thread, and return how many such signals it has handled so far."""
        handled = self._handled
        _thread.interrupt_main(_SIGNAL)  # no real signal, so no system call is disturbed
        return handled

    def was_stopped(self, job: int) -> bool:
        return job in self._heard or job == self._released

    def has_raised(self, job: int) -> bool:
        """Whether this job was stopped, and the order is no longer waiting for a good moment."""
        return self.was_stopped(job) and self._order is None

    def on_forward(self, model: Model) -> None:
        self.at_boundary()

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        self.guard()

    def at_boundary(self) -> None:
        """Stop here, if that was ordered. Ranks that do have all done the same steps."""
        if threading.current_thread() is threading.main_thread():
            self._last_boundary = time.monotonic()
            self.check()
            self.guard()

    def check(self) -> None:
        """Raise now, if there is an order for the running job."""
        order = self._order
        if order and order.job == self._job and os.getpid() == self._pid:
            self._order = None
            self._after_release()
            if order.error:
                raise order.error
        if self._freed == self._job:
            self.guard()

    def _send_signals(self) -> None:
        """Send one signal for each request, and no more: a blocked thread must use no CPU time."""
        while True:
            time.sleep(self._signal_delays.get())
            self.signal_main_thread()

    @never_compile
    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            raise KeyboardInterrupt  # a forked worker
        if self._job is not None:
            self.interrupt(self._job, 1)
            self._on_signal(number, frame)

    @never_compile
    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._handled += 1
        self.on_signal(frame)
        order = self._order
        if not order or order.job != self._job:
            return
        if self._is_in_rollback(frame):
            self._retry()
        elif order.error is Aborted and sys.exception() is not None:
            self._order = None  # the wait has raised: let the cell's own clean-up run
            self._after_release()
        elif self._may_raise(order, frame):
            self.check()
        else:
            self._retry()

    def _retry(self) -> None:
        if self._order and self._signal_delays.empty():
            self._signal_delays.put(_SIGNAL_SECONDS)

    def _may_raise(self, order: _Order, frame: FrameType | None) -> bool:
        now = time.monotonic()
        if now < order.not_before:
            return False
        stack = []
        for code in (each.f_code for each in frames(frame)):
            if code is self._statement:
                break
            if code is outside_the_cell.__code__:
                return False
            stack.append(code)
        else:
            awaiting = stack and stack[0].co_name == "select"  # the event loop is idle
            if order.error and self._task and awaiting:
                self._order = None
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            return False
        # Our own records must stay whole: only the calls that we wrap may be interrupted.
        sending = any(code is NannyLink.exchange.__code__ for code in stack)
        if sending or any(code.co_filename.startswith(PACKAGE) for code in stack[:1]):
            return False
        critical = (
            any(c.co_name in _CRITICAL_FUNCTIONS or c.co_filename == _IMPORTING for c in stack)
            or any(code.co_filename == contextlib.__file__ for code in stack[:1])
            or torch_frames.is_unsafe_to_interrupt(stack)
        )
        return not critical or now > order.careful_until

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a weak reference's callback, so order it again."""
        if unraisable.exc_type is KeyboardInterrupt and self._job is not None:
            self._order = _Order(self._job, KeyboardInterrupt, 0, 0)
            self._signal_delays.put(0)
        else:
            self._unraisable(unraisable)
