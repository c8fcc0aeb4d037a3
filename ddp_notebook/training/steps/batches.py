"""Tells a loader's pass which of its batches were trained on, so that resuming skips none."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ddp_notebook.records.replicas import Marks
from ddp_notebook.training.data.passes import Pass
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener


class BatchTracker(StepListener):
    """A listener that follows the main thread's passes over our loaders, in one job.

    `training` is the pass whose batch came last before a forward with gradients. `marks` has
    how many batches each pass had given before the job, or at its last two steps that read it.
    """

    def __init__(self, clock: StepClock) -> None:
        self._clock, self._main = clock, threading.main_thread().ident
        self._last: Pass | None = None
        self.training: Pass | None = None
        self.steps, self.marks = 0, WeakKeyDictionary[Pass, Marks]()
        self._read: dict[Pass, Marks] = {}  # since the last step, with the marks until then
        self.fed: tuple[Pass, ...] = ()  # those that the last backward came after

    def on_batch(self, record: Pass) -> None:
        if threading.get_ident() == self._main:
            self._last = record
            if record not in self._read:
                # A loop that takes no step must not collect its passes.
                self._read = {r: marks for r, marks in self._read.items() if r.iterator()}
                self._read[record] = self.marks.setdefault(record, ((0, record.batches),))

    def on_forward(self, model: Model) -> None:
        if threading.get_ident() == self._main and torch.is_grad_enabled():
            self.training = self._last

    def around_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.fed = tuple(self._read) or self.fed
        return backward(*args, **kwargs)

    def on_step_end(self) -> None:
        if self.training:
            self._clock.if_undone(self.training.note_step())
        read, steps, self._read = self._read, self.steps, {}
        self.steps += 1
        for record, marks in read.items():
            self.marks[record] = marks[-1], (self.steps, record.batches)

        def undo() -> None:
            self.steps = steps
            self.marks.update(read)

        self._clock.if_undone(undo)

    def note_failure(self) -> None:
        """The job has failed, so the batches since its last step were not trained on."""
        if self.training:
            self.training.note_cut_short()
        if self._last and self._last.may_be_trained_on:  # its forward may not have come
            self._last.note_cut_short()
