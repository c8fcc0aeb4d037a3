"""Builds a model's `ModelSplits` from what was captured, under the model's own parameter names."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from ddp_notebook._compat import dynamo, torch_ddp, torch_nn
from ddp_notebook._compat.fx_graphs import value_text
from ddp_notebook.records.graphs import Bucket, Graph, ModelSplits, Parameter, WrapLine
from ddp_notebook.training import model_records
from ddp_notebook.training.compile import capture
from ddp_notebook.training.compile.capture import is_ours
from ddp_notebook.training.compile.predictions import predictions


def record(
    watched: model_records.DDPRecord,
    name: str | None,
    compiled_outside: bool,
    line: WrapLine | None = None,
    calls: Collection[capture.GraphCall] = (),
) -> ModelSplits:
    """The record of the forward that made these `calls`, or else of the latest."""
    ddp, found = watched.ddp, watched.capture.found
    caps, unreached = torch_ddp.bucket_caps(ddp), watched.capture.unreached
    inner = torch_nn.uncompiled(ddp.module)
    parameters = _parameters(watched)
    names = {key: parameter.name for key, parameter in parameters.items()}
    settings = capture.settings_of(ddp)
    # A graph that runs in a loop over the same parameters is shown once.
    calls = {c.key: c for c in calls or watched.capture.calls}.values()
    current = {call.compiled for call in calls}
    graphs = tuple(_named(call, names, settings) for call in calls)
    breaks = {g.ends_at.source: g.ends_at for g in graphs if g.ends_at} | found.breaks
    if not graphs and not breaks and found.last_unsupported:
        breaks = {"": found.last_unsupported}

    if is_ours(ddp):
        wrapping = "wrap"
    elif any(map(dynamo.is_compiled, ddp.module.modules())):
        wrapping = "compile inside"
    else:
        wrapping = "compile outside" if compiled_outside or dynamo.is_compiled(ddp) else "eager"
    buckets = [
        Bucket(tuple(names.get(id(p), "?") for p in bucket), sum(map(_bytes, bucket)))
        for bucket in torch_ddp.reducer_buckets(ddp, watched.parameters)
    ]
    others = (call for each, call in watched.capture.history.items() if each not in current)
    mode = "python_reducer" if torch_ddp.uses_python_reducer(ddp) else dynamo.optimize_ddp_mode()
    return ModelSplits(
        name=name or type(inner).__name__,
        graphs=graphs,
        buckets=tuple(buckets),
        parameters=tuple(parameters.values()),
        caps=caps,
        other_graphs=tuple(_named(call, names, settings) for call in others),
        breaks=tuple(breaks.values()),
        final=torch_ddp.buckets_are_final(ddp),
        forwards=watched.forwards,
        wrapping=wrapping,
        root=type(inner).__name__ if type(inner).__module__.startswith("torch.nn") else "",
        cached_elsewhere=not watched.capture.compiled
        and dynamo.compiled_versions(type(inner).forward) > 0,
        optimize_ddp=mode,
        rebuilds=ddp.static_graph or not ddp.find_unused_parameters,
        line=line or WrapLine(),
        cap_list=torch_ddp.takes_cap_list(),
        refused_bfloat16=found.refused_bfloat16
        or (not graphs and type(inner) in capture.refused_bfloat16),
        compiles=tuple(found.compiles),
        skipped=tuple(found.skipped.values()),
        limit=found.limit,
        inherited=watched.capture.inherited,
        unreached={name: unreached[key] for key, name in names.items() if key in unreached},
        finds_unused=ddp.static_graph or ddp.find_unused_parameters,
        predictions=predictions(graphs, list(parameters.values()), max(caps)),
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _parameters(watched: model_records.DDPRecord) -> dict[int, Parameter]:
    module, reduced = watched.ddp.module, set(map(id, watched.parameters))
    ignored = set(map(torch_nn.plain_name, watched.ddp.parameters_to_ignore))
    changes = {name: how for name, how in watched.changes().items() if how.endswith("frozen")}
    found: dict[int, Parameter] = {}
    for listing in (module.named_parameters, module.named_buffers):
        for full_name, tensor in listing(remove_duplicate=False):
            name = torch_nn.plain_name(full_name)
            if known := found.get(id(tensor)):
                found[id(tensor)] = replace(known, aliases=(*known.aliases, name))
                continue
            role = "ignored" if name in ignored else "frozen"
            role = "reduced" if id(tensor) in reduced else role
            role = role if listing == module.named_parameters else "buffer"
            value, since = value_text(tensor), changes.get(name, "")
            found[id(tensor)] = Parameter(name, value, _bytes(tensor), role, since=since)
    return found


def _named(call: capture.GraphCall, names: Mapping[int, str], settings: object) -> Graph:
    compiled, graph = call.compiled, call.compiled.graph
    inputs = list(graph.inputs)
    for position, tensor in zip(compiled.state, call.state, strict=True):
        if id(tensor) in names:
            inputs[position] = replace(inputs[position], name=names[id(tensor)])

    # After a graph break, paths start at whichever module Dynamo resumed in.
    owners = (
        (inputs[position].name.rpartition(".")[0], node.module)
        for node in graph.nodes
        for position in node.reads
        if position in compiled.state
    )
    starts = (owner.removesuffix(path) for owner, path in owners if owner.endswith(path))
    start, reused = min(starts, key=len, default="").rstrip("."), compiled.settings != settings
    splits = tuple(
        replace(
            split,
            params=tuple(inputs[position].name for position in positions),
            filled_by="" if filler is None else inputs[filler].name,
        )
        for split, positions, filler in zip(
            graph.splits, compiled.counted, compiled.fillers, strict=True
        )
    )
    return replace(graph, inputs=tuple(inputs), splits=splits, module=start, reused=reused)
