"""Follows a job's steps: their rate, their wait for data, and the most memory that one uses."""

import threading
import time
from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddp_notebook._compat import patches
from ddp_notebook._compat.patching import never_compile
from ddp_notebook.engine.runtime import memory_totals
from ddp_notebook.records.usage import Pace

_SAMPLE_SECONDS = 0.25  # between the steps that are measured; the others are only counted
_WINDOW = 40  # samples, over which the rates are taken
_STALE_SECONDS = 5.0
_GPU_SECONDS = 1.0


class _Sample(NamedTuple):
    time: float
    steps: int
    data_seconds: float


class PaceMeter:
    """Hooks on optimizers, backward and DataLoaders. `pace` may be called on any thread.

    torch keeps only the peak of all time, and resetting it would spoil the user's own readings. So
    a step's peak is the most in use as a backward begins and ends and as the step ends, unless the
    step has raised that of all time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._main = device, threading.main_thread().ident
        self.peak: int | None = None
        self._gpu_percent: int | None = None
        self._gpu_reader: threading.Thread | None = None
        self._in_loader = False
        self.begin_job()
        register_optimizer_step_post_hook(self._after_step)
        patches.backward.wrap(self._backward)
        patches.next_batch.wrap(self._next_batch)

    def begin_job(self) -> None:
        self._counts, self._data_seconds = Counter[int](), 0.0  # the former by optimizer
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
        return Pace(steps / seconds, waited, self.peak or 0, self._gpu_percent)

    def _next_batch(self, original: Any, batches: Any) -> Any:
        if self._in_loader or threading.get_ident() != self._main:
            return original(batches)
        self._in_loader, began = True, time.monotonic()
        try:
            return original(batches)
        finally:
            self._in_loader = False
            self._data_seconds += time.monotonic() - began

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._measuring:
            return original(*args, **kwargs)
        self._note_memory()
        result = original(*args, **kwargs)
        self._note_memory()
        return result

    def _note_memory(self) -> None:
        self._record = self._record or memory_totals.most_ever(self._device)
        self._most = max(self._most, memory_totals.in_use(self._device))

    @never_compile
    def _after_step(self, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._counts[id(optimizer)] += 1
        now = time.monotonic()
        if self._measuring:
            self._note_memory()
            record = memory_totals.most_ever(self._device)
            self.peak = record if record > self._record else self._most
            self._samples.append(_Sample(now, max(self._counts.values()), self._data_seconds))
            self._read_gpu_meanwhile()
        early = self._counts[id(optimizer)] < 3 and len(self._samples) < 8  # until memory settles
        self._measuring = early or now - self._samples[-1].time > _SAMPLE_SECONDS
        self._measuring |= len(self._samples) > 1 and self._is_slow()
        if self._measuring:
            self._most, self._record = 0, memory_totals.most_ever(self._device)

    def _is_slow(self) -> bool:
        before, last = self._samples[-2], self._samples[-1]
        return last.time - before.time > _SAMPLE_SECONDS * max(last.steps - before.steps, 1)

    def _read_gpu_meanwhile(self) -> None:
        """Ask NVML on a thread of its own, since it may be slow to answer."""

        def read() -> None:
            while True:
                self._gpu_percent = memory_totals.gpu_percent(self._device)
                time.sleep(_GPU_SECONDS)
                if self._gpu_percent is None or not self.pace():
                    return

        idle = not (self._gpu_reader and self._gpu_reader.is_alive())
        if self._device.type == "cuda" and idle:
            self._gpu_reader = threading.Thread(target=read, name="ddp_notebook-nvml", daemon=True)
            self._gpu_reader.start()
