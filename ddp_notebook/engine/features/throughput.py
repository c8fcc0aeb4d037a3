"""Follows a job's steps: their rate, their wait for data, and the most memory that one uses."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ddp_notebook.engine.runtime import memory_totals
from ddp_notebook.records.usage import Pace
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener

_SAMPLE_SECONDS = 0.25  # between the steps that are measured; the others are only counted
_WINDOW = 40  # samples, over which the rates are taken
_STALE_SECONDS = 5.0
_GPU_SECONDS = 1.0


class _Sample(NamedTuple):
    time: float
    steps: int
    data_seconds: float


class DeviceLoad:
    """How hard training has last used a device: a step's peak of memory, and the GPU's percent."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peak: int | None = None
        self.gpu_percent: int | None = None
        self._reader: threading.Thread | None = None

    def read_gpu_while(self, is_training: Callable[[], object]) -> None:
        """Ask NVML on a thread of its own, since it may be slow to answer."""
        self._is_training = weakref.WeakMethod(is_training)  # its job's records must not live on
        if self.device.type == "cuda" and not (self._reader and self._reader.is_alive()):
            self._reader = threading.Thread(
                target=self._read, name="ddp_notebook-nvml", daemon=True
            )
            self._reader.start()

    def _read(self) -> None:
        while True:
            self.gpu_percent = memory_totals.gpu_percent(self.device)
            time.sleep(_GPU_SECONDS)
            if self.gpu_percent is None or not self._still_trains():
                return

    def _still_trains(self) -> bool:
        return bool((ask := self._is_training()) and ask())


class ThroughputMeter(StepListener):
    """A listener that samples one job's steps. `pace` may be called on any thread.

    torch keeps only the peak of all time, and resetting it would spoil the user's own readings. So
    a step's peak is the most in use as a backward begins and ends and as the step ends, unless the
    step has raised that of all time.
    """

    def __init__(self, clock: StepClock, load: DeviceLoad) -> None:
        self._clock, self._load, self._device = clock, load, load.device
        self._main, self._in_loader, self._data_seconds = threading.main_thread().ident, False, 0.0
        self._samples: deque[_Sample] = deque(maxlen=_WINDOW)
        self._measuring, self._most, self._record = True, 0, 0

    def pace(self) -> Pace | None:
        """None unless steps are being made."""
        if len(samples := list(self._samples)) < 2:
            return None
        first, last = samples[0], samples[-1]
        seconds, steps = last.time - first.time, last.steps - first.steps
        if time.monotonic() - last.time > max(_STALE_SECONDS, 3 * seconds / max(steps, 1)):
            return None
        waited = (last.data_seconds - first.data_seconds) / seconds
        return Pace(steps / seconds, waited, self._load.peak or 0, self._load.gpu_percent)

    def restart(self) -> None:
        """Forget the samples, so that the time of a pause does not count as training."""
        self._measuring = True
        self._samples.clear()

    def around_data(self, fetch: Any, iterator: Any) -> Any:
        if self._in_loader or threading.get_ident() != self._main:
            return fetch(iterator)
        self._in_loader, began = True, time.monotonic()
        try:
            return fetch(iterator)
        finally:
            self._in_loader = False
            self._data_seconds += time.monotonic() - began

    def around_backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._measuring:
            return backward(*args, **kwargs)
        self._note_memory()
        result = backward(*args, **kwargs)
        self._note_memory()
        return result

    def _note_memory(self) -> None:
        self._record = self._record or memory_totals.most_ever(self._device)
        self._most = max(self._most, memory_totals.in_use(self._device))

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        now = time.monotonic()
        if self._measuring:
            self._note_memory()
            record = memory_totals.most_ever(self._device)
            self._load.peak = record if record > self._record else self._most
            self._samples.append(_Sample(now, self._clock.rounds, self._data_seconds))
            self._load.read_gpu_while(self.pace)
        early = len(self._samples) < 8 and self._clock.steps(optimizer) < 3  # until memory settles
        self._measuring = early or now - self._samples[-1].time > _SAMPLE_SECONDS
        self._measuring |= len(self._samples) > 1 and self._is_slow()
        if self._measuring:
            self._most, self._record = 0, memory_totals.most_ever(self._device)

    def _is_slow(self) -> bool:
        before, last = self._samples[-2], self._samples[-1]
        return last.time - before.time > _SAMPLE_SECONDS * max(last.steps - before.steps, 1)
