"""Finds what a cell in a pause has changed, apart from what the pause puts back."""

import dataclasses
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.records.effects import Changes
from ddp_notebook.serialization import definitions
from ddp_notebook.training import model_records, search
from ddp_notebook.training.state import forward_buffers
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.modules import ModuleHandler, is_torchs

_SCALARS = (bool, int, float, str, bytes, type(None))
_LONGEST_SETTING = 8
_STEPPERS = (Optimizer, LRScheduler, torch.amp.GradScaler)
_LIBRARY = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|(site|dist)-packages")


class StateComparison:
    """The variables' state before a cell, which `changes` compares with that after it.

    Weights are compared by value, so a cell may swap in an average and then swap it out. A new
    member of a list or a dict is no change, since that is how an evaluation keeps its result.
    """

    def __init__(self, variables: Variables, code: str) -> None:
        self._variables, self._words = variables, set(re.findall(r"\w+", code))
        self._before = variables.own()
        self._objects: dict[int, tuple[Any, dict[Any, Any]]] = {}  # each with its members
        self._tensors: dict[int, tuple[torch.Tensor, int, Checksum | None]] = {}
        self._owned: dict[int, set[int]] = {}  # by the id of an object: those of its tensors
        self._reached = {
            name: {self._note(each) for _, each in search.walk({name: value})}
            for name, value in self._before.items()
            if type(value) not in _SCALARS
        }
        models = [each.ddp.module for each in model_records.live()]
        self._training = set(map(id, torch_nn.tensors_of(torch_nn.submodules(models))))
        self._training |= {key for key, (v, _) in self._objects.items() if _is(v, _STEPPERS)}

    def changes(self, *, read_values: bool) -> Changes:
        """Without `read_values` it never waits for the device, and any write counts."""
        put_back = forward_buffers.to_put_back(exact=read_values)
        changed = {k for k in self._tensors if self._was_written(k, put_back.get(k), read_values)}
        for key, (value, before) in self._objects.items():
            now = self._members(value)
            if any(now.get(k) != old and old not in put_back for k, old in before.items()):
                changed.add(key)
        changed |= {key for key, own in self._owned.items() if own & changed}
        training = changed & self._training
        training |= {key for key, own in self._owned.items() if own & training}
        after = self._variables.own()
        rebound = (
            name
            for name in after.keys() | self._before.keys()
            if _summary(after.get(name, self)) != _summary(self._before.get(name, self))
            and (name in self._before or not definitions.is_imported(after[name]))
        )
        return Changes(
            rebound=frozenset(rebound),
            in_place=frozenset(name for name, ids in self._reached.items() if ids & changed),
            training=frozenset(name for name, ids in self._reached.items() if ids & training),
        )

    def _note(self, value: Any) -> int:
        if id(value) not in self._objects:
            self._objects[id(value)] = value, self._members(value)
            own = self._owned[id(value)] = set()
            is_state = ModuleHandler.accepts(value) or _is(value, _STEPPERS)
            for tensor in self._tensors_of(value):
                own.add(key := id(tensor))
                by_value = is_state or _is(tensor, torch.nn.Parameter)  # the others may be data
                if key not in self._tensors or (by_value and not self._tensors[key][2]):
                    checksum = _checksum(tensor) if by_value else None
                    self._tensors[key] = tensor, torch_nn.write_count(tensor), checksum
        return id(value)

    def _was_written(self, key: int, put_back: torch.Tensor | None, read_values: bool) -> bool:
        tensor, writes, before = self._tensors[key]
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
        elif _is(value, Optimizer):
            found += (item for group in value.param_groups for item in group.values())
            found += (t for state in value.state.values() for t in search.items(state).values())
        else:
            found += self._contents(value).values()
        return (t for t in found if _is(t, torch.Tensor) and not torch.nn.parameter.is_lazy(t))

    def _members(self, value: Any) -> dict[Any, Any]:
        """What can be compared of an object's members on the host."""
        if ModuleHandler.accepts(value):
            return self._module_settings(value)
        if _is(value, Optimizer):
            groups = enumerate(value.param_groups)
            sizes = len(value.param_groups), sum(map(bool, value.state.values()))
            return {(n, k): _summary(v) for n, g in groups for k, v in g.items()} | {"": sizes}
        return {key: _summary(member) for key, member in self._contents(value).items()}

    def _module_settings(self, model: torch.nn.Module) -> dict[Any, Any]:
        """Its layers, what is frozen, and settings such as a rate of dropout."""
        found: dict[Any, Any] = {}
        for module in torch_nn.submodules([model]):
            found[id(module)] = tuple(p.requires_grad for p in torch_nn.own_parameters(module))
            buffers = () if is_torchs(module) else module.named_buffers(recurse=False)
            found |= {(id(module), name): id(buffer) for name, buffer in buffers}
            found |= {
                (id(module), name): _summary(member)
                for name, member in vars(module).items()
                if type(member) in _SCALARS and name != "training"
                if type(member) is float or name in self._words  # a forward may set the others
            }
        return found

    def _contents(self, value: Any) -> dict[Any, Any]:
        if _is(value, dict | list | tuple):
            return search.items(value)
        if _is(value, torch.Tensor):
            return {}
        own = dict(vars(value)) if _is(value, type) else search.attributes(value)
        kind = value if _is(value, type) else type(value)
        if _is_readable(kind):
            return {name: member for name, member in own.items() if not name.startswith("__")}
        # A library's other attributes may be times, paths or caches.
        return {name: own[name] for name in own.keys() & self._words}


def _is(value: Any, kind: Any) -> bool:
    return issubclass(type(value), kind)  # `isinstance` may run the object's code


def _is_readable(kind: type) -> bool:
    """Whether the attributes of a class's objects are the user's settings and state."""
    plain = (*_STEPPERS, types.SimpleNamespace, threading.Event)
    if issubclass(kind, plain) or kind.__module__ in ("__main__", "argparse"):
        return True
    if str(kind.__module__).startswith("ddp_notebook"):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return dataclasses.is_dataclass(kind) or bool(file and not _LIBRARY.search(file))


def _summary(value: Any) -> Any:
    """A plain value itself, or else the object's identity."""
    if type(value) in _SCALARS:
        return repr(value) if type(value) is float else (value,)  # a NaN equals nothing
    if type(value) is tuple and len(value) <= _LONGEST_SETTING:  # such as Adam's betas
        return tuple(map(_summary, value))
    return id(value)


def _checksum(tensor: torch.Tensor) -> Checksum | None:
    """None if its values are not there to be read, as when FSDP has freed a gathered weight."""
    if torch_nn.is_shard(tensor) and not torch_nn.is_dtensor(tensor):
        return None
    parts = torch_nn.plain_parts(tensor) or []
    is_freed = any(part.numel() and not part.untyped_storage().nbytes() for part in parts)
    return None if is_freed else Checksum(tensor)
