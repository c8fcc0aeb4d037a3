"""Matches each rank's training objects with their counterparts on the other ranks."""

from collections.abc import Mapping
from typing import Any

from ddp_notebook.records.replicas import ObjectSummary

Counterparts = dict[int, ObjectSummary]  # one object, on each rank that has it


def match(parts: Mapping[int, Mapping[str, ObjectSummary]]) -> list[Counterparts]:
    """Group the ranks' objects, DDP models first.

    Counterparts are alike, belong to the same models, and were made at the same point of the same
    cell. Failing the last, they are under the same path. A path comes second because a loop's
    variable may be at another object on each rank. Tracked objects go by their paths alone if
    all ranks have the same ones, since the order of the calls of `track` may differ.
    """
    tracked = {frozenset(p.path for p in own.values() if p.tracked) for own in parts.values()}
    groups: list[Counterparts] = []
    models: dict[tuple[int, str], int] = {}  # the position of each model's group

    def likeness(rank: int, part: ObjectSummary) -> tuple[object, ...]:
        owned = part.kind in ("optimizer", "scheduler", "hook")
        owners = frozenset(models.get((rank, key)) for key in part.serves if owned)
        return part.kind, part.signature, part.members, owners

    def place(rank: int, unplaced: list[ObjectSummary]) -> None:
        for field in ("key", "path"):
            free = {
                (likeness(other, part), getattr(part, field)): position
                for position, group in enumerate(groups)
                if rank not in group
                for other, part in group.items()
                if getattr(part, field) or part.kind == "hook"  # a model has only one
                if not (field == "key" and part.tracked and part.path and len(tracked) == 1)
            }
            for part in list(unplaced):
                position = free.get((likeness(rank, part), getattr(part, field)))
                if position is not None and rank not in groups[position]:
                    groups[position][rank] = part
                    unplaced.remove(part)
        groups.extend({rank: part} for part in unplaced)

    for rank, own in sorted(parts.items()):
        place(rank, [part for part in own.values() if part.kind == "model"])
    models.update({(r, p.key): i for i, group in enumerate(groups) for r, p in group.items()})
    for rank, own in sorted(parts.items()):
        place(rank, [part for part in own.values() if part.kind != "model"])
    return groups


def differing(first: Mapping[Any, int], second: Mapping[Any, int]) -> list[Any]:
    """The fields whose checksums are not the same in both."""
    return [field for field in {**first, **second} if first.get(field) != second.get(field)]
