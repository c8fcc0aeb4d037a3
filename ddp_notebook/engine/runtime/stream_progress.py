"""Follows how far a device has come in the work on each of its streams."""

import threading
import time
from collections import deque
from typing import Any, NamedTuple

import torch

from ddp_notebook._compat import cuda_calls


class Mark(NamedTuple):
    """The work that was queued on a stream before a moment, in `time.time_ns`."""

    stream: torch.Stream
    time: int


class StreamProgress:
    """A record of the marks that a device has passed. Only `mark` and `update` call the driver."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ahead: dict[torch.Stream, deque[tuple[int, Any]]] = {}  # times and their events
        self._reached: dict[torch.Stream, int] = {}
        self._spare: list[Any] = []  # events, which torch may destroy with the GIL held
        self._latest = 0
        self._lock = threading.Lock()  # never held during a call to the driver

    def mark(self, stream: torch.Stream) -> Mark:
        """Mark the calling thread's stream, which is given."""
        # Recording blocks while the queue is full, and `torch.Event` would hold the GIL meanwhile.
        module = torch.get_device_module(self._device)
        with self._lock:
            now = self._latest = max(time.time_ns(), self._latest + 1)
            event = self._spare.pop() if self._spare else module.Event()
        event.record(module.current_stream(self._device))
        self._ahead.setdefault(stream, deque()).append((now, event))
        self._advance(stream)
        return Mark(stream, now)

    def update(self) -> None:
        """Ask the device which marks it has passed."""
        for stream in list(self._ahead):
            self._advance(stream)

    def reached(self, stream: Any) -> int:
        """The time of the last mark that a stream is known to have passed."""
        return self._reached.get(stream, 0)

    def has_passed(self, mark: Mark) -> bool:
        return mark.time <= self.reached(mark.stream)

    def _advance(self, stream: torch.Stream) -> None:
        ahead = self._ahead[stream]
        while True:
            with self._lock:
                first = ahead[0] if ahead else None
            if first is None or not cuda_calls.event_is_done(first[1]):
                return
            with self._lock:
                if ahead and ahead[0] is first:  # or another thread has seen it too
                    self._reached[stream] = max(first[0], self.reached(stream))
                    self._spare.append(ahead.popleft()[1])
