"""Finds the splits that only repeat earlier ones, so that one box can stand for them. Pure."""

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ddp_notebook.records.graphs import Graph, ModelSplits
from ddp_notebook.views.explorer import flows

_READABLE_SPLITS = 10  # so many are shown as they are
_FEWEST_FOLDED, _LONGEST_PERIOD = 3, 16


class Fold(NamedTuple):
    """Splits that are each like the one `period` places before."""

    splits: range
    period: int


def likeness(graph: Graph, marks: dict[str, list[str]]) -> list[int]:
    """A number for each operation. It is equal for those that differ only in their block's index.

    They have the same arguments and result, and parameters with the same shapes and marks.
    """
    inputs = [
        (_unnumbered(each.name), each.value, *marks[each.name]) if each.name in marks else None
        for each in graph.inputs
    ]
    numbers: dict[Hashable, int] = {}
    keys = (
        (n.op, n.kind, n.value, _unnumbered(n.module), *filter(None, (inputs[i] for i in n.reads)))
        for n in graph.nodes
    )
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def folds(model: ModelSplits) -> list[Fold]:
    """The folds. Each leaves in view the splits that it repeats, and the last of its kind."""
    kinds: dict[Hashable, int] = {}
    tokens = [kinds.setdefault(each, len(kinds)) for each in _structures(model)]
    found, start = [], 0
    while len(tokens) > _READABLE_SPLITS and start < len(tokens):
        choices = (_fold(tokens, start, period) for period in range(1, _LONGEST_PERIOD + 1))
        best = max(choices, key=lambda each: len(each.splits))
        if len(best.splits) >= max(_FEWEST_FOLDED, best.period):
            found.append(best)
            start = best.splits.stop
        start += 1
    return found


def _fold(tokens: list[int], start: int, period: int) -> Fold:
    stop = start + period
    while stop < len(tokens) and tokens[stop] == tokens[stop - period]:
        stop += 1
    return Fold(range(start + period, stop - 1), period)


def _structures(model: ModelSplits) -> Iterator[Hashable]:
    """For each split, its operations and how they are joined."""
    marks = flows.marks(model)
    for graph in model.graphs:
        own: list[list[Hashable]] = [[] for _ in graph.splits]
        for position, (node, like) in enumerate(
            zip(graph.nodes, likeness(graph, marks), strict=True)
        ):
            inside = (position - arg for arg in node.args if graph.nodes[arg].split == node.split)
            own[node.split].append((like, *inside))
        # One graph may have run for several blocks, of which only some are frozen.
        read = tuple(tuple(marks.get(each.name, ())) for each in graph.inputs)
        origin = hash((graph.frame, graph.compile, read))
        yield from ((origin, *operations) for operations in own)


def _unnumbered(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
