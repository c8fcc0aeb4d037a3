"""What `Cluster.metrics` returns."""

import csv
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.series import Series
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views.chart import interactive, panels, still
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.tables import Part, Table, as_html
from ddp_notebook.views.words import listed

_EMPTY = "Nothing has been logged. Call ddp_notebook.log(loss=...) in a %%ddp cell."
_STILL_POINTS = 3000


class Metrics(ChartReport):
    """The values given to `log`: in named runs, and otherwise in the last cell that called it."""

    def __init__(self, series: Sequence[Series], run: str | None = None) -> None:
        run = str(run) if isinstance(run, Real) else run  # as `log` reads it
        self._series = [each for each in series if run in (None, each.run)]
        if run is not None and not self._series:
            runs = listed((repr(each.run) for each in series if each.run), 20)
            advice = f"Choose from {runs}." if runs else "Name one with log(run=..., loss=...)."
            raise ArgumentError(f"There is no run {run!r:.80}. {advice}")

    def to_dict(self) -> dict[str, Any]:
        """Each name's points, as in `to_dict()["loss"]["mean"]`. A missing or NaN value is None.

        A name that runs have logged has them under "runs". Its own points are those that were
        logged with no run, or else the latest run's.
        """
        found: dict[str, Any] = {}
        for each in sorted(self._series, key=lambda series: series.run is None):
            own = found.setdefault(each.name, {})
            own |= _points(each)
            if each.run is not None:
                own.setdefault("runs", {})[each.run] = _points(each)
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the chart as a page that needs no network, or the values as a table.

        Args:
            path: It ends in .html or .csv. The table has a row for each point of each run and name.
                In a long run a point is the mean of `steps_per_point` steps, and has the last step.

        Example:
            >>> cluster.metrics().save("metrics.csv")
        """
        suffix = Path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            super().save(path)
        elif suffix == ".csv":
            with open(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
                csv.writer(file).writerows(_csv_rows(self._series))
        else:
            raise ArgumentError(
                f"save writes a page or a table, so {os.fspath(path)!r} must end in .html or .csv. "
                "For an image, use .plot().savefig(path)."
            )

    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        if not self._series:
            raise ClusterError(_EMPTY)
        charts, caption = still.charts(panels.of(self._series, points=interactive.POINTS))
        return charts, "", caption

    def _repr_html_(self) -> str:
        if not self._series:
            return as_html(self._parts())
        picture = still.html(panels.of(self._series, points=_STILL_POINTS))
        whole = panels.of(self._series, points=interactive.POINTS, names=interactive.NAMES)
        return interactive.html(whole, picture) + as_html(self._parts())

    def _parts(self) -> list[Part]:
        return [Table("Logged values", panels.rows(self._series)) if self._series else _EMPTY]


def _csv_rows(metrics: Sequence[Series]) -> Iterator[list[object]]:
    ranks = sorted({rank for each in metrics for rank in each.by_rank})
    heading = ["run", "name", "step", "mean", "min", "max", "steps_per_point"]
    yield [*heading, *(f"rank_{rank}" for rank in ranks)]
    for each in metrics:
        names = _as_text(each.run or ""), _as_text(each.name)
        for n, point in enumerate(zip(each.steps, each.mean, each.low, each.high, strict=True)):
            own = (each.by_rank[rank][n] if rank in each.by_rank else None for rank in ranks)
            yield [*names, *point, each.steps_per_point, *own]


def _as_text(name: str) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe before it."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _points(series: Series) -> dict[str, Any]:
    return {
        "steps": list(series.steps),
        "mean": _plain(series.mean),
        "min": _plain(series.low),
        "max": _plain(series.high),
        "ranks": {str(rank): _plain(values) for rank, values in series.by_rank.items()},
        "steps_per_point": series.steps_per_point,
        "retries": list(series.retries),
    }


def _plain(values: Iterable[float | None]) -> list[float | None]:
    return [value if value is not None and math.isfinite(value) else None for value in values]
