"""Records how Dynamo and DDPOptimizer compile a DDP model. It changes nothing that they do."""

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import dynamo, features, fx_graphs, torch_ddp, torch_nn
from ddp_notebook.records.graphs import Break, Graph, Input, Split

_REMEMBERED_GRAPHS = 64
_compiles = itertools.count(1)

# The classes of models whose bfloat16 Inductor has refused. Dynamo skips them from then on.
refused_bfloat16: "weakref.WeakSet[type]" = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Compiled:
    """A compiled graph, whose inputs still have Dynamo's names."""

    graph: Graph
    counted: tuple[tuple[int, ...], ...]  # for each split, the inputs that DDPOptimizer counted
    fillers: tuple[int | None, ...]  # for each split, the input that took it to its cap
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


@dataclass(eq=False)
class Findings:
    """What only a compile shows. Wrappers that run the same compiled code share it."""

    breaks: dict[str, Break] = field(default_factory=dict)  # by source line
    last_unsupported: Break | None = None
    refused_bfloat16: bool = False  # for some of its graphs
    opaque: bool = False  # some graph runs code whose changes no guard would notice


@dataclass(eq=False)
class Capture:
    """One DDP model's compiled graphs and graph breaks."""

    ddp: Callable[[], Any]  # a weak reference
    reduced: frozenset[int]  # the ids of the parameters that its reducer averages
    compiled: int = 0  # higher for a model that was compiled later
    adopted: int = 0  # the same, for when it first ran a graph, which may be from Dynamo's cache
    calls: list[GraphCall] = field(default_factory=list)  # those of the latest forward
    history: dict[Compiled, GraphCall] = field(default_factory=dict)
    found: Findings = field(default_factory=Findings)

    def share(self, found: Findings) -> None:
        """Take the findings of code that may be compiled already, and count as compiled now."""
        self.found, self.compiled = found, next(_compiles)


Active = Callable[[], Capture | None]  # finds the capture of the model whose forward is running


def is_ours(ddp: object) -> bool:
    """Whether `wrap` made this wrapper, and compiles it."""
    return isinstance(ddp, torch_ddp.CompilingDDP)


def settings_of(ddp: Any) -> tuple[object, ...]:
    """Everything about a wrapper that decides where its graphs are cut."""
    aligned = torch_ddp.bucket_caps(ddp) if is_ours(ddp) else None
    return ddp.bucket_bytes_cap, aligned, dynamo.optimize_ddp_mode()


def install_capture(active: Active) -> None:
    dynamo.around_compile(functools.partial(_compile, active))
    dynamo.on_unsupported(functools.partial(_note_break, active))


def _note_break(active: Active, reason: str, stack: Any, broke_graph: bool) -> None:
    """Record a graph break. One in a loop, or with no operation before it, ends no graph."""
    if (capture := active()) and (found := fx_graphs.break_at(reason, stack)):
        capture.found.last_unsupported = found  # Dynamo gets round many of these with no break
        if broke_graph:
            capture.found.breaks.setdefault(found.source, found)


def _compile(
    active: Active, backend: Callable[[], Any], gm: fx.GraphModule, inputs: list[Any], ending: Any
) -> Any:
    """Compile a graph and record it. If only the recording fails, the compiled code is kept."""
    if (capture := active()) is None or features.unavailable("splits"):
        return backend()
    attempts: list[Any] = []

    def compile_graph() -> Any:
        attempts.append(None)
        try:
            attempts[0] = backend()
        except Exception as error:
            if "BF16 is not supported" in str(error):  # Dynamo goes on without compiling
                capture.found.refused_bfloat16, capture.compiled = True, next(_compiles)
                refused_bfloat16.add(type(torch_nn.uncompiled(capture.ddp().module)))
            raise
        return attempts[0]

    try:
        return _captured(compile_graph, active, capture, ending, gm, inputs)
    except (AttributeError, LookupError, TypeError) as error:
        if attempts == [None]:  # the backend's own
            raise
        features.give_up("splits", error)
    return attempts[0] if attempts else compile_graph()


def _captured(
    compile_graph: Callable[[], Any],
    active: Active,
    capture: Capture,
    ending: Callable[[], Any],
    gm: fx.GraphModule,
    example_inputs: list[Any],
) -> Any:
    # Read first: the backend may rewrite the graph.
    nodes, inputs = fx_graphs.nodes_of(gm), fx_graphs.inputs_of(gm)
    capture.found.opaque |= fx_graphs.has_opaque_calls(gm)
    positions = {str(n.target): i for i, n in enumerate(gm.graph.find_nodes(op="placeholder"))}
    own = {id(t) for t in (*capture.ddp().module.parameters(), *capture.ddp().module.buffers())}
    state = tuple(i for i, value in enumerate(example_inputs) if id(value) in own)
    code = gm.code.strip() if dynamo.optimize_ddp_mode() != "ddp_optimizer" else ""
    with dynamo.recording_splits() as splitting:
        function = compile_graph()

    if splitting.optimizer:
        splits, members, params = zip(*splitting.splits(), strict=True)
        homes = {node: number for number, own in enumerate(members) for node in own}
        nodes = {node: replace(read, split=homes.get(node, 0)) for node, read in nodes.items()}
        # DDPOptimizer lists a parameter once for each use.
        used = [[positions[name] for name in own if name in positions] for own in params]
        counted = list(map(set, used))
        fills = [_fill(s, own, inputs) for s, own in zip(splits, used, strict=True)]
        splits = tuple(replace(s, filled_to=n) for s, (_, n) in zip(splits, fills, strict=True))
        fillers = tuple(position for position, _ in fills)
    else:
        counted = [{i for i in state if id(example_inputs[i]) in capture.reduced}]
        splits = (Split((), sum(inputs[i].bytes for i in counted[0]), len(nodes), code=code),)
        fillers = (None,)

    frame, number, why_again = dynamo.present_compile()
    graph = Graph(
        splits=splits,
        nodes=tuple(nodes.values()),
        inputs=inputs,
        frame=frame,
        compile=number,
        recompile_reason=re.sub(r"^\S+: |\s+#.*", "", why_again.partition("\n")[0]),
        ends_at=_ending(capture, ending()),
        caps=splitting.caps if splitting.optimizer else (),
    )
    if graph.ends_at:
        capture.found.breaks[graph.ends_at.source] = graph.ends_at
    capture.compiled = next(_compiles)
    if not any(isinstance(example_inputs[i], torch.nn.Parameter) for i in state):
        return function
    ordered = tuple(tuple(sorted(each)) for each in counted)
    compiled = Compiled(graph, ordered, fillers, state, settings_of(capture.ddp()))
    return _recording(active, function, compiled)


def _fill(split: Split, counted: list[int], inputs: Sequence[Input]) -> tuple[int | None, int]:
    """The input with which a split reached its cap, and the split's bytes then."""
    totals = zip(counted, itertools.accumulate(inputs[i].bytes for i in counted), strict=True)
    return next(((position, n) for position, n in totals if n >= split.cap), (None, 0))


def _ending(capture: Capture, ending: Any) -> Break | None:
    """The break that ends a graph. Where Dynamo gives only its own label, look for the reason."""
    found = fx_graphs.break_at(*ending) if ending else None
    if found and found.reason.isidentifier():
        earlier = (capture.found.breaks.get(found.source), capture.found.last_unsupported)
        reasons = (each.reason for each in earlier if each and each.source == found.source)
        return replace(found, reason=next(reasons, "Dynamo could not trace it"))
    return found


def _recording(
    active: Active, function: Callable[..., Any], compiled: Compiled
) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if capture := active():
            call = GraphCall(compiled, [args[i] for i in compiled.state])
            capture.calls.append(call)
            capture.adopted = capture.adopted or next(_compiles)
            if len(capture.history) < _REMEMBERED_GRAPHS:
                capture.history.setdefault(compiled, call)
        return function(*args)

    return run
