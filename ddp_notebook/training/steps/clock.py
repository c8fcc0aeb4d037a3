"""Counts a job's forwards, optimizer steps and iterations. No other module counts them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim import Optimizer

from ddp_notebook.logs import observing
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord, Model
from ddp_notebook.training.steps.iterations import Iteration
from ddp_notebook.training.steps.listener import StepListener

Undo = Callable[[], None]


class UndoLog(Protocol):
    """A log of changes on the CPU, which are undone if a device's queued work is aborted."""

    def covers(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer's steps are queued on the device."""

    def note(self, undo: Undo, trainer: Optimizer | DDPRecord, *, begins_step: bool) -> None:
        """Log a change that goes with the work which is queued from here on."""


def _nothing() -> None:
    return None


class _Undos(list[Undo]):
    """A list that can be referred to weakly."""


@dataclass(eq=False)
class ModelCounts:
    """How far a job has come with one model."""

    forwards: int = 0  # with gradients
    steps: int = 0  # a DDP model's. An optimizer within another makes the same step.
    stepping: frozenset[int] = frozenset()  # the ids of the optimizers that are within a step


@dataclass(eq=False)
class OptimizerCounts:
    """How many steps an optimizer has made in a job, and the counts of its DDP models."""

    models: list[ModelCounts] = field(default_factory=list)
    steps: int = 0
    round: int = 0  # of its last step


class StepClock(StepListener):
    """The counts of one job, for each model, for each optimizer and for the loop as a whole.

    They differ where several models train in turn, as in a GAN. `iterations` is the loop's, and a
    pause lands between two. With a `log`, a rollback undoes the counts with the weights.

    `rounds` rises with the busiest optimizer's steps, whichever that is at the time. Optimizers
    that step in turn share a round.
    """

    def __init__(self, log: UndoLog | None = None) -> None:
        self.models = WeakKeyDictionary[Model, ModelCounts]()
        self.optimizers = WeakKeyDictionary[Optimizer, OptimizerCounts]()
        self.most_steps = 0  # of any one optimizer
        self.rounds = 0
        self._last_in_round: Callable[[], Optimizer | None] = _nothing
        self._log, self._main = log, threading.main_thread().ident
        self._last_undos: Callable[[], _Undos | None] = lambda: None  # while the log has them
        self.restart_iterations()

    def restart_iterations(self) -> None:
        self.iterations, self.iteration = 0, Iteration()

    def of(self, model: Model) -> ModelCounts:
        if (counts := self.models.get(model)) is None:
            counts = self.models[model] = ModelCounts()
        return counts

    def steps(self, optimizer: Optimizer) -> int:
        return counts.steps if (counts := self.optimizers.get(optimizer)) else 0

    def stepped(self) -> list[Optimizer]:
        """The optimizers that have made a whole step."""
        return [optimizer for optimizer, counts in list(self.optimizers.items()) if counts.steps]

    def if_undone(self, undo: Undo) -> None:
        """Have a rollback call this if it undoes the forward or the step that was counted last."""
        if (undos := self._last_undos()) is not None:
            undos.append(undo)

    def on_forward(self, model: Model) -> None:
        if not torch.is_grad_enabled():
            return
        if threading.get_ident() == self._main:
            self.iteration.note_forward(model)
        counts = self.of(model)
        if self._log is not None and isinstance(model, DDPRecord):
            self._log_counts(self._log, model, [counts], begins_step=False)
        counts.forwards += 1

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self.optimizers:
            with observing("an optimizer's step"):
                models = map(self.of, model_records.trained_by(optimizer))
                self.optimizers[optimizer] = OptimizerCounts(list(models))
        self._set_stepping(optimizer, True)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if counts := self._set_stepping(optimizer, False):
            counts.steps += 1
            self.most_steps = max(self.most_steps, counts.steps)
            if counts.round == self.rounds or self._last_in_round() is None:
                self.rounds += 1
            counts.round, self._last_in_round = self.rounds, ref(optimizer)
            for model in counts.models:
                model.steps += not model.stepping

    def ends_iteration(self, optimizer: Optimizer) -> bool:
        """Count an iteration, and return true, if this optimizer's step was its last."""
        ends = threading.get_ident() == self._main and self.iteration.ends_with(optimizer)
        self.iterations += ends
        if ends and self.iteration.has_models:
            self._last_in_round = _nothing
        return ends

    def watch_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap a step's closure, so that a step that fails in its first call has not begun."""
        counts = self.optimizers.get(optimizer)
        is_first = bool(counts and counts.models)

        def call() -> Any:
            nonlocal is_first
            if is_first:
                self._set_stepping(optimizer, False)
            loss = closure()
            if is_first:
                self._set_stepping(optimizer, True)
            is_first = False
            return loss

        return call

    def _set_stepping(self, optimizer: Optimizer, stepping: bool) -> OptimizerCounts | None:
        if (counts := self.optimizers.get(optimizer)) is None:
            return None
        if self._log is not None and self._log.covers(optimizer):
            self._log_counts(self._log, optimizer, [counts, *counts.models], begins_step=stepping)
        own = {id(optimizer)}
        for model in counts.models:
            model.stepping = model.stepping | own if stepping else model.stepping - own
        return counts

    def _log_counts(
        self, log: UndoLog, trainer: Optimizer | DDPRecord, counts: list[Any], *, begins_step: bool
    ) -> None:
        """Log how to put these counts back. Call it before they are changed."""
        before, others = [(each, vars(each).copy()) for each in counts], _Undos()
        self._last_undos = ref(others)

        def undo() -> None:
            for each, values in before:
                vars(each).update(values)
            for other in others:
                other()

        with observing("a step of training"):
            log.note(undo, trainer, begins_step=begins_step)
