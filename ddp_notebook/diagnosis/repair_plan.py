"""Decides how to repair what goes with a model: optimizers, schedulers, EMAs and so on."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook.diagnosis.matching import Counterparts, differing
from ddp_notebook.records.replicas import Copy, ObjectSummary
from ddp_notebook.views.words import listed, ranks_text

Ranks = Collection[int]
COPIES = ("model", "module", "tensors")  # the kinds that may be a copy of a model's weights
TRACK_ADVICE = (
    "To have such state repaired with the model, declare it with ddp_notebook.track. Add "
    "per_rank=True for what differs on purpose."
)


@dataclass
class Repair:
    """The plan for one object: what to copy to each rank, and notes on what is left unequal."""

    copies: dict[int, Copy] = field(default_factory=dict)
    left: list[int] = field(default_factory=list)  # the ranks where it still differs
    notes: list[str] = field(default_factory=list)


def belonging_to(model: Counterparts, groups: Iterable[Counterparts]) -> list[Counterparts]:
    """The objects that go with this model on some rank."""
    return [
        group
        for group in groups
        if any(rank in model and model[rank].key in part.serves for rank, part in group.items())
        # A module with an optimizer of its own is another model, and no copy.
        and not any(p.kind in COPIES and p.steps and not p.tracked for p in group.values())
        and not any(part.per_rank for part in group.values())
    ]


def repair(
    group: Counterparts, ranks: Ranks, source: int, lagging: Ranks, early: Ranks, tied: Ranks = ()
) -> Repair:
    """Plan the repair of one object after a fault. `lagging` ranks get the source's weights too.

    The `early` ones left the cell before the source did. Where the fault cannot be shown to be the
    cause of a difference, an untracked object is named and left alone. So is a tracked one on a
    `tied` rank, which may be ahead of the source.
    """
    done, absent = Repair(), []
    theirs = group.get(source)
    if theirs is None:
        return done
    for rank in sorted(set(ranks) - {source}):
        behind = rank in early and source not in early
        if (own := group.get(rank)) is None:
            if rank in lagging and theirs.steps:
                absent.append(rank)
            continue
        if theirs.kind == "tensors" and not (behind or rank in lagging):
            continue
        unequal = _unexpected_differences(theirs, own)
        if unequal and theirs.tracked and rank in tied:
            done.notes.append(
                f"Not repaired: {theirs.name} differs between {ranks_text([source, rank])}, which "
                "failed within the same step. Print it to see which is ahead, and then run "
                f"%ddp sync --from {source} or %ddp sync --from {rank}."
            )
            continue
        fields = _repairable(theirs, own, unequal, lagging=rank in lagging, early=behind)
        if fields:
            done.copies[rank] = Copy(theirs.key, own.key, frozenset(fields), replicated_only=True)
        if len(fields) < len(unequal) and not _differed_already(theirs, own):
            done.left.append(rank)
    if absent:
        done.notes.append(
            f"Not repaired: {theirs.name} has taken steps on rank {source}, and does not exist on "
            f"{ranks_text(absent)}. To send it there: {sync_line([theirs], source)}"
        )
    if theirs.own_tensors and theirs.kind == "hook":
        done.notes.append(
            f"Left as they are: the tensors in {theirs.name}, which are each rank's own. They may "
            "include a part of the unfinished step."
        )
    elif theirs.own_tensors and lagging:
        done.notes.append(
            f"Not repaired: {theirs.name} also trains parameters that DDP does not share. On "
            f"{ranks_text(lagging)} those have missed the step."
        )
    return done


def not_repaired(parts: Sequence[ObjectSummary], ranks: Ranks, source: int) -> str:
    """The note that these objects differ after a fault, with the line that makes them equal."""
    advice = f"\n{TRACK_ADVICE}" if any(part.guessed for part in parts) else ""
    return (
        f"Not repaired: {listed(part.name for part in parts)} on {ranks_text(ranks)} may be a step "
        f"behind rank {source}. Leave out what differs on purpose, and run:\n"
        f"    {sync_line(parts, source)}{advice}"
    )


def uneven_steps(companions: Iterable[Counterparts], steps: Mapping[int, int]) -> str | None:
    """A warning, if equal weights hide optimizers that took different numbers of steps."""
    source = max(sorted(steps), key=steps.__getitem__)
    unequal = [
        group[source]
        for group in companions
        if source in group
        and any(_unexpected_differences(group[source], own) for own in group.values())
    ]
    if not unequal:
        return None
    counts = ", ".join(f"{count} on rank {rank}" for rank, count in sorted(steps.items()))
    return (
        f"The ranks differ in {listed(part.name for part in unequal)}, since they took different "
        f"numbers of steps: {counts}. join() makes only the weights equal, so they would differ "
        f"again after the next step. To make the rest equal: {sync_line(unequal, source)}"
    )


def uneven_orphans(groups: Sequence[Counterparts]) -> str | None:
    """A warning, if optimizers whose DDP wrapper was deleted took different numbers of steps."""
    orphans = (group for group in groups if any(part.orphaned for part in group.values()))
    uneven = [group for group in orphans if len({part.steps for part in group.values()}) > 1]
    if not uneven:
        return None
    source = max(sorted(uneven[0]), key=lambda rank: uneven[0][rank].steps)
    counts = ", ".join(f"{part.steps} on rank {rank}" for rank, part in sorted(uneven[0].items()))
    stepped = [g[source] for g in groups if source in g and g[source].kind == "module"]
    parts = [p for p in stepped if p.steps] + [g[source] for g in uneven if source in g]
    return (
        f"Not repaired: the ranks took different numbers of steps ({counts}), and the DDP wrapper "
        "has since been deleted, as Lightning does on an error. To make them equal, run:\n"
        f"    {sync_line(parts, source)}"
    )


def uneven_shards(group: Counterparts) -> str | None:
    """A warning, if a fault has left a sharded optimizer's parts at different steps."""
    first = group[min(group)]
    if first.kind != "sharded" or len({part.steps for part in group.values()}) < 2:
        return None
    counts = ", ".join(f"{part.steps} on rank {rank}" for rank, part in sorted(group.items()))
    return (
        f"Not repaired: {first.name} is sharded, and its shards took different numbers of steps in "
        f"this cell: {counts}. Load a checkpoint if that matters."
    )


def sync_line(parts: Collection[ObjectSummary], source: int) -> str:
    """The command that makes these objects what they are on `source`."""
    needs_names = any(part.guessed for part in parts)
    return sync_command([part.path for part in parts if part.path] if needs_names else [], source)


def sync_command(paths: Iterable[str], source: int) -> str:
    return " ".join(["%ddp sync", *dict.fromkeys(map(_argument, paths)), f"--from {source}"])


def shared_fields(theirs: ObjectSummary, own: ObjectSummary) -> list[Any]:
    """The fields that are not known to have differed, at first or at the last common forward."""
    moments = [(theirs.sums_before, own.sums_before)]
    if common := theirs.samples.keys() & own.samples.keys():
        moments.append((theirs.samples[max(common)], own.samples[max(common)]))
    unequal = {name for a, b in moments for name in a.keys() & b.keys() if a[name] != b[name]}
    return [name for name in theirs.sums if name not in unequal]


def _argument(path: str) -> str:
    """The path in quotes, or its variable if the command line would split or expand the path."""
    if re.search(r'[\s,"\\${]', path):
        return path.partition("[")[0]
    return f'"{path}"' if "'" in path else path


def _unexpected_differences(theirs: ObjectSummary, own: ObjectSummary) -> list[Any]:
    unequal = differing(theirs.sums, own.sums)
    if theirs.tracked:
        return unequal
    if theirs.kind == "hook":
        return [name for name in shared_fields(theirs, own) if name in unequal]
    if theirs.kind in COPIES and not (_changed(theirs) or _changed(own)):
        return []
    return unequal


def _repairable(
    theirs: ObjectSummary, own: ObjectSummary, unequal: list[Any], *, lagging: bool, early: bool
) -> list[Any]:
    if theirs.tracked:
        return unequal
    if theirs.kind in ("hook", "scaler") or (lagging and theirs.kind in ("optimizer", "scheduler")):
        return unequal
    if theirs.kind == "tensors" or not (lagging or early):
        return []
    if theirs.kind in COPIES:
        equal_before = bool(theirs.sums_before) and theirs.sums_before == own.sums_before
        # A copy that each rank updates in its own way has parted before the last common forward.
        last = max(theirs.samples.keys() & own.samples.keys(), default=None)
        equal_lately = last is not None and theirs.samples[last] == own.samples[last]
        return unequal if equal_before and equal_lately and _changed(theirs) else []
    equal = dict(own.sums_before.items() & theirs.sums_before.items())
    return [name for name in unequal if name in equal]


def _differed_already(theirs: ObjectSummary, own: ObjectSummary) -> bool:
    """Whether the ranks have taken as many steps with an object, and changed nothing else in it."""
    return theirs.steps == own.steps and all(
        part.sums_before and part.sums_before.items() <= part.sums.items() for part in (theirs, own)
    )


def _changed(part: ObjectSummary) -> bool:
    return part.sums != part.sums_before
