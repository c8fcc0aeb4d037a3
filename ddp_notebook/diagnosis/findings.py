"""Derives findings, each with its fix, from a model's splits and buckets."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ddp_notebook.diagnosis import precision
from ddp_notebook.records.graphs import Finding, ModelSplits
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.words import count, ranks_text, size

_USE_WRAP = "Use ddp_notebook.wrap(model)"
_LISTED = 3


def findings(
    model: ModelSplits, variants: Sequence[tuple[list[int], ModelSplits]]
) -> list[Finding]:
    """The findings for `model`. `variants` has each different model that some ranks compiled."""
    found = [*_compilation(model), *_cuts(model), *_tracing(model)]
    if len(variants) > 1:
        each = "; ".join(
            f"{ranks_text(ranks)}: {count(sum(s.ops for s in flows.all_splits(m)), 'operation')} "
            f"in {count(len(flows.all_splits(m)), 'split')}"
            for ranks, m in variants
        )
        text = f"The ranks compiled different graphs ({each}). They may finish gradients in "
        text += "different orders, and wait on each other."
        found.append(
            Finding("ranks-differ", f"{text} Look for a branch on the rank or on its data.")
        )
    if not model.final:
        text = "The buckets are provisional: the reducer settles them in the second training step."
        found.append(Finding("provisional", f"{text} Run two steps, then look again."))
    return found


def _compilation(model: ModelSplits) -> Iterator[Finding]:
    fix = "Set torch._dynamo.config.optimize_ddp = True and wrap the model again."
    if model.optimize_ddp.startswith("python_reducer"):
        text = "The Python reducer is on, so DDPOptimizer and these buckets are not used."
        yield Finding("optimizer-off", f"{text} {fix}")
        return
    if model.optimize_ddp != "ddp_optimizer" or any(not graph.caps for graph in model.graphs):
        text = "DDPOptimizer is off, so no all-reduce starts until a whole graph's backward ends."
        yield Finding("optimizer-off", f"{text} {fix}")
    if model.refused_bfloat16:
        yield Finding("no-bfloat16", precision.AFTER_A_COMPILE)
    if not model.graphs:
        yield Finding("not-compiled", f"Nothing was compiled under DDP. {_why_not(model)}")
    elif any(graph.reused for graph in model.graphs):
        yield Finding(
            "reused",
            "These splits come from an earlier compile with other settings, since Dynamo's cache "
            f"ignores DDP's. {_USE_WRAP}, or call torch._dynamo.reset() before compiling.",
        )


def _why_not(model: ModelSplits) -> str:
    if not model.forwards:
        return "The model has not run yet, and its first forward compiles it. Run a training step."
    if model.wrapping == "eager":
        return f"This is plain DDP. {_USE_WRAP} to compile it."
    if model.refused_bfloat16:
        return "Inductor has refused this model's bfloat16."
    if model.breaks:
        return "Dynamo gave up on forward, as it does at a graph break inside a loop. Remove it."
    if model.root and model.wrapping != "wrap":
        return f"torch.compile silently skips a bare nn.{model.root} here. {_USE_WRAP} instead."
    if model.cached_elsewhere:
        return (
            "Dynamo reused code from when this class was compiled without DDP, which is not split. "
            f"{_USE_WRAP}, or call torch._dynamo.reset() before compiling."
        )
    return (
        "Dynamo is disabled, skipped forward, or has reached its recompile limit. "
        "Run torch._logging.set_logs(graph_breaks=True, recompiles=True) and wrap again."
    )


def _cuts(model: ModelSplits) -> Iterator[Finding]:
    splits = flows.all_splits(model)
    if not model.graphs or not all(graph.caps for graph in model.graphs):
        return
    if len(splits) == len(model.graphs):
        largest = max(split.bytes for split in splits)
        yield Finding(
            "single-split",
            f"Too small to split: no graph holds more than one cap's worth ({size(largest)} of "
            f"parameters; the first cap is {size(model.graphs[0].caps[0])}). Communication this "
            "small rarely matters. To overlap it anyway, wrap with a smaller bucket_cap_mb.",
        )
    distances = flows.boundary_distances(model) if model.final else []
    if far := [distance for distance in distances if distance > max(model.caps) / 10]:
        if not model.rebuilds:
            fix = "With find_unused_parameters, buckets follow the order in which parameters were "
            fix += "defined. Add static_graph=True if every step uses the same ones."
        elif model.wrapping != "wrap":
            fix = f"{_USE_WRAP}, which lines them up."
        elif not model.cap_list:
            fix = "Before torch 2.11 all buckets but the first share one cap, so they follow only "
            fix += "splits of about the same size. Try another bucket_cap_mb."
        else:
            fix = "This graph allows no better at this cap. Try another bucket_cap_mb."
        yield Finding(
            "misaligned",
            f"{len(far)} of {count(len(model.buckets), 'bucket')} end inside a split, up to "
            f"{size(max(far))} from a cut. Gradients that are ready then wait for more of "
            f"backward. {fix}",
        )


def _tracing(model: ModelSplits) -> Iterator[Finding]:
    for each in model.breaks[:_LISTED]:
        yield Finding(
            "graph-break",
            f"Your code breaks the graph at {each.source} ({each.reason}). Each graph is split by "
            "itself. Move that line out of forward; compile={'fullgraph': True} says more.",
        )
    if len(model.breaks) > _LISTED:
        yield Finding("graph-break", f"There are {len(model.breaks) - _LISTED} more graph breaks.")

    graphs = {(g.frame, g.compile): g for g in (*model.other_graphs, *model.graphs)}
    versions = Counter(frame for frame, _ in graphs)
    if again := sum(versions.values()) - len(versions):
        latest = max((g for g in graphs.values() if versions[g.frame] > 1), key=lambda g: g.compile)
        reason = latest.recompile_reason or "no reason was recorded"
        if "size mismatch" in reason:
            fix = "Keep shapes fixed (drop_last=True), or pass compile={'dynamic': True}."
        else:
            fix = "One recompile for evaluation is normal. Otherwise keep that value fixed."
        yield Finding("recompiled", f"Recompiled {count(again, 'time')}, last for: {reason}. {fix}")
