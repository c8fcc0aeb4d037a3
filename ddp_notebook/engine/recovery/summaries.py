"""Describes this rank's training state, so that the notebook can compare it with the others'."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import c10d, torch_ddp, torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery import hook_states, states
from ddp_notebook.engine.recovery.objects import TrackedObject, TrainingObjects, managed, optimized
from ddp_notebook.engine.recovery.progress import Progress, ProgressTracker, versions
from ddp_notebook.engine.recovery.relations import Relations
from ddp_notebook.logs import observing
from ddp_notebook.records.replicas import ObjectSummary, Replica, StateSummary
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.steps.clock import ModelCounts


@dataclass(eq=False)
class Summarizer:
    """The maker of summaries. What it cannot read is left out, and so is never copied."""

    _variables: Variables
    _objects: TrainingObjects
    _tracker: ProgressTracker

    def trained_models(self) -> dict[str, Replica]:
        """The models that the last job trained, by key. This is taken after every cell."""
        found = {}
        optimizers = self._tracker.clock.stepped()
        for watched in self._tracker.touched():
            with observing(f"a {type(watched.ddp.module).__name__} model's weights"):
                own = set(map(id, torch_nn.parameters_in(watched.ddp)))
                serving = [o for o in optimizers if not own.isdisjoint(map(id, optimized(o)))]
                name = self._variables.name_of(watched) or _description(watched.ddp, "model")
                found[self._objects.key(watched)] = self._replica(watched, name, serving)
        return found

    def summarize(self, also: Collection[str] = ()) -> StateSummary:
        """Every object, with checksums for DDP models, what goes with them, and these keys."""
        everything = self._objects.everything()
        relations = Relations(everything, self._tracker.history.scaled)
        stepped = {id(p) for each in self._tracker.clock.stepped() for p in optimized(each)}
        parts, replicas, names = {}, {}, Counter[str]()
        for key, found in everything.items():
            with observing(found.path or _description(found.value, found.kind)):
                serves = relations.serves(key)
                wanted = found.kind == "model" or bool(serves) or key in also
                part = self._part(key, found, serves, stepped, wanted)
                value = found.value
                optimizer = vars(value).get("optimizer") if found.kind == "scheduler" else value
                outline = int(Checksum(relations.outline(optimizer)))
                names[part.name] += 1  # descriptions repeat, where paths do not
                name = f"{part.name} #{names[part.name]}" if names[part.name] > 1 else part.name
                parts[key] = replace(part, name=name, signature=f"{part.signature} {outline}")
        for key, watched in self._objects.models().items():
            if key in parts:
                part = parts[key]
                serving = [everything[k].value for k, p in parts.items() if key in p.serves]
                with observing(part.name):
                    replicas[key] = self._replica(watched, part.name, serving, part.sums)
        own, dependent = self._variables.public(), self._variables.dependence.names
        integers = {n: v for n, v in own.items() if type(v) is int and n not in dependent}
        return StateSummary(replicas, parts, {n: v for n, v in integers.items() if "rank" not in n})

    def _replica(
        self,
        watched: DDPRecord,
        name: str,
        companions: list[Any],
        sums: dict[str, int] | None = None,
    ) -> Replica:
        parameters = managed(watched)
        now = sums or _sums(parameters)
        progress = self._tracker.progress.get(watched) or Progress(
            ModelCounts(), {}, versions(watched)
        )
        counts, clock = progress.counts, self._tracker.clock
        before = _numbers(progress.before) or now
        schedulers = [c for c in companions if isinstance(c, torch.optim.lr_scheduler.LRScheduler)]
        used = [c for c in companions if isinstance(c, Optimizer) and clock.steps(c)]
        return Replica(
            members=c10d.members(watched.ddp.process_group),
            sums=now,
            sums_before=before,
            name=name,
            steps=counts.steps,
            writes=versions(watched) - progress.versions - progress.undone_writes,
            schedule=sum(vars(each).get("last_epoch", 0) for each in schedulers),
            mid_step=bool(counts.stepping),
            aborted=self._tracker.lost and (counts.steps > 0 or before != now),
            forwards=counts.forwards,
            unsynced_step=progress.unsynced_step,
            rates=tuple(int(Checksum(g.get("lr"))) for each in used for g in each.param_groups),
            lifetime_steps=sum(map(_lifetime_steps, used)),
            frozen=frozenset(key for key, p in parameters.items() if not p.requires_grad),
            changes=watched.changes(),
        )

    def _part(
        self,
        key: str,
        found: TrackedObject,
        serves: frozenset[str],
        stepped: set[int],
        checksums: bool,
    ) -> ObjectSummary:
        value, kind, path = found
        state = states.read(found, replicated_only=True) if checksums else {}
        before = _numbers(self._tracker.baselines.before(key, found))
        signature, own_tensors, steps = type(value).__name__, False, 0
        if isinstance(value, Optimizer):
            own_tensors = None in state.get("state", ())
            steps = self._tracker.clock.steps(value)
        elif isinstance(value, torch.nn.Module):
            steps = int(not stepped.isdisjoint(map(id, torch_nn.parameters_in(value))))
        elif kind == "hook":
            [watched] = map(self._objects.models().__getitem__, serves)
            before = _sums(watched.first_hook_numbers)
            own_tensors = hook_states.has_tensors(value)
        forwards = {model: each.counts.forwards for model, each in self._tracker.progress.items()}
        samples = self._tracker.baselines.samples(found, forwards)
        members = c10d.members(value.process_group) if kind == "model" else ()
        return ObjectSummary(
            key=key,
            kind=kind,
            path=path,
            name=path or _description(value, kind),
            signature=signature,
            members=members,
            serves=serves,
            sums=_sums(state),
            sums_before=before,
            samples={number: _sums(sample) for number, sample in samples.items()},
            steps=steps,
            orphaned=kind == "optimizer" and not serves and value in self._tracker.history.of_ddp,
            own_tensors=own_tensors,
        )


def unreduced_parameters() -> list[str]:
    """The parameters that a half-done backward is waiting for, in any model."""
    return [
        watched.wrapped.reduced[index].name
        for watched in model_records.live()
        for index in torch_ddp.awaited_gradients(watched.ddp) or ()
    ]


def _lifetime_steps(optimizer: Optimizer) -> int:
    """The count that Adam and its like keep for their first parameter."""
    first = next(iter(optimizer.state.values()), None)
    return int(first.get("step", 0)) if isinstance(first, dict) else 0


def _sums(values: Mapping[Any, Any]) -> dict[Any, int]:
    return {name: int(Checksum(each)) for name, each in values.items()}


def _numbers(checksums: Mapping[Any, Checksum]) -> dict[Any, int]:
    return {name: int(each) for name, each in checksums.items()}


def _description(value: Any, kind: str) -> str:
    if kind == "model":
        return f"a {type(torch_nn.uncompiled(value.module)).__name__} model"
    return "its hook's state" if kind == "hook" else f"its {type(value).__name__}"
