"""What `%ddp splits` shows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ddp_notebook.diagnosis.findings import findings
from ddp_notebook.records.splits import ModelSplits
from ddp_notebook.reports.base import Report
from ddp_notebook.views.tables import Part, Table
from ddp_notebook.views.words import size


class Splits(Report):
    """DDPOptimizer's graph splits beside the reducer's buckets."""

    def __init__(self, by_rank: Mapping[int, ModelSplits]) -> None:
        self._model = by_rank[min(by_rank)]
        self._findings = findings(by_rank)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data."""
        model = asdict(self._model)
        data = {key: model[key] for key in ("name", "graphs", "buckets", "ignored")}
        return dict(json.loads(json.dumps({**data, "findings": list(map(asdict, self._findings))})))

    def _parts(self) -> list[Part]:
        model = self._model
        parts: list[Part] = [
            Table(
                f"Splits of {model.name}, graph {number}, in forward order",
                [
                    ["split", "size", "ops", "parameters"],
                    *(
                        [i, size(s.bytes), s.ops, _few(s.params)]
                        for i, s in enumerate(graph.splits)
                    ),
                ],
            )
            for number, graph in enumerate(model.graphs)
        ]
        rows = [[i, size(b.bytes), _few(b.params)] for i, b in enumerate(model.buckets)]
        caption = f"Buckets of {model.name}, in the order they are reduced"
        parts.append(Table(caption, [["bucket", "size", "parameters"], *rows]))
        if model.ignored:
            parts.append(f"Ignored by DDP: {', '.join(model.ignored)}")
        return [*parts, *(finding.message for finding in self._findings)]


def _few(names: Sequence[str]) -> str:
    return (
        ", ".join(names) if len(names) <= 4 else f"{names[0]} … {names[-1]} ({len(names)} in all)"
    )
