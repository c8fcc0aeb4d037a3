"""Finds this rank's training objects, under keys that are the same on the other ranks."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables, kind_of
from ddp_notebook.engine.recovery import hook_states
from ddp_notebook.engine.recovery.registry import ObjectRegistry
from ddp_notebook.logs import observing
from ddp_notebook.training import model_records, search
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.wrapped_parameters import parameters_of

_MOST_TENSORS = 20_000


class TrackedObject(NamedTuple):
    """A training object. `kind` is as in `ObjectSummary`. `path` is empty if it has no name."""

    value: Any
    kind: str
    path: str


class Counter(NamedTuple):
    """A whole number that is kept beside an optimizer, as a hand-written schedule's step is."""

    holder: Any
    name: str
    optimizer: Optimizer


def managed(watched: DDPRecord) -> dict[str, torch.Tensor]:
    """The parameters that must be equal on all ranks, frozen or not, by name."""
    return {n: p for n, p in parameters_of(watched.ddp).items() if type(p) is torch.nn.Parameter}


def optimized(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def tensors_in(value: Any) -> dict[Any, torch.Tensor]:
    """The items of a list or a dict that holds tensors and nothing else, as an EMA may."""
    kind: Any = next((k for k in (dict, list, tuple) if issubclass(type(value), k)), None)
    if kind is None or kind.__len__(value) > _MOST_TENSORS:
        return {}
    items = dict(dict.items(value) if kind is dict else enumerate(kind.__iter__(value)))
    return items if all(type(item) is torch.Tensor for item in items.values()) else {}


class TrainingObjects:
    """The finder of models, optimizers, schedulers, scalers, hook states and copies of weights.

    An object's key says when it was made, where we saw that happen. Otherwise it is its path from
    the outermost variable: `runs[0].ema`, and not `run.ema`, which changes as a loop goes on.
    """

    def __init__(self, variables: Variables, registry: ObjectRegistry) -> None:
        self._variables, self.registry = variables, registry

    def key(self, watched: DDPRecord) -> str:
        return self.registry.key(watched.ddp) or f"model {watched.made}"

    def models(self) -> dict[str, DDPRecord]:
        return {self.key(watched): watched for watched in model_records.live()}

    def everything(self) -> dict[str, TrackedObject]:
        """All the objects, DDP models first."""
        variables, inside = dict(sorted(self._variables.own().items())), set[int]()
        held = list(search.walk(variables, inside))
        paths = _paths(held)
        outer = {name: value for name, value in variables.items() if id(value) not in inside}
        places = paths | (_paths(search.walk(outer)) if len(outer) < len(variables) else {})
        found = {}
        for key, watched in self.models().items():
            inner = torch_nn.uncompiled(watched.ddp.module)
            path = paths.get(id(watched.ddp)) or paths.get(id(inner), "")
            found[key] = TrackedObject(watched.ddp, "model", path)
        for key, watched in self.models().items():
            if (state := hook_states.state_of(watched.ddp)) is not None:
                found[f"{key} hook"] = TrackedObject(state, "hook", paths.get(id(state), ""))
        values = [*self.registry.with_keys(), *(torch_nn.uncompiled(value) for _, value in held)]
        known = {id(each.value) for each in found.values()}
        known |= {id(inner) for value in values for inner in torch_nn.inner_objects(value)}
        for value in values:
            if id(value) in known:
                continue
            known.add(id(value))
            path, place = paths.get(id(value), ""), places.get(id(value), "")
            with observing(path):
                kind = "tensors" if tensors_in(value) else kind_of(value)
                if kind == "value":
                    for each in _counters(value):
                        suffix = f".{each.name}"
                        found[place + suffix] = TrackedObject(each, "counter", path + suffix)
                elif kind != "model":
                    found[self.registry.key(value) or place] = TrackedObject(value, kind, path)
        return found


def _paths(held: Iterable[tuple[str, Any]]) -> dict[int, str]:
    return {id(torch_nn.uncompiled(value)): path for path, value in reversed(list(held))}


def _counters(holder: Any) -> Iterator[Counter]:
    fields = {} if issubclass(type(holder), type | ModuleType) else search.attributes(holder)
    if optimizers := [each for each in fields.values() if issubclass(type(each), Optimizer)]:
        for name, value in fields.items():
            if type(value) is int and "rank" not in name:
                yield Counter(holder, name, optimizers[0])
