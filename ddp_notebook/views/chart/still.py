"""The chart of logged values as a picture: for `plot`, and for where scripts do not run."""

import itertools
import math
from collections.abc import Iterator
from html import escape

from ddp_notebook.records.series import Series
from ddp_notebook.views.chart.panels import SYMBOLS, Panel, Panels
from ddp_notebook.views.drawing.marks import Chart, Mark, Point
from ddp_notebook.views.drawing.svg import image
from ddp_notebook.views.drawing.ticks import ticks

_DOTTED_POINTS = 30
_BANDED_LINES = 8
_OFF_SCALE = {"▲": "above the scale", "▼": "below the scale", "✕": "NaN or infinite"}


def charts(whole: Panels) -> tuple[list[Chart], str]:
    """A chart for each panel, and their caption."""
    drawn = [_chart(panel, whole) for panel in whole.panels]
    used = {mark.text for chart in drawn for mark in chart.marks}
    meanings = _OFF_SCALE | {symbol: name for symbol, _, name in SYMBOLS.values()}
    key = [f"{symbol} {name}." for symbol, name in meanings.items() if symbol in used]
    return drawn, " ".join([whole.note, *key])


def html(whole: Panels) -> str:
    """The picture in markup that a sanitiser leaves alone. It needs no matplotlib."""
    drawn, caption = charts(whole)
    images = "".join(image(chart, f"A chart of {chart.title}") for chart in drawn)
    swatch = '<span style="color:{}">■</span>&nbsp;{} &nbsp; '
    keys = "".join(swatch.format(colour, escape(run)) for run, colour in drawn[0].legend.items())
    return f"{images}<p>{keys}</p><p>{escape(caption)}</p>"


def _chart(panel: Panel, whole: Panels) -> Chart:
    lines = panel.lines
    events = {(each.kind, each.step) for line in lines for each in line.events}
    steps = [step for line in lines for step in (line.steps[0], line.steps[-1])]
    steps += [step for _, step in events]
    values = [v for line in lines for v in (*line.low, *line.high, *line.mean) if math.isfinite(v)]
    x = _padded(min(steps), max(steps), 0.01, 1)
    low, high = panel.ordinary or (min(values, default=0), max(values, default=1))
    low, high = _padded(low, high, 0.07, abs(high) / 10 if abs(high) > 1e-290 else 1)
    marks = []
    for line in lines:
        colour = whole.runs[line.run][1]
        marks += _band(line, colour, low, high) if len(lines) <= _BANDED_LINES else []
        marks += _line(line, colour, low, high)
    for kind, step in sorted(events):
        symbol, colour, _ = SYMBOLS[kind]
        marks += [] if kind == "save" else [Mark("rule", [(float(step), low)], colour)]
        marks.append(Mark("symbol", [(float(step), low)], colour, symbol))
    marks.sort(key=lambda mark: (mark.kind != "area", mark.kind == "symbol"))
    title = _short(panel.name) + (f"  {lines[0].mean[-1]:.4g}" if len(lines) == 1 else "")
    size = (620, 250) if len(whole.panels) == 1 else (380, 200)
    axes = ticks(*x, 6, whole=True), ticks(low, high, 7)
    legend = dict(whole.runs.values()) if whole.has_legend else {}
    return Chart(marks, x, (high, low), size, (58, 26, 14, 22), title, *axes, "", legend, True)


def _padded(low: float, high: float, share: float, if_equal: float) -> Point:
    """A range with room at both ends. One that floats cannot divide counts as a single value."""
    largest = max(abs(low), abs(high))
    is_single = high - low <= max(1e-9 * largest, 1e-290)
    room = max(if_equal, 1e-6 * largest) if is_single else (high - low) * share
    return low - room, high + room


def _band(line: Series, colour: str, low: float, high: float) -> list[Mark]:
    shown = [n for n, mean in enumerate(line.mean) if low <= mean <= high]
    upper = [(float(line.steps[n]), min(line.high[n], high)) for n in shown]
    lower = [(float(line.steps[n]), max(line.low[n], low)) for n in shown]
    return [] if upper == lower else [Mark("area", upper + lower[::-1], colour)]


def _line(line: Series, colour: str, low: float, high: float) -> Iterator[Mark]:
    """The stretches that are on the scale, and a symbol where each of the others begins."""

    def symbol_at(n: int) -> str:
        value = line.mean[n]
        return "✕" if not math.isfinite(value) else "▲" * (value > high) + "▼" * (value < low)

    def point(n: int) -> Point:
        value = line.mean[n]
        return float(line.steps[n]), min(max(value, low), high) if math.isfinite(value) else high

    for is_off, group in itertools.groupby(range(len(line.steps)), lambda n: bool(symbol_at(n))):
        own = list(group)
        if is_off:
            firsts = {symbol_at(n): point(n) for n in reversed(own)}
            yield from (Mark("symbol", [at], colour, symbol) for symbol, at in firsts.items())
            continue
        joined = range(max(own[0] - 1, 0), min(own[-1] + 2, len(line.steps)))
        yield Mark("line", [point(n) for n in joined if math.isfinite(line.mean[n])], colour)
        if len(own) == 1 or (len(line.steps) < _DOTTED_POINTS and line.steps_per_point == 1):
            yield Mark("dots", list(map(point, own)), colour)


def _short(name: str) -> str:
    """A name without its middle, if it would push the value out of the panel."""
    return name if len(name) <= 30 else f"{name[:11]}…{name[-18:]}"
