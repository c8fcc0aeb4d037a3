"""Turns the profiler's events into each step's spans. Pure functions."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ddp_notebook._compat import kineto
from ddp_notebook.records.profiles import Event, GraphRun, Span, StepTrace

MARK = "ddp_notebook forward "


def steps(
    events: Sequence[Event],
    graphs: Sequence[GraphRun],
    buckets: int,
    stepped: Collection[int] = (),
    *,
    sharded: bool = False,
    finds_unused: bool = False,
) -> list[StepTrace]:
    """The steps, each numbered as its last forward. Every forward begins at a mark.

    A step ends after each of the forwards that are `stepped`, with the optimizer. If there are
    none, it ends with a backward's all-reduces. The first step starts at its first forward.
    """
    host = sorted((e for e in events if e.launched is None), key=lambda e: e.start)
    clock = _Clock([e for e in events if e.launched is not None], host)
    marks = [position for position, event in enumerate(host) if event.name.startswith(MARK)]
    splits = _split_numbers(host, graphs)
    by_forward: dict[int, list[Span]] = {}
    for first, last in itertools.pairwise([*marks, len(host)]):
        number, part = int(host[first].name.removeprefix(MARK)), host[first:last]
        by_forward[number] = [*_spans(part, clock, splits, buckets, sharded, finds_unused)]
        if sharded:
            by_forward[number] = _without_waits(by_forward[number], clock)
    if not stepped:
        kinds = {number: {span.kind for span in own} for number, own in by_forward.items()}
        stepped = [number for number, own in kinds.items() if "all_reduce" in own]
        stepped = stepped or [number for number, own in kinds.items() if "backward" in own]
    spans = sorted(itertools.chain(*by_forward.values()), key=lambda span: span.start)
    starts, found = [span.start for span in spans], list[StepTrace]()
    for number in sorted(by_forward.keys() & stepped):
        start = found[-1].end if found else starts[0]
        end = max(span.end for span in by_forward[number] if span.kind != "collective")
        # DDP may not wait for its all-reduce of the used parameters, which may then end late.
        end = min([end, *(span.start for span in by_forward.get(number + 1, ())[:1])])
        own = spans[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]
        cut = tuple(replace(span, end=min(span.end, end)) for span in own)
        found += [StepTrace(number, start, end, cut)] * (end > start)
    return found


def _split_numbers(events: Sequence[Event], graphs: Sequence[GraphRun]) -> dict[int, int]:
    """The split of each compiled node of backward, where that is certain.

    A graph makes its splits' nodes in order. Other graphs, such as a loss's, make nodes too.
    """
    nodes = sorted({event.node for event in events if event.name.startswith(kineto.COMPILED_NODE)})
    found: dict[int, int] = {}
    for run in graphs:
        first, last = (bisect.bisect_left(nodes, n) for n in (run.nodes.start, run.nodes.stop))
        for splits in (run.splits, run.splits[run.frozen :]):
            if last - first == len(splits):
                found.update(zip(nodes[first:last], splits, strict=True))
    return found


class _Clock:
    """A lookup of when the work that the CPU issued in some interval really ran."""

    def __init__(self, kernels: Sequence[Event], host: Sequence[Event]) -> None:
        self._kernels = sorted(kernels, key=lambda e: e.launched or 0)
        self._launches = [kernel.launched or 0 for kernel in self._kernels]
        self._gloo = [event for event in host if event.name.startswith(kineto.GLOO)]
        self._gloo_starts = [event.start for event in self._gloo]
        self._taken: set[int] = set()
        working = sorted((k.start, k.end) for k in kernels if "ccl" not in k.name.lower())
        self._starts = [start for start, _ in working]
        self._reached = list(itertools.accumulate((end for _, end in working), max))

    def idle_since(self, span: Span) -> float:
        """From when the device did nothing but this collective. On a CPU, FSDP waits for all."""
        begun = bisect.bisect_left(self._starts, span.end)
        return min(span.end, max(span.start, self._reached[begun - 1])) if begun else span.start

    def compute(self, start: float, end: float) -> tuple[float, float]:
        return self._on_device(start, end, communication=False) or (start, end)

    def collective(self, call: Event) -> tuple[float, float]:
        if ran := self._on_device(call.start, call.end, communication=True):
            return ran
        # Gloo's threads take the calls in the order they were made.
        for position in range(bisect.bisect_left(self._gloo_starts, call.start), len(self._gloo)):
            if position not in self._taken:
                self._taken.add(position)
                return self._gloo[position].start, self._gloo[position].end
        return call.start, call.end

    def _on_device(
        self, start: float, end: float, *, communication: bool
    ) -> tuple[float, float] | None:
        first, last = bisect.bisect_left(self._launches, start), bisect.bisect(self._launches, end)
        own = [k for k in self._kernels[first:last] if ("ccl" in k.name.lower()) == communication]
        return (min(k.start for k in own), max(k.end for k in own)) if own else None


def _without_waits(spans: list[Span], clock: _Clock) -> list[Span]:
    """The spans, with gaps in forward and backward where they waited for FSDP's collectives."""
    waits = sorted((clock.idle_since(s), s.end) for s in spans if s.kind == "all_reduce")
    found = []
    for span in spans:
        start = span.start
        for first, last in waits if span.kind in ("forward", "backward", "split") else ():
            if first < last and start < last and first < span.end:
                found += [replace(span, start=start, end=first)] * (start < first)
                start = last
        found += [replace(span, start=start)] * (start <= span.end)
    return found


def _spans(
    events: Sequence[Event],
    clock: _Clock,
    splits: Mapping[int, int],
    buckets: int,
    sharded: bool,
    finds_unused: bool,
) -> Iterator[Span]:
    nodes = [event for event in events if event.name.startswith(kineto.NODE)]
    began = nodes[0].start if nodes else events[-1].end  # several forwards may share a backward
    ended = max((node.end for node in nodes), default=0)
    yield Span("forward", *clock.compute(events[0].start, began))
    if nodes:
        yield Span("backward", *clock.compute(began, ended))
    for node in nodes:
        if node.name.startswith(kineto.COMPILED_NODE):
            yield Span("split", *clock.compute(node.start, node.end), splits.get(node.node))

    calls = [event for event in events if event.name.startswith(kineto.COLLECTIVE)]
    in_backward = (call for call in calls if began <= call.start <= ended)
    reducing = [call for call in in_backward if call.name.startswith(kineto.ALL_REDUCE)]
    # After its last bucket, DDP may all-reduce which parameters were used. A hook may make
    # calls of its own, and then it is not known which bucket each is for.
    known = reducing[:buckets] if 0 <= len(reducing) - buckets <= finds_unused else []
    for call in calls:
        if sharded and (name := kineto.sharding_collective(call.name)):
            yield Span("all_reduce", *clock.collective(call), name=name)
        elif call in reducing:
            number = known.index(call) if call in known else None
            yield Span("all_reduce", *clock.collective(call), number)
        else:
            yield Span("collective", *clock.collective(call))
    for event in events:
        if event.name.startswith(kineto.STEP):
            yield Span("optimizer", *clock.compute(event.start, event.end))
