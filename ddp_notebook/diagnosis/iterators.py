"""Decides where a loader's iterator goes on after a fault, so that the ranks read in step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ddp_notebook.records.replicas import HeldIterator

Held = Mapping[int, Mapping[str, HeldIterator]]  # by rank, then by key


def earlier_passes(held: Held) -> dict[str, tuple[str, int]]:
    """By key, the iterators that some ranks made after the last whole step, at an epoch's end.

    Each has the key and the epoch of the pass that the other ranks are still in.
    """
    alone = defaultdict[str, list[tuple[int, str, HeldIterator]]](list)  # by loader
    for rank, own in held.items():
        for key, each in own.items():
            if not all(key in others for others in held.values()):
                alone[key.rsplit("/", 3)[0]].append((rank, key, each))
    earlier: dict[str, tuple[str, int]] = {}
    for found in alone.values():
        steps = min(each.steps for *_, each in found)
        behind = {(key, each.epoch) for _, key, each in found if each.taken_at(steps)}
        plain = all(each.epoch is not None and not each.wrapper for *_, each in found)
        one_each = [rank for rank, *_ in found] == list(held)
        if plain and one_each and len(behind) == 1 and any(each.fed for *_, each in found):
            [(key, epoch)] = behind
            earlier |= {own: (key, epoch or 0) for _, own, _ in found if own != key}
    return earlier


def as_if_moved(held: Held, earlier: Mapping[str, tuple[str, int]]) -> Held:
    """What the ranks hold once those iterators are back in their `earlier_passes`."""
    every = {key: each for own in held.values() for key, each in own.items()}
    fed = {}
    for key, _ in earlier.values():
        each = every[key]
        fed[key] = replace(each, fed=True, marks=each.marks or ((0, each.taken),))
    return {
        rank: {key: each for key, each in own.items() if key not in earlier} | fed
        for rank, own in held.items()
    }


def plan(held: Held, *, rewind: bool) -> tuple[dict[str, int], list[str]]:
    """By key, how many batches each iterator is to have given, and notes on those that cannot.

    With `rewind`, one that was trained on goes back to the last whole step. Any other goes to the
    furthest. One that already differed at the last common step is each rank's own, and stays.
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
        if len({own.taken_at(common) for own in each}) > 1:
            continue
        taken = {own.taken for own in each}
        trained = rewind and any(own.fed for own in each)
        target = first.taken_at(first.steps) if trained else max(taken)
        if wrapper := max(own.wrapper for own in each):
            why = f"{wrapper} keeps a place of its own"
            notes += [not_moved(each[0].name, why)] * (len(taken) > 1)
        elif target is not None and (taken != {target} or any(own.was_read for own in each)):
            targets[key] = target
    return targets, notes


def moved(name: str, taken: int) -> str:
    return f"On every rank, {name} goes on after batch {taken:,}."


def not_moved(name: str, why: str) -> str:
    return (
        f"Not repaired: {name or 'an iterator over a loader'} may be at another batch on each "
        f"rank, since {why}. Make it again on every rank."
    )
