"""Tells a loader's pass which of its batches were trained on, so that resuming skips none."""

import threading

import torch

from ddp_notebook.training.data.passes import Pass
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener


class BatchTracker(StepListener):
    """A listener that follows the main thread's passes over our loaders, in one job.

    `training` is the pass whose batch came last before a forward with gradients.
    """

    def __init__(self, clock: StepClock) -> None:
        self._clock, self._main = clock, threading.main_thread().ident
        self._last: Pass | None = None
        self.training: Pass | None = None

    def on_batch(self, record: Pass) -> None:
        if threading.get_ident() == self._main:
            self._last = record

    def on_forward(self, model: Model) -> None:
        if threading.get_ident() == self._main and torch.is_grad_enabled():
            self.training = self._last

    def on_step_end(self) -> None:
        if self.training:
            self._clock.if_undone(self.training.note_step())

    def note_failure(self) -> None:
        """The job has failed, so the batches since its last step were not trained on."""
        if self.training:
            self.training.note_cut_short()
        if self._last and self._last.may_be_trained_on:  # its forward may not have come
            self._last.note_cut_short()
