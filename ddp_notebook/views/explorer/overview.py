"""The geometry of the overview: splits above, buckets below, and ribbons between.

Forward runs left to right, so backward, and the order of the buckets, runs right to left.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ddp_notebook.records.graphs import Flow, ModelSplits, Split
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.words import block_of, count, module_labels, size

WIDTH = 940.0
HEIGHT = 296.0
SPLITS_Y, BUCKETS_Y, BOX_HEIGHT = 66.0, 190.0, 60.0
_NARROWEST_BOX = 26.0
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
    cuts: list[tuple[float, bool]] = field(default_factory=list)  # True for a graph break
    blocks: list[tuple[float, str]] = field(default_factory=list)  # where each module begins
    rulers: list[Ruler] = field(default_factory=list)


def overview(model: ModelSplits) -> Overview:
    """Lay a model out. Widths go by bytes, except that the smallest are widened."""
    found, splits, homes = flows.flows(model), flows.all_splits(model), flows.homes(model)
    columns: list[int | None] = [None] if any(flow.split is None for flow in found) else []
    columns += range(len(splits))
    by_split = {column: [f for f in reversed(found) if f.split == column] for column in columns}
    narrowest = min(_NARROWEST_BOX, WIDTH / 3 / max(len(columns), len(model.buckets), 1))
    widths, scale = _widths(found, by_split, narrowest)
    order = {name: position for position, name in enumerate(homes)}  # as forward reads them

    picture, codes = Overview(), flows.code_numbers(model)
    firsts = {sum(len(g.splits) for g in model.graphs[:i]) for i in range(len(model.graphs))}
    tops, gaps, x, gap = {}, {}, 0.0, 0.0
    for column, own in by_split.items():
        if column:
            picture.cuts.append((x, column in firsts))
        left = x
        for flow in own:
            tops[flow], gaps[flow] = x, gap
            x += widths[flow]
        if not own:  # all its parameters are tied to an earlier split's
            x, gap = x + 2 * narrowest, gap + 2 * narrowest
        picture.boxes.append(_split_box(splits, homes, codes, column, own, (left, x - left), order))
        if column is not None and (names := _in_order(own, order)):
            block = block_of(names[0].rpartition(".")[0] or names[0])
            if not picture.blocks or picture.blocks[-1][1] != block:
                picture.blocks.append((left, block))
    picture.width = max(x, 1.0)

    x, gap, rights = 0.0, 0.0, {}
    for number in reversed(range(len(model.buckets))):
        own = sorted((flow for flow in found if flow.bucket == number), key=tops.__getitem__)
        x, gap = x + max(0.0, gaps[own[0]] - gap), max(gap, gaps[own[0]])
        left = x
        for flow in own:
            picture.ribbons.append(Ribbon(flow, tops[flow], x, widths[flow]))
            x += widths[flow]
        picture.boxes.append(_bucket_box(model, number, own, (left, x - left), order))
        rights[number] = x

    for number, cap in enumerate(model.caps[: max(2, len(rights))]):
        name = "cap" if len(model.caps) == 1 or number else "first-bucket cap"
        y = BUCKETS_Y + BOX_HEIGHT + 12 + 15 * (number % 2)
        if number in rights:
            picture.rulers.append(Ruler(f"{name} {size(cap)}", rights[number], cap * scale, y))
    # The usual cause of misalignment: stock DDPOptimizer has a first cap of its own.
    for cap in model.graphs[-1].caps[:1] if model.graphs else ():
        if cap != model.caps[0]:
            picture.rulers.append(Ruler(f"first cap {size(cap)}", x, cap * scale, SPLITS_Y - 40))
    return picture


def _widths(
    found: list[Flow], by_split: dict[int | None, list[Flow]], narrowest: float
) -> tuple[dict[Flow, float], float]:
    by_bucket = defaultdict(list)
    for flow in found:
        by_bucket[flow.bucket].append(flow)
    total = sum(flow.bytes for flow in found) or 1
    room = WIDTH - 2 * narrowest * sum(not own for own in by_split.values())
    scale = max(room, WIDTH / 2) / total
    for _ in range(4):  # what the narrowest take comes off the others
        widths = {flow: max(narrowest / 6, flow.bytes * scale) for flow in found}
        for own in filter(None, (*by_split.values(), *by_bucket.values())):
            short = narrowest - sum(map(widths.__getitem__, own))
            widths[max(own, key=widths.__getitem__)] += max(0.0, short)
        used, scale = scale, scale * max(0.7, room / (sum(widths.values()) or 1))
    return widths, used


def _in_order(own: list[Flow], order: dict[str, int]) -> list[str]:
    return sorted((name for flow in own for name in flow.params), key=lambda n: order.get(n, -1))


def _split_box(
    splits: list[Split],
    homes: dict[str, int],
    codes: list[int],
    number: int | None,
    own: list[Flow],
    span: Span,
    order: dict[str, int],
) -> Box:
    (x, width), finished = span, sum(flow.bytes for flow in own)
    if number is None:
        what = "in no graph" if splits else "not compiled"
        text = (what, "-"), (size(finished),)
        return Box("outside", -1, x, width, text, f"{size(finished)} {what}")
    split = splits[number]
    notes = ["extended"] if split.extended else []
    modules = tuple(module_labels(_in_order(own, order) or split.params))
    description = (
        f"split {number}{f' ({modules[0]})' if modules else ''}: {size(split.bytes)} of parameters"
    )
    description += f", {count(split.ops, 'operation')}"
    if split.extended:
        description += f", extended by {count(split.extended, 'operation')} to reach a legal cut"
    if any(homes.get(name, number) != number for name in split.params):
        notes.append("tied")
        description += ", with a weight that an earlier split also uses"
    last: tuple[str, ...] = (", ".join(notes) or count(split.ops, "op"),)
    if (first := codes[number]) != number:
        description += f", running the code of split {first}"
        last = f"code of split {first}", f"code of {first}", f"= {first}", f"={first}"
    lines = (f"split {number}", str(number)), modules, (size(split.bytes),), last
    return Box("split", number, x, width, lines, description)


def _bucket_box(
    model: ModelSplits, number: int, own: list[Flow], span: Span, order: dict[str, int]
) -> Box:
    bucket = model.buckets[number]
    awaited = next((flow.waits_for for flow in own if flow.waits_for is not None), None)
    note = "" if awaited is None else f"waits for split {awaited}"
    note = note if model.final else "provisional"
    description = f"bucket {number}: {size(bucket.bytes)}, {count(len(bucket.params), 'gradient')}"
    notes = (note, note.replace(" split", ""), note.partition(" ")[0])
    modules = tuple(module_labels(_in_order(own, order)))
    lines = (f"bucket {number}", str(number)), modules, (size(bucket.bytes),), notes
    description += f", {note}" if note else ""
    return Box("bucket", number, *span, lines, description, awaited is not None)
