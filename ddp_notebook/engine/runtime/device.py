"""Access to a rank's device that is safe while the cell's stream may be stuck.

Every call here that can block releases the GIL while it does.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

_POOL_STREAMS = 32  # torch hands out this many streams of one priority, in turn


class Accelerator:
    """The device of one rank, which may also be the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cells_stream: torch.Stream | None = None

    def use(self) -> None:
        """Make the device current. Each thread must do this for itself."""
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function for another thread, which would otherwise open a context on device 0."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(RuntimeError):  # a broken device must not silence the thread
                self.use()
            return function(*args, **kwargs)

        return call

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device.index)

    def note_stream(self) -> torch.Stream:
        """Return the calling thread's stream, and have `is_busy` watch it."""
        stream = torch.accelerator.current_stream(self.device.index)
        if not self.is_capturing():
            self._cells_stream = stream
        return stream

    def record_event(self) -> Any:
        """An event on the calling thread's stream, or None during a graph capture."""
        self.note_stream()
        if self.is_capturing():
            return None
        # Recording blocks while the queue is full, and `torch.Event` would hold the GIL meanwhile.
        module = torch.get_device_module(self.device)
        event = module.Event()
        event.record(module.current_stream(self.device))
        return event

    def is_busy(self) -> bool:
        """Whether the default stream, or the one noted last, has work left. Never blocks."""
        streams = (self._cells_stream, torch.accelerator.current_stream(self.device.index))
        with contextlib.suppress(RuntimeError):  # a lost context runs nothing
            return not all(stream.query() for stream in streams if stream)
        return False

    def error(self) -> str:
        """The error that has ended the device's context for good, such as a device-side assert."""
        try:
            if self.device.type != "cpu":
                torch.accelerator.current_stream(self.device.index).query()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return ""

    def is_capturing(self) -> bool:
        """Whether the calling thread is capturing a graph, during which events are not read."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def bytes_of(storage: Any) -> torch.Tensor:
    """A storage as a tensor. A tensor's `copy_` releases the GIL, and a storage's does not."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def download(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy contiguous device memory as it is now, without waiting for the work queued on it."""
    with idle_stream(source.device):
        target.copy_(source)


def idle_stream(device: torch.device) -> torch.Stream:
    """A stream with no work queued on it."""
    # NCCL and users take streams from the same pool, but mostly those of normal priority.
    streams = (torch.Stream(device, priority=-1) for _ in range(_POOL_STREAMS))
    idle = next((stream for stream in streams if stream.query()), None)
    if idle is None:
        raise RuntimeError(f"Every stream of {device} is busy.")
    return idle
