"""The chart of what holds each rank's memory."""

from collections.abc import Mapping
from html import escape

from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.views.drawing.marks import BLUE, GREEN, GREY, ORANGE, RED, Chart, Mark
from ddp_notebook.views.words import size

COLOURS = {
    "parameters": BLUE,
    "gradients": GREEN,
    "optimizer": ORANGE,
    "buckets": "#a371f7",
    "other variables": "#d4b106",
    "stale": RED,
    "rest": GREY,
    "cache": "#7fd1d9",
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
    for row, (rank, use) in enumerate(ranks.items()):
        rows[row], start = f"rank {rank}", 0
        for name, n in parts(use).items():
            corners = [(start / 2**20, row - 0.36), ((start := start + n) / 2**20, row + 0.36)]
            marks += [Mark("box", corners, COLOURS[name], tooltip=f"{name}: {size(n)}")] * (n > 0)
        if use.peak:
            marks.append(Mark("line", [(use.peak / 2**20, row + end) for end in (-0.46, 0.46)]))
    x, y = (0, 1.02 * longest / 2**20), (-0.5, len(rows) - 0.5)
    ticks, area = {0: "0", x[1]: size(1.02 * longest)}, (680, 30 * len(rows) + 18)
    return Chart(marks, x, y, area, (56, 0, 10, 18), "", ticks, rows, "MiB", COLOURS)


def legend_html() -> str:
    swatch = '<span style="white-space:nowrap"><span style="color:{}">■</span> {}</span>'
    return " &nbsp; ".join(swatch.format(colour, escape(name)) for name, colour in COLOURS.items())
