"""Gives None, not zeros, as the gradient of inputs that lead only to outputs that the loss ignores.

AOTAutograd's backward is handed zeros for such an output, and so returns zeros. An optimizer would
then apply weight decay and momentum to a head that eager mode leaves alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import aot_autograd, fx_effects, fx_values
from ddp_notebook._compat.fx_values import value_of
from ddp_notebook._compat.patching import never_compile

Gradients = tuple[torch.Tensor | None, ...]
# It is told of the parameters that have no gradient, and says whether None may be given.
Listener = Callable[[list[torch.Tensor]], bool]


class UnusedOutputs:
    """A map from a graph's outputs to the inputs they may depend on. Make it before compiling."""

    def __init__(self, graph: fx.Graph) -> None:
        inputs = list(graph.find_nodes(op="placeholder"))
        tensors = [i for i, node in enumerate(inputs) if isinstance(value_of(node), torch.Tensor)]
        # An autograd node has an edge for each tensor. A mask has a bit for each edge.
        self._edges = len(tensors)
        self._parameters = [
            (edge, position)
            for edge, position in enumerate(tensors)
            if isinstance(value_of(inputs[position]), torch.nn.Parameter)
        ]
        masks = _masks(graph, {inputs[i]: 1 << edge for edge, i in enumerate(tensors)})
        self._outputs = [(position, mask) for position, mask in enumerate(masks) if mask]

    def watch(
        self, function: Callable[..., Any], arguments: Sequence[Any], listener: Listener
    ) -> Sequence[Any]:
        """Call the compiled graph, and hook its backward."""
        before = aot_autograd.next_node_number()
        outputs: Sequence[Any] = function(*arguments)
        node, masks = None, dict[int, int]()
        for position, mask in self._outputs:
            if edge := aot_autograd.edge_of(outputs[position], before):
                node, number = edge
                masks[number] = masks.get(number, 0) | mask
        if node is not None:
            parameters = [(edge, arguments[position]) for edge, position in self._parameters]
            node.register_hook(functools.partial(self._after, masks, parameters, listener))
        return outputs

    @never_compile
    def _after(
        self,
        masks: dict[int, int],
        parameters: list[tuple[int, torch.Tensor]],
        listener: Listener,
        results: Gradients,
        received: Gradients,
    ) -> Gradients | None:
        if all(received[number] is not None for number in masks) or len(results) != self._edges:
            return None
        reached = 0
        for number, gradient in enumerate(received):
            if gradient is not None:
                reached |= masks.get(number, -1)  # an output that we do not know may reach all
        if not listener([p for edge, p in parameters if not reached >> edge & 1]):
            return None
        return tuple(each if reached >> edge & 1 else None for edge, each in enumerate(results))


def _masks(graph: fx.Graph, inputs: dict[fx.Node, int]) -> list[int]:
    """For each output, the inputs that its gradient may flow to."""
    if any(map(fx_effects.changes_history, graph.nodes)):
        return []
    masks = dict(inputs)
    written: dict[int, int] = {}  # by storage: what has been put into it in place

    def mask_of(node: Any) -> int:
        tensors = fx_values.tensors_in(value_of(node)) if isinstance(node, fx.Node) else []
        if not fx_values.may_carry_gradient(tensors):
            return 0
        mask = masks[node]
        for tensor in tensors:
            mask |= written.get(fx_values.storage_of(tensor), 0)
        return mask

    for node in graph.nodes:
        if node.op == "output":
            return [mask_of(each) for each in node.args[0]]
        mask = masks.get(node, 0)
        for each in node.all_input_nodes:
            mask |= mask_of(each)
        masks[node] = mask
        changed = fx_effects.written_by(node)
        if fx_effects.is_opaque(node):  # it may write to any of its arguments
            changed = fx_values.tensors_in([value_of(each) for each in node.all_input_nodes])
        for storage in map(fx_values.storage_of, changed):
            written[storage] = written.get(storage, 0) | mask
    return []
