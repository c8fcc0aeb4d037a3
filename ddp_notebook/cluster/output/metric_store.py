"""Stores the values that the ranks pass to `log`, in bounded memory."""

import math
from dataclasses import replace

from ddp_notebook.records.series import Scalars, Series

POINTS = 2048


class _Points:
    """One metric. A point covers `width` steps, with each rank's sum, count and last step."""

    def __init__(self) -> None:
        self.width, self.next_step = 1, 0
        self.points: dict[int, dict[int, tuple[float, int, int]]] = {}

    def add(self, rank: int, step: int, total: float, count: int = 1) -> None:
        point = self.points.setdefault(step // self.width, {})
        before, counted, last = point.get(rank, (0.0, 0, step))
        point[rank] = before + total, counted + count, max(last, step)
        self.next_step = max(self.next_step, step + 1)

    def drop_from(self, step: int) -> None:
        self.points = {key: p for key, p in self.points.items() if key < step // self.width}
        self.width = self.width if self.points else 1
        self.next_step = min(self.next_step, step)

    def downsample(self) -> None:
        while len(self.points) > POINTS:
            points, self.points, self.width = self.points, {}, 2 * self.width
            for point in points.values():
                for rank, (total, count, step) in point.items():
                    self.add(rank, step, total, count)

    def series(self, name: str) -> Series:
        points = [self.points[key] for key in sorted(self.points)]
        means = [{rank: total / n for rank, (total, n, _) in point.items()} for point in points]
        # `min` and `max` would let a NaN through or not, by its position.
        rows = [[math.nan] if any(map(math.isnan, m.values())) else [*m.values()] for m in means]
        return Series(
            name,
            steps=[max(step for _, _, step in point.values()) for point in points],
            by_rank={rank: [m.get(rank) for m in means] for rank in sorted(set().union(*means))},
            mean=[sum(row) / len(row) for row in rows],
            low=list(map(min, rows)),
            high=list(map(max, rows)),
            steps_per_point=self.width,
        )


class MetricStore:
    """The named runs' metrics, and the others of the last cell that logged.

    Each is exact for up to `POINTS` steps, and then averaged over steps.
    """

    def __init__(self) -> None:
        self._runs: dict[str | None, dict[str, _Points]] = {}  # the last that was logged is last
        self._colours: dict[str, int] = {}
        self._of_cell: set[tuple[str | None, str]] = set()  # each a run and a name

    def begin_cell(self) -> None:
        self._runs.pop(None, None)
        self._of_cell.clear()

    def add(self, rank: int, scalars: Scalars) -> None:
        run = scalars.run
        metrics = self._runs[run] = self._runs.pop(run, {})
        if run is not None:
            self._colours.setdefault(run, len(self._colours))
        for name, (steps, values) in scalars.series.items():
            series = metrics.setdefault(name, _Points())
            if (run, name) not in self._of_cell and steps[0] < series.next_step:
                series.drop_from(steps[0])  # the run has begun again, or gone back to a checkpoint
            self._of_cell.add((run, name))
            for step, value in zip(steps, values, strict=True):
                series.add(rank, step, value)
            series.downsample()

    def next_steps(self) -> dict[str, dict[str, int]]:
        """For each named run, the step at which each of its metrics goes on."""
        named = ((run, self._runs[run]) for run in self._colours)
        return {run: {name: each.next_step for name, each in own.items()} for run, own in named}

    def read(self) -> list[Series]:
        """Everything, with the run that was logged last at the end."""
        return [self._series(run, name) for run, metrics in self._runs.items() for name in metrics]

    def read_cell(self, most_runs: int) -> list[Series]:
        """What the last cell logged, with the same metrics of the latest other runs."""
        compared = {name for run, name in self._of_cell if run is not None}
        runs = [run for run, own in self._runs.items() if run and compared & own.keys()]
        unnamed = [self._series(None, name) for name in self._runs.get(None, ())]
        shown = ((run, name) for run in runs[-most_runs:] for name in self._runs[run])
        return unnamed + [self._series(run, name) for run, name in shown if name in compared]

    def _series(self, run: str | None, name: str) -> Series:
        series = self._runs[run][name].series(name)
        return series if run is None else replace(series, run=run, colour=self._colours[run])
