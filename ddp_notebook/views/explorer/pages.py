"""The split explorer's data and HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from ddp_notebook.records.graphs import Finding, Graph, ModelSplits
from ddp_notebook.views.drawing.svg import image, svg
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.explorer.overview import overview
from ddp_notebook.views.explorer.overview_chart import chart
from ddp_notebook.views.interactive import embedding
from ddp_notebook.views.words import count, ranks_text

_DESCRIPTION = "Splits above, buckets below"
_CAP = "CAP"  # stands for the number in the slider's line
_NODE_FIELDS = ("name", "op", "value", "source", "args", "reads", "split", "output")
_VIEW = embedding.View(
    "explorer",
    (
        "../interactive/zoom.js",
        "preview.js",
        "outline.js",
        "canvas.js",
        "panels.js",
        "explorer.js",
    ),
    ("overview.css", "explorer.css"),
)


@dataclass(frozen=True)
class Variant:
    """A model as some of the ranks compiled it, with its findings."""

    ranks: Sequence[int]
    model: ModelSplits
    findings: Sequence[Finding]

    @property
    def summary(self) -> str:
        model = self.model
        splits = len(flows.all_splits(model))
        graphs = f" in {len(model.graphs)} graphs" if len(model.graphs) > 1 else ""
        cut = count(splits, "split") + graphs if splits else "not compiled"
        codes = dict.fromkeys(finding.code for finding in self.findings)
        noted = f" ({', '.join(codes)})" if codes else ""
        line = f"{model.name}: {cut}, {count(len(model.buckets), 'bucket')}{noted}"
        return ". ".join([line, *(each.headline for each in self.findings if each.headline)])


def html(variants: Sequence[Variant], tables: str, *, opened: bool) -> str:
    """The explorer. Where scripts do not run, it shows the overview, the findings and `tables`."""
    first = variants[0]
    notes = "".join(f"<li><b>{f.code}</b> {escape(f.message)}</li>" for f in first.findings)
    fallback = (
        f"<details{' open' * opened}><summary>{escape(first.summary)}</summary>"
        f"{image(chart(overview(first.model)), _DESCRIPTION)}<ul>{notes}</ul>{tables}</details>"
    )
    return embedding.html(_VIEW, {"variants": [*map(data, variants)], "opened": opened}, fallback)


def data(variant: Variant) -> dict[str, Any]:
    """What the explorer's script needs about one variant."""
    model = variant.model
    marks, homes = flows.marks(model), flows.homes(model)
    buckets = {name: i for i, bucket in enumerate(model.buckets) for name in bucket.params}
    return {
        "name": model.name,
        "ranks": ranks_text(variant.ranks),
        "summary": variant.summary,
        **_picture(model),
        "findings": [{"code": f.code, "message": f.message} for f in variant.findings],
        "caps": model.caps,
        "predictions": [vars(each) for each in model.predictions],
        "compiles": compile_rows(model),
        "line": model.line.text(f"bucket_cap_mb={_CAP}").split(f"={_CAP}"),
        "codeOf": flows.code_numbers(model),
        "graphs": list(map(_graph, model.graphs)),
        "otherGraphs": list(map(_graph, model.other_graphs)),
        "parameters": [
            dict(vars(p), marks=marks[p.name], split=homes.get(p.name), bucket=buckets.get(p.name))
            for p in model.parameters
        ],
    }


def compile_rows(model: ModelSplits) -> list[list[str]]:
    """The table of every compile, after its heading."""
    rows = [[f"{c.step:,}", f"{c.seconds:.1f}", c.reason, c.line or "-"] for c in model.compiles]
    for row in rows[: model.inherited]:
        row[0] += " of an earlier wrapper"
    return [["step", "seconds", "reason", "line"], *rows]


def _picture(model: ModelSplits) -> dict[str, str]:
    picture = overview(model)
    waits = any(ribbon.flow.waits_for is not None for ribbon in picture.ribbons)
    key = "Widths are bytes. A ribbon is gradients on their way from a split to a bucket."
    key += " Hatched ones are ready early, but wait for the rest of their bucket." * waits
    root = {"class": "ddpx-overview", "role": "group", "aria-label": _DESCRIPTION}
    return {"picture": svg(chart(picture), root), "key": key}


def _graph(graph: Graph) -> dict[str, Any]:
    return {
        "nodes": [
            {name: getattr(n, name) for name in _NODE_FIELDS}
            | {"module": f"{graph.module}.{n.module}".strip(".")}
            for n in graph.nodes
        ],
        "inputs": [vars(each) for each in graph.inputs],
        "splits": [{k: v for k, v in vars(s).items() if k != "params"} for s in graph.splits],
        "frame": graph.frame,
        "compile": graph.compile,
        "recompileReason": graph.recompile_reason,
        "endsAt": vars(graph.ends_at) if graph.ends_at else None,
    }
