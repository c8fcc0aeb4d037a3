"""What `Cluster.metrics` returns."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.series import Series
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views.chart import panels
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.tables import Part, Table, as_html
from ddp_notebook.views.words import listed

_EMPTY = "Nothing has been logged. Call ddp_notebook.log(loss=...) in a %%ddp cell."


class Metrics(ChartReport):
    """The values given to `log`: in named runs, and otherwise in the last cell that called it."""

    def __init__(self, series: Sequence[Series], run: str | None = None) -> None:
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

    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        if not self._series:
            raise ClusterError(_EMPTY)
        return panels.charts(self._series), "", panels.caption(self._series)

    def _repr_html_(self) -> str:
        return (panels.html(self._series) if self._series else "") + as_html(self._parts())

    def _parts(self) -> list[Part]:
        return [Table("Logged values", panels.rows(self._series)) if self._series else _EMPTY]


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
