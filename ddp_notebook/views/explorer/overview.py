"""The geometry of the overview: splits above, buckets below, and ribbons between.

Forward runs left to right, so backward, and the order of the buckets, runs right to left.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ddp_notebook.records.graphs import Flow, ModelSplits
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.explorer.folds import Fold
from ddp_notebook.views.explorer.labels import block_of, module_labels
from ddp_notebook.views.words import count, size, spans

WIDTH = 940.0
HEIGHT = 262.0
SPLITS_Y, BUCKETS_Y, BOX_HEIGHT = 52.0, 156.0, 60.0
_NARROWEST_BOX = 40.0
_FOLD_SHARE = 0.35  # the most that a fold is drawn at, as a share of the bytes that stay in view
Span = tuple[float, float]  # a left edge and a width


@dataclass(frozen=True)
class Box:
    """A box of the overview: a split, a bucket, or the parameters that are in no graph."""

    kind: str  # split, bucket or outside
    number: int
    x: float
    width: float
    lines: tuple[tuple[str, ...], ...]  # each line's forms, from the longest
    description: str
    waits: bool = False
    last: int | None = None  # if it stands for several, from `number` to this one
    frozen: bool = False  # it reads parameters that are frozen or ignored


@dataclass(frozen=True)
class Ribbon:
    """The band that shows a `Flow`. `top` and `bottom` are the left edges of its two ends."""

    flow: Flow
    top: float
    bottom: float
    width: float


@dataclass(frozen=True)
class Ruler:
    """A cap, drawn to scale leftward from the edge where its bucket starts to fill."""

    label: str
    right: float
    length: float
    y: float


@dataclass
class Overview:
    """The layout, in pixels, of the diagram that joins a model's splits to its buckets."""

    width: float = WIDTH
    boxes: list[Box] = field(default_factory=list)
    ribbons: list[Ribbon] = field(default_factory=list)
    breaks: list[float] = field(default_factory=list)  # where one graph ends and the next begins
    blocks: list[tuple[float, str]] = field(default_factory=list)  # where each module begins
    rulers: list[Ruler] = field(default_factory=list)


def overview(model: ModelSplits, folds: Sequence[Fold] = ()) -> Overview:
    """Lay a model out. Widths go by bytes, but the smallest are widened and folds are narrowed."""
    by_first = {fold.splits.start: fold for fold in folds}
    column_of = {split: fold.splits.start for fold in folds for split in fold.splits}
    exact, boxes = flows.flows(model), _Boxes(model)
    groups = _bucket_groups(exact, column_of)
    found = _merged(exact, column_of, groups)
    columns: list[int | None] = [None] if any(flow.split is None for flow in found) else []
    columns += (n for n in range(len(boxes.splits)) if column_of.get(n, n) == n)
    by_split = {column: [f for f in reversed(found) if f.split == column] for column in columns}
    narrowest = min(_NARROWEST_BOX, WIDTH / 3 / max(len(columns), len(groups), 1))
    widths, scale = _widths(_weights(found, by_first), by_split, narrowest)

    picture = Overview()
    firsts = {sum(len(g.splits) for g in model.graphs[:i]) for i in range(len(model.graphs))}
    tops, gaps, x, gap = {}, {}, 0.0, 0.0
    for column, own in by_split.items():
        if column in firsts - {0}:
            picture.breaks.append(x)
        left = x
        for flow in own:
            tops[flow], gaps[flow] = x, gap
            x += widths[flow]
        if not own:  # its parameters are frozen, or tied to an earlier split's
            x, gap = x + 2 * narrowest, gap + 2 * narrowest
        if column is None:
            picture.boxes.append(boxes.outside(own, (left, x - left)))
            continue
        fold = by_first.get(column)
        span = left, x - left
        picture.boxes.append(boxes.folded(fold, span) if fold else boxes.split(column, span))
        if names := boxes.read[column]:
            block = block_of(names[0].rpartition(".")[0] or names[0])
            if not picture.blocks or picture.blocks[-1][1] != block:
                picture.blocks.append((left, block))
    picture.width = max(x, 1.0)

    x, gap, rights = 0.0, 0.0, {}
    for numbers in reversed(groups):
        own = sorted((flow for flow in found if flow.bucket == numbers[0]), key=tops.__getitem__)
        x, gap = x + max(0.0, gaps[own[0]] - gap), max(gap, gaps[own[0]])
        left = x
        for flow in own:
            picture.ribbons.append(Ribbon(flow, tops[flow], x, widths[flow]))
            x += widths[flow]
        picture.boxes.append(boxes.buckets(numbers, own, (left, x - left)))
        if not any(flow.split in by_first for flow in own):  # so it is to scale
            rights[numbers[0]] = x

    for number, cap in enumerate(model.caps):
        name = "cap" if len(model.caps) == 1 or number else "first-bucket cap"
        y = BUCKETS_Y + BOX_HEIGHT + 10 + 13 * (number % 2)
        if number in rights:
            picture.rulers.append(Ruler(f"{name} {size(cap)}", rights[number], cap * scale, y))
    # The usual cause of misalignment: stock DDPOptimizer has a first cap of its own.
    for cap in model.graphs[-1].caps[:1] if model.graphs else ():
        if cap != model.caps[0]:
            picture.rulers.append(Ruler(f"first cap {size(cap)}", x, cap * scale, SPLITS_Y - 26))
    return picture


def _bucket_groups(found: Sequence[Flow], column_of: Mapping[int, int]) -> list[list[int]]:
    """The buckets of each box. Neighbours that lie wholly in one fold share a box."""
    folds: dict[int, set[int | None]] = defaultdict(set)
    for flow in found:
        folds[flow.bucket].add(None if flow.split is None else column_of.get(flow.split))
    groups: list[list[int]] = []
    for number, own in folds.items():
        if len(own) == 1 and own != {None} and own == folds.get(number - 1):
            groups[-1].append(number)
        else:
            groups.append([number])
    return groups


def _merged(
    found: Sequence[Flow], column_of: Mapping[int, int], groups: Sequence[Sequence[int]]
) -> list[Flow]:
    """The flows between boxes. Those that wait are kept apart from those that do not."""
    first = {number: numbers[0] for numbers in groups for number in numbers}
    merged: dict[object, Flow] = {}
    for flow in found:
        split = None if flow.split is None else column_of.get(flow.split, flow.split)
        key = split, first[flow.bucket], flow.waits_for is None
        known = merged.get(key, Flow(split, first[flow.bucket], (), 0, flow.waits_for))
        merged[key] = replace(
            known, params=known.params + flow.params, bytes=known.bytes + flow.bytes
        )
    return list(merged.values())


def _weights(found: Sequence[Flow], folds: Mapping[int, Fold]) -> dict[Flow, float]:
    """The bytes that each flow is drawn at."""
    most = _FOLD_SHARE * sum(flow.bytes for flow in found if flow.split not in folds)
    weights: dict[Flow, float] = {flow: flow.bytes for flow in found}
    for first in folds:
        own = [flow for flow in found if flow.split == first]
        factor = min(1.0, most / (sum(flow.bytes for flow in own) or 1))
        weights |= {flow: flow.bytes * factor for flow in own}
    return weights


def _widths(
    weights: dict[Flow, float], by_split: dict[int | None, list[Flow]], narrowest: float
) -> tuple[dict[Flow, float], float]:
    by_bucket = defaultdict(list)
    for flow in weights:
        by_bucket[flow.bucket].append(flow)
    room = WIDTH - 2 * narrowest * sum(not own for own in by_split.values())
    scale = max(room, WIDTH / 2) / (sum(weights.values()) or 1)
    for _ in range(4):  # what the narrowest take comes off the others
        widths = {flow: max(narrowest / 6, weight * scale) for flow, weight in weights.items()}
        for own in filter(None, (*by_split.values(), *by_bucket.values())):
            short = narrowest - sum(map(widths.__getitem__, own))
            widths[max(own, key=widths.__getitem__)] += max(0.0, short)
        used, scale = scale, scale * max(0.7, room / (sum(widths.values()) or 1))
    return widths, used


class _Boxes:
    """Words one model's boxes."""

    def __init__(self, model: ModelSplits) -> None:
        self._model, self.splits = model, flows.all_splits(model)
        self._codes, self._homes = flows.code_numbers(model), flows.homes(model)
        self._roles = {p.name: p.role for p in model.parameters if p.role != "buffer"}
        self._buckets = flows.contents(model)[1]
        self.read = flows.parameters_read(model)

    def outside(self, own: Sequence[Flow], span: Span) -> Box:
        what = "in no graph" if self.splits else "not compiled"
        total = size(sum(flow.bytes for flow in own))
        return Box("outside", -1, *span, ((what, "-"), (total,)), f"{total} {what}")

    def split(self, number: int, span: Span) -> Box:
        split, modules = self.splits[number], tuple(module_labels(self.read[number]))
        notes = unreduced = self._unreduced([number])
        description = f"split {number}{f' ({modules[0]})' if modules else ''}: "
        description += f"{size(split.bytes)} of parameters, {count(split.ops, 'operation')}"
        if unreduced:
            description += f", with {' and '.join(unreduced)} parameters"
        if split.extended:
            notes = [*notes, "extended"]
            description += (
                f", extended by {count(split.extended, 'operation')} to reach a legal cut"
            )
        if any(self._homes.get(name, number) != number for name in split.params):
            notes = [*notes, "tied"]
            description += ", with a weight that an earlier split also uses"
        last: tuple[str, ...] = (", ".join(notes) or count(split.ops, "op"), *notes[:1])
        if (first := self._codes[number]) != number:
            description += f", running the code of split {first}"
            last = last if unreduced else (f"code of split {first}", f"code of {first}")
        lines = (f"split {number}", str(number)), modules, (size(split.bytes),), last
        return Box("split", number, *span, lines, description, frozen=bool(unreduced))

    def folded(self, fold: Fold, span: Span) -> Box:
        own, numbers = fold.splits, spans(fold.splits)
        modules = tuple(module_labels([name for n in own for name in self.read[n]]))
        total, repeated = (
            size(sum(self.splits[n].bytes for n in own)),
            range(own[0] - fold.period, own[0]),
        )
        like = f"like split{'s' * (fold.period > 1)} {spans(repeated)}"
        more = f"{len(own)} more {like}", f"{len(own)} {like}", f"{len(own)} more"
        lines = (f"splits {numbers}", numbers), modules, (f"{total} in all", total), more
        description = f"splits {numbers}: {more[0]}, with {total} of parameters in all"
        frozen = bool(self._unreduced(own))
        return Box("split", own[0], *span, lines, description, last=own[-1], frozen=frozen)

    def buckets(self, numbers: Sequence[int], own: Sequence[Flow], span: Span) -> Box:
        many, names = len(numbers) > 1, [name for n in numbers[::-1] for name in self._buckets[n]]
        awaited = next((flow.waits_for for flow in own if flow.waits_for is not None), None)
        notes: tuple[str, ...] = ()
        if not self._model.final:
            notes = ("provisional",)
        elif awaited is not None and many:
            notes = f"{size(sum(f.bytes for f in own if f.waits_for is not None))} waits", "waits"
        elif awaited is not None:
            notes = f"waits for split {awaited}", f"waits for {awaited}", "waits"
        name, total = f"bucket{'s' * many} {spans(numbers)}", size(sum(f.bytes for f in own))
        description = ", ".join([f"{name}: {total}", count(len(names), "gradient"), *notes[:1]])
        sizes = (f"{total} in all", total) if many else (total,)
        lines = (name, spans(numbers)), tuple(module_labels(names)), sizes, notes
        last = numbers[-1] if many else None
        return Box("bucket", numbers[0], *span, lines, description, awaited is not None, last)

    def _unreduced(self, numbers: Sequence[int]) -> list[str]:
        return sorted({self._roles[name] for n in numbers for name in self.read[n]} - {"reduced"})
