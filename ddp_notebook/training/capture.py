"""Watching Dynamo and DDPOptimizer compile a DDP model. This changes nothing that they do."""

import functools
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ddp_notebook.records.splits import Graph, Split
from ddp_notebook.training import dynamo, graphs, hooks, internals, watching

_REMEMBERED_GRAPHS = 64


@dataclass(frozen=True, eq=False)
class Compiled:
    """A graph under Dynamo's own names."""

    graph: Graph
    counted: tuple[tuple[int, ...], ...]  # for each split, the inputs that DDPOptimizer counted
    state: tuple[int, ...]  # the inputs that are parameters or buffers
    settings: tuple[object, ...]


@dataclass(frozen=True)
class GraphCall:
    """One run of a compiled graph.

    Names come from the arguments of the run, not of the compile: Dynamo reuses a graph for
    every block, and every model, of the same class.
    """

    compiled: Compiled
    state: list[torch.Tensor]


@dataclass
class _Cutting:
    """What DDPOptimizer tells about the graph being compiled."""

    optimizer: Any = None
    code: list[str] = field(default_factory=list)


_compiling = threading.local()


def settings_of(ddp: Any) -> tuple[object, ...]:
    """Everything about a wrapper that decides where its graphs are cut."""
    aligned = internals.bucket_caps(ddp) if watching.is_ours(ddp) else None
    return ddp.bucket_bytes_cap, aligned, dynamo.optimize_ddp_mode()


@functools.cache
def install() -> None:
    """Start watching."""
    internals.around(dynamo.OutputGraph, "call_user_compiler")(_compile)
    internals.around(dynamo.DDPOptimizer, "compile_fn")(_split)
    internals.around(dynamo.Unsupported, "add_to_stats")(_note_break)


def _note_break(original: Any, error: Any, *category: str) -> None:
    """A break with no operation before it, or one in a loop, leaves no graph to tell of it."""
    original(error, *category)
    watched = watching.of(internals.active_ddp())
    reason, stack = getattr(error, "msg", ""), getattr(error, "real_stack", [])
    if watched and (found := graphs.break_at(reason, stack)):
        watched.last_unsupported = found  # Dynamo gets round many of these with no break
        if category == ("graph_break",):
            watched.breaks.setdefault(found.source, found)


def _split(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if cutting := getattr(_compiling, "cutting", None):
        cutting.optimizer, backend = optimizer, optimizer.backend_compile_fn

        def compile_split(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            cutting.code.append(gm.code.strip())
            return backend(gm, *args, **kwargs)

        optimizer.backend_compile_fn = compile_split
        try:
            return original(optimizer, *args, **kwargs)
        finally:
            optimizer.backend_compile_fn = backend
    return original(optimizer, *args, **kwargs)


def _compile(original: Any, output: Any, gm: fx.GraphModule, example_inputs: list[Any]) -> Any:
    watched = watching.of(internals.active_ddp())
    if watched is None or getattr(output, "export", False) or hooks.unavailable("splits"):
        return original(output, gm, example_inputs)
    attempts: list[Any] = []

    def compile_graph() -> Any:
        attempts.append(None)
        attempts[0] = original(output, gm, example_inputs)
        return attempts[0]

    try:
        return _captured(compile_graph, watched, output, gm, example_inputs)
    except (AttributeError, LookupError, TypeError) as error:
        if attempts == [None]:  # the backend's own
            raise
        hooks.give_up("splits", error)
    return attempts[0] if attempts else compile_graph()


def _captured(
    compile_graph: Callable[[], Any],
    watched: watching.Watched,
    output: Any,
    gm: fx.GraphModule,
    example_inputs: list[Any],
) -> Any:
    # Read first: the backend may rewrite the graph.
    nodes, inputs = graphs.nodes_of(gm), graphs.inputs_of(gm)
    positions = {str(n.target): i for i, n in enumerate(gm.graph.find_nodes(op="placeholder"))}
    own = {id(t) for t in (*watched.ddp.module.parameters(), *watched.ddp.module.buffers())}
    state = tuple(i for i, value in enumerate(example_inputs) if id(value) in own)
    reduced = set(map(id, watched.parameters))
    unsplit = dynamo.optimize_ddp_mode() != "ddp_optimizer"
    cutting = _compiling.cutting = _Cutting(code=[gm.code.strip()] if unsplit else [])
    try:
        function = compile_graph()
    finally:
        _compiling.cutting = None

    if optimizer := cutting.optimizer:
        buckets, caps = optimizer.buckets, (optimizer.first_bucket_cap, optimizer.bucket_bytes_cap)
        homes = {node: number for number, bucket in enumerate(buckets) for node in bucket.nodes}
        nodes = {node: replace(read, split=homes.get(node, 0)) for node, read in nodes.items()}
        # It walks backward, and lists a parameter once for each use.
        counted = [{positions[p] for p in bucket.params if p in positions} for bucket in buckets]
        splits = [
            Split((), b.size, len(b.nodes), b.opcount_increased_to_capture_external_output, code)
            for b, code in zip(buckets, [*cutting.code, *[""] * len(buckets)], strict=False)
        ]
    else:
        counted = [{i for i in state if id(example_inputs[i]) in reduced}]
        size = sum(inputs[i].bytes for i in counted[0])
        splits = [Split((), size, len(nodes), code="".join(cutting.code))]

    reason = output.compile_subgraph_reason
    frame, number, why_again = dynamo.present_compile()
    graph = Graph(
        splits=tuple(splits),
        nodes=tuple(nodes.values()),
        inputs=inputs,
        frame=frame,
        compile=number,
        recompile_reason=re.sub(r"^\S+: |\s+#.*", "", why_again.partition("\n")[0]),
        ends_at=graphs.break_at(reason.reason, reason.user_stack) if reason.graph_break else None,
        caps=caps if optimizer else (),
    )
    if graph.ends_at:
        watched.breaks[graph.ends_at.source] = graph.ends_at
    watched.note_compiled()
    if not any(isinstance(example_inputs[i], torch.nn.Parameter) for i in state):
        return function
    ordered = tuple(tuple(sorted(each)) for each in counted)
    return _recording(function, Compiled(graph, ordered, state, settings_of(watched.ddp)))


def _recording(function: Callable[..., Any], compiled: Compiled) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if watched := watching.of(internals.active_ddp()):
            call = GraphCall(compiled, [args[i] for i in compiled.state])
            watched.calls.append(call)
            if len(watched.history) < _REMEMBERED_GRAPHS:
                watched.history.setdefault(compiled, call)
        return function(*args)

    return run
