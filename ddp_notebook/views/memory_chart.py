"""The chart of what holds each rank's memory."""

from collections.abc import Mapping
from html import escape

from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.views.drawing.marks import BLUE, GREEN, GREY, ORANGE, RED, Chart, Mark
from ddp_notebook.views.drawing.ticks import ticks
from ddp_notebook.views.words import size

COLOURS = {
    "parameters": BLUE,
    "gradients": GREEN,
    "optimizer": ORANGE,
    "buckets": "#a371f7",
    "other variables": "#d4b106",
    "stale": RED,
    "rest": GREY,
    "cache": "#27b5c4",
}


def parts(use: MemoryUse) -> dict[str, int]:
    """A rank's bytes under each of the `COLOURS`' names."""
    training = use.parameters, use.gradients, use.optimizer, use.buckets
    sizes = *training, use.tensors, sum(use.stale.values()), use.other, use.cache
    return dict(zip(COLOURS, sizes, strict=True))


def chart(ranks: Mapping[int, MemoryUse]) -> Chart:
    """A bar for each rank, with a line at its last step's peak."""
    marks, rows = [], dict[float, str]()
    longest = max(max(use.in_use + use.cache, use.peak or 0, 1) for use in ranks.values())
    unit, scale = ("GiB", 2**30) if longest >= 2**31 else ("MiB", 2**20)
    for row, (rank, use) in enumerate(ranks.items()):
        rows[row], start = f"rank {rank}", 0
        for name, n in parts(use).items():
            corners = [(start / scale, row - 0.36), ((start := start + n) / scale, row + 0.36)]
            tooltip = f"{name}: {size(n)}"
            marks += [Mark("box", corners, COLOURS[name], tooltip=tooltip, opacity=1)] * (n > 0)
        if use.peak:
            marks.append(Mark("line", [(use.peak / scale, row + end) for end in (-0.5, 0.5)]))
    x, y = (0, 1.02 * longest / scale), (-0.5, len(rows) - 0.5)
    labels = {value: f"{text} {unit}" if value else text for value, text in ticks(*x, 8).items()}
    area = 680, 30 * len(rows) + 18
    return Chart(marks, x, y, area, (56, 0, 24, 18), "", labels, rows, unit, COLOURS)


def legend_html() -> str:
    swatch = '<span style="white-space:nowrap"><span style="color:{}">■</span> {}</span>'
    return " &nbsp; ".join(swatch.format(colour, escape(name)) for name, colour in COLOURS.items())
