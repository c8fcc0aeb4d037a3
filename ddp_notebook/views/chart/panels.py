"""The values given to `log`, as a table and as a panel for each name.

`interactive.py` shows the panels in a browser, and `still.py` makes a picture of them.
"""

import colorsys
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_notebook.records.series import Event, EventKind, Series
from ddp_notebook.views.chart import outliers
from ddp_notebook.views.drawing.marks import BLUE, GREEN, ORANGE, RED

_PURPLE = "#9b6fd6"
_COLOURS = (BLUE, ORANGE, GREEN, RED, _PURPLE, "#b59b3c", "#e06bb5", "#27b5c4")
_RUNS = 200  # that are drawn
_LARGEST = 1e300  # the length of an axis beyond this could overflow
# For each kind of event: its symbol, its colour and its name.
SYMBOLS: dict[EventKind, tuple[str, str, str]] = {
    "save": ("◆", GREEN, "save"),
    "load": ("▶", BLUE, "load"),
    "fault": ("■", RED, "fault"),
    "retry": ("◀", ORANGE, "retry"),
    "now": ("●", _PURPLE, "--now"),
}


@dataclass(frozen=True)
class Panel:
    """One name's lines, in the order their runs began. Their `events` include the retries."""

    name: str
    lines: Sequence[Series]
    thinning: Sequence[int]  # for each line, how many stored points make one

    @functools.cached_property
    def ordinary(self) -> tuple[float, float] | None:
        """The range to show, if there are outliers."""
        return outliers.ordinary_range(self.lines)


@dataclass(frozen=True)
class Panels:
    """The whole chart."""

    panels: Sequence[Panel]
    runs: dict[str | None, tuple[str, str]]  # each one's label and colour
    note: str

    @property
    def has_legend(self) -> bool:
        return list(self.runs) != [None]


def rows(metrics: Sequence[Series]) -> list[list[object]]:
    """A table of each name's first and last values."""
    heading = ["run", "name", "steps", "first", "last", "lowest rank", "highest rank"]
    table: list[list[object]] = [[*heading]]
    for c in (series for own in _by_name(metrics).values() for series in own):
        numbers = (f"{number:.4g}" for number in (c.mean[0], c.mean[-1], c.low[-1], c.high[-1]))
        table.append([c.run or "", c.name, f"to {c.steps[-1]:,}", *numbers])
    return table if any(each.run for each in metrics) else [row[1:] for row in table]


def of(metrics: Sequence[Series], *, points: int, names: int = 12, fewest: int = 12) -> Panels:
    """The chart of the first `names`, with about so many `points`, or `fewest` to a line."""
    runs = list(dict.fromkeys(each.run for each in metrics))
    latest = {None, *runs[-_RUNS:]}
    by_name = _by_name([each for each in metrics if each.run in latest])
    drawn = dict(list(by_name.items())[:names])
    lines = sorted((each for own in drawn.values() for each in own), key=lambda each: each.colour)
    share = max(fewest, points // len(lines))
    panels = []
    for name, own in drawn.items():
        # Powers of two, so that one frame's points are mostly the last one's.
        lengths = [1 << (math.ceil(len(each.steps) / share) - 1).bit_length() for each in own]
        panels.append(Panel(name, list(map(_thinned, own, lengths)), lengths))
    legend = {
        each.run: (each.run or each.cell or "unnamed", _colour(each.colour)) for each in lines
    }
    if list(legend) == [None]:
        legend[None] = "", BLUE
    notes = ["By step."]
    if any(each.low != each.high for each in lines):
        notes.append("Line: the mean over ranks. Band: the lowest to the highest rank.")
    if len(by_name) > names:
        notes.append(f"The first {names} of {len(by_name)} names are drawn.")
    if len(runs) > _RUNS:
        notes.append(f"The latest {_RUNS} of {len(runs):,} runs are drawn.")
    return Panels(panels, legend, " ".join(notes))


def _by_name(metrics: Sequence[Series]) -> dict[str, list[Series]]:
    found: dict[str, list[Series]] = {each.name: [] for each in metrics}
    for series in sorted(metrics, key=lambda each: each.colour):
        found[series.name].append(series)
    return found


def _colour(number: int) -> str:
    """A run's colour. After the first few, each is a golden angle from the one before."""
    if number < len(_COLOURS):
        return _COLOURS[number]
    shade = colorsys.hls_to_rgb(number * 0.381966 % 1, (0.42, 0.52, 0.6)[number % 3], 0.6)
    return "#" + "".join(f"{round(255 * part):02x}" for part in shade)


def _thinned(series: Series, length: int) -> Series:
    """The line with neighbours averaged. Its first and its last point stay as they are."""
    n = len(series.steps)
    cuts = [0, *range(1, n - 1, length), *([n - 1] if n > 1 else []), n]
    spans = list(itertools.pairwise(cuts))

    def averaged(values: list[float]) -> list[float]:
        means = (sum(values[a:b]) / (b - a) for a, b in spans)
        return [mean * math.inf if abs(mean) > _LARGEST else mean for mean in means]

    retries = (Event("retry", "A retry", step) for step in series.retries)
    return replace(
        series,
        steps=[series.steps[b - 1] for _, b in spans],
        mean=averaged(series.mean),
        low=averaged(series.low),
        high=averaged(series.high),
        steps_per_point=series.steps_per_point * length,
        events=(*series.events, *retries),
    )
