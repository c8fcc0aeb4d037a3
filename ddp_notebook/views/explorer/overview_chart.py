"""The marks that show an `Overview`. The explorer's script finds them by their attributes."""

from collections.abc import Iterator

from ddp_notebook.views.drawing.marks import BLUE, GREEN, GREY, ORANGE, RED, Chart, Mark
from ddp_notebook.views.explorer.overview import (
    BOX_HEIGHT,
    BUCKETS_Y,
    HEIGHT,
    SPLITS_Y,
    Box,
    Overview,
    Ribbon,
    Ruler,
)
from ddp_notebook.views.words import count, size

_BUCKETS = "Buckets: gradients sent in one all-reduce"
_GAP = 1
_ZIGZAG_PIXELS = 12  # for each graph break, below which they are straight lines


def chart(layout: Overview) -> Chart:
    width, bold, low = layout.width, {"class": "ddpx-title"}, HEIGHT - 10
    crowded = len(layout.breaks) * _ZIGZAG_PIXELS > width
    marks = [
        Mark(
            "start", [(0, 9)], "", "Splits: the parts of the compiled graph", "", bold, priority=0
        ),
        Mark("end", [(width, 9)], "", "forward →", priority=1),
        Mark("start", [(0, low)], "", _BUCKETS, "", bold, priority=0),
        Mark(
            "end",
            [(width, low)],
            "",
            "← backward finishes a split, then its bucket can leave",
            priority=1,
        ),
        *map(_ribbon, layout.ribbons),
        *map(_box, layout.boxes),
        *(mark for x in layout.breaks for mark in _graph_break(x, crowded)),
        *(_block(number, x, name) for number, (x, name) in enumerate(layout.blocks)),
        *(mark for ruler in layout.rulers for mark in _ruler(ruler)),
    ]
    return Chart(marks, (-2, width + 2), (0, HEIGHT), (width + 4, HEIGHT), (0, 0, 0, 0))


def _block(number: int, x: float, name: str) -> Mark:
    """The name of the module that begins here. Every second one gives way first, and so on."""
    priority = 20 - (number & -number).bit_length() if number else 2
    return Mark(
        "start", [(x + 1, SPLITS_Y - 9)], "", name, "", {"class": "ddpx-block"}, (), priority
    )


def _box(box: Box) -> Mark:
    y, gap = BUCKETS_Y if box.kind == "bucket" else SPLITS_Y, min(_GAP, box.width / 20)
    corners = [(box.x + gap, y), (box.x + box.width - gap, y + BOX_HEIGHT)]
    colour = ORANGE if box.waits else {"split": BLUE, "bucket": GREEN}.get(box.kind, GREY)
    classes = f"ddpx-box ddpx-{box.kind}{' ddpx-waits' * box.waits}"
    classes += " ddpx-fold" * (box.last is not None) + " ddpx-frozen" * box.frozen
    attributes = {"class": classes, "data-kind": box.kind, "data-number": box.number}
    attributes["data-last"] = box.number if box.last is None else box.last
    return Mark("box", corners, colour, "", box.description, attributes, box.lines)


def _ribbon(ribbon: Ribbon) -> Mark:
    flow, top, shift = ribbon.flow, SPLITS_Y + BOX_HEIGHT, ribbon.bottom - ribbon.top
    steps = [step / 8 for step in range(9)] if shift else [0, 1]  # of an S-curve down its side
    side = [(ribbon.top + shift * t * t * (3 - 2 * t), top + (BUCKETS_Y - top) * t) for t in steps]
    gap = min(_GAP, ribbon.width / 20)
    outline = [(x + gap, y) for x, y in side] + [(x + ribbon.width - gap, y) for x, y in side[::-1]]
    tooltip = f"{count(len(flow.params), 'gradient')}, {size(flow.bytes)}"
    split = -1 if flow.split is None else flow.split
    attributes = {"class": "ddpx-ribbon", "data-split": split, "data-bucket": flow.bucket}
    if flow.waits_for is None:
        return Mark("area", outline, BLUE, "", tooltip, attributes)
    tooltip += ": ready, but not sent until the backward of an earlier split has ended"
    return Mark("hatched", outline, ORANGE, "", tooltip, attributes)


def _graph_break(x: float, crowded: bool) -> Iterator[Mark]:
    top, style = SPLITS_Y - 3, {"class": "ddpx-break"}
    zigzag = [(x + (0, 3, 0, -3)[step % 4], top + 3 * step) for step in range(23)]
    line = zigzag[::22] if crowded else zigzag
    yield Mark("line", line, RED, "", "", {**style, "data-anchored": ""})
    yield Mark("middle", [(x, SPLITS_Y - 25)], "", "graph break", "", style, priority=2)


def _ruler(ruler: Ruler) -> Iterator[Mark]:
    """A line with a tick at each end, or with an arrowhead where the cap runs off the picture."""
    y, left, right = ruler.y, max(0.0, ruler.right - ruler.length), ruler.right - 1
    tip = left if ruler.length <= ruler.right + 1 else left + 6
    line = [(right, y - 4), (right, y + 4), (right, y), (left, y), (tip, y - 4), (left, y)]
    yield Mark("line", [*line, (tip, y + 4)], GREY, "", "", {"class": "ddpx-ruler"})
    inside = right - left > 7 * len(ruler.label) + 16
    x = (left + right) / 2 if inside else max(left - 5, 7.0 * len(ruler.label))
    yield Mark(
        "middle" if inside else "end",
        [(x, y)],
        "",
        ruler.label,
        "",
        {"class": "ddpn-halo"},
        priority=3,
    )
