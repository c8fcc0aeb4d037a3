"""Stores the values that the ranks pass to `log`, in bounded memory."""

import itertools
import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, MutableSequence
from dataclasses import replace

from ddp_notebook.records.series import Event, Scalars, Series

POINTS = 2048
_EVENTS = 100  # of one metric
_FEW_RUNS = 8


class _Points:
    """One metric's points, in order, as columns of numbers. A point covers `width` steps.

    It has the last of those steps, and each rank's sum and count of values.
    """

    def __init__(self) -> None:
        self.width, self.next_step = 1, 0
        self.retries: list[int] = []  # the last step before each
        self.events: list[Event] = []
        self.goes_back = False  # its next values are a retry's first
        self._steps: MutableSequence[int] = array("q")
        self._ranks: dict[int, tuple[array[float], array[int]]] = {}
        self._series: Series | None = None  # until a point changes

    def is_mostly_before(self, step: int) -> bool:
        return bool(self._steps) and self._steps[0] + self._steps[-1] < 2 * step

    def mark(self, event: Event, step: int) -> None:
        """Once there are too many events, every second save or load is dropped, or the oldest."""
        if (event := replace(event, step=step, text=event.text[:200])) not in self.events:
            self.events.append(event)
        if len(self.events) > _EVENTS:
            routine = [each for each in self.events[:-1] if each.kind in ("save", "load")]
            dropped = set(routine[::2] or self.events[:1])
            self.events = [each for each in self.events if each not in dropped]

    def add(self, rank: int, values: Iterable[tuple[int, float, int]]) -> None:
        """Each of the `values` is a step, a sum and a count."""
        if rank not in self._ranks:
            self._ranks[rank] = (
                array("d", [0]) * len(self._steps),
                array("q", [0]) * len(self._steps),
            )
        (totals, counts), self._series = self._ranks[rank], None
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
        self._series = None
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
        self._series = self._series or self._averaged(name)
        return replace(self._series, retries=tuple(self.retries), events=tuple(self.events))

    def _averaged(self, name: str) -> Series:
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
        )


class MetricStore:
    """The notebook's store of logged values: the named runs', and the last logging cell's others.

    A metric is exact for up to `POINTS` steps, and then averaged over steps.
    """

    def __init__(self) -> None:
        self._runs: dict[str | None, dict[str, _Points]] = {}  # the last that was logged is last
        self._colours: dict[str, int] = {}
        self._of_items: set[str | None] = set()  # the runs that no cell goes on with
        self._models: dict[str, frozenset[str]] = {}  # the keys of those that each run has trained
        self._of_cell: set[tuple[str | None, str]] = set()  # each a run and a name
        self._of_origin: set[tuple[str | None, str]] = set()  # likewise, of its notebook's cell
        self._label = self._origin = ""
        self._latest: dict[int, str | None] = {}  # by rank, its last run in this cell
        self._loads: dict[int, Event] = {}  # by rank, until its next values

    def begin_cell(self, label: str = "", origin: str = "") -> None:
        """Cells with the same `origin` are one notebook cell's sweep, and each is a run of it."""
        if not origin or origin != self._origin:
            self._of_origin.clear()
        elif unnamed := self._runs.get(None):
            self._of_origin |= {(self._set_aside(self._label, unnamed), name) for name in unnamed}
        self._label, self._origin = label, origin
        self._runs.pop(None, None)
        self._of_cell.clear()
        self._latest.clear()

    def add(self, rank: int, scalars: Scalars) -> None:
        if event := scalars.event:
            if event.kind == "load":
                self._loads[rank] = event
            else:
                self.mark(event, [rank])
            return
        run = self._latest[rank] = scalars.run
        if run is not None:
            if scalars.is_new_model:
                self._begin_again(run, scalars)
            self._models[run] = self._models.get(run, frozenset()) | scalars.models
            self._colours.setdefault(run, len(self._colours))
        metrics = self._runs[run] = self._runs.pop(run, {})
        self._of_items.add(run) if scalars.is_items else self._of_items.discard(run)
        for name, (steps, values) in scalars.series.items():
            series = metrics.setdefault(name, _Points())
            is_new = (run, name) not in self._of_cell
            if (is_new or series.goes_back) and steps[0] < series.next_step:
                series.drop_from(steps[0])  # the run has begun again, or gone back to a checkpoint
            if is_new:
                series.retries = [step for step in series.retries if step < steps[0]]
                series.events = [each for each in series.events if each.step < steps[0]]
            series.goes_back = False
            self._of_cell.add((run, name))
            self._of_origin.add((run, name))
            series.add(rank, zip(steps, values, [1] * len(steps), strict=True))
            series.downsample()
        if load := self._loads.pop(rank, None):
            firsts = {name: steps[0] for name, (steps, _) in scalars.series.items()}
            for name, step in firsts.items():  # a rarer metric's `step=` may be well past the load
                if 0 < step <= next(iter(firsts.values())):
                    metrics[name].mark(load, step - 1)

    def _begin_again(self, run: str, scalars: Scalars) -> None:
        """If a new model's values would replace most of a curve, keep that under another name.

        Later steps than that are those of a run that a framework has resumed in a new model.
        """
        metrics = self._runs.get(run, {})
        old = {name: each for name, each in metrics.items() if (run, name) not in self._of_cell}
        firsts = ((old[name], own[0]) for name, (own, _) in scalars.series.items() if name in old)
        if any(not series.is_mostly_before(step) for series, step in firsts):
            names = (f"{run} (earlier {number})" for number in itertools.count(1))
            earlier = self._set_aside(next(each for each in names if each not in self._runs), old)
            self._colours[earlier], self._colours[run] = self._colours[run], self._colours[earlier]
            self._runs[run] = {name: each for name, each in metrics.items() if name not in old}
            self._of_origin |= {(earlier, name) for name in old if (run, name) in self._of_origin}
            self._models.pop(run, None)

    def _set_aside(self, run: str, metrics: dict[str, _Points]) -> str:
        self._runs[run] = metrics
        self._colours.setdefault(run, len(self._colours))
        self._of_items.add(run)
        return run

    def mark(self, event: Event, ranks: Iterable[int] | None = None) -> None:
        """Mark the end of what these ranks have last logged to in this cell. By default, all."""
        chosen = self._latest if ranks is None else ranks
        runs = {None, *(self._latest[rank] for rank in chosen if rank in self._latest)}
        for run, name in self._of_cell:
            if run in runs:
                series = self._runs[run][name]
                series.mark(event, series.next_step - 1)

    def end_item(self, rank: int) -> None:
        """What happens on this rank from now on is not about the run that it logged to last."""
        self._latest.pop(rank, None)
        self._loads.pop(rank, None)

    def restore(self, saved: Iterable[Series]) -> None:
        """Take back what `read` gave in an earlier process. Each point counts as one value."""
        for each in saved:
            points = self._runs.setdefault(each.run, {}).setdefault(each.name, _Points())
            points.width, points.retries = each.steps_per_point, list(each.retries)
            points.events = list(each.events)
            for rank, values in each.by_rank.items():
                pairs = zip(each.steps, values, strict=True)
                points.add(rank, ((step, value, 1) for step, value in pairs if value is not None))
            if each.run is not None:
                self._colours[each.run], self._models[each.run] = each.colour, each.models
                self._of_items.update([each.run] * each.is_items)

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

    def run_models(self) -> dict[str, frozenset[str]]:
        """For each named run that may go on, the keys of the models that it has trained."""
        return {run: keys for run, keys in self._models.items() if run not in self._of_items}

    def read_cell(self, *, with_others: bool) -> list[Series]:
        """What the last cell logged, and `with_others` the same metrics of other runs.

        Those are the rest of its sweep, and for a named run the other named ones. Other sweeps'
        runs join only a chart of few.
        """
        logged = self._of_origin if with_others else self._of_cell
        shown, compared = {run for run, _ in logged}, {name for run, name in logged if run}
        if with_others:
            others = [run for run, own in self._runs.items() if run and compared & own.keys()]
            if shown - self._of_items - {None}:
                shown.update(run for run in others if run not in self._of_items)
            spare = [r for r in reversed(others) if r in self._of_items and r not in shown]
            shown.update(spare[: max(0, _FEW_RUNS - len(shown))])
        named = ((run, name) for run, own in self._runs.items() if run in shown for name in own)
        unnamed = [self._series(None, name) for name in self._runs.get(None, ())]
        return unnamed + [
            self._series(run, name) for run, name in named if run and name in compared
        ]

    def _series(self, run: str | None, name: str) -> Series:
        series = self._runs[run][name].series(name)
        if run is None:
            return replace(series, cell=self._label, colour=len(self._colours))
        is_items, models = run in self._of_items, self._models.get(run, frozenset())
        return replace(series, run=run, colour=self._colours[run], is_items=is_items, models=models)
