"""The values given to `log`, as a table and as one chart for each name."""

import math
from collections.abc import Sequence

from ddp_notebook.records.series import Series
from ddp_notebook.views.drawing.marks import BLUE, Chart, Mark
from ddp_notebook.views.drawing.svg import svg

_PANELS = 12
_SVG_POINTS = 150  # few, since each frame of a running cell's chart is sent whole
_DOTTED_POINTS = 30


def caption(metrics: Sequence[Series]) -> str:
    n = len(metrics)
    more = f" The first {_PANELS} of {n} names are drawn." if n > _PANELS else ""
    return f"By step. Line: the mean over ranks. Band: the lowest to the highest rank.{more}"


def rows(metrics: Sequence[Series]) -> list[list[object]]:
    """A table of each name's first and last values."""
    table: list[list[object]] = [["name", "steps", "first", "last", "lowest rank", "highest rank"]]
    for c in metrics:
        numbers = (c.mean[0], c.mean[-1], c.low[-1], c.high[-1])
        table.append([c.name, f"to {c.steps[-1]:,}", *(f"{number:.4g}" for number in numbers)])
    return table


def html(metrics: Sequence[Series]) -> str:
    panels = "".join(svg(c, {"aria-label": c.title}) for c in charts(metrics, _SVG_POINTS))
    note = f'<div style="font-size:11px;opacity:.75">{caption(metrics)}</div>'
    return f'<div class="ddpn-chart tex2jax_ignore mathjax_ignore">{panels}{note}</div>'


def charts(metrics: Sequence[Series], most_points: float = math.inf) -> list[Chart]:
    return [_chart(series, most_points) for series in metrics[:_PANELS]]


def _chart(series: Series, most_points: float) -> Chart:
    every = list(zip(series.steps, series.mean, series.low, series.high, strict=True))
    length = max(1, math.ceil(len(every) / most_points))
    points = [_averaged(every[i : i + length]) for i in range(0, len(every), length)]
    line = [(step, mean) for step, mean, _, _ in points]
    marks = [Mark("line", line, BLUE), *[Mark("dots", line, BLUE)] * (len(line) < _DOTTED_POINTS)]
    finite = [point for point in points if not math.isnan(point[1])]
    band = [(p[0], p[3]) for p in finite] + [(p[0], p[2]) for p in reversed(finite)]
    if band != band[::-1]:  # the ranks differ
        marks.insert(0, Mark("area", band, BLUE))
    x, values = (line[0][0], line[-1][0]), [value for _, value in band] or [0]
    y, title = (max(values), min(values)), f"{_short(series.name)}  {series.mean[-1]:.4g}"
    ticks = {step: f"{step:,}" for step in x}, {value: f"{value:.3g}" for value in y if band}
    return Chart(marks, x, y, (340, 170), (58, 24, 8, 22), title, *ticks)


def _short(name: str) -> str:
    """A name without its middle, if it would push the value out of the panel."""
    return name if len(name) <= 24 else f"{name[:9]}…{name[-14:]}"


def _averaged(points: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    """The last step, then the mean of each value over the finite points, or NaN if none is."""
    finite = [point[1:] for point in points if math.isfinite(sum(point))] or [(math.nan,) * 3]
    return points[-1][0], *(
        sum(v / len(finite) for v in each) for each in zip(*finite, strict=True)
    )
