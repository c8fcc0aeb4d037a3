"""The values given to `log`, as a table and as one chart for each name."""

import math
from collections.abc import Sequence
from html import escape

from ddp_notebook.records.series import Series
from ddp_notebook.views.drawing.marks import BLUE, GREEN, GREY, ORANGE, RED, Chart, Mark
from ddp_notebook.views.drawing.svg import svg

_COLOURS = (BLUE, ORANGE, GREEN, RED, "#9b6fd6", "#b59b3c", "#e06bb5", "#27b5c4")
RUNS = len(_COLOURS)  # that are drawn
_PANELS = 12
_SVG_POINTS = 150  # few, since each frame of a running cell's chart is sent whole
_DOTTED_POINTS = 30


def caption(metrics: Sequence[Series]) -> str:
    n = len({each.name for each in metrics})
    more = f" The first {_PANELS} of {n} names are drawn." if n > _PANELS else ""
    if len({each.run for each in metrics} - {None}) > RUNS:
        more += f" The latest {RUNS} runs are drawn."
    if any(each.retries for each in metrics):
        more += " Dashed: a retry."
    return f"By step. Line: the mean over ranks. Band: the lowest to the highest rank.{more}"


def rows(metrics: Sequence[Series]) -> list[list[object]]:
    """A table of each name's first and last values."""
    heading = ["run", "name", "steps", "first", "last", "lowest rank", "highest rank"]
    table: list[list[object]] = [[*heading]]
    for c in (series for own in _by_name(metrics).values() for series in own):
        numbers = (f"{number:.4g}" for number in (c.mean[0], c.mean[-1], c.low[-1], c.high[-1]))
        table.append([c.run or "", c.name, f"to {c.steps[-1]:,}", *numbers])
    return table if any(each.run for each in metrics) else [row[1:] for row in table]


def html(metrics: Sequence[Series]) -> str:
    drawn = charts(metrics, _SVG_POINTS)
    panels = "".join(svg(c, {"aria-label": c.title}) for c in drawn)
    keys = "".join(
        f'<span style="display:inline-block;margin-right:14px"><b style="color:{colour}">■</b> '
        f"{escape(run)}</span>"
        for run, colour in drawn[0].legend.items()
    )
    legend = keys and f'<div style="font-size:12px">{keys}</div>'
    note = f'<div style="font-size:11px;opacity:.75">{caption(metrics)}</div>'
    return f'<div class="ddpn-chart tex2jax_ignore mathjax_ignore">{panels}{legend}{note}</div>'


def charts(metrics: Sequence[Series], most_points: float = math.inf) -> list[Chart]:
    """A chart for each name, with a line for each of the latest runs."""
    legend = _legend(metrics)
    drawn = [each for each in metrics if each.run is None or each.run in legend]
    panels = list(_by_name(drawn).values())[:_PANELS]
    return [_chart(lines, legend, most_points) for lines in panels]


def _by_name(metrics: Sequence[Series]) -> dict[str, list[Series]]:
    found: dict[str, list[Series]] = {each.name: [] for each in metrics}
    for series in sorted(metrics, key=lambda each: each.colour):
        found[series.name].append(series)
    return found


def _legend(metrics: Sequence[Series]) -> dict[str, str]:
    """The latest runs' colours. A run keeps its colour unless another that is drawn has it."""
    latest = list({each.run: each.colour for each in metrics if each.run}.items())[-RUNS:]
    legend: dict[str, str] = {}
    for run, number in sorted(latest, key=lambda item: item[1]):
        choices = (_COLOURS[(number + shift) % RUNS] for shift in range(RUNS))
        legend[run] = next(colour for colour in choices if colour not in legend.values())
    return legend


def _chart(lines: Sequence[Series], legend: dict[str, str], most_points: float) -> Chart:
    unnamed = GREY if legend else BLUE
    marks = [m for s in lines for m in _marks(s, legend.get(s.run or "", unnamed), most_points)]
    marks.sort(key=lambda mark: mark.kind != "area")
    steps = [step for mark in marks for step, _ in mark.points]
    values = [value for mark in marks for _, value in mark.points if not math.isnan(value)]
    retries = sorted({step for series in lines for step in series.retries})
    marks += [Mark("rule", [(s, 0)], RED, tooltip=f"A retry after step {s:,}") for s in retries]
    steps += retries
    x, y = (min(steps), max(steps)), (max(values, default=0), min(values, default=0))
    title = _short(lines[0].name) + (f"  {lines[0].mean[-1]:.4g}" if len(lines) == 1 else "")
    ticks = {step: f"{step:,}" for step in x}, {value: f"{value:.3g}" for value in y if values}
    return Chart(marks, x, y, (340, 170), (58, 24, 8, 22), title, *ticks, legend=legend)


def _marks(series: Series, colour: str, most_points: float) -> list[Mark]:
    every = list(zip(series.steps, series.mean, series.low, series.high, strict=True))
    length = max(1, math.ceil(len(every) / most_points))
    points = [_averaged(every[i : i + length]) for i in range(0, len(every), length)]
    line = [(step, mean) for step, mean, _, _ in points]
    marks = [
        Mark("line", line, colour),
        *[Mark("dots", line, colour)] * (len(line) < _DOTTED_POINTS),
    ]
    finite = [point for point in points if not math.isnan(point[1])]
    band = [(p[0], p[3]) for p in finite] + [(p[0], p[2]) for p in reversed(finite)]
    return marks if band == band[::-1] else [Mark("area", band, colour), *marks]


def _short(name: str) -> str:
    """A name without its middle, if it would push the value out of the panel."""
    return name if len(name) <= 24 else f"{name[:9]}…{name[-14:]}"


def _averaged(points: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    """The last step, then the mean of each value over the finite points, or NaN if none is."""
    finite = [point[1:] for point in points if math.isfinite(sum(point))] or [(math.nan,) * 3]
    return points[-1][0], *(
        sum(v / len(finite) for v in each) for each in zip(*finite, strict=True)
    )
