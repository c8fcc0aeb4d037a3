"""Decides where a loader's iterator goes on after a fault, so that the ranks read in step."""

from collections.abc import Mapping

from ddp_notebook.records.replicas import HeldIterator

Held = Mapping[int, Mapping[str, HeldIterator]]  # by rank, then by key


def plan(held: Held, *, rewind: bool) -> tuple[dict[str, int], list[str]]:
    """By key, how many batches each iterator is to have given, and notes on those that cannot.

    With `rewind` that is the count at the last whole step, and otherwise the furthest. An iterator
    that already differed at the last step that all ranks made is each rank's own, and stays.
    """
    targets, notes = {}, []
    for key in dict.fromkeys(key for own in held.values() for key in own):
        each = [own[key] for own in held.values() if key in own]
        if len(each) < len(held):
            names = {other.name for own in held.values() for k, other in own.items() if k != key}
            if each[0].name in names and any(own.was_read for own in each):
                notes.append(not_moved(each[0].name, "the ranks are in different passes"))
            continue
        common, first = min(own.steps for own in each), max(each, key=lambda own: own.steps)
        target = first.taken_at(first.steps) if rewind else max(own.taken for own in each)
        shared = len({own.taken_at(common) for own in each}) == 1
        if shared and target is not None and any(own.taken != target for own in each):
            targets[key] = target
    return targets, notes


def moved(name: str, taken: int) -> str:
    return f"On every rank, {name} goes on after batch {taken:,}, with none missed or repeated."


def not_moved(name: str, why: str) -> str:
    return (
        f"Not repaired: {name or 'an iterator over a loader'} may be at another batch on each "
        f"rank, since {why}. Make it again on every rank."
    )
