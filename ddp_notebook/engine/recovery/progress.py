"""Tracks what a job does to each DDP model: its forwards, and its optimizers' steps."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddp_notebook._compat import torch_nn
from ddp_notebook._compat.patching import attributes_kept, never_compile
from ddp_notebook.engine.recovery import hook_states
from ddp_notebook.engine.recovery.baselines import Baselines
from ddp_notebook.engine.recovery.objects import TrainingObjects, managed, optimized
from ddp_notebook.engine.recovery.relations import Relations
from ddp_notebook.engine.recovery.rollback import Rollback
from ddp_notebook.logs import observing
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state.checksums import Checksum


@dataclass
class Progress:
    """What the job has done to one model."""

    before: dict[str, Checksum]
    versions: int
    undone_writes: int = 0
    forwards: int = 0
    versions_at_forward: int = 0
    steps: int = 0
    stepping: set[int] = field(default_factory=set)
    synced: bool = True
    unsynced_step: bool = False
    hook_numbers: dict[Any, Any] | None = None  # as the unfinished step began


def versions(watched: DDPRecord) -> int:
    """How often a model's parameters were written in place."""
    return sum(map(torch_nn.write_count, watched.parameters))


class ProgressTracker:
    """Hooks on DDP's forward and on optimizers. `guard` stops a step after an abort.

    There is a `rollback` if collectives run on the device's stream. It is told how to undo each
    forward and each step.
    """

    def __init__(
        self, objects: TrainingObjects, guard: Callable[[], None], rollback: Rollback | None
    ) -> None:
        self._objects, self._guard, self._rollback = objects, guard, rollback
        self._with_optimizer: WeakSet[DDPRecord] = WeakSet()
        self.of_ddp: WeakSet[Optimizer] = WeakSet()  # seen to step a DDP model
        # The optimizers that each gradient scaler was seen to step.
        self.scaled = WeakKeyDictionary[Any, WeakSet[Optimizer]]()
        self.begin_job()
        model_records.before_forward.append(self._before_forward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def name_objects_after(self, job: int) -> None:
        self._objects.registry.begin_job(job)

    def begin_job(self) -> None:
        self.progress: WeakKeyDictionary[DDPRecord, Progress] = WeakKeyDictionary()
        self.steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self.baselines = Baselines()
        self._served: WeakKeyDictionary[Optimizer, list[Progress]] = WeakKeyDictionary()

    @contextlib.contextmanager
    def job_kept(self) -> Iterator[None]:
        """Other jobs may run within the block, and then this one goes on."""
        own = attributes_kept(self, "progress", "steps", "baselines", "_served")
        with own, self._objects.registry.job_kept():
            self.begin_job()
            yield

    @property
    def lost(self) -> bool:
        """Whether steps may have used an aborted collective's garbage, and were not undone."""
        return bool(self._rollback and self._rollback.lost)

    def touched(self) -> list[DDPRecord]:
        """The models that this job has trained."""
        return [watched for watched in model_records.live() if watched in self.progress]

    def note_unfinished(self, models: Iterable[DDPRecord]) -> None:
        """Record models that are halfway through a backward, perhaps of an earlier job."""
        for watched in models:
            self.progress.setdefault(watched, Progress({}, versions(watched), forwards=1))

    def abandon_step(self, models: Iterable[str]) -> bool:
        """Clear what the unfinished step has left in these models.

        Returns whether a hook had to drop tensors that an aborted collective may have filled.
        """
        dropped = False
        for watched in filter(None, map(self._objects.models().get, models)):
            watched.ddp.zero_grad()
            state, progress = hook_states.state_of(watched.ddp), self.progress.get(watched)
            if progress and progress.hook_numbers:
                hook_states.set_numbers(state, progress.hook_numbers)
            dropped |= bool(self._rollback) and hook_states.drop_compression_memory(state)
        for found in self._objects.everything().values():
            if found.kind == "scaler":
                torch_nn.reset_scaler(found.value)
        return dropped

    def _progress(self, watched: DDPRecord) -> Progress:
        if watched not in self.progress:
            progress = self.progress[watched] = Progress({}, versions(watched))
            with observing(f"a {type(watched.ddp.module).__name__} model's weights"):
                progress.before = {name: Checksum(p) for name, p in managed(watched).items()}
                self._note_companions(watched)
        return self.progress[watched]

    def _note_companions(self, watched: DDPRecord) -> None:
        everything, model = self._objects.everything(), self._objects.key(watched)
        relations, companions = Relations(everything, self.scaled), {}
        for key, found in everything.items():
            with observing(found.path):
                if model in relations.serves(key):
                    companions[key] = found
        self.baselines.begin(watched, companions, self._with_optimizer)

    def _before_forward(self, watched: DDPRecord) -> None:
        if not torch.is_grad_enabled():
            return
        with observing("a DDP model's forward"):
            progress = self._progress(watched)
            progress.forwards += 1
            progress.synced = watched.ddp.require_backward_grad_sync
            if (state := hook_states.state_of(watched.ddp)) is not None:
                self._note_hook(watched, progress, state)
            self.baselines.note_forward(watched, progress.forwards, state)
            if self._rollback:
                self._log_forward(self._rollback, watched, progress)

    def _note_hook(self, watched: DDPRecord, progress: Progress, state: Any) -> None:
        now, earlier = hook_states.numbers(state), progress.hook_numbers
        watched.first_hook_numbers = now | watched.first_hook_numbers
        if earlier is None or watched not in self._with_optimizer:
            progress.hook_numbers = now

        def undo() -> None:
            hook_states.set_numbers(state, now)
            progress.hook_numbers = earlier

        if self._rollback:
            self._rollback.note(undo)

    def _log_forward(self, rollback: Rollback, watched: DDPRecord, progress: Progress) -> None:
        earlier = progress.versions_at_forward or progress.versions
        # Without an optimizer, only the versions tell how far a rank has come.
        progress.versions_at_forward = 0 if progress.steps else versions(watched)

        def undo() -> None:
            progress.forwards -= 1
            progress.undone_writes = versions(watched) - earlier

        rollback.note(undo, watched)

    def _log_step(self, optimizer: Optimizer, *, begins: bool) -> None:
        """Tell the rollback how to undo a change of the counts. Call it before they are changed."""
        if self._rollback is None or not self._rollback.covers(optimizer):
            return
        served, count = self._served.get(optimizer, ()), self.steps.get(optimizer, 0)
        before = [(each, each.steps, set(each.stepping), each.hook_numbers) for each in served]

        def undo() -> None:
            self.steps[optimizer] = count
            for progress, *values in before:
                progress.steps, progress.stepping, progress.hook_numbers = values  # type: ignore[assignment]

        with observing("an optimizer's step"):
            self._rollback.note(undo, optimizer, begins_step=begins)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        registry = self._objects.registry
        registry.give_key(optimizer)
        own = set(map(id, optimized(optimizer)))
        models = [
            w for w in model_records.live() if not own.isdisjoint(map(id, managed(w).values()))
        ]
        self._with_optimizer.update(models)
        if models:
            self.of_ddp.add(optimizer)
        self._served[optimizer] = [self._progress(watched) for watched in models]
        for scaler in registry.with_keys():
            if isinstance(scaler, torch.amp.GradScaler) and torch_nn.unscaled(scaler, optimizer):
                self.scaled.setdefault(scaler, WeakSet()).add(optimizer)

    @never_compile
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._guard()
        served = None
        with observing("an optimizer's step"):
            if optimizer not in self._served:
                self._note_optimizer(optimizer)
            served = self._served[optimizer]
        if served is None:
            return None
        self._log_step(optimizer, begins=True)
        for progress in served:
            progress.stepping.add(id(optimizer))
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watch_closure(optimizer, kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._watch_closure(optimizer, args[1])), kwargs
        return None

    def _watch_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Wrap a closure, so that a step that fails in its first call counts as not begun."""
        served = list(self._served[optimizer])

        def call() -> Any:
            if served:
                self._log_step(optimizer, begins=False)
            for progress in served:
                progress.stepping.discard(id(optimizer))
            loss = closure()
            if served:
                self._log_step(optimizer, begins=True)
            while served:
                served.pop().stepping.add(id(optimizer))
            return loss

        return call

    @never_compile
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        with observing("an optimizer's step"):
            if optimizer not in self._served:
                return
            self._log_step(optimizer, begins=False)
            self.steps[optimizer] = self.steps.get(optimizer, 0) + 1
            for progress in self._served[optimizer]:
                progress.stepping.discard(id(optimizer))
                progress.unsynced_step |= not progress.synced
                progress.steps += not progress.stepping  # an optimizer in another is the same step
                progress.hook_numbers = None
