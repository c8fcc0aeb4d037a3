"""What `tune` returns."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ddp_notebook.records.graphs import WrapLine
from ddp_notebook.records.trials import Timing
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views.chart import panel
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.tables import Part, Table, Verbatim, as_html
from ddp_notebook.views.timings import chart
from ddp_notebook.views.words import not_kept

_STANDARD_ERRORS = 2.5


class Tuning(ChartReport):
    """The result of `tune`: a step's time for each way to wrap. `best` is `wrap`'s keywords."""

    def __init__(
        self, timings: Sequence[Timing], line: WrapLine | None = None, not_kept: Sequence[str] = ()
    ) -> None:
        self._timings, self._names, self._not_kept = timings, line or WrapLine(), not_kept
        self._fastest = min(timings, key=lambda each: statistics.median(each.seconds))
        self.best = dict(self._fastest.keywords)

    def to_dict(self) -> dict[str, Any]:
        """`best`, `line` and each of the `ways` with its times: `r.to_dict()["ways"]`."""
        return {
            "best": self._fastest.label,
            "line": self._line(),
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
        return as_html(self._parts()) + panel.html([chart(self._timings)], label)

    def _is_close(self, timing: Timing) -> bool:
        """Whether its difference from the fastest, round by round, could be chance."""
        gaps = [a - b for a, b in zip(timing.seconds, self._fastest.seconds, strict=True)]
        error = statistics.stdev(gaps) / math.sqrt(len(gaps))
        return statistics.mean(gaps) <= _STANDARD_ERRORS * error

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
        close = [t.label for t in self._timings if t is not self._fastest and self._is_close(t)]
        doubt = f" Its lead over {'; '.join(close)} is within noise." if close else ""
        rounds, heading = len(self._fastest.seconds), ["way", "ms", "quartiles", "ratio", ""]
        caption = f"Forward and backward on the slowest rank, over {rounds} rounds"
        headline = f"Fastest: {self._fastest.label}.{doubt}"
        table = Table(caption, [heading, *rows])
        return [headline, Verbatim(self._line()), table, *not_kept(self._not_kept)]
