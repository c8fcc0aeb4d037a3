"""Derives findings, each with its fix, from a model's splits and buckets."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ddp_notebook.diagnosis import precision
from ddp_notebook.records.graphs import Break, Finding, ModelSplits
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.words import count, listed, ranks_text, size

_LISTED = 3
_SMALL_BYTES = 4 << 20


def findings(
    model: ModelSplits, variants: Sequence[tuple[list[int], ModelSplits]]
) -> list[Finding]:
    """The findings for `model`. `variants` has each different model that some ranks compiled."""
    found = [*_compilation(model), *_left_out(model), *_cuts(model), *_tracing(model)]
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
    if unfrozen := [each.name for each in model.parameters if each.since == "unfrozen"]:
        text = f"{unfrozen[0]}{f' and {len(unfrozen) - 1} more' * (len(unfrozen) > 1)} became "
        text += "trainable after the model was wrapped. DDP does not average such gradients, and "
        text += f"a graph that was compiled earlier may not compute them. To mend it, {_run(model)}"
        found.append(Finding("unfrozen", text))
    found += _unreached(model)
    if not model.final:
        text = "The buckets are provisional: the reducer settles them in the second training step."
        found.append(Finding("provisional", f"{text} Run two steps, then look again."))
    return found


def on_other_ranks(own: Sequence[Finding], by_rank: Mapping[int, ModelSplits]) -> list[Finding]:
    """What only some ranks have failed to compile, or have left out of their loss."""
    seen: dict[str, tuple[Finding, list[int]]] = {}
    for rank, model in sorted(by_rank.items()):
        for each in (*_compilation(model), *_left_out(model), *_dropped(model), *_unreached(model)):
            seen.setdefault(each.code, (each, []))[1].append(rank)
    return [
        Finding(
            code,
            f"On {ranks_text(ranks)}: {each.message}",
            each.headline and f"On {ranks_text(ranks)}: {each.headline}",
        )
        for code, (each, ranks) in seen.items()
        if all(code != finding.code for finding in own)
    ]


def _unreached(model: ModelSplits) -> Iterator[Finding]:
    if model.unreached:
        what = f"In step {min(model.unreached.values()):,} the loss did not use "
        what += f"{listed(model.unreached, 3)}, and DDP gave them zeros, with which they can decay"
        keywords = "find_unused_parameters=True" + ", static_graph=False" * model.finds_unused
        fix = f"To leave them alone in such steps, run: {model.line.text(keywords)}"
        yield Finding("unused", f"{what}. {fix}", what)


def _run(model: ModelSplits) -> str:
    return f"run: {model.line.text()}"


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
    if model.limit:
        where = f", at {model.limit.source}" if model.limit.source else ""
        what = f"{'Some of its code' if model.graphs else 'It'} reached the recompile limit and "
        what += f"now runs eagerly ({model.limit.reason}{where})"
        fix = _against_recompiles(model.limit.reason)
        fix += " Then wrap it again." if "size" in model.limit.reason else f" Then {_run(model)}"
        yield Finding("recompile-limit", f"{what}. {fix}", what)
    elif not model.graphs:
        why = _why_not(model)
        headline = why.partition(". ")[0].rstrip(".") if model.forwards else ""
        yield Finding("not-compiled", f"Nothing was compiled under DDP. {why}", headline)
    elif any(graph.reused for graph in model.graphs):
        yield Finding(
            "reused",
            "These splits come from an earlier compile with other settings, since Dynamo's cache "
            f"ignores DDP's. Call torch._dynamo.reset() before compiling, or {_run(model)}",
        )


def _why_not(model: ModelSplits) -> str:
    if not model.forwards:
        return "The model has not run yet, and its first forward compiles it. Run a training step."
    if model.wrapping == "eager":
        return f"This is plain DDP. To compile it, {_run(model)}"
    if model.refused_bfloat16:
        return "Inductor has refused this model's bfloat16."
    if causes := model.skipped or model.breaks:
        return f"Dynamo gave up on forward at {_cause(causes[0])}."
    if model.root and model.wrapping != "wrap":
        return f"torch.compile silently skips a bare nn.{model.root} here. Instead, {_run(model)}"
    if model.cached_elsewhere:
        return (
            "Dynamo reused code from when this class was compiled without DDP, which is not split. "
            f"Call torch._dynamo.reset() before compiling, or {_run(model)}"
        )
    return (
        "Dynamo is disabled, or skipped forward. "
        "Run torch._logging.set_logs(graph_breaks=True, recompiles=True) and wrap again."
    )


def _cause(found: Break) -> str:
    return f"{found.source} ({found.reason})"


def _left_out(model: ModelSplits) -> Iterator[Finding]:
    """Parameters that no graph reads, although Dynamo has left some code to run eagerly."""
    compiled = flows.homes(model)
    names = [each.name for each in model.parameters if each.role != "buffer"]
    left = [name for name in names if name not in compiled]
    if model.refused_bfloat16:
        cause = "Inductor has refused their bfloat16"
    elif model.limit:
        cause = "Dynamo has reached its recompile limit"
    elif model.skipped:
        cause = f"Dynamo gave up on a function at {_cause(model.skipped[0])}"
    elif model.wrapping == "compile inside" or not model.breaks:
        return  # the user has chosen what to compile, or forward did not use them
    else:
        cause = f"the graph breaks at {_cause(model.breaks[0])}"
    if left and model.graphs:
        what = f"{len(left):,} of {count(len(names), 'parameter')} were not compiled"
        if model.finds_unused and not (model.skipped or model.limit or model.refused_bfloat16):
            cause = f"forward did not use them, or {cause}"
        text = f"{what}: {listed(left, 3)}. This is because {cause}. Code in no graph runs eagerly."
        yield Finding("partly-compiled", text, f"{what}, since {cause}")


def _cuts(model: ModelSplits) -> Iterator[Finding]:
    splits = flows.all_splits(model)
    if not model.graphs or not all(graph.caps for graph in model.graphs):
        return
    if dropped := list(_dropped(model)):
        yield from dropped
    elif len(splits) == len(model.graphs):
        yield Finding("single-split", _why_uncut(model))
    distances = flows.boundary_distances(model) if model.final else []
    far = [distance for distance in distances if distance > max(model.caps) / 10]
    waiting = [flow for flow in flows.flows(model) if flow.waits_for is not None]
    if far and waiting:
        if not model.rebuilds:
            fix = "With find_unused_parameters, buckets follow the order in which parameters were "
            fix += "defined. Add static_graph=True if every step uses the same ones."
        elif model.wrapping != "wrap":
            fix = f"To line them up, {_run(model)}"
        elif not model.cap_list:
            fix = "Before torch 2.11 all buckets but the first share one cap, so they follow only "
            fix += "splits of about the same size. Try another bucket_cap_mb."
        else:
            fix = "This graph allows no better at this cap. Try another bucket_cap_mb."
        buckets, early = len({f.bucket for f in waiting}), sum(flow.bytes for flow in waiting)
        yield Finding(
            "misaligned",
            f"In {buckets} of {count(len(model.buckets), 'bucket')}, "
            f"gradients that are ready wait for more of backward: {size(early)} in all. "
            f"A bucket ends up to {size(max(far))} from a cut. {fix}",
        )


def _dropped(model: ModelSplits) -> Iterator[Finding]:
    if failed := [each for graph in model.graphs for each in graph.failed_cuts]:
        where = f" at {failed[0].source}" if failed[0].source else ""
        yield Finding(
            "cut-dropped",
            f"The split that began{where} failed to compile by itself ({failed[0].reason}), so "
            "wrap dropped its cuts. The results are the same, but less communication may overlap.",
        )


def _why_uncut(model: ModelSplits) -> str:
    largest = max(flows.all_splits(model), key=lambda split: split.bytes)
    what = "The graph" if len(model.graphs) == 1 else f"The largest of {len(model.graphs)} graphs"
    text = f"DDPOptimizer made no cut. {what} has {size(largest.bytes)} of parameters"
    cap = size(largest.cap or model.graphs[0].caps[0])
    if largest.obstacle:
        return f"{text}. No cut is legal where it reached the {cap} cap: {largest.obstacle}."
    if largest.filled_by:
        text += f". Filled from the end, it reached the {cap} cap only with {largest.filled_by}, "
        text += "and no operation with parameters could be cut off before that."
    else:
        text += f", which is under the {cap} cap."
    if len(model.graphs) > 1 and len(model.buckets) > 1:
        return f"{text} The graph breaks divide backward instead, so buckets leave between them."
    if sum(bucket.bytes for bucket in model.buckets) < _SMALL_BYTES and len(model.buckets) < 3:
        return f"{text} Communication this small rarely matters."
    return f"{text} To overlap communication with backward, wrap with a smaller bucket_cap_mb."


def _tracing(model: ModelSplits) -> Iterator[Finding]:
    for each in model.breaks[:_LISTED]:
        whose, fix = "Your code", "Move that line out of forward, if you can."
        if each.library:
            whose = f"Code in {each.library}"
            fix = "That line is not yours, but an argument or a setting of the model may avoid it."
        text = f"{whose} breaks the graph at {each.source} ({each.reason})."
        if model.graphs:
            text += " Each graph is split by itself."
        full = "With compile={'fullgraph': True}, Dynamo explains it in full."
        yield Finding("graph-break", f"{text} {fix} {full}")
    if len(model.breaks) > _LISTED:
        yield Finding("graph-break", f"There are {len(model.breaks) - _LISTED} more graph breaks.")

    graphs = {(g.frame, g.compile): g for g in (*model.other_graphs, *model.graphs)}
    versions = Counter(frame for frame, _ in graphs)
    if not model.limit and (again := sum(versions.values()) - len(versions)):
        latest = max((g for g in graphs.values() if versions[g.frame] > 1), key=lambda g: g.compile)
        reason = latest.recompile_reason or "no reason was recorded"
        fix = _against_recompiles(reason)
        yield Finding("recompiled", f"Recompiled {count(again, 'time')}, last for: {reason}. {fix}")


def _against_recompiles(reason: str) -> str:
    if "size mismatch" in reason:
        return "Keep shapes fixed (drop_last=True), or pass compile={'dynamic': True}."
    if ".size()" in reason:
        return "Some sizes, such as 1, need code of their own. drop_last=True avoids a short batch."
    if any(word in reason for word in ("grad_mode", "requires_grad", "training", "dispatch key")):
        return "Training, evaluation and inputs that need a gradient each take one compile."
    return "Keep that value fixed, or keep it in a tensor, such as a buffer."
