"""What `tune` returns."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ddp_notebook.records.graphs import WrapLine
from ddp_notebook.records.trials import Alone, Timing
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views.chart import panel
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.tables import Part, Table, Verbatim, as_html
from ddp_notebook.views.timings import chart
from ddp_notebook.views.words import not_kept

_STANDARD_ERRORS = 2.5
_SAME = 0.1  # a speedup this near to 1 is none
_GOOD = 0.75  # of the number of ranks, from which a speedup needs no advice
_MORE_WORK = (
    "give each rank more work for each all-reduce: a larger batch, or several under no_sync(). "
    "That does not help ranks that share their cores or their GPU."
)


class Tuning(ChartReport):
    """The result of `tune`: a step's time for each way to wrap. `best` is `wrap`'s keywords."""

    _alone: Alone | None = None  # a report that an earlier release saved has none

    def __init__(
        self,
        timings: Sequence[Timing],
        line: WrapLine | None = None,
        not_kept: Sequence[str] = (),
        alone: Alone | None = None,
    ) -> None:
        self._alone = alone
        self._timings, self._names, self._not_kept = timings, line or WrapLine(), not_kept
        self._fastest = min(timings, key=lambda each: statistics.median(each.seconds))
        self.best = dict(self._fastest.keywords)

    def to_dict(self) -> dict[str, Any]:
        """`best`, `line`, `alone_ms`, `speedup` and the `ways`' times: `r.to_dict()["ways"]`."""
        alone = statistics.median(self._alone.seconds) if self._speedup() and self._alone else None
        return {
            "best": self._fastest.label,
            "line": self._line(),
            "alone_ms": alone and alone * 1000,
            "speedup": self._speedup(),
            "ways": [
                {
                    "label": each.label,
                    "step_ms": statistics.median(each.seconds) * 1000,
                    "rounds_ms": [seconds * 1000 for seconds in each.seconds],
                    "within_noise": self._is_close(each),
                }
                for each in self._timings
            ],
        }

    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        return [chart(self._timings)], "", ""

    def _repr_html_(self) -> str:
        label = "A bar for each median, a dot for each round"
        return as_html(self._parts()) + panel.html(chart(self._timings), label)

    def _is_close(self, timing: Timing) -> bool:
        """Whether its difference from the fastest, round by round, could be chance."""
        gaps = [a - b for a, b in zip(timing.seconds, self._fastest.seconds, strict=True)]
        error = statistics.stdev(gaps) / math.sqrt(len(gaps))
        return statistics.mean(gaps) <= _STANDARD_ERRORS * error

    def _speedup(self) -> float | None:
        """The ranks' rows in a second, over one rank's alone. Each keeps its batch."""
        if not (self._alone and self._alone.seconds):
            return None
        ratio = statistics.median(self._alone.seconds) / statistics.median(self._fastest.seconds)
        return self._alone.ranks * ratio

    def _scaling(self) -> list[str]:
        if self._alone is None:
            return []
        if (speedup := self._speedup()) is None:
            return [f"One rank alone could not be timed. {self._alone.obstacle}"]
        ranks = self._alone.ranks
        alone, together = (
            statistics.median(t.seconds) * 1000 for t in (self._alone, self._fastest)
        )
        if speedup < 1 - _SAME:
            verdict = f"are {1 / speedup:.1f} times slower than one"
        elif speedup <= 1 + _SAME:
            verdict = "are no faster than one"
        else:
            verdict = f"are {speedup:.1f} times as fast as one"
        text = (
            f"{ranks} ranks {verdict}, in rows a second. A step takes {together:.1f} ms together, "
            f"and {alone:.1f} ms on rank 0 alone."
        )
        if speedup <= 1 + _SAME:
            text += f" At this batch size, train on one rank. To gain from more, {_MORE_WORK}"
        elif speedup < _GOOD * ranks:
            text += f" To come nearer to {ranks} times, {_MORE_WORK}"
        return [text]

    def _headline(self) -> str:
        close = [t.label for t in self._timings if t is not self._fastest and self._is_close(t)]
        if close and len(close) == len(self._timings) - 1:
            return f'No way is clearly the fastest. "{self._fastest.label}" leads, within noise.'
        others = " and ".join(f'"{label}"' for label in close)
        doubt = f" {others} {'is' if len(close) == 1 else 'are'} within noise of it."
        return f"Fastest: {self._fastest.label}.{doubt if close else ''}"

    def _advice(self) -> list[Part]:
        eager = next((t for t in self._timings if t.keywords.get("compile") is False), None)
        if eager is None or eager is self._fastest or not self._is_close(eager):
            return [Verbatim(self._line())]
        return [
            Verbatim(self._line()),
            "Compiling gains nothing that could be measured, so compile=False does as well, and "
            "starts sooner.",
        ]

    def _line(self) -> str:
        """The line changes the cap or turns compiling off. It keeps every other setting."""
        if self.best.get("compile") is False:
            return self._names.text("compile=False")
        keep = ", keep_settings=True" * (self.best.get("compile", True) is not True)
        return self._names.text(
            f"bucket_cap_mb={self.best['bucket_cap_mb']}{keep * (not self._names.wrapped)}"
        )

    def _parts(self) -> list[Part]:
        fastest, rows = statistics.median(self._fastest.seconds), []
        for each in self._timings:
            low, median, high = statistics.quantiles(each.seconds)
            note = "fastest" if each is self._fastest else "within noise" * self._is_close(each)
            quartiles = f"{low * 1000:.1f}-{high * 1000:.1f}"
            ratio = f"{median / fastest:.2f}"
            rows.append([each.label, f"{median * 1000:.1f}", quartiles, ratio, note])
        rounds, heading = len(self._fastest.seconds), ["way", "ms", "quartiles", "ratio", ""]
        caption = f"Forward and backward on the slowest rank, over {rounds} rounds"
        table = Table(caption, [heading, *rows])
        return [
            self._headline(),
            *self._advice(),
            *self._scaling(),
            table,
            *not_kept(self._not_kept),
        ]
