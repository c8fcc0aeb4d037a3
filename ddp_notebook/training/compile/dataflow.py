"""Finds what would cross a cut in a graph, and so where a cut is legal.

Only dense tensors cross. Each split computes the sizes and floats that it needs from the graph's
inputs, and enters the contexts that were open at its cut. A split that writes to a tensor from an
earlier split writes to a copy, which it hands on, so that tensor must have no view in use.

There is no cut inside `inference_mode`, a `torch.func` transform or another context that a split
cannot enter again, nor before a traced `torch.autograd.grad`. Nor is there one between reading a
buffer or an input and changing it in place, or across a view that was made under `no_grad` or by an
`autograd.Function`.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ddp_notebook._compat import fx_effects, fx_values
from ddp_notebook._compat.fx_values import value_of


class Context(NamedTuple):
    """A context that is open between two positions, and the calls that enter and leave it."""

    first: int
    last: int
    enter: fx.Node
    leave: fx.Node


class _Obstacle(NamedTuple):
    """No cut may come between these two positions."""

    first: int
    last: int
    why: str


class Dataflow:
    """An analysis of one graph. Make it where the graph is compiled, since it reads grad mode.

    A position counts operations. The graph's inputs are at -1, and its output comes after the last.
    """

    def __init__(self, gm: fx.GraphModule) -> None:
        self.gm = gm
        self.inputs: list[fx.Node] = list(gm.graph.find_nodes(op="placeholder"))
        self.operations = [n for n in gm.graph.nodes if n.op not in ("placeholder", "output")]
        self.output: fx.Node = gm.graph.find_nodes(op="output")[0]
        self.position = dict.fromkeys(self.inputs, -1)
        self.position |= {node: i for i, node in enumerate([*self.operations, self.output])}

        self._origins: dict[fx.Node, fx.Node] = {}
        self._readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # by origin, in order
        self.written: dict[fx.Node, set[int]] = {}  # the storages that an operation writes to
        self.symbols: dict[Any, fx.Node] = {}  # the input that has each, or a float's item()
        for node in gm.graph.nodes:
            self._read(node)
        self.contexts: list[Context] = []
        found = [*self._contexts(), *self._values(), *self._writes(), *self._odd_views()]
        self.obstacles = _by_position(found, len(self.operations))  # to a cut before each

    def origin(self, node: fx.Node) -> fx.Node:
        """The node that made this node's tensor: that of `x`, for `x.add_(y)`."""
        return self._origins.get(node, node)

    def last_use(self, origin: fx.Node) -> int:
        readers = self._readers.get(origin)
        return self.position[readers[-1] if readers else origin]

    def is_computed_again(self, node: fx.Node) -> bool:
        """Whether a split that needs this value makes it for itself."""
        value = value_of(node)
        if isinstance(value, fx_values.SCALARS):
            return self._is_known(value)
        return node.op == "get_attr"

    def gets_no_gradient(self, node: fx.Node) -> bool:
        """Whether autograd tracks this tensor, although no gradient can come back to it."""
        return value_of(node).requires_grad and not _storages(node) & self._differentiated

    @functools.cached_property
    def _differentiated(self) -> set[int]:
        """The storages that a gradient may reach, from the outputs or from a changed input."""
        found = {
            s for node in (*self.inputs, *self.output.all_input_nodes) for s in _storages(node)
        }
        unknown = any(map(fx_effects.changes_history, self.operations))
        for node in reversed(self.operations):
            carries = fx_values.may_carry_gradient(value_of(node)) and _storages(node) & found
            opaque = fx_effects.is_opaque(node) or fx_effects.runs_backward(node)
            if unknown or opaque or carries or self.written.get(node, set()) & found:
                found.update(*map(_storages, node.all_input_nodes))
        return found

    def _is_known(self, value: Any) -> bool:
        return all(symbol in self.symbols for symbol in fx_values.symbols_in(value))

    def _read(self, node: fx.Node) -> None:
        for each in dict.fromkeys(map(self.origin, node.all_input_nodes)):
            self._readers[each].append(node)
        if tensors := fx_effects.written_by(node):
            self.written[node] = set(map(fx_values.storage_of, tensors))
            in_place = fx_effects.works_in_place(node)
            changed = fx_effects.first_argument(node) if in_place else node.kwargs.get("out")
            is_tensor = isinstance(value_of(node), torch.Tensor)
            if is_tensor and isinstance(changed, fx.Node) and _storages(changed) == _storages(node):
                self._origins[node] = self.origin(changed)
        # Dynamo passes a float as a tensor.
        is_float = node.target == "item" and node.all_input_nodes[0].op == "placeholder"
        if node.op == "placeholder" or is_float:
            symbol = fx_values.symbol_of(value_of(node))
            if symbol is not None:
                self.symbols.setdefault(symbol, node)

    def _contexts(self) -> Iterator[_Obstacle]:
        """Record the contexts that a split can enter again. Any other forbids cuts."""
        setters: dict[Any, list[fx.Node]] = defaultdict(list)
        others, exits, transforms = [], set(), []
        for node in filter(fx_effects.changes_global_state, self.operations):
            if leave := fx_effects.exit_of_autocast(node):
                self.contexts.append(
                    Context(self.position[node], self.position[leave], node, leave)
                )
                exits.add(leave)
            elif fx_effects.setting_of(node) is not None:
                setters[node.target].append(node)
            elif fx_effects.change_of_nesting(node) > 0:
                transforms.append(self.position[node])
            elif fx_effects.change_of_nesting(node) < 0:
                yield _Obstacle(transforms.pop(), self.position[node], "it is inside torch.func")
            elif node.users:  # it makes a guard, which cannot cross a cut to its exit
                exits.update(node.users)
            elif node not in exits:
                others.append(node)
        if others:
            why = f"it is inside {fx_effects.name_of(others[0])}"
            yield _Obstacle(self.position[others[0]], self.position[others[-1]], why)
        for calls in setters.values():
            yield from self._settings(calls)

    def _settings(self, calls: list[fx.Node]) -> Iterator[_Obstacle]:
        """Dynamo ends each `with` by setting what it found, so the last call has the outer one."""
        outer, is_grad = calls[-1], fx_effects.sets_grad_mode(calls[0])
        if is_grad and outer.args[0] != torch.is_grad_enabled():
            yield _Obstacle(self.position[calls[0]], len(self.operations), "grad mode is changed")
        for call, following in itertools.pairwise(calls):
            first, last = self.position[call], self.position[following]
            if fx_effects.setting_of(call) == fx_effects.setting_of(outer):
                continue
            if is_grad and call.args[0]:
                yield _Obstacle(first, last, "it is inside enable_grad")
            self.contexts.append(Context(first, last, call, outer))

    def _values(self) -> Iterator[_Obstacle]:
        """Values that cannot be handed from one split to another."""
        for node in filter(fx_effects.runs_backward, self.operations):
            yield _Obstacle(0, self.position[node], f"{node.name} needs its inputs' history")
        for origin, readers in self._readers.items():
            within = [self.position[each] for each in readers if each is not self.output]
            needy = [each for each in readers if fx_effects.needs_the_original(each)]
            value, made = value_of(origin), self.position[origin]
            if needy:
                first, last = (
                    (within[0], within[-1]) if made < 0 else (made, self.position[needy[-1]])
                )
                yield _Obstacle(first, last, f"{needy[-1].name} needs {origin.name} itself")
            if made < 0 or not within or self.is_computed_again(origin):
                continue
            if fx_effects.changes_global_state(origin):
                if not fx_effects.exit_of_autocast(origin):
                    name = fx_effects.name_of(origin).removeprefix("_enter_")
                    yield _Obstacle(made, within[-1], f"it is inside {name}")
            elif not fx_values.is_plain(value):
                yield _Obstacle(made, within[-1], f"{origin.name} is not a dense tensor")
            elif not self._is_known(value):
                yield _Obstacle(made, within[-1], f"the size of {origin.name} depends on the data")

    def _odd_views(self) -> Iterator[_Obstacle]:
        """Views whose gradient does not simply flow to their base, which must not leave its split.

        They come from `no_grad` or from a custom backward. AOTAutograd would make such an output
        again from its base, as an ordinary view.
        """
        untracked = {
            position
            for context in self.contexts
            if fx_effects.sets_grad_mode(context.enter)
            for position in range(context.first, context.last)
        }
        made: dict[int, int] = {}  # where each storage first appears
        odd: set[fx.Node] = set()
        for position, node in enumerate(self.operations):
            tensors = [t for t in fx_values.tensors_in(value_of(node)) if t.requires_grad]
            storages = [fx_values.storage_of(tensor) for tensor in tensors]
            bases = [each for each in node.all_input_nodes if _storages(each) & set(storages)]
            first = min((made.setdefault(each, position) for each in storages), default=position)
            if self.origin(node) is not node or not (bases or len(set(storages)) < len(storages)):
                continue
            is_new = all(value_of(each) is not value_of(node) for each in bases)
            custom = fx_effects.may_have_own_backward(node)
            if (
                custom
                or (is_new and position in untracked)
                or odd.intersection(map(self.origin, bases))
            ):
                odd.add(node)
                why = f"{node.name} is a view that has a gradient of its own"
                yield _Obstacle(first, self.last_use(node), why)

    def _writes(self) -> Iterator[_Obstacle]:
        """Memory that is written to after a cut."""
        last_write = {s: self.position[node] for node, own in self.written.items() for s in own}
        sharing: dict[int, list[fx.Node]] = defaultdict(list)
        for node in (*self.inputs, *self.operations):
            value = value_of(node)
            if self.origin(node) is node and isinstance(value, torch.Tensor):
                sharing[fx_values.storage_of(value)].append(node)
        for storage, last in last_write.items():
            if not (nodes := sharing.get(storage)):
                continue
            if nodes[0].op in ("placeholder", "get_attr"):
                yield from self._written_input(nodes, storage, last)
                continue
            in_use_until = -1
            for node in nodes:
                until = self.last_use(node)
                shared = until if not fx_values.fills_storage(value_of(node)) else in_use_until
                why = f"{node.name} shares memory that is later changed in place"
                yield _Obstacle(self.position[node], min(until, shared, last), why)
                in_use_until = max(in_use_until, until)

    def _written_input(self, nodes: list[fx.Node], storage: int, last: int) -> Iterator[_Obstacle]:
        """A split's backward may read an input again, so no later split may change that input."""
        readers = [each for node in nodes for each in self._readers.get(node, ())]
        readers = [each for each in readers if each is not self.output]
        if any(value_of(node).requires_grad for node in nodes):  # a write may add to its history
            last = max(self.position[each] for each in readers)
        else:
            writers = {each for each in readers if storage in self.written.get(each, ())}
            readers = [
                n for n in readers if n not in writers or fx_effects.may_have_own_backward(n)
            ]
        if readers:
            first = min(self.position[each] for each in readers)
            yield _Obstacle(first, last, f"{nodes[0].name} is read, and later changed in place")


def _storages(node: fx.Node) -> set[int]:
    return set(map(fx_values.storage_of, fx_values.tensors_in(value_of(node))))


def _by_position(obstacles: list[_Obstacle], length: int) -> list[str]:
    reasons, reached = [""] * length, 0
    for first, last, why in sorted(obstacles):
        for position in range(max(first, reached) + 1, min(last + 1, length)):
            reasons[position] = why
        reached = max(reached, last if last > first else 0)
    return reasons
