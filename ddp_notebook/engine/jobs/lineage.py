"""Remembers which run of a cell has last trained each weight, and which variables hold those."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.records.effects import RunId
from ddp_notebook.training import search
from ddp_notebook.training.state.modules import ModuleHandler


@dataclass(eq=False)
class _Weights:
    """The weights that one optimizer has trained in one run."""

    run: RunId
    holders: set[str] = field(default_factory=set)  # the variables that hold any of them
    names: set[str] = field(default_factory=set)  # of those, the ones that hold the most
    leftovers: set[str] = field(default_factory=set)  # the holders as the model was built again


class Lineage:
    """The record of trained weights on this rank. It keeps none of them alive."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._weights: Any = WeakIdKeyDictionary()
        self._held: frozenset[tuple[str, RunId]] = frozenset()
        self._ids: dict[str, int] | None = {}  # of the variables in `_held`, unless that is old

    def mark(self, parameters: Iterable[torch.Tensor], run: RunId) -> set[RunId]:
        """Note that a run has trained these. Returns the runs that had last done so."""
        tensors, weights = list(_plain(parameters)), _Weights(run)
        earlier = {self._weights[each].run for each in tensors if each in self._weights}
        for each in tensors:
            self._weights[each] = weights
        self._ids = None
        return earlier

    def held(self) -> frozenset[tuple[str, RunId]]:
        """The variables that hold trained weights. They are searched only after a change."""
        namespace = self._variables.namespace
        if self._ids is None or any(id(namespace.get(n)) != i for n, i in self._ids.items()):
            self._held = frozenset(self._search())
            self._ids = {name: id(namespace[name]) for name, _ in self._held}
        return self._held

    def _search(self) -> Iterator[tuple[str, RunId]]:
        variables = self._variables.own()
        found = defaultdict[_Weights, dict[str, set[int]]](dict)
        for path, value in search.walk(variables):
            for tensor in _plain(_parameters(value)):
                if weights := self._weights.get(tensor):
                    name = re.split(r"[.\[]", path, maxsplit=1)[0]
                    found[weights].setdefault(name, set()).add(id(tensor))
        for weights, holders in found.items():
            # Once a model is built again, a loop's variable may still hold a layer of the old one.
            if any(name in variables for name in weights.names - holders.keys()):
                weights.leftovers |= weights.holders
            sizes = {n: len(ids) for n, ids in holders.items() if n not in weights.leftovers}
            weights.holders = set(sizes)
            weights.names = {name for name, size in sizes.items() if size == max(sizes.values())}
            yield from ((name, weights.run) for name in weights.names)


def _parameters(value: Any) -> Iterable[torch.Tensor]:
    if ModuleHandler.accepts(value):
        return torch_nn.parameters_in(value)
    if issubclass(type(value), torch.optim.Optimizer):  # FSDP's model may have gathered copies now
        groups = vars(value).get("param_groups", ())
        return (each for group in groups for each in group["params"] if torch_nn.is_shard(each))
    return [value] if issubclass(type(value), torch.Tensor) else []


def _plain(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """A DTensor gives its shard, since `Module.to` refuses one that has a weak reference."""
    return (part for each in tensors for part in torch_nn.plain_parts(each) or ())
