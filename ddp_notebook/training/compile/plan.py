"""Decides where a graph is cut, and which splits share a bucket. Pure.

Splits fill from the end of the graph, as stock DDPOptimizer's do. A cut goes only where it is
legal, and each repeat of a block is cut in the same places, so that its splits can share code.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ddp_notebook.records.graphs import Input, Node
from ddp_notebook.training.compile.repeats import Repeat, find_repeats

K = TypeVar("K")
# Blocks under the cap are put together until a split has this many operations. Fewer would make
# the call of each split slow a step down, and more would take longer to compile.
_ENOUGH_OPERATIONS = 20
_WORTH_SHARING = 10  # operations that need not be compiled. For fewer, cuts stay where they were.
# What a repeat asks for at a position. Elsewhere, only the cap decides.
_ALWAYS, _NEVER, _IF_ENOUGH = "always", "never", "if enough"


@dataclass(frozen=True)
class Span:
    """The operations of one split, and why it begins where it does."""

    start: int
    stop: int
    cap: int
    why: str  # "cap", "repeat", or "start" for the first
    extended: int = 0  # operations that it took beyond its cap, to reach a legal cut
    obstacle: str = ""  # what made the cut at its cap illegal


class Planner:
    """The chooser of one graph's cuts, for any bucket caps.

    Args:
        nodes: The graph's operations.
        inputs: Its inputs.
        reduced: The positions of the inputs that DDP reduces. Only those count toward a cap.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Input], reduced: Collection[int]
    ) -> None:
        self._nodes, self._total = nodes, sum(each.bytes for each in inputs)
        self._bytes = [sum(inputs[i].bytes for i in n.counted if i in reduced) for n in nodes]
        tokens = [(node.kind, size) for node, size in zip(nodes, self._bytes, strict=True)]
        self._repeats = find_repeats(nodes, tokens)

    def plan(self, caps: Sequence[int]) -> list[Span]:
        """The splits in the order they run. `caps` go from the end, and the last repeats."""
        rules: dict[int, str] = {}
        for repeat in self._repeats if self._total >= caps[0] else ():
            rules |= self._rules(repeat, caps[-1])
        spans = self._fill(range(len(self._nodes)), caps, rules)
        if len(spans) > 1 and not self.size(spans[0]) and spans[0].stop not in rules:
            spans[:2] = [replace(spans[1], start=0, why="start", extended=0, obstacle="")]
        return spans

    def size(self, span: Span) -> int:
        """A split's bytes: a parameter's once for each use."""
        return sum(self._bytes[span.start : span.stop])

    def _fill(self, positions: range, caps: Sequence[int], rules: Mapping[int, str]) -> list[Span]:
        spans: list[Span] = []
        stop, size, operations, full_at = positions.stop, 0, 0, None
        for position in reversed(positions[1:]):  # consider a cut just before this operation
            node, rule = self._nodes[position], rules.get(position)
            cap = caps[min(len(spans), len(caps) - 1)]
            size, operations = size + self._bytes[position], operations + node.weight
            if size >= cap and full_at is None:
                full_at = position
            enough = rule == _IF_ENOUGH and operations >= _ENOUGH_OPERATIONS
            if node.obstacle or rule == _NEVER or not (rule == _ALWAYS or enough or full_at):
                continue
            span = Span(position, stop, cap, "repeat" if rule else "cap")
            if full_at and not rule:
                obstacle = self._nodes[full_at].obstacle
                span = replace(span, extended=full_at - position, obstacle=obstacle)
            spans.append(span)
            stop, size, operations, full_at = position, 0, 0, None
        obstacle = self._nodes[full_at].obstacle if full_at else ""
        cap = caps[min(len(spans), len(caps) - 1)]
        return [Span(positions.start, stop, cap, "start", obstacle=obstacle), *reversed(spans)]

    def _rules(self, repeat: Repeat, cap: int) -> dict[int, str]:
        """Rules that cut the blocks alike, or none if that would save too little."""
        block = range(repeat.stop - repeat.length, repeat.stop)
        size = sum(self._bytes[position] for position in block)
        operations = sum(self._nodes[position].weight for position in block)
        together = math.ceil(min(cap / max(size, 1), _ENOUGH_OPERATIONS / operations))
        if (repeat.times // together - 1) * together * operations < _WORTH_SHARING:
            return {}
        rules = dict.fromkeys(range(repeat.start, repeat.stop), _NEVER)
        if size < cap:
            return rules | dict.fromkeys(repeat.boundaries, _IF_ENOUGH) | {repeat.stop: _ALWAYS}
        inner = self._fill(block, [cap], {})
        if len(inner) > 1 and self.size(inner[0]) < cap / 2:
            del inner[1]
        for span in inner:
            rules |= dict.fromkeys(range(span.start, repeat.start - 1, -repeat.length), _ALWAYS)
        return rules | {repeat.stop: _ALWAYS}


def without_cuts(spans: Sequence[Span], positions: Collection[int]) -> list[Span]:
    """The plan without the cuts before these operations."""
    kept = [span for span in spans if span.start == 0 or span.start not in positions]
    stops = [*(span.start for span in kept[1:]), spans[-1].stop]
    return [replace(span, stop=stop) for span, stop in zip(kept, stops, strict=True)]


def bucket_sizes(
    reads: Iterable[Iterable[K]], gradients: Mapping[K, int], caps: Sequence[int]
) -> list[int] | None:
    """The bytes of buckets that end at cuts, in the order they are sent.

    Args:
        reads: The parameters that each split reads, in the order the splits run.
        gradients: The bytes of each parameter that DDP reduces.
        caps: As for `Planner.plan`.

    Returns:
        None if some parameter is in no split.
    """
    waiting = dict(gradients)
    # A gradient is whole after the backward of its parameter's first use.
    finished = [sum(waiting.pop(key, 0) for key in split) for split in reads]
    if waiting:
        return None
    buckets = [0]
    for size in filter(None, reversed(finished)):
        cap = caps[min(len(buckets), len(caps)) - 1]
        # It ends at the cut nearest to its cap. Under half a cap is only what a graph break or
        # a tied weight has left over.
        if buckets[-1] >= cap / 2 and buckets[-1] + size / 2 > cap:
            buckets.append(0)
        buckets[-1] += size
    return buckets
