"""Records what each DDP model was like as a job began to train it, for a repair."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.recovery.baselines import Baselines
from ddp_notebook.engine.recovery.rollback import Rollback
from ddp_notebook.logs import observing
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord, Model, managed
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.hooks import HookHandler
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.relations import Relations
from ddp_notebook.training.state.stateful import ScalerHandler
from ddp_notebook.training.steps.clock import ModelCounts, StepClock
from ddp_notebook.training.steps.listener import StepListener


@dataclass
class Progress:
    """What the job has done to one model."""

    counts: ModelCounts
    before: dict[str, Checksum]
    versions: int
    undone_writes: int = 0
    versions_at_forward: int = 0
    synced: bool = True
    unsynced_step: bool = False
    hook_numbers: dict[Any, Any] | None = None  # as the unfinished step began


def versions(record: DDPRecord) -> int:
    """How often a model's parameters were written in place."""
    return sum(map(torch_nn.write_count, record.parameters))


class OptimizerHistory:
    """What the optimizers were seen to do, in any job. It keeps none of them alive."""

    def __init__(self) -> None:
        self.with_optimizer = WeakSet[DDPRecord]()
        self.of_ddp = WeakSet[Optimizer]()  # those that have stepped a DDP model
        self.scaled = WeakKeyDictionary[Any, WeakSet[Optimizer]]()  # by their gradient scaler
        self.keys: Any = WeakIdKeyDictionary()  # of the first one outside DDP, by a parameter


class ProgressTracker(StepListener):
    """A listener that keeps one job's `Progress` for each DDP model. It comes after the clock.

    There is a `rollback` if collectives run on the device's stream.
    """

    def __init__(
        self,
        clock: StepClock,
        history: OptimizerHistory,
        objects: TrainingObjects,
        rollback: Rollback | None,
    ) -> None:
        self.clock, self.history, self._objects, self._rollback = clock, history, objects, rollback
        self.progress = WeakKeyDictionary[DDPRecord, Progress]()
        self.baselines = Baselines()
        self._served = WeakKeyDictionary[Optimizer, list[Progress]]()

    @property
    def lost(self) -> bool:
        """Whether steps may have used an aborted collective's garbage, and were not undone."""
        return bool(self._rollback and self._rollback.lost)

    def touched(self) -> list[DDPRecord]:
        """The models that this job has trained."""
        return [record for record in model_records.live() if record in self.progress]

    def note_unfinished(self, models: Iterable[DDPRecord]) -> None:
        """Record models that are halfway through a backward, perhaps of an earlier job."""
        for record in models:
            counts = self.clock.of(record)
            counts.forwards = counts.forwards or 1
            self.progress.setdefault(record, Progress(counts, {}, versions(record)))

    def abandon_step(self, models: Iterable[str]) -> bool:
        """Clear what the unfinished step has left in these models.

        Returns whether a hook had to drop tensors that an aborted collective may have filled.
        """
        dropped = False
        for record, ddp in filter(None, map(self._objects.models().get, models)):
            ddp.zero_grad()
            hook, progress = HookHandler.of(ddp), self.progress.get(record)
            if hook and progress and progress.hook_numbers:
                hook.write(progress.hook_numbers)
            if hook and self._rollback:
                dropped |= hook.drop_compression_memory()
        for handler in self._objects.everything().values():
            if isinstance(handler, ScalerHandler):
                torch_nn.reset_scaler(handler.value)
        return dropped

    def _progress(self, record: DDPRecord) -> Progress:
        if (progress := self.progress.get(record)) is None:
            progress = self.progress[record] = Progress(self.clock.of(record), {}, versions(record))
            with observing(f"a {type(record.ddp.module).__name__} model's weights"):
                progress.before = {name: Checksum(p) for name, p in managed(record).items()}
                self._note_companions(record)
        return progress

    def _note_companions(self, record: DDPRecord) -> None:
        everything, model = self._objects.everything(), self._objects.key(record)
        relations, companions = Relations(everything, self.history.scaled), {}
        # Another model that has yet to take its first step would pass for a copy of this one.
        trained, models = set(self.history.with_optimizer), self._objects.models()
        for key, handler in everything.items():
            with observing(handler.name):
                trained.update(models[k][0] for k in relations.trained_by(handler.optimizer))
                if model in relations.serves(key):
                    companions[key] = handler
        self.baselines.begin(record, companions, trained)

    def on_forward(self, model: Model) -> None:
        if not (torch.is_grad_enabled() and isinstance(model, DDPRecord)):
            return
        try:
            progress, ddp = self._progress(model), model.ddp
            progress.synced = ddp.require_backward_grad_sync
            if hook := HookHandler.of(ddp):
                self._note_hook(model, progress, hook)
            self.baselines.note_forward(model, progress.counts.forwards, hook)
            if self._rollback:
                self._note_writes(model, progress)
        except Exception:  # entered only now, since a context costs each step several calls
            with observing("a DDP model's forward"):
                raise

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self._served:
            with observing("an optimizer's step"):
                self._note_optimizer(optimizer)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        for progress in self._served.get(optimizer, ()):
            progress.unsynced_step |= not progress.synced
            if progress.hook_numbers is not None:
                self._set_hook_numbers(progress, None)

    def _note_hook(self, model: DDPRecord, progress: Progress, hook: HookHandler) -> None:
        now = hook.read()
        model.first_hook_numbers = now | model.first_hook_numbers
        if progress.hook_numbers is None or model not in self.history.with_optimizer:
            self._set_hook_numbers(progress, now)
        self.clock.if_undone(lambda: hook.write(now))

    def _set_hook_numbers(self, progress: Progress, numbers: dict[Any, Any] | None) -> None:
        earlier, progress.hook_numbers = progress.hook_numbers, numbers
        self.clock.if_undone(lambda: setattr(progress, "hook_numbers", earlier))

    def _note_writes(self, model: DDPRecord, progress: Progress) -> None:
        earlier = progress.versions_at_forward or progress.versions
        # Without an optimizer, only the versions tell how far a rank has come.
        progress.versions_at_forward = 0 if progress.counts.steps else versions(model)
        self.clock.if_undone(lambda: setattr(progress, "undone_writes", versions(model) - earlier))

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        registry, history = self._objects.registry, self.history
        registry.give_key(optimizer)
        if models := model_records.trained_by(optimizer):
            history.with_optimizer.update(models)
            history.of_ddp.add(optimizer)
        self._served[optimizer] = list(map(self._progress, models))
        for scaler in registry.with_keys():
            if isinstance(scaler, torch.amp.GradScaler) and torch_nn.unscaled(scaler, optimizer):
                history.scaled.setdefault(scaler, WeakSet()).add(optimizer)
