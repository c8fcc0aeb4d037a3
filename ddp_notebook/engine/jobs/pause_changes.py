"""Finds what a cell in a pause has changed, apart from what the pause puts back."""

import contextlib
import dataclasses
import functools
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_notebook import source_files
from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs.summaries import (
    CONTAINERS,
    LONGEST_SETTING,
    MEMBER_BYTES,
    SCALARS,
    hidden_state,
    is_a,
    size_of,
    summary,
)
from ddp_notebook.records.effects import Changes
from ddp_notebook.serialization import definitions
from ddp_notebook.training import model_records, search
from ddp_notebook.training.state import forward_buffers
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.modules import ModuleHandler, is_torchs

_STEPPERS = (Optimizer, LRScheduler, torch.amp.GradScaler)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
# The members that are compared under one variable, and under one that the cell names.
_BUDGET, _NAMED_BUDGET = 4000, 20_000
_TENSOR_COST = 20  # members, besides its bytes


@dataclasses.dataclass
class _Object:
    """An object's state before the cell."""

    ref: Callable[[], Any] | None  # None if it takes no weak reference
    whole: bool  # the budget allowed for all its members
    internal: bool  # a library or a model holds it, and may use it as a cache
    members: dict[Any, Any] = dataclasses.field(default_factory=dict)
    tensors: set[int] = dataclasses.field(default_factory=set)


class StateComparison:
    """The variables' state before a cell, which `changes` compares with that after it.

    Weights are compared by value, so a cell may swap in an average and then swap it out. It keeps
    nothing alive but the shards of weights. An object that cannot be read is left out.
    """

    def __init__(self, variables: Variables, code: str) -> None:
        self._variables, self._words = variables, set(re.findall(r"\w+", code))
        own = variables.own()
        self._before = {name: summary(value) for name, value in own.items()}
        self._objects: dict[int, _Object] = {}
        self._tensors: dict[int, tuple[Callable[[], Any], int, Checksum | None]] = {}
        self._reached: dict[str, set[int]] = {}
        models = [each.ddp.module for each in model_records.live()]
        self._training = set(map(id, torch_nn.tensors_of(torch_nn.submodules(models))))
        self._budget = 0
        for name in sorted(own, key=lambda name: name not in self._words):
            self._budget = _NAMED_BUDGET if name in self._words else _BUDGET
            reached, internal = self._reached.setdefault(name, set()), set[int]()
            for value in _reachable(name, own[name]):
                reached.add(id(value))
                with contextlib.suppress(Exception):
                    self._note(value, internal)

    def changes(self, *, read_values: bool) -> Changes:
        """Without `read_values` it never waits for the device, and any write counts."""
        put_back, after = forward_buffers.to_put_back(exact=read_values), self._variables.own()
        found = {id(v): v for n in after.keys() & self._before for v in _reachable(n, after[n])}
        changed = set[int]()
        for key in self._tensors:
            with contextlib.suppress(Exception):
                if self._was_written(key, put_back.get(key), read_values):
                    changed.add(key)
        for key in self._objects.keys() & found:
            with contextlib.suppress(Exception):
                if self._differs(found[key], put_back):
                    changed.add(key)
        changed |= {key for key, each in self._objects.items() if each.tensors & changed}
        training = changed & self._training
        training |= {key for key, each in self._objects.items() if each.tensors & training}
        rebound = {name for name in self._before if name not in after}
        rebound |= {
            name
            for name, value in after.items()
            if summary(value) != self._before.get(name)
            and (name in self._before or not definitions.is_imported(value))
        }
        return Changes(
            rebound=frozenset(rebound),
            in_place=frozenset(name for name, ids in self._reached.items() if ids & changed),
            training=frozenset(name for name, ids in self._reached.items() if ids & training),
        )

    def _note(self, value: Any, internal: set[int]) -> None:
        """Record an object, and add the ids of its members to `internal` if they are."""
        key, is_model = id(value), ModuleHandler.accepts(value)
        is_open = is_a(value, CONTAINERS + _CALLABLES) or _is_readable(type(value))
        if key in internal or is_model or not is_open:
            named = () if key in internal else self._words
            internal.update(id(m) for path, m in search.members(value) if path[1:] not in named)
        if (known := self._objects.get(key)) and (not known.internal or key in internal):
            return
        note = _Object(_weak(value), self._affords(size_of(value)), key in internal)
        note.members = self._members(value, note)
        self._objects[key] = note
        if is_a(value, _STEPPERS):
            self._training.add(key)
        for tensor in self._tensors_of(value) if note.whole else ():
            note.tensors.add(id(tensor))
            if id(tensor) in self._tensors and self._tensors[id(tensor)][2]:
                continue
            by_value = is_model or is_a(value, _STEPPERS) or is_a(tensor, torch.nn.Parameter)
            if not (by_value or note.internal) and type(tensor) is torch.Tensor:  # it may be data
                size = tensor.numel() * tensor.element_size() // MEMBER_BYTES
                by_value = self._affords(size + _TENSOR_COST)
            ref = _weak(tensor) or functools.partial(lambda shard: shard, tensor)
            checksum = _checksum(tensor) if by_value else None
            self._tensors[id(tensor)] = ref, torch_nn.write_count(tensor), checksum

    def _affords(self, members: int) -> bool:
        if members > max(self._budget, LONGEST_SETTING):
            return False
        self._budget -= members
        return True

    def _differs(self, value: Any, put_back: dict[int, torch.Tensor]) -> bool:
        note = self._objects[id(value)]
        if note.ref and note.ref() is None:  # another object has taken its id
            return not note.internal
        before, now = note.members, self._members(value, note)
        if any(now.get(key) != old and old not in put_back for key, old in before.items()):
            return True
        if ModuleHandler.accepts(value):  # a forward may add attributes and buffers
            return any(type(k) is int or k[1] in self._words for k in now.keys() - before.keys())
        freed = {key for key in note.tensors if self._tensors[key][0]() is None}
        return not note.internal and (len(now) > len(before) or not freed.isdisjoint(now.values()))

    def _was_written(self, key: int, put_back: torch.Tensor | None, read_values: bool) -> bool:
        ref, writes, before = self._tensors[key]
        if (tensor := ref()) is None:
            return False
        if before and read_values:
            now = _checksum(tensor if put_back is None else put_back)
            return bool(now and int(now) != int(before))
        return put_back is None and torch_nn.write_count(tensor) != writes

    def _tensors_of(self, value: Any) -> Iterator[torch.Tensor]:
        found: list[Any] = [value]
        if ModuleHandler.accepts(value):
            own = (each for each in torch_nn.submodules([value]) if not is_torchs(each))
            found += torch_nn.parameters_in(value)
            found += (buffer for each in own for buffer in each.buffers(recurse=False))
        elif is_a(value, Optimizer):
            found += (item for group in value.param_groups for item in group.values())
            found += (t for state in _states(value) for t in search.items(state).values())
        else:
            found += self._contents(value).values()
        return (t for t in found if is_a(t, torch.Tensor) and not torch.nn.parameter.is_lazy(t))

    def _members(self, value: Any, note: _Object) -> dict[Any, Any]:
        """What can be compared of an object's members on the host."""
        if ModuleHandler.accepts(value):
            return self._module_settings(value)
        if is_a(value, Optimizer):
            groups = enumerate(value.param_groups)
            sizes = len(value.param_groups), sum(map(bool, _states(value)))
            return {(n, k): summary(v) for n, g in groups for k, v in g.items()} | {"": sizes}
        contents = self._contents(value) if note.whole else {}
        found = {summary(key): summary(member) for key, member in contents.items()}
        return found if note.internal else found | {"": hidden_state(value, whole=note.whole)}

    def _module_settings(self, model: torch.nn.Module) -> dict[Any, Any]:
        """Its layers, what is frozen, and settings such as a rate of dropout."""
        found: dict[Any, Any] = {}
        for module in torch_nn.submodules([model]):
            found[id(module)] = tuple(p.requires_grad for p in torch_nn.own_parameters(module))
            found[id(module), "hooks"] = tuple(_hooks(module))
            buffers = () if is_torchs(module) else module.named_buffers(recurse=False)
            found |= {(id(module), name): id(buffer) for name, buffer in buffers}
            found |= {
                (id(module), name): summary(member)
                for name, member in vars(module).items()
                if type(member) in SCALARS and name != "training"
                if type(member) is float or name in self._words  # a forward may set the others
            }
        return found

    def _contents(self, value: Any) -> dict[Any, Any]:
        if is_a(value, dict | list | tuple):
            return search.items(value)
        if is_a(value, deque):
            return dict(enumerate(deque.__iter__(value)))
        if is_a(value, torch.Tensor):
            return {}
        own = dict(vars(value)) if is_a(value, type) else search.attributes(value)
        kind = value if is_a(value, type) else type(value)
        if _is_readable(kind):
            return {name: member for name, member in own.items() if not name.startswith("__")}
        # A library's other attributes may be times, paths or caches.
        return {name: own[name] for name in own.keys() & self._words}


def _reachable(name: str, value: Any) -> Iterator[Any]:
    with contextlib.suppress(Exception):
        yield from (each for _, each in search.walk({name: value}) if type(each) not in SCALARS)


def _weak(value: Any) -> Callable[[], Any] | None:
    """None for a shard too, since `Module.to` refuses one that has a weak reference."""
    if is_a(value, torch.Tensor) and hasattr(type(value), "__tensor_flatten__"):
        return None
    try:
        return weakref.ref(value)
    except TypeError:
        return None


def _states(optimizer: Optimizer) -> list[Any]:
    return list(getattr(optimizer, "state", {}).values())  # a subclass may have none


def _hooks(module: torch.nn.Module) -> Iterator[Any]:
    """The keys of the hooks that the user has written. Libraries add theirs at any time."""
    for name, hooks in vars(module).items():
        if name.endswith("_hooks") and is_a(hooks, dict):
            for key, hook in hooks.items():
                own = hook.func if type(hook) is functools.partial else hook
                if source_files.is_users_module(str(getattr(own, "__module__", ""))):
                    yield key


def _is_readable(kind: type) -> bool:
    """Whether the attributes of a class's objects are the user's settings and state."""
    plain = (*_STEPPERS, types.SimpleNamespace, threading.Event)
    if issubclass(kind, plain) or kind.__module__ in ("__main__", "argparse"):
        return True
    if str(kind.__module__).startswith("ddp_notebook"):
        return False
    return dataclasses.is_dataclass(kind) or source_files.is_users_module(str(kind.__module__))


def _checksum(tensor: torch.Tensor) -> Checksum | None:
    """None if its values are not there to be read, as when FSDP has freed a gathered weight."""
    if torch_nn.is_shard(tensor) and not torch_nn.is_dtensor(tensor):
        return None
    parts = torch_nn.plain_parts(tensor) or []
    is_freed = any(part.numel() and not part.untyped_storage().nbytes() for part in parts)
    return None if is_freed else Checksum(tensor)
