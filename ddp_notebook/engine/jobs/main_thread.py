"""Runs a function that only reads on the main thread, while that is in a job."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import Any

from ddp_notebook._compat import torch_frames
from ddp_notebook.engine.runtime.interrupts import Interrupts
from ddp_notebook.engine.runtime.tracebacks import frames
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.training import cuda_graphs
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.listener import StepListener

_PATIENCE_SECONDS = 2.0
_SIGNAL_SECONDS = 0.002


class MainThreadCalls(StepListener):
    """A queue of functions that only read, which the main thread runs during a job.

    A signal handler runs them, outside any forward, backward or collective. Another thread could
    not: DDP's reducer holds a lock while it waits for the other ranks.
    """

    def __init__(self, interrupts: Interrupts) -> None:
        self._signal, interrupts.on_signal = interrupts.signal_main_thread, self._on_signal
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
        self._waiting = queue.SimpleQueue()

    def call(self, function: Callable[[], Any]) -> Any:
        """From the side thread, return its result, or raise ClusterError after two seconds."""
        result, deadline = Future[Any](), time.monotonic() + _PATIENCE_SECONDS
        self._waiting.put((function, result))
        while not (result.running() or result.done()):
            if time.monotonic() > deadline and result.cancel():
                raise ClusterError(
                    "it is in the middle of a long forward, backward or collective. Try again."
                )
            self._signal()
            time.sleep(_SIGNAL_SECONDS)
        return result.result()

    def on_forward(self, model: Model) -> None:
        self._run_waiting()

    def _run_waiting(self) -> None:
        while not self._waiting.empty() and not cuda_graphs.capturing():
            function, result = self._waiting.get()
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except BaseException as error:
                    result.set_exception(error)
                    if not isinstance(error, Exception):
                        raise

    def _on_signal(self, frame: FrameType | None) -> None:
        codes = (each.f_code for each in frames(frame))
        if not self._waiting.empty() and not any(map(_is_unsafe, codes)):
            self._run_waiting()


def _is_unsafe(code: Any) -> bool:
    return torch_frames.is_in_a_step(code) or code.co_filename == __file__
