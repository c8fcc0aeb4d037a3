"""The split explorer's data and HTML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from ddp_notebook.records.graphs import Finding, Graph, ModelSplits
from ddp_notebook.views.drawing.svg import image, svg
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.explorer.folds import folds, likeness
from ddp_notebook.views.explorer.labels import module_labels
from ddp_notebook.views.explorer.overview import Overview, overview
from ddp_notebook.views.explorer.overview_chart import chart
from ddp_notebook.views.interactive import embedding
from ddp_notebook.views.words import count, ranks_text, size

_DESCRIPTION = "Splits above, buckets below"
_CAP = "CAP"  # stands for the number in the slider's line
_NODE_FIELDS = (
    "name",
    "op",
    "value",
    "source",
    "args",
    "reads",
    "split",
    "output",
    "call",
    "caller",
)
_TITLES = {
    "not-compiled": "The model is not compiled",
    "partly-compiled": "Part of the model is not compiled",
    "graph-break": "The graph breaks",
    "recompiled": "It was compiled again",
    "recompile-limit": "It was compiled too often",
    "single-split": "The graph is not cut",
    "cut-dropped": "A split did not compile",
    "misaligned": "Gradients wait for their buckets",
    "provisional": "The buckets will still change",
    "unused": "The loss leaves parameters out",
    "unfrozen": "Some gradients are not averaged",
    "no-bfloat16": "The GPU has no bfloat16",
    "ranks-differ": "The ranks' graphs differ",
    "optimizer-off": "DDPOptimizer is off",
    "reused": "The splits are from other settings",
}
_VIEW = embedding.View(
    "explorer",
    (
        "../interactive/zoom.js",
        "../interactive/selection.js",
        "preview.js",
        "outline.js",
        "canvas.js",
        "code.js",
        "panels.js",
        "legend.js",
        "picture.js",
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
        if not model.forwards and model.wrapping == "wrap":
            return f"{model.name}: its next forward compiles it, with a {size(max(model.caps))} cap"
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
    picture = image(chart(overview(first.model, folds(first.model))), _DESCRIPTION)
    fallback = (
        f"<details{' open' * opened}><summary>{escape(first.summary)}</summary>"
        f"{picture}<ul>{notes}</ul>{tables}</details>"
    )
    return embedding.html(_VIEW, {"variants": [*map(data, variants)], "opened": opened}, fallback)


def data(variant: Variant) -> dict[str, Any]:
    """What the explorer's script needs about one variant."""
    model = variant.model
    marks, homes = flows.marks(model), flows.homes(model)
    read, sent = flows.contents(model)
    buckets = {name: i for i, bucket in enumerate(model.buckets) for name in bucket.params}
    return {
        "name": model.name,
        "ranks": ranks_text(variant.ranks),
        "summary": variant.summary,
        "layout": flows.layout_key(model),
        "picture": _picture(overview(model)),
        "folded": _picture(overview(model, folded)) if (folded := folds(model)) else None,
        "findings": _cards(variant.findings, model),
        "modules": {"split": [*map(_modules, read)], "bucket": [*map(_modules, sent)]},
        "departures": flows.departures(model),
        "caps": model.caps,
        "predictions": [vars(each) for each in model.predictions],
        "compiles": compile_rows(model),
        "line": model.line.text(f"bucket_cap_mb={_CAP}").split(f"={_CAP}"),
        "codeOf": flows.code_numbers(model),
        "graphs": [_graph(graph, marks) for graph in model.graphs],
        "otherGraphs": [_graph(graph, marks) for graph in model.other_graphs],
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


def _picture(layout: Overview) -> str:
    return svg(
        chart(layout), {"class": "ddpx-overview", "role": "group", "aria-label": _DESCRIPTION}
    )


def _modules(parameters: Sequence[str]) -> str:
    return next(iter(module_labels(parameters)), "")


def _cards(findings: Sequence[Finding], model: ModelSplits) -> list[dict[str, Any]]:
    """One for each code. A note has a message's words, and the line to run if it has one.

    Every second piece of the words is a line of the model's code.
    """
    places = filter(None, (*model.breaks, *model.skipped, model.limit))
    sources = "|".join(re.escape(each.source) for each in places if each.source)
    cards: dict[str, dict[str, Any]] = {}
    for each in findings:
        text, run, line = each.message.rpartition("run: ")
        text, line = (text + run, line) if run and "wrap(" in line else (each.message, "")
        note = [re.split(f"({sources})", text) if sources else [text], line]
        new = {"code": each.code, "title": _TITLES[each.code], "notes": []}
        cards.setdefault(each.code, new)["notes"].append(note)
    return list(cards.values())


def _graph(graph: Graph, marks: dict[str, list[str]]) -> dict[str, Any]:
    return {
        "nodes": [
            {name: getattr(n, name) for name in _NODE_FIELDS}
            | {"module": f"{graph.module}.{n.module}".strip("."), "like": like}
            for n, like in zip(graph.nodes, likeness(graph, marks), strict=True)
        ],
        "inputs": [vars(each) for each in graph.inputs],
        "splits": [{k: v for k, v in vars(s).items() if k != "params"} for s in graph.splits],
        "frame": graph.frame,
        "compile": graph.compile,
        "recompileReason": graph.recompile_reason,
        "endsAt": vars(graph.ends_at) if graph.ends_at else None,
    }
