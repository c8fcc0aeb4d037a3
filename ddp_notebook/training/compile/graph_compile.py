"""Compiles one of a DDP model's graphs, by our plan or stock DDPOptimizer's, and describes it."""

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ddp_notebook._compat import ddp_optimizer, features, fx_effects, fx_graphs
from ddp_notebook.records.graphs import Break, Graph, Split
from ddp_notebook.training.compile import plan, splitter, subgraphs
from ddp_notebook.training.compile.dataflow import Dataflow
from ddp_notebook.training.compile.unused_outputs import Listener


@dataclass(frozen=True, eq=False)
class Description:
    """A compiled graph, whose inputs still have Dynamo's names."""

    graph: Graph
    counted: tuple[tuple[int, ...], ...]  # for each split, the inputs that count toward its cap
    fillers: tuple[int | None, ...]  # for each split, the input that took it to its cap


class GraphCompile:
    """The compile of one graph, and its record. Make it before the backend rewrites the graph.

    Args:
        gm: Dynamo's graph.
        example_inputs: Its real arguments.
        reduced: The ids of the parameters that DDP reduces.
    """

    def __init__(
        self, gm: fx.GraphModule, example_inputs: Sequence[Any], reduced: Collection[int]
    ) -> None:
        self._flow = Dataflow(gm)
        self._inputs = fx_graphs.inputs_of(gm)
        self._reduced = {i for i, value in enumerate(example_inputs) if id(value) in reduced}
        self._names = [str(node.target) for node in self._flow.inputs]
        kinds: dict[Hashable, int] = {}
        self._nodes = [
            replace(
                read,
                kind=kinds.setdefault(subgraphs.operation_kind(node, gm), len(kinds)),
                obstacle=self._flow.obstacles[position],
            )
            for position, (node, read) in enumerate(fx_graphs.nodes_of(gm).items())
        ]
        self.opaque = bool(fx_effects.opaque_calls(gm))
        self.description: Description | None = None  # once the graph is compiled

    def whole(self) -> None:
        """Describe a graph that DDPOptimizer will not see."""
        split = Split((), 0, len(self._nodes), code=self._flow.gm.code.strip(), why="start")
        self._describe([(split, sorted(self._reduced))], ())

    def stock(self, call: ddp_optimizer.Call) -> Any:
        """Compile it with stock DDPOptimizer's cuts."""
        function = call.run()
        with features.given_up_on_error("splits"):
            positions = {name: position for position, name in enumerate(self._names)}
            parts, found = call.parts(), []
            for number, (part, code) in enumerate(itertools.zip_longest(parts, call.code)):
                cap = call.caps[number < len(parts) - 1]
                why = "cap" if number else "start"
                split = Split((), 0, len(part.nodes), part.extended, code or "", cap, why=why)
                found.append((split, [positions[n] for n in part.params if n in positions]))
            self._describe(found, call.caps)
        return function

    def planned(
        self, call: ddp_optimizer.Call, caps: Sequence[int], listener: Callable[[], Listener]
    ) -> Callable[..., Any]:
        """Compile it with the cuts of our plan. Each call of the result asks for its `listener`."""
        planner = plan.Planner(self._nodes, self._inputs, self._reduced)
        done = splitter.compile_graph(
            self._flow, planner.plan(caps), call.example_inputs, call.backend
        )
        found, parts = [], []
        for number, span in enumerate(done.spans):
            nodes = self._nodes[span.start : span.stop]
            counted = [i for node in reversed(nodes) for i in node.counted if i in self._reduced]
            twin = done.twins[number] if done.twins[number] != number else None
            split = Split(
                (),
                0,
                len(nodes),
                span.extended,
                "" if twin is not None else done.code[number],
                span.cap,
            )
            found.append((replace(split, why=span.why, obstacle=span.obstacle, twin=twin), counted))
            names, operations = [self._names[i] for i in counted], self._flow.operations
            parts.append(
                ddp_optimizer.Part(operations[span.start : span.stop], names, planner.size(span), 0)
            )
        with features.given_up_on_error("splits"):
            call.set_parts(parts)
        failed = tuple(Break(error, self._nodes[start].source) for start, error in done.failures)
        self._describe(found, (caps[0], caps[-1]), failed)
        function = done.function
        return lambda *arguments: function(list(arguments), listener())

    def _describe(
        self,
        found: Sequence[tuple[Split, list[int]]],
        caps: tuple[int, ...],
        failed_cuts: tuple[Break, ...] = (),
    ) -> None:
        """Take each split, with its counted inputs: once for each use, from the split's end."""
        splits, fillers = [], []
        for split, counted in found:
            totals = list(itertools.accumulate(self._inputs[i].bytes for i in counted))
            full = ((i, n) for i, n in zip(counted, totals, strict=True) if n >= split.cap > 0)
            filler, filled_to = next(full, (None, 0))
            splits.append(replace(split, bytes=totals[-1] if totals else 0, filled_to=filled_to))
            fillers.append(filler)
        homes = (number for number, split in enumerate(splits) for _ in range(split.ops))
        nodes = tuple(replace(n, split=home) for n, home in zip(self._nodes, homes, strict=True))
        graph = Graph(tuple(splits), nodes, self._inputs, caps=caps, failed_cuts=failed_cuts)
        counted_once = tuple(tuple(sorted(set(counted))) for _, counted in found)
        self.description = Description(graph, counted_once, tuple(fillers))
