"""Derives findings, each with its fix, from a model's splits and buckets."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ddp_notebook.diagnosis import precision
from ddp_notebook.records.graphs import Break, Finding, ModelSplits
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.words import count, listed, ranks_text, size

_LISTED = 3
SMALL_BYTES = 4 << 20  # of gradients, below which overlap gains little
_NOTABLE = 0.1  # of the gradients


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
    if not model.final and model.forwards:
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
        fix = _against_recompiles(model, model.limit.reason)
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
    if is_misaligned(model):
        waiting = [flow for flow in flows.flows(model) if flow.waits_for is not None]
        early, total = sum(f.bytes for f in waiting), sum(b.bytes for b in model.buckets)
        yield Finding(
            "misaligned",
            f"In {len({f.bucket for f in waiting})} of {count(len(model.buckets), 'bucket')}, "
            f"gradients that are ready wait for more of backward: {size(early)}, which is "
            f"{early / total:.0%} of all. {_against_waiting(model)}",
        )


def is_misaligned(model: ModelSplits) -> bool:
    """Whether a notable share of the gradients waits because buckets do not end at cuts."""
    early = sum(flow.bytes for flow in flows.flows(model) if flow.waits_for is not None)
    return model.final and early > _NOTABLE * sum(bucket.bytes for bucket in model.buckets)


def _against_waiting(model: ModelSplits) -> str:
    reduced, compiled = [p for p in model.parameters if p.role == "reduced"], flows.homes(model)
    outside = listed((each.name for each in reduced if each.name not in compiled), _LISTED)
    if not model.rebuilds:
        why = "With find_unused_parameters, buckets fill by size, in the order in which "
        why += "parameters were defined."
        if outside:
            line = model.line.text("static_graph=True")
            return f"{why} If every step uses the same parameters, run: {line}"
        line = model.line.text("find_unused_parameters=False")
        return f"{why} If every step uses every parameter, run: {line}"
    if outside:
        return (
            f"Buckets can end at the cuts only if every parameter is in a graph, unlike {outside}. "
            "Freeze those that forward never uses, and wrap the model again."
        )
    if len(dtypes := sorted({each.value.partition("[")[0] for each in reduced})) > 1:
        return (
            f"Each dtype has buckets of its own ({', '.join(dtypes)}), so they cannot end at the "
            "cuts. Keep the trained parameters in one dtype, and use autocast."
        )
    if model.wrapping != "wrap":
        return f"Buckets close by size, inside splits. To line them up, {_run(model)}"
    if not model.cap_list:
        return (
            "Before torch 2.11 all buckets but the first share one cap, so they follow only "
            "splits of about the same size. Try another bucket_cap_mb."
        )
    return (
        "The buckets were settled in the first step, which may have run other code than this. "
        f"To settle them again, {_run(model)}"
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
    if sum(bucket.bytes for bucket in model.buckets) < SMALL_BYTES and len(model.buckets) < 3:
        return f"{text} Communication this small rarely matters."
    smaller = (each for each in model.predictions if each.cap_mb * 2**20 < max(model.caps))
    counts = {each.cap_mb: sum(map(len, each.graphs)) - len(model.graphs) for each in smaller}
    if not any(counts.values()):
        return f"{text} No smaller bucket_cap_mb would cut it either."
    enough = min(_LISTED, max(counts.values()))
    cap_mb = max(each for each, cuts in counts.items() if cuts >= enough)
    line = model.line.text(f"bucket_cap_mb={cap_mb:g}")
    return f"{text} To overlap communication with backward, run: {line}"


def _tracing(model: ModelSplits) -> Iterator[Finding]:
    compiled = flows.homes(model)
    names = (each.name for each in model.parameters if each.role == "reduced")
    harmless = len(model.graphs) == 1 and all(name in compiled for name in names)
    for each in model.breaks[:_LISTED]:
        whose, fix = "Your code", "Move that line out of forward, if you can."
        if each.library:
            whose = f"Code in {each.library}"
            fix = "That line is not yours, but an argument or a setting of the model may avoid it."
        if harmless:
            fix = "All parameters are still in one graph, so this costs no overlap."
            fix *= each is model.breaks[0]
        text = f"{whose} breaks the graph at {each.source} ({each.reason})."
        if each is model.breaks[0]:
            text += " Each graph is split by itself." * (len(model.graphs) > 1)
            full = " Under wrap(…, compile={'fullgraph': True}), Dynamo explains it in full."
            fix += full * (not harmless)
        yield Finding("graph-break", f"{text} {fix}".rstrip())
    if len(model.breaks) > _LISTED:
        yield Finding("graph-break", f"There are {len(model.breaks) - _LISTED} more graph breaks.")

    graphs = {(g.frame, g.compile): g for g in (*model.other_graphs, *model.graphs)}
    versions = Counter(frame for frame, _ in graphs)
    if not model.limit and (again := sum(versions.values()) - len(versions)):
        latest = max((g for g in graphs.values() if versions[g.frame] > 1), key=lambda g: g.compile)
        reason = latest.recompile_reason or "no reason was recorded"
        fix = _against_recompiles(model, reason)
        yield Finding("recompiled", f"Recompiled {count(again, 'time')}, last for: {reason}. {fix}")


def _against_recompiles(model: ModelSplits, reason: str) -> str:
    if "size mismatch" in reason:
        option = "compile={'dynamic': True}"
        option = option if model.wrapping == "wrap" else "dynamic=True to torch.compile"
        cure = "drop_last=True" if "at index 0" in reason else "pad to one length"
        return f"Keep shapes fixed ({cure}), or pass {option}."
    if "stride mismatch" in reason:
        return "Call .contiguous() on that tensor before you pass it."
    if any(word in reason for word in ("dtype mismatch", "rank mismatch", "type mismatch")):
        return "Give that input the same type and number of dimensions in every call."
    if "autocast" in reason:
        return "Calls inside and outside autocast each take one compile."
    if ".size()" in reason:
        return "Some sizes, such as 1, need code of their own. drop_last=True avoids a short batch."
    if any(word in reason for word in ("grad_mode", "requires_grad", "training", "dispatch key")):
        return "Training, evaluation and inputs that need a gradient each take one compile."
    if re.fullmatch(r"[^(]+ changed from -?[\d.e-]+", reason):
        return "Keep that number fixed, or, if your own code reads it, keep it in a tensor."
    if model.limit or "changed from" in reason:
        return "Keep that value the same in every call."
    return "Each form of the call takes one compile, which matters only if there are ever more."
