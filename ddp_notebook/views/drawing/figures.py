"""Draws `Chart`s with matplotlib. pyplot is not told, so a figure needs no closing."""

import io
import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from ddp_notebook.views.drawing.labels import fitted
from ddp_notebook.views.drawing.marks import Chart, Mark

# With a read-only home it would warn of its cache under some cell. The start has said so already.
_log = logging.getLogger("matplotlib")
_was_disabled, _log.disabled = _log.disabled, True
try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.text import Text
finally:
    _log.disabled = _was_disabled

PIXELS_PER_INCH = 96
_COLUMNS = 3
_LETTER_INCHES = 0.075
_NEUTRAL = "#7c828b"


def figure(charts: Sequence[Chart], title: str = "", caption: str = "") -> Figure:
    """A figure with a panel for each chart."""
    columns, rows = min(len(charts), _COLUMNS), math.ceil(len(charts) / _COLUMNS)
    width, height = (pixels / PIXELS_PER_INCH for pixels in charts[0].size)
    made = Figure((max(5, width * columns), (height + 0.3) * rows + 0.4), layout="constrained")
    for position, chart in enumerate(charts, 1):
        axes = made.add_subplot(rows, columns, position, xlabel=chart.unit)
        for mark, shown in fitted(chart):
            if shown:
                _draw(axes, mark)
        axes.set_title(title or chart.title, loc="left", size=9, weight="bold", parse_math=False)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_yticks(list(chart.y_ticks), list(chart.y_ticks.values()))
        if chart.grid:
            axes.set_xticks(list(chart.x_ticks), list(chart.x_ticks.values()))
            axes.grid(axis="y", color=_NEUTRAL, alpha=0.2)
        axes.set(xlim=chart.x, ylim=chart.y[::-1])
        if not chart.x_ticks:
            axes.set_axis_off()
    legend = charts[0].legend
    if legend:
        alpha = max((mark.opacity for mark in charts[0].marks if mark.kind == "box"), default=1)
        keys = [Patch(color=colour, alpha=alpha) for colour in legend.values()]
        longest = _LETTER_INCHES * (max(map(len, legend)) + 6)
        across = max(1, min(len(legend), int(made.get_figwidth() / longest)))
        made.set_figheight(made.get_figheight() + 0.2 * math.ceil(len(legend) / across))
        place: Any = "outside upper center" if caption else "outside lower center"
        shown_keys = made.legend(
            keys, list(legend), loc=place, ncols=across, frameon=False, fontsize=9
        )
        for text in shown_keys.get_texts():
            text.set_parse_math(False)
    lines = textwrap.wrap(caption, int(made.get_figwidth() / _LETTER_INCHES * 1.1))
    made.set_figheight(made.get_figheight() + 0.14 * len(lines[1:]))
    made.supxlabel("\n".join(lines), size=8, color="#555555", visible=bool(lines), parse_math=False)
    return made


def png_for_any_theme(made: Figure) -> bytes:
    """The figure with no background, in a grey that reads on a light and on a dark page."""
    for text in made.findobj(Text):
        if text.get_gid() != "symbol":
            text.set_color(_NEUTRAL)
    for axes in made.axes:
        axes.tick_params(colors=_NEUTRAL)
        axes.spines[:].set_color(_NEUTRAL)
    made.savefig(file := io.BytesIO(), format="png", dpi=144, transparent=True)
    return file.getvalue()


def _draw(axes: Axes, mark: Mark) -> None:
    (xs, ys), colour = zip(*mark.points, strict=True), mark.colour or "#333333"
    if mark.kind == "box":
        size = xs[1] - xs[0], ys[1] - ys[0]
        axes.barh(ys[0], *size, xs[0], align="edge", fc=colour, alpha=mark.opacity)
    elif mark.kind == "area":
        axes.fill(xs, ys, color=colour, alpha=0.25, linewidth=0)
    elif mark.kind == "hatched":
        axes.fill(xs, ys, fill=False, hatch="///", edgecolor=colour, linewidth=0)
    elif mark.kind in ("line", "dots"):
        axes.plot(xs, ys, "-" if mark.kind == "line" else ".", color=colour, lw=1.2, markersize=4)
    elif mark.kind == "rule":
        axes.axvline(xs[0], color=colour, lw=1, linestyle=(0, (3, 3)))
    if mark.kind == "symbol":
        axes.text(*mark.points[0], mark.text, c=colour, ha="center", va="center", gid="symbol")
    elif mark.text:
        x, y = sum(xs) / len(xs), sum(ys) / len(ys)
        align = {"start": "left", "end": "right"}.get(mark.kind, "center")
        paper = None if mark.kind == "box" else {"color": "white", "pad": 1}
        axes.text(x, y, mark.text, ha=align, va="center", size=7.5, bbox=paper)
