"""Hooks Dynamo for DDP models: records each compile, and hands `wrap`'s graphs to our splitter."""

import functools
import itertools
import time
import types
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import (
    aot_autograd,
    ddp_optimizer,
    dynamo,
    features,
    fx_graphs,
    thread_state,
    torch_ddp,
    torch_nn,
)
from ddp_notebook._compat.patching import never_compile
from ddp_notebook.records.graphs import Break, Compile, Graph
from ddp_notebook.training.compile import splitter
from ddp_notebook.training.compile.graph_compile import Description, GraphCompile
from ddp_notebook.training.compile.unused_outputs import Listener

_REMEMBERED_GRAPHS = 64
_compiles = itertools.count(1)

# The classes of models whose bfloat16 Inductor has refused. Dynamo skips them from then on.
refused_bfloat16: "weakref.WeakSet[type]" = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Compiled(Description):
    """A compiled graph of a DDP model."""

    state: tuple[int, ...]  # the inputs that are parameters or buffers
    settings: tuple[object, ...]


@dataclass
class GraphCall:
    """One run of a compiled graph.

    Names come from the arguments of the run, not of the compile: Dynamo reuses a graph for
    every block, and every model, of the same class.
    """

    compiled: Compiled
    state: list[torch.Tensor]
    nodes: range = range(0)  # autograd's numbers for the nodes that it made

    @property
    def key(self) -> tuple[object, ...]:
        """What is equal for each run of the same graph on the same parameters."""
        return self.compiled, *map(id, self.state)


@dataclass(eq=False)
class Findings:
    """The facts that only a compile shows. Wrappers that run the same compiled code share them."""

    breaks: dict[str, Break] = field(default_factory=dict)  # by source line
    last_unsupported: Break | None = None
    refused_bfloat16: bool = False  # for some of its graphs
    opaque: bool = False  # some graph runs code whose changes no guard would notice
    compiles: list[Compile] = field(default_factory=list)
    skipped: dict[str, Break] = field(default_factory=dict)  # what left a function uncompiled
    limit: Break | None = None  # the guard that failed when the recompile limit was reached
    limited: types.CodeType | None = None  # the function that reached it
    floats: dict[str, float] = field(default_factory=dict)  # each float's first value


@dataclass(eq=False)
class Capture:
    """One DDP model's compiled graphs and graph breaks."""

    ddp: Callable[[], Any]  # a weak reference
    reduced: frozenset[int]  # the ids of the parameters that its reducer averages
    compiled: int = 0  # higher for a model that was compiled later, or has news since
    adopted: int = 0  # the same, for when it first ran a graph, which may be from Dynamo's cache
    step: int = 0  # the number of the latest forward
    calls: list[GraphCall] = field(default_factory=list)  # those of the latest forward
    history: dict[Compiled, GraphCall] = field(default_factory=dict)
    found: Findings = field(default_factory=Findings)
    inherited: int = 0  # how many of its compiles an earlier wrapper waited for
    # By id, the parameters that a loss has left out and DDP has given zeros, with the first step.
    unreached: dict[int, int] = field(default_factory=dict)
    _checked: set[int] = field(default_factory=set)

    def share(self, found: Findings) -> None:
        """Take the findings of code that may be compiled already, and count as compiled now."""
        self.found, self.compiled, self.inherited = found, next(_compiles), len(found.compiles)

    def announce(self) -> None:
        """Have the cell end with this model's line, although nothing was compiled."""
        self.compiled = next(_compiles)

    def note_unreached(self, parameters: list[torch.Tensor]) -> bool:
        """A split's backward has no gradient for these. Returns whether it may give them None.

        Under `static_graph` it may not: DDP would silently never average them again.
        """
        if (ddp := self.ddp()) is None:
            return True
        gets_zeros = ddp.static_graph or not ddp.find_unused_parameters
        for each in parameters if gets_zeros and ddp.require_backward_grad_sync else ():
            if id(each) in self.reduced and id(each) not in self._checked and each.requires_grad:
                self._check_once(each, static=ddp.static_graph)
        return not ddp.static_graph

    def _check_once(self, parameter: torch.Tensor, *, static: bool) -> None:
        """Record the parameter if it gets no gradient from elsewhere either, as a tied one may."""
        key, accumulated = id(parameter), parameter.grad is not None

        @never_compile
        def note(gradient: torch.Tensor | None) -> None:
            handle.remove()
            if not accumulated and (gradient is None or (static and not gradient.any())):
                self.unreached[key], self.compiled = self.step, next(_compiles)
            if static or key in self.unreached:
                self._checked.add(key)

        handle = parameter.register_hook(note)


Active = Callable[[], Capture | None]  # finds the capture of the model whose forward is running
# Each compile by Dynamo's ids, since its backward is compiled outside any forward.
_logged: "weakref.WeakValueDictionary[tuple[int, int], Compile]" = weakref.WeakValueDictionary()


def is_ours(ddp: object) -> bool:
    """Whether `wrap` made this wrapper, and compiles it."""
    return isinstance(ddp, torch_ddp.CompilingDDP)


def settings_of(ddp: Any) -> tuple[object, ...]:
    """Everything about a wrapper that decides where its graphs are cut."""
    aligned = torch_ddp.bucket_caps(ddp) if is_ours(ddp) else None
    return ddp.bucket_bytes_cap, aligned, dynamo.optimize_ddp_mode()


def install_capture(active: Active) -> None:
    ddp_optimizer.install(takes_any_cap=lambda: is_ours(torch_ddp.active_ddp()))
    dynamo.around_frame(functools.partial(_frame, active))
    dynamo.around_compile(functools.partial(_compile, active))
    dynamo.on_unsupported(functools.partial(_note_break, active))
    dynamo.on_recompile_limit(functools.partial(_note_limit, active))
    aot_autograd.around_backward_compile(_note_backward)


def _note_break(active: Active, reason: str, stack: Any, broke_graph: bool) -> None:
    """Record a graph break. One in a loop, or with no operation before it, ends no graph."""
    if "making fake tensor call" in reason:  # the model's own error, which is raised
        return
    if (capture := active()) and (found := fx_graphs.break_at(reason, stack)):
        capture.found.last_unsupported = found  # Dynamo gets round many of these with no break
        if broke_graph:
            capture.found.breaks.setdefault(found.source, found)


def _note_limit(active: Active, reason: str) -> None:
    if capture := active():
        capture.found.limit = Break(*fx_graphs.guard_of(reason))
        capture.compiled = next(_compiles)


def _note_backward(seconds: float) -> None:
    if entry := _logged.get(dynamo.present_compile()[:2]):
        entry.seconds += seconds


def _frame(active: Active, compile_frame: Callable[[], Any], code: types.CodeType) -> Any:
    """Time one function's compile. If Dynamo gives the function up, record why."""
    if (capture := active()) is None:
        return compile_frame()
    found, began = capture.found, time.perf_counter()
    known, unsupported, limit = len(found.compiles), found.last_unsupported, found.limit
    result = None
    try:
        with aot_autograd.constants_for_one_frame() if _is_planned(capture) else nullcontext():
            result = compile_frame()
    finally:
        for entry in found.compiles[known:]:
            entry.seconds = time.perf_counter() - began
        if found.limit is not limit:
            found.limited = code
        elif code is found.limited:  # torch.compiler.reset() has let it compile again
            found.limit = None
        cause = found.last_unsupported
        if cause and cause is not unsupported and not dynamo.has_code(result):
            found.skipped.setdefault(cause.source, cause)
    return result


def _compile(
    active: Active, backend: Callable[[], Any], gm: fx.GraphModule, inputs: list[Any], ending: Any
) -> Any:
    """Compile a graph and record it. If only the recording fails, the compiled code is kept."""
    with thread_state.restored_on_error():
        if (capture := active()) is None or features.unavailable("splits"):
            return backend()
        try:
            function, done = _through_ddp_optimizer(active, capture, backend, gm, inputs)
        except Exception as error:
            if "BF16 is not supported" in str(error):  # Dynamo goes on without compiling
                capture.found.refused_bfloat16, capture.compiled = True, next(_compiles)
                refused_bfloat16.add(type(torch_nn.uncompiled(capture.ddp().module)))
            raise
    with features.given_up_on_error("splits"):
        if done and done.description:
            capture.found.opaque |= done.opaque
            return _recorded(active, capture, function, done.description, inputs, ending())
    return function


def _is_planned(capture: Capture) -> bool:
    return is_ours(capture.ddp()) and not features.unavailable("alignment")


def _through_ddp_optimizer(
    active: Active,
    capture: Capture,
    backend: Callable[[], Any],
    gm: fx.GraphModule,
    inputs: list[Any],
) -> tuple[Any, GraphCompile | None]:
    done: GraphCompile | None = None
    planned = _is_planned(capture)

    def split(call: ddp_optimizer.Call) -> Any:
        nonlocal done
        if planned:
            splitter.fix_steady_floats(capture.found.floats)
        with features.given_up_on_error("splits"):
            done = GraphCompile(call.gm, call.example_inputs, capture.reduced)
        if done is None:
            return call.run()
        if not planned:
            return done.stock(call)
        caps = [max(1, cap) for cap in torch_ddp.bucket_caps(capture.ddp())]
        return done.planned(call, caps, functools.partial(_listener, active))

    if dynamo.optimize_ddp_mode() != "ddp_optimizer":
        with features.given_up_on_error("splits"):
            done = GraphCompile(gm, inputs, capture.reduced)
            done.whole()
    with ddp_optimizer.intercepted(split):
        function = backend()
    return function, done


def _listener(active: Active) -> Listener:
    """Who is told of the parameters that the backward of the present forward leaves out."""
    capture = active()
    return capture.note_unreached if capture else lambda _: True


def _recorded(
    active: Active,
    capture: Capture,
    function: Callable[..., Any],
    description: Description,
    inputs: list[Any],
    ending: Any,
) -> Callable[..., Any]:
    """Record a compiled graph. The result records its calls too, if it has parameters."""
    frame, number, why_again = dynamo.present_compile()
    guard, line = fx_graphs.guard_of(why_again)
    ends_at = _ending(capture, ending)
    graph = replace(
        description.graph, frame=frame, compile=number, recompile_reason=guard, ends_at=ends_at
    )
    if ends_at:
        capture.found.breaks[ends_at.source] = ends_at
    _log(capture, graph, line)
    module = capture.ddp().module
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state = tuple(i for i, value in enumerate(inputs) if id(value) in own)
    if not any(isinstance(inputs[i], torch.nn.Parameter) for i in state):
        return function
    settings = settings_of(capture.ddp())
    compiled = Compiled(graph, description.counted, description.fillers, state, settings)

    def run(*args: Any) -> Any:
        if (capture := active()) is None:
            return function(*args)
        call = GraphCall(compiled, [args[i] for i in compiled.state])
        capture.calls.append(call)
        capture.adopted = capture.adopted or next(_compiles)
        if len(capture.history) < _REMEMBERED_GRAPHS:
            capture.history.setdefault(compiled, call)
        first = aot_autograd.next_node_number()
        outputs = function(*args)
        call.nodes = range(first, aot_autograd.next_node_number())
        return outputs

    return run


def _log(capture: Capture, graph: Graph, guard_line: str) -> None:
    line = guard_line or next((node.source for node in graph.nodes if node.source), "")
    reason = graph.recompile_reason or "first call"
    entry = _logged[graph.frame, graph.compile] = Compile(capture.step, line, reason, 0)
    capture.found.compiles.append(entry)
    capture.compiled = next(_compiles)


def _ending(capture: Capture, ending: Any) -> Break | None:
    """The break that ends a graph. Where Dynamo gives only its own label, look for the reason."""
    found = fx_graphs.break_at(*ending) if ending else None
    if found and found.reason.partition(" TensorVariable")[0].isidentifier():
        earlier = (capture.found.breaks.get(found.source), capture.found.last_unsupported)
        reasons = (each.reason for each in earlier if each and each.source == found.source)
        return replace(found, reason=next(reasons, "Dynamo could not trace it"))
    return found
