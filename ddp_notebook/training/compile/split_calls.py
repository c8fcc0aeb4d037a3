"""Runs a graph's compiled splits, one after another in the program's order."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import fx_values
from ddp_notebook._compat.fx_values import value_of
from ddp_notebook.training.compile.dataflow import Dataflow
from ddp_notebook.training.compile.subgraphs import Subgraph
from ddp_notebook.training.compile.unused_outputs import Listener, UnusedOutputs

Strides = Callable[[Sequence[Any]], tuple[int, ...]]  # from a call's arguments


@dataclass(frozen=True)
class CompiledSplit:
    """The code of one split, or of all those that have the same structure."""

    function: Callable[..., Any]
    unused: UnusedOutputs
    strides: Sequence[tuple[int, Strides]] = ()  # that it expects of tensors from earlier splits

    def __call__(self, arguments: list[Any], listener: Listener) -> Sequence[Any]:
        # Inductor may lay an output out in another way than eager mode, which Dynamo assumed.
        for position, strides in self.strides:
            tensor, expected = arguments[position], strides(arguments)
            if tensor.stride() != expected and _differs(tensor, expected):
                arguments[position] = _restride(tensor, expected)
        return self.unused.watch(self.function, arguments, listener)


def _differs(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return any(size > 1 and actual != expected for size, actual, expected in dimensions)


class _Restrided(torch.autograd.Function):
    """A copy of a tensor that has the given strides. Where one is 0, the values are all equal."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        copy = tensor.new_empty_strided(tensor.shape, strides)
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        copy[distinct].copy_(tensor[distinct])
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Joined(torch.autograd.Function):
    """An identity on a graph's outputs, so that a backward from any runs that of every split.

    Uncut, the graph would have one backward. DDP waits for each parameter's, even if it gives None.
    """

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.others = len(tensors) - count
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients, *[None] * ctx.others


_restride: Callable[..., torch.Tensor] = _Restrided.apply
_join: Callable[..., tuple[torch.Tensor, ...]] = _Joined.apply


def _to_join(flow: Dataflow, results: list[fx.Node], last: Subgraph) -> tuple[list[int], list[int]]:
    """The outputs for `_Joined` to hand on, and those that share memory, which it must leave."""
    tensors = {n: t for n in (*flow.inputs, *results) for t in fx_values.tensors_in(value_of(n))}
    sharing = (t for node, t in tensors.items() if t.requires_grad or node.op == "placeholder")
    owners = Counter(map(fx_values.storage_of, sharing))
    trained = [
        position
        for position, node in enumerate(results)
        if node.op != "placeholder" and node in tensors and tensors[node].requires_grad
    ]
    if all(results[position] in last.outputs for position in trained):
        return [], []
    alone = [i for i in trained if owners[fx_values.storage_of(tensors[results[i]])] == 1]
    alone = [i for i in alone if results.count(results[i]) == 1]
    return alone, [position for position in trained if position not in alone]


class Runner:
    """The function that stands for a cut graph. It keeps none of the graph's nodes."""

    def __init__(self, flow: Dataflow, splits: Sequence[tuple[Subgraph, CompiledSplit]]) -> None:
        slots: dict[fx.Node, int] = {node: slot for slot, node in enumerate(flow.inputs)}
        returned: Any = flow.output.args[0]
        results = list(map(flow.origin, returned))
        last_reader = {node: n for n, (each, _) in enumerate(splits) for node in each.inputs}
        last_reader |= dict.fromkeys(results, len(splits))
        self._steps = []
        for number, (subgraph, code) in enumerate(splits):
            taken = [slots[node] for node in subgraph.inputs]
            given = [slots.setdefault(node, len(slots)) for node in subgraph.outputs]
            # Dropping a value after its last use lets its memory go.
            touched = (*subgraph.inputs, *subgraph.outputs)
            freed = [slots[node] for node in touched if last_reader.get(node, 0) <= number]
            self._steps.append((code, taken, given, freed))
        self._empty = [None] * (len(slots) - len(flow.inputs))
        self._results = [slots[node] for node in results]
        self._joined, self._shared = _to_join(flow, results, splits[-1][0])

    def __call__(self, arguments: list[Any], listener: Listener) -> Sequence[Any]:
        values = arguments + self._empty
        for code, taken, given, freed in self._steps:
            outputs = code([values[slot] for slot in taken], listener)
            for slot, value in zip(given, outputs, strict=True):
                values[slot] = value
            for slot in freed:
                values[slot] = None
        results = [values[slot] for slot in self._results]
        if joined := [position for position in self._joined if results[position].requires_grad]:
            tensors = [results[position] for position in joined + self._shared]
            for position, tensor in zip(joined, _join(len(joined), *tensors), strict=True):
                results[position] = tensor
        return tuple(results)
