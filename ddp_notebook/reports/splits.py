"""What `%ddp splits` shows."""

from collections.abc import Mapping, Sequence
from typing import Any

from ddp_notebook.diagnosis.findings import findings, on_other_ranks
from ddp_notebook.records.graphs import ModelSplits
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.explorer import flows, pages
from ddp_notebook.views.explorer.folds import folds
from ddp_notebook.views.explorer.overview import overview
from ddp_notebook.views.explorer.overview_chart import chart
from ddp_notebook.views.tables import Names, Part, Table, as_html
from ddp_notebook.views.words import size


class Splits(ChartReport):
    """DDPOptimizer's graph splits beside the reducer's buckets.

    Where ranks differ, every form but the explorer shows the lowest rank.
    """

    def __init__(self, by_rank: Mapping[int, ModelSplits]) -> None:
        variants = flows.variants(dict(by_rank))
        self._variants = []
        for ranks, model in variants:
            own = findings(model, variants)
            self._variants.append(pages.Variant(ranks, model, own + on_other_ranks(own, by_rank)))
        self._first = self._variants[0]

    def to_dict(self) -> dict[str, Any]:
        """The graphs, buckets, compiles and findings, as plain data: `r.to_dict()["buckets"]`."""
        model = self._first.model
        code = iter(flows.code_numbers(model))
        graphs = [
            [
                {"params": list(s.params), "bytes": s.bytes, "ops": s.ops, "code": next(code)}
                for s in graph.splits
            ]
            for graph in model.graphs
        ]
        return {
            "name": model.name,
            "graphs": [{"splits": splits} for splits in graphs],
            "buckets": [{"params": list(b.params), "bytes": b.bytes} for b in model.buckets],
            "ignored": [p.name for p in model.parameters if p.role == "ignored"],
            "compiles": [dict(vars(each)) for each in model.compiles],
            "findings": [{"code": f.code, "message": f.message} for f in self._first.findings],
        }

    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        model = self._first.model
        return [chart(overview(model, folds(model)))], self._first.summary, ""

    def _repr_html_(self) -> str:
        return pages.html(self._variants, as_html(self._tables()), opened=True)

    def _has_headline(self) -> bool:
        return any(finding.headline for finding in self._first.findings)

    def _closed(self) -> dict[str, str]:
        """The summary line, which opens into the explorer, by MIME type."""
        html = pages.html(self._variants, as_html(self._tables()), opened=False)
        return {"text/plain": f"{self._first.summary}. See %ddp splits.", "text/html": html}

    def _parts(self) -> list[Part]:
        notes = (f"{finding.code}: {finding.message}" for finding in self._first.findings)
        return [self._first.summary, *self._tables(), *notes]

    def _tables(self) -> list[Part]:
        model = self._first.model
        parts: list[Part] = []
        numbers = enumerate(flows.code_numbers(model))
        for graph in model.graphs:
            rows: list[list[object]] = [["split", "size", "ops", "code", "parameters"]]
            for split in graph.splits:
                ops = f"{split.ops}{' (extended)' * bool(split.extended)}"
                number, first = next(numbers)
                code = "own" if first == number else f"split {first}'s"
                rows.append([number, size(split.bytes), ops, code, Names(split.params)])
            after = ", after a graph break" if parts else ""
            parts.append(Table(f"Splits, in the order they run{after}", rows))
        waiting = (flow for flow in flows.flows(model) if flow.waits_for is not None)
        waits = {flow.bucket: f"split {flow.waits_for}" for flow in waiting}
        rows = [["bucket", "size", "waits for", "parameters"]]
        for number, bucket in enumerate(model.buckets):
            rows.append([number, size(bucket.bytes), waits.get(number, "-"), Names(bucket.params)])
        parts.append(Table("Buckets, in the order they are reduced", rows))
        if model.compiles:
            parts.append(Table("Compiles", pages.compile_rows(model)))
        marked: dict[str, list[str]] = {}
        for name, marks in flows.marks(model).items():
            for mark in marks:
                marked.setdefault(mark, []).append(name)
        rows = [["mark", "names"], *([mark, Names(names)] for mark, names in marked.items())]
        return [*parts, *[Table("Marked", rows)] * bool(marked)]
