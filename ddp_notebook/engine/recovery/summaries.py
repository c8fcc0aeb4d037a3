"""Describes this rank's training state, so that the notebook can compare it with the others'."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import c10d, torch_ddp, torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery.progress import Progress, ProgressTracker, versions
from ddp_notebook.logs import observing
from ddp_notebook.records.replicas import ObjectSummary, Replica, StateSummary
from ddp_notebook.training.model_records import DDPRecord, managed, optimized
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.training.state.hooks import HookHandler
from ddp_notebook.training.state.modules import ModuleHandler, live_models
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.optimizers import OptimizerHandler
from ddp_notebook.training.state.relations import Relations
from ddp_notebook.training.steps.clock import ModelCounts


@dataclass(eq=False)
class Summarizer:
    """The maker of summaries. What it cannot read is left out, and so is never copied."""

    _variables: Variables
    _objects: TrainingObjects
    _tracker: ProgressTracker

    def trained_models(self) -> dict[str, Replica]:
        """The models that the last job trained, by key. This is taken after every cell."""
        replicas, optimizers = {}, self._tracker.clock.stepped()
        for record, ddp in live_models().items():
            if record not in self._tracker.progress:
                continue
            with observing(f"a {type(ddp.module).__name__} model's weights"):
                own = set(map(id, torch_nn.parameters_in(ddp)))
                serving = [o for o in optimizers if not own.isdisjoint(map(id, optimized(o)))]
                name = self._variables.name_of(record) or ModuleHandler(ddp).description
                replicas[self._objects.key(record)] = self._replica(record, name, serving)
        return replicas

    def summarize(self, also: Collection[str] = ()) -> StateSummary:
        """Every object, with checksums for DDP models, what goes with them, and these keys."""
        everything = self._objects.everything()
        relations = Relations(everything, self._tracker.history.scaled)
        stepped = {id(p) for each in self._tracker.clock.stepped() for p in optimized(each)}
        parts, replicas, names = {}, {}, Counter[str]()
        for key, handler in everything.items():
            with observing(handler.name or handler.description):
                part = self._part(key, handler, relations.serves(key), stepped, key in also)
                outline = int(Checksum(relations.outline(handler)))
                names[part.name] += 1  # descriptions repeat, where paths do not
                name = f"{part.name} #{names[part.name]}" if names[part.name] > 1 else part.name
                parts[key] = replace(part, name=name, signature=f"{part.signature} {outline}")
        for key, (record, _) in self._objects.models().items():
            if key in parts:
                part = parts[key]
                readable = map(everything.__getitem__, parts)
                serving = [h.value for h in readable if key in relations.trained_by(h.optimizer)]
                with observing(part.name):
                    replicas[key] = self._replica(record, part.name, serving, part.sums)
        return StateSummary(replicas, parts)

    def _replica(
        self,
        record: DDPRecord,
        name: str,
        companions: list[Any],
        sums: dict[str, int] | None = None,
    ) -> Replica:
        parameters = managed(record)
        now = sums or _sums(parameters)
        progress = self._tracker.progress.get(record) or Progress(
            ModelCounts(), {}, versions(record)
        )
        counts, clock = progress.counts, self._tracker.clock
        before = _numbers(progress.before) or now
        schedulers = [c for c in companions if isinstance(c, torch.optim.lr_scheduler.LRScheduler)]
        used = [c for c in companions if isinstance(c, Optimizer) and clock.steps(c)]
        return Replica(
            members=c10d.members(record.ddp.process_group),
            sums=now,
            sums_before=before,
            name=name,
            steps=counts.steps,
            writes=versions(record) - progress.versions - progress.undone_writes,
            schedule=sum(vars(each).get("last_epoch", 0) for each in schedulers),
            mid_step=bool(counts.stepping),
            aborted=self._tracker.lost and (counts.steps > 0 or before != now),
            forwards=counts.forwards,
            unsynced_step=progress.unsynced_step,
            rates=tuple(int(Checksum(g.get("lr"))) for each in used for g in each.param_groups),
            lifetime_steps=sum(map(_lifetime_steps, used)),
            frozen=frozenset(key for key, p in parameters.items() if not p.requires_grad),
            changes=record.changes(),
        )

    def _part(
        self,
        key: str,
        handler: StateHandler,
        serves: frozenset[str],
        stepped: set[int],
        asked: bool,
    ) -> ObjectSummary:
        value, kind, tracker = handler.value, handler.kind, self._tracker
        is_model = isinstance(handler, ModuleHandler) and handler.is_ddp
        compared = (asked or is_model or serves or handler.tracked) and not handler.per_rank
        state = handler.read(shared_only=True) if compared else {}
        before, steps, orphaned = _numbers(tracker.baselines.before(handler)), 0, False
        if isinstance(handler, OptimizerHandler):
            steps = tracker.clock.steps(value)
            orphaned = kind != "sharded" and not serves and value in tracker.history.of_ddp
        elif isinstance(handler, ModuleHandler):
            steps = int(not stepped.isdisjoint(map(id, torch_nn.parameters_in(value))))
        elif isinstance(handler, HookHandler):
            [(record, _)] = map(self._objects.models().__getitem__, serves)
            before = _sums(record.first_hook_numbers)
        sums = _sums(state)
        if not before and tracker.baselines.is_unchanged(handler):
            before = sums
        forwards = {model: each.counts.forwards for model, each in tracker.progress.items()}
        samples = tracker.baselines.samples(handler, forwards)
        return ObjectSummary(
            key=key,
            kind=kind,
            path=handler.name,
            name=handler.name or handler.description,
            signature=type(value).__name__,
            members=c10d.members(value.process_group) if is_model else (),
            serves=serves,
            sums=sums,
            sums_before=before,
            samples={number: _sums(sample) for number, sample in samples.items()},
            steps=steps,
            orphaned=orphaned,
            own_tensors=handler.has_own_tensors(state),
            tracked=handler.tracked,
            per_rank=handler.per_rank,
        )


def unreduced_parameters() -> list[str]:
    """The parameters that a half-done backward is waiting for, in any model."""
    return [
        record.wrapped.reduced[index].name
        for record, ddp in live_models().items()
        for index in torch_ddp.awaited_gradients(ddp) or ()
    ]


def backward_error() -> str:
    """The class of the error, if any, that has left some model's backward half done."""
    halfway = (r for r, ddp in live_models().items() if torch_ddp.awaited_gradients(ddp))
    return max((record.backward_error for record in halfway), default="")


def _lifetime_steps(optimizer: Optimizer) -> int:
    """The count that Adam and its like keep for their first parameter."""
    first = next(iter(optimizer.state.values()), None)
    return int(first.get("step", 0)) if isinstance(first, dict) else 0


def _sums(values: Mapping[Any, Any]) -> dict[Any, int]:
    return {name: int(Checksum(each)) for name, each in values.items()}


def _numbers(checksums: Mapping[Any, Checksum]) -> dict[Any, int]:
    return {name: int(each) for name, each in checksums.items()}
