"""Makes calls to a device's driver on another thread, so that the caller can give up on them."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from ddp_notebook.training import cuda_graphs

T = TypeVar("T")
_SLICE_SECONDS = 0.05


class DriverBlocked(Exception):
    """A call to the driver has not returned in time, as when another thread holds its lock."""


class DeviceThread:
    """A thread that runs calls one by one. It calls `bind` first, while nothing can be stuck."""

    def __init__(self, bind: Callable[[], None]) -> None:
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]]]()
        # For how long callers have waited for the running call. Each call gets a list of its own.
        self._waits: list[float] = []
        threading.Thread(target=self._serve, name="ddp_notebook-device", daemon=True).start()
        self.submit(bind).result()

    def submit(self, function: Callable[[], T]) -> futures.Future[T]:
        """Have the function called, and do not wait for it."""
        result: futures.Future[T] = futures.Future()
        self._calls.put((function, result))
        return result

    def call(self, function: Callable[[], T], patience: float) -> T:
        """Return the function's result, or raise `DriverBlocked` after `patience` seconds.

        Earlier callers' waits for a call that is still running count too. Time is counted in short
        waits, so that a thread which has held the GIL for long does not use it up.
        """
        if sum(self._waits) < patience:
            reading = contextlib.ExitStack()  # until the call ends, though we may give up before
            reading.enter_context(cuda_graphs.reading())
            result = self.submit(function)
            result.add_done_callback(lambda _: reading.close())
            while sum(waits := self._waits) < patience:
                if futures.wait([result], _SLICE_SECONDS).done:
                    return result.result()
                waits.append(_SLICE_SECONDS)
            result.cancel()
        raise DriverBlocked

    def _serve(self) -> None:
        while True:
            self._run(*self._calls.get())

    def _run(self, function: Callable[[], Any], result: futures.Future[Any]) -> None:
        if result.set_running_or_notify_cancel():
            try:
                publish = functools.partial(result.set_result, function())
            except Exception as error:
                publish = functools.partial(result.set_exception, error)
            self._waits = []
            publish()
