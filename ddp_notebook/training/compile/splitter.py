"""Compiles a graph by its plan: each kind of split once, and without any cut that fails.

After a restart the splits come from torch's cache on disk, apart from the last and any with a
custom operator, whose backward may have changed.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ddp_notebook._compat import aot_autograd, fx_effects, fx_values, thread_state
from ddp_notebook._compat.fx_values import value_of
from ddp_notebook.training.compile import plan, subgraphs
from ddp_notebook.training.compile.dataflow import Dataflow
from ddp_notebook.training.compile.plan import Span
from ddp_notebook.training.compile.split_calls import CompiledSplit, Runner
from ddp_notebook.training.compile.subgraphs import Subgraph
from ddp_notebook.training.compile.unused_outputs import Listener, UnusedOutputs

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
# Each failure costs a compile. After this many the fault is likely not a cut's.
_MOST_FAILURES = 3


@dataclass(frozen=True)
class Compilation:
    """A compiled graph, and the plan that it came to."""

    function: Callable[[list[Any], Listener], Sequence[Any]]
    spans: list[Span]
    code: list[str]  # each split's source
    twins: list[int]  # for each split, the first that runs the same compiled code
    failures: list[tuple[int, str]]  # each failed split's first operation, and its error


def compile_graph(
    flow: Dataflow, spans: list[Span], example_inputs: list[Any], backend: Backend
) -> Compilation:
    """Compile the splits. One that fails joins its neighbours, until the graph is whole.

    Raises:
        Exception: The backend's error for the whole graph, which `torch.compile` would raise too.
    """
    compiler = _Compiler(flow, example_inputs, backend)
    failures: list[tuple[int, str]] = []
    while len(spans) > 1 and len(failures) < _MOST_FAILURES:
        try:
            return compiler.compile(spans, failures)
        except aot_autograd.signals():
            raise
        except Exception as error:
            failed = compiler.current
            cause = getattr(error, "inner_exception", error)
            text = str(cause).strip().partition("\n")[0]
            failures.append((failed[0].start, f"{type(cause).__name__}: {text:.200}"))
        spans = plan.without_cuts(spans, {end for s in failed for end in (s.start, s.stop)})
    code, unused = flow.gm.code.strip(), UnusedOutputs(flow.gm.graph)
    with aot_autograd.configured(cache=not fx_effects.opaque_calls(flow.gm), donate=True):
        whole = CompiledSplit(backend(flow.gm, example_inputs), unused)
    uncut = replace(spans[0], stop=len(flow.operations))
    return Compilation(whole, [uncut], [code], [0], failures)


def fix_steady_floats(first_values: dict[str, float]) -> None:
    """Under dynamic=True, have Dynamo trace again with constants for the floats that never changed.

    Each layer's epsilon would otherwise be an input of its own, and no two splits the same.
    `first_values` has what earlier compiles saw, and gets the new ones.
    """
    if aot_autograd.all_floats_are_inputs():
        steady = []
        for symbol, (name, value) in aot_autograd.symbolic_floats().items():
            if first_values.setdefault(name, value) == value:
                steady.append(symbol)
            else:
                first_values[name] = math.nan  # which no later value equals
        if steady:
            aot_autograd.trace_again_with_constants(steady)


class _Compiler:
    """The compiler of one graph's plans. It keeps each split's code from one plan to the next."""

    def __init__(self, flow: Dataflow, example_inputs: list[Any], backend: Backend) -> None:
        self._flow, self._backend = flow, backend
        self._examples = dict(zip(flow.inputs, example_inputs, strict=True))
        self._compiled: dict[Hashable, tuple[CompiledSplit, str]] = {}
        self.current: list[Span] = []  # the splits that are being worked on

    def compile(self, spans: list[Span], failures: list[tuple[int, str]]) -> Compilation:
        extracted: list[Subgraph] = []
        kinds: dict[Hashable, list[int]] = {}
        for number, span in enumerate(spans):
            self.current = [span]
            subgraph = subgraphs.extract(self._flow, span.start, span.stop)
            extracted.append(subgraph)
            crossing = tuple(node.op == "placeholder" for node in subgraph.inputs)
            key: Hashable = subgraphs.structure(subgraph.graph, self._flow.gm), crossing
            kinds.setdefault(key, []).append(number)

        chosen: dict[int, tuple[CompiledSplit, str, int]] = {}
        for key, numbers in kinds.items():
            self.current = [spans[number] for number in numbers]
            if key not in self._compiled:
                self._compiled[key] = self._compile(
                    extracted[numbers[0]], is_last=numbers == [len(spans) - 1]
                )
            chosen |= dict.fromkeys(numbers, (*self._compiled[key], numbers[0]))
        self.current = spans
        compiled, code, twins = zip(*(chosen[n] for n in range(len(spans))), strict=True)
        runner = Runner(self._flow, list(zip(extracted, compiled, strict=True)))
        return Compilation(runner, spans, list(code), list(twins), failures)

    def _compile(self, subgraph: Subgraph, *, is_last: bool) -> tuple[CompiledSplit, str]:
        """Compile one split. Only the last may overwrite its saved tensors in backward.

        Memory peaks in its backward, so that is where this pays. Such code refuses retain_graph,
        and so must not come from a cache that a run without retain_graph has filled.
        """
        values = [value_of(node) for node in subgraph.inputs]
        strides = [
            (position, fx_values.strides_of(values[position], values))
            for position, node in enumerate(subgraph.inputs)
            if node.op != "placeholder"
        ]
        unused = UnusedOutputs(subgraph.graph)
        gm = aot_autograd.as_dynamo_graph(self._flow.gm, subgraph.graph, subgraph.inputs)
        code = gm.code.strip()
        examples = [
            aot_autograd.fake_input(self._examples[node])
            if node in self._examples
            else aot_autograd.fake_like(value)
            for node, value in zip(subgraph.inputs, values, strict=True)
        ]
        used = {fx_values.symbol_of(value_of(node)) for node in subgraph.graph.nodes}
        with (
            thread_state.restored_on_error(),
            aot_autograd.compiling_a_split(),
            aot_autograd.configured(
                cache=not (is_last or fx_effects.opaque_calls(gm)), donate=is_last
            ),
            aot_autograd.using_only_floats(used),
        ):
            return CompiledSplit(self._backend(gm, examples), unused, strides), code
