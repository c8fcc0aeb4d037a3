"""What `%ddp memory` shows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ddp_notebook.diagnosis.out_of_memory import savings
from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views import memory_chart
from ddp_notebook.views.chart import panel
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.tables import Part, Table, Verbatim, as_html
from ddp_notebook.views.words import ranks_text, size

_KEY = "The line is the last step's peak."
_SHOWN_VARIABLES = 10
_HOLDERS = {
    "wrapper": "an old DDP wrapper",
    "traceback": "the last error's frames, until the next cell",
    "output": "a cell's result",
}
_UNLISTED = ("spare_variables", "copied_gradients", "device_id")


class MemoryReport(ChartReport):
    """A report of what holds each rank's memory: on its GPU, or in RAM if it has none."""

    def __init__(self, ranks: Mapping[int, MemoryUse], silent: Sequence[int] = ()) -> None:
        self._ranks, self._silent = dict(sorted(ranks.items())), silent

    def to_dict(self) -> dict[str, Any]:
        """Each rank's figures in bytes, as in `r.to_dict()["ranks"][0]["variables"]`."""
        return {
            "ranks": [
                {"rank": rank, **{k: v for k, v in asdict(use).items() if k not in _UNLISTED}}
                for rank, use in self._ranks.items()
            ]
        }

    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        return [memory_chart.chart(self._ranks)], "Memory by rank", _KEY

    def _repr_html_(self) -> str:
        picture = panel.html(memory_chart.chart(self._ranks), _KEY)
        return f"<p>{memory_chart.legend_html()}</p>{picture}{as_html(self._parts())}"

    def _parts(self) -> list[Part]:
        uses = self._ranks.values()
        whole = [memory_chart.parts(use) | {"last step's peak": use.peak or 0} for use in uses]
        whole = [each | {"capacity": use.capacity} for each, use in zip(whole, uses, strict=True)]
        stale = [{_HOLDERS[holder]: n for holder, n in use.stale.items()} for use in uses]
        devices = ", ".join(dict.fromkeys(use.device for use in uses))
        tables = [
            self._table(f"Memory on {devices}", whole),
            self._table("The largest variables", [use.variables for use in uses], by_size=True),
            self._table("Stale: held only by", stale, by_size=True),
            self._table("Held by others", [use.other_processes for use in uses], by_size=True),
        ]
        parts: list[Part] = [table for table in tables if len(table.rows) > 1]
        parts += [Verbatim(step) if "\n" in step else step for step in savings(self._ranks)]
        return parts + [f"No answer from {ranks_text(self._silent)}."] * bool(self._silent)

    def _table(
        self, caption: str, by_rank: list[dict[str, int]], *, by_size: bool = False
    ) -> Table:
        names = list(dict.fromkeys(name for each in by_rank for name in each))
        if by_size:
            names.sort(key=lambda name: -max(each.get(name, 0) for each in by_rank))
        rows = [
            [name, *(size(each[name]) if each.get(name) else "-" for each in by_rank)]
            for name in names[: _SHOWN_VARIABLES if by_size else None]
        ]
        return Table(caption, [["", *(f"rank {rank}" for rank in self._ranks)], *rows])
