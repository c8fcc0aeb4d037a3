"""Finds the blocks of operations that a graph repeats, such as a transformer's layers. Pure."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ddp_notebook.records.graphs import Node


class Repeat(NamedTuple):
    """A block of `length` operations that comes `times` times in a row, from position `start`."""

    start: int
    length: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.times

    @property
    def boundaries(self) -> range:
        """Where each block begins, and where the last one ends."""
        return range(self.start, self.stop + 1, self.length)


def find_repeats(nodes: Sequence[Node], tokens: Sequence[Hashable]) -> list[Repeat]:
    """Repeats that do not overlap, with a legal cut at each end of each block.

    Operations are alike if their `tokens` are equal. Where repeats overlap, the one that has the
    most operations after its first block wins.
    """
    stretches = [each for length in _lengths(tokens) for each in _stretches(tokens, length)]
    stretches.sort(key=lambda each: (each[0] - each[1] + each[2], each[2]))
    found: list[Repeat] = []
    crossing = _crossing(nodes)
    for start, stop, length in stretches:
        for taken in found:  # keep the part that comes before it, or else the part after it
            if start < taken.start:
                stop = min(stop, taken.start)
            elif start < taken.stop:
                start = taken.stop
        if repeat := _aligned(nodes, crossing, range(start, stop), length):
            found.append(repeat)
    return sorted(found)


def _lengths(tokens: Sequence[Hashable]) -> set[int]:
    """The lengths worth trying: how far each operation is from the last one like it."""
    last: dict[Hashable, int] = {}
    lengths = set()
    for position, token in enumerate(tokens):
        lengths.add(position - last.get(token, position))
        last[token] = position
    return lengths - {0}


def _stretches(tokens: Sequence[Hashable], length: int) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and `length` of each stretch that has that period, twice or more."""
    start = 0
    for same, group in itertools.groupby(a == b for a, b in zip(tokens, tokens[length:])):  # noqa: B905
        count = len(list(group))
        if same and count >= length:
            yield start, start + count + length, length
        start += count


def _crossing(nodes: Sequence[Node]) -> list[int]:
    """How many values would cross a cut before each operation."""
    last_reader = {arg: position for position, node in enumerate(nodes) for arg in node.args}
    changes = [0] * (len(nodes) + 1)
    for made, read in last_reader.items():
        changes[made + 1] += 1
        changes[read + 1] -= 1
    return list(itertools.accumulate(changes))


def _aligned(
    nodes: Sequence[Node], crossing: Sequence[int], stretch: range, length: int
) -> Repeat | None:
    """The blocks of a periodic stretch. They begin where the fewest values cross a cut."""

    def cost(repeat: Repeat) -> tuple[int, ...]:
        second = repeat.start + length
        before, after = (nodes[position].module.split(".") for position in (second - 1, second))
        depth = sum(a == b for a, b in zip(before, after, strict=False))  # of the modules it is in
        return crossing[second], -repeat.times, repeat.stop < len(nodes), depth

    choices = []
    for first in stretch[: max(0, len(stretch) - 2 * length + 1)][:length]:
        repeat = Repeat(first, length, (stretch.stop - first) // length)
        cuts = (position for position in repeat.boundaries if 0 < position < len(nodes))
        if not any(nodes[position].obstacle for position in cuts):
            choices.append(repeat)
    return min(choices, key=cost, default=None)
