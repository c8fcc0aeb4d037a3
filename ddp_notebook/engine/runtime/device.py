"""Access to a rank's device that is safe while the cell's stream may be stuck.

Any call to the driver may block until the stuck collective is aborted. So none here holds the GIL,
and whatever a verdict or an abort needs goes through `ask`, which gives up.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ddp_notebook._compat import cuda_calls
from ddp_notebook.engine.runtime.device_thread import DeviceThread, DriverBlocked
from ddp_notebook.engine.runtime.stream_progress import Mark, StreamProgress

T = TypeVar("T")
ANSWER_SECONDS = 0.5
_POOL_STREAMS = 32  # torch hands out this many streams of one priority, in turn
_PROBE_SECONDS = 0.02  # after which the next stream is tried too
_FREE_STREAM_SECONDS = 3.0


class Accelerator:
    """The device of one rank, which may also be the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.progress = StreamProgress(device)
        self.spare_streams: list[torch.Stream] = []
        self._cells_stream: torch.Stream | None = None
        self._thread: DeviceThread | None = None

    def prepare(self) -> None:
        """Make the device current, and make what could not be made behind a stuck collective."""
        if self.device.type == "cpu":
            return
        torch.accelerator.set_device_index(self.device.index)
        if self._thread is None:
            # NCCL and users take streams from the same pool, but mostly those of normal priority.
            streams = (torch.Stream(self.device, priority=-1) for _ in range(_POOL_STREAMS))
            self.spare_streams = list(streams)
            source = torch.empty(1, device=self.device)
            self._probe = torch.empty(1, device="cpu", pin_memory=True), source
            self._thread = DeviceThread(self.use)

    def use(self) -> None:
        """Make the device current. Each thread must do this for itself."""
        if self.device.type != "cpu":
            cuda_calls.set_device(self.device)

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function for another thread, which would otherwise open a context on device 0."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(RuntimeError):  # a broken device must not silence the thread
                self.use()
            return function(*args, **kwargs)

        return call

    def ask(self, function: Callable[[], T], patience: float = ANSWER_SECONDS) -> T:
        """Call a function that uses the driver. After `patience` seconds, raise `DriverBlocked`."""
        if self._thread is None or patience == math.inf:
            return function()
        return self._thread.call(function, patience)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device.index)

    def release_cache(self) -> None:
        """Give torch's cached memory back, since NCCL allocates outside it. This waits for work."""
        torch.get_device_module(self.device).empty_cache()

    def current_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device.index)

    def note_stream(self) -> torch.Stream:
        """Return the calling thread's stream, and have `is_busy` watch it."""
        stream = self.current_stream()
        if not (stream == self._cells_stream or self.is_capturing()):
            self._cells_stream = stream
        return stream

    def mark(self) -> Mark | None:
        """A mark on the calling thread's stream, or None during a graph capture."""
        stream = self.current_stream()
        if cuda_calls.is_capturing(stream):
            return None
        self._cells_stream = stream
        return self.progress.mark(stream)

    def is_busy(self) -> bool:
        """Whether the default stream, or the one noted last, may have work left. Never blocks."""
        try:
            return not self.ask(self._is_idle)
        except RuntimeError:  # a lost context runs nothing
            return False
        except DriverBlocked:
            return True

    def is_blocked(self, patience: float = ANSWER_SECONDS) -> bool:
        """Whether the driver gives no answer for this many seconds."""
        try:
            with contextlib.suppress(RuntimeError):
                self.ask(self._is_idle, patience)
        except DriverBlocked:
            return True
        return False

    def error(self, patience: float = ANSWER_SECONDS) -> str:
        """The error that has ended the device's context for good, such as a device-side assert."""
        try:
            with contextlib.suppress(DriverBlocked):  # a lost context answers at once
                self.ask(self._is_idle, patience)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return ""

    def is_capturing(self) -> bool:
        """Whether the calling thread is capturing a graph, during which events are not read."""
        return self.device.type == "cuda" and cuda_calls.is_capturing(self.current_stream())

    def free_stream(self) -> torch.Stream:
        """A stream whose copies do not wait for the stuck one. This calls the driver.

        Streams share a few queues in the hardware, so being idle is not enough.
        """
        untried = filter(cuda_calls.stream_is_done, list(self.spare_streams))
        probed, began = list[torch.Stream](), time.monotonic()
        while (seconds := time.monotonic() - began) < _FREE_STREAM_SECONDS:
            if seconds >= len(probed) * _PROBE_SECONDS and (stream := next(untried, None)):
                self.probe(stream)
                probed.append(stream)
            if free := next(filter(cuda_calls.stream_is_done, probed), None):
                self.spare_streams = sorted(self.spare_streams, key=lambda each: each != free)
                return free
            time.sleep(0.0005)
        raise RuntimeError(f"Every stream of {self.device} is busy.")

    def probe(self, stream: torch.Stream) -> None:
        """Queue a small copy to the host on a stream."""
        with stream:
            self._probe[0].copy_(self._probe[1], non_blocking=True)

    def _is_idle(self) -> bool:
        if self.device.type == "cpu":
            return True
        streams = (self.current_stream(), self._cells_stream)
        return all(cuda_calls.stream_is_done(stream) for stream in streams if stream)


def bytes_of(storage: Any) -> torch.Tensor:
    """A storage as a tensor. A tensor's `copy_` releases the GIL, and a storage's does not."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
