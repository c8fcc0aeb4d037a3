"""Stores the values that the ranks pass to `log`, in bounded memory."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, MutableSequence
from dataclasses import replace

from ddp_notebook.records.series import Scalars, Series

POINTS = 2048


class _Points:
    """One metric's points, in order, as columns of numbers. A point covers `width` steps.

    It has the last of those steps, and each rank's sum and count of values.
    """

    def __init__(self) -> None:
        self.width, self.next_step = 1, 0
        self.retries: list[int] = []  # the last step before each
        self.goes_back = False  # its next values are a retry's first
        self._steps: MutableSequence[int] = array("q")
        self._ranks: dict[int, tuple[array[float], array[int]]] = {}

    def add(self, rank: int, values: Iterable[tuple[int, float, int]]) -> None:
        """Each of the `values` is a step, a sum and a count."""
        if rank not in self._ranks:
            self._ranks[rank] = (
                array("d", [0]) * len(self._steps),
                array("q", [0]) * len(self._steps),
            )
        totals, counts = self._ranks[rank]
        for step, total, count in values:
            at = self._point_for(step)
            totals[at] += total
            counts[at] += count
            self.next_step = max(self.next_step, step + 1)

    def _point_for(self, step: int) -> int:
        if step.bit_length() > 63:  # too large for an array
            self._steps = list(self._steps)
        steps, first = self._steps, step - step % self.width
        at = bisect_left(steps, first)
        if at < len(steps) and steps[at] < first + self.width:
            steps[at] = max(steps[at], step)
        else:
            steps.insert(at, step)
            for totals, counts in self._ranks.values():
                totals.insert(at, 0)
                counts.insert(at, 0)
        return at

    def drop_from(self, step: int) -> None:
        at = bisect_left(self._steps, step - step % self.width)
        del self._steps[at:]
        for totals, counts in self._ranks.values():
            del totals[at:], counts[at:]
        self.width = self.width if self._steps else 1
        self.next_step = min(self.next_step, step)

    def downsample(self) -> None:
        while len(self._steps) > POINTS:
            steps, ranks = self._steps, self._ranks
            self._steps, self._ranks, self.width = array("q"), {}, 2 * self.width
            for rank, columns in ranks.items():
                self.add(rank, zip(steps, *columns, strict=True))

    def series(self, name: str) -> Series:
        by_rank = {
            rank: [total / n if n else None for total, n in zip(totals, counts, strict=True)]
            for rank, (totals, counts) in sorted(self._ranks.items())
            if any(counts)
        }
        points = zip(*by_rank.values(), strict=True)
        means = ([mean for mean in point if mean is not None] for point in points)
        # `min` and `max` would let a NaN through or not, by its position.
        rows = [[math.nan] if any(map(math.isnan, row)) else row for row in means]
        return Series(
            name,
            steps=list(self._steps),
            by_rank=by_rank,
            mean=[sum(row) / len(row) for row in rows],
            low=list(map(min, rows)),
            high=list(map(max, rows)),
            steps_per_point=self.width,
            retries=tuple(self.retries),
        )


class MetricStore:
    """The notebook's store of logged values: the named runs', and the last logging cell's others.

    A metric is exact for up to `POINTS` steps, and then averaged over steps.
    """

    def __init__(self) -> None:
        self._runs: dict[str | None, dict[str, _Points]] = {}  # the last that was logged is last
        self._colours: dict[str, int] = {}
        self._of_items: set[str | None] = set()
        self._of_cell: set[tuple[str | None, str]] = set()  # each a run and a name

    def begin_cell(self) -> None:
        self._runs.pop(None, None)
        self._of_cell.clear()

    def add(self, rank: int, scalars: Scalars) -> None:
        run = scalars.run
        metrics = self._runs[run] = self._runs.pop(run, {})
        self._of_items.add(run) if scalars.is_items else self._of_items.discard(run)
        if run is not None:
            self._colours.setdefault(run, len(self._colours))
        for name, (steps, values) in scalars.series.items():
            series = metrics.setdefault(name, _Points())
            is_new = (run, name) not in self._of_cell
            if (is_new or series.goes_back) and steps[0] < series.next_step:
                series.drop_from(steps[0])  # the run has begun again, or gone back to a checkpoint
            if is_new:
                series.retries = [step for step in series.retries if step < steps[0]]
            series.goes_back = False
            self._of_cell.add((run, name))
            series.add(rank, zip(steps, values, [1] * len(steps), strict=True))
            series.downsample()

    def restore(self, saved: Iterable[Series]) -> None:
        """Take back what `read` gave in an earlier process. Each point counts as one value."""
        for each in saved:
            points = self._runs.setdefault(each.run, {}).setdefault(each.name, _Points())
            points.width, points.retries = each.steps_per_point, list(each.retries)
            for rank, values in each.by_rank.items():
                pairs = zip(each.steps, values, strict=True)
                points.add(rank, ((step, value, 1) for step, value in pairs if value is not None))
            if each.run is not None:
                self._colours[each.run] = each.colour

    def mark_retry(self) -> None:
        """Mark where the cell's metrics end. The steps that it logs again replace the lost ones."""
        for run, name in self._of_cell:
            series = self._runs[run][name]
            series.retries.append(series.next_step - 1)
            series.goes_back = True

    def next_steps(self) -> dict[str, dict[str, int]]:
        """For each named run, the step at which each of its metrics goes on."""
        named = ((run, self._runs[run]) for run in self._colours if run not in self._of_items)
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
