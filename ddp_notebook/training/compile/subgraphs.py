"""Copies a range of a graph's operations into a graph of its own, and compares such graphs."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ddp_notebook._compat import fx_effects, fx_values
from ddp_notebook._compat.fx_values import value_of
from ddp_notebook.training.compile.dataflow import Dataflow

# What the compiler reads from a node's metadata, beyond its value.
_ANNOTATIONS = ("custom", "recompute", "tensor_dict", "user_cache_hash")


@dataclass(frozen=True)
class Subgraph:
    """One split's graph. `inputs` and `outputs` are nodes of the whole graph."""

    graph: fx.Graph
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def extract(flow: Dataflow, start: int, stop: int) -> Subgraph:
    """The split that has the operations from `start` up to `stop`. Both cuts must be legal."""
    return _Extraction(flow, start, stop).result


class _Extraction:
    def __init__(self, flow: Dataflow, start: int, stop: int) -> None:
        self._flow, self._graph = flow, fx.Graph(flow.gm)
        self._copies: dict[fx.Node, Any] = {}
        self._placeholders: dict[fx.Node, fx.Node] = {}
        own = flow.operations[start:stop]
        outside = (flow.origin(each) for node in own for each in node.all_input_nodes)
        earlier = [each for each in dict.fromkeys(outside) if flow.position[each] < start]
        storages = {storage for node in own for storage in flow.written.get(node, ())}
        changed = [
            node
            for node in earlier
            if node.op not in ("placeholder", "get_attr")
            and fx_values.is_plain(value_of(node))
            and fx_values.storage_of(value_of(node)) in storages
        ]
        for node in changed:  # the earlier split may have saved it for its backward
            self._copies[node] = self._graph.call_method("clone", (self._local(node),))
            self._copies[node].meta["example_value"] = value_of(node)

        contexts = sorted(flow.contexts, key=lambda each: each.first)
        for context in contexts:
            if context.first < start <= context.last:
                self._copy(context.enter)
        for node in own:
            self._copy(node)
        for context in reversed(contexts):
            if context.first < stop <= context.last:
                self._copy(context.leave)

        made = (node for node in own if flow.origin(node) is node and self._is_handed_on(node))
        outputs = [node for node in (*changed, *made) if flow.last_use(node) >= stop]
        self._graph.output(tuple(map(self._handed_on, outputs)))
        for node in reversed(own):  # numbers that only later splits use
            copy = self._copies[node]
            if flow.is_computed_again(node) and not copy.users:
                self._graph.erase_node(copy)
        self.result = Subgraph(self._graph, self._used_inputs(), outputs)

    def _is_handed_on(self, node: fx.Node) -> bool:
        if self._flow.output in node.users:
            return True
        return isinstance(value_of(node), torch.Tensor) and node.op != "get_attr"

    def _handed_on(self, node: fx.Node) -> Any:
        """Detach what no gradient comes back to. Uncut, its backward would never be traced."""
        copy = self._copies[node]
        if fx_values.is_plain(value_of(node)) and self._flow.gets_no_gradient(node):
            return self._graph.call_method("detach", (copy,))
        return copy

    def _copy(self, node: fx.Node) -> fx.Node:
        copy = self._copies[node] = self._graph.node_copy(node, self._local)
        return copy

    def _local(self, node: fx.Node) -> Any:
        """What stands for a node of the whole graph in this one."""
        if node in self._copies:
            return self._copies[node]
        if (origin := self._flow.origin(node)) is not node:
            return self._local(origin)
        value = value_of(node)
        if node.op == "placeholder" or (fx_values.is_plain(value) and node.op != "get_attr"):
            return self._input(node)
        if isinstance(value, fx_values.SCALARS) and node not in self._flow.symbols.values():
            symbols = {s: self._local(self._flow.symbols[s]) for s in fx_values.symbols_in(value)}
            self._copies[node] = fx_values.computed(self._graph, value, symbols)
            return self._copies[node]
        return self._copy(node)

    def _input(self, node: fx.Node) -> fx.Node:
        for symbol in fx_values.symbols_in(value_of(node)):  # the compiler needs each by itself
            if self._flow.symbols.get(symbol, node) is not node:
                self._local(self._flow.symbols[symbol])
        last = next(reversed(self._placeholders.values()), None)
        with self._graph.inserting_after(last) if last else self._graph.inserting_before(None):
            placeholder = self._graph.placeholder(node.name)
        placeholder.target, placeholder.meta = placeholder.name, dict(node.meta)
        self._placeholders[node] = self._copies[node] = placeholder
        return placeholder

    def _used_inputs(self) -> list[fx.Node]:
        """Remove the inputs that only the erased numbers read."""
        for node, placeholder in list(self._placeholders.items()):
            if not placeholder.users and isinstance(value_of(node), torch.Tensor):
                self._graph.erase_node(self._placeholders.pop(node))
        return list(self._placeholders)


def structure(graph: fx.Graph, root: torch.nn.Module) -> Hashable:
    """A value that two graphs have in common only if the same compiled code serves both.

    Names play no part. `root` has the attributes that the graph reads.
    """
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    storages: dict[int, int] = {}
    found = []
    for node in graph.nodes:
        value = value_of(node)
        if node.op == "placeholder":
            found.append((_input(value, storages), _annotations(node)))
        else:
            arguments = _frozen((node.args, node.kwargs), numbers)
            found.append(((node.op, _target(node, root), arguments), _annotations(node)))
    return tuple(found)


def operation_kind(node: fx.Node, root: torch.nn.Module) -> Hashable:
    """What an operation has in common with the same one in another repeat of its block."""
    inputs = dict.fromkeys(node.all_input_nodes, 0)
    arguments = _frozen((node.args, node.kwargs), inputs)
    return node.op, _target(node, root), arguments, fx_values.signature(value_of(node))


def _input(value: Any, storages: dict[int, int]) -> Hashable:
    if not fx_values.is_plain(value):
        return fx_values.signature(value)
    aliases = storages.setdefault(fx_values.storage_of(value), len(storages))
    # A float is passed as a tensor. Code may be specialised on its value, which nothing shows.
    number = fx_values.signature(getattr(value, "item_memo", None))
    offset = fx_values.signature(value.storage_offset())
    return fx_values.signature(value), value.requires_grad, offset, aliases, number


def _target(node: fx.Node, root: torch.nn.Module) -> Hashable:
    if node.op in ("get_attr", "call_module"):
        found = operator.attrgetter(str(node.target))(root)
        if isinstance(found, fx.GraphModule):
            return structure(found.graph, found), _frozen(found.meta, {})
        return id(found)
    # Such a function runs while its split is compiled, and may do something else each time.
    if fx_effects.is_opaque(node) and not fx_effects.is_operator(node.target):
        return object()
    return node.target


def _annotations(node: fx.Node) -> Hashable:
    return _frozen([node.meta.get(name) for name in _ANNOTATIONS], {})


def _frozen(value: Any, numbers: dict[fx.Node, int]) -> Hashable:
    """An argument as a hashable value. 1, 1.0 and True differ, and other objects go by identity."""
    if isinstance(value, fx.Node):
        return fx.Node, numbers.get(value, id(value))
    if isinstance(value, slice):
        return slice, _frozen((value.start, value.stop, value.step), numbers)
    if isinstance(value, dict):
        return dict, _frozen(list(value.items()), numbers)
    if isinstance(value, tuple | list):
        return isinstance(value, list), tuple(_frozen(item, numbers) for item in value)
    if isinstance(value, int | float | complex | str | torch.device):
        return type(value).__name__, repr(value)
    return id(value)
