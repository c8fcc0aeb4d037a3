"""Finds the storages that objects hold, without running any of their code."""

import gc
import sys
import types
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from ddp_notebook._compat import torch_nn, torch_storage

_MOST_OBJECTS = 200_000  # under one root
_SAMPLE = 16  # a long list is entered only if one of its first items might hold a tensor
_ATOMS = (int, float, complex, str, bytes, bool, type(None))
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, types.TracebackType)

Storages = dict[int, int]  # sizes by address


class Search:
    """A search on one device. It enters each object once, however often it is asked."""

    def __init__(self, device: torch.device, never_enter: Iterable[object] = ()) -> None:
        self._device, self._never = device, {id(each): each for each in never_enter}
        self.entered: dict[int, Any] = {}  # by their ids
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []

    def of_tensors(self, tensors: Iterable[Any]) -> Storages:
        found = {}
        for tensor in filter(is_tensor, tensors):
            parts = torch_nn.plain_parts(tensor)
            if parts is None and tensor.is_sparse and tensor.is_coalesced():
                parts = [tensor.indices(), tensor.values()]
            for storage in (part.untyped_storage() for part in parts or ()):
                if storage.device == self._device and storage.nbytes():
                    found[storage.data_ptr()] = storage.nbytes()
        return found

    def under(self, *roots: Any, references: Counter[int] | None = None) -> Storages:
        """Those that can be reached from these objects, apart from through earlier roots.

        `references` counts, by id, those that the entered objects have to each object.
        """
        found, waiting = Storages(), list(roots)
        for _ in range(_MOST_OBJECTS):
            if not waiting:
                break
            if id(item := waiting.pop()) not in self.entered and id(item) not in self._never:
                self.entered[id(item)] = item
                inner = [each for each in self._enter(item, found) if type(each) not in _ATOMS]
                waiting += inner
                if references is not None:
                    references.update(map(id, inner))
        return found

    def _enter(self, item: Any, found: Storages) -> list[Any]:
        kind, numpy = type(item), sys.modules.get("numpy")
        if is_tensor(item):
            found |= self.of_tensors([item])
            return [item.grad if item.is_leaf else None, torch_storage.base_of(item)]
        if numpy and issubclass(kind, numpy.ndarray):
            if item.flags.owndata and self._device.type == "cpu":  # the address is from_numpy's too
                found[item.__array_interface__["data"][0]] = item.nbytes
            return [item.base]
        if issubclass(kind, torch.nn.Module):
            self.modules.append(item)
        elif issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(item)
        elif kind is types.FunctionType:
            return [item.__defaults__, item.__closure__]
        elif kind in (list, tuple) and len(item) > _MOST_OBJECTS // 10:
            return list(item) * any(type(each) not in _ATOMS for each in item[:_SAMPLE])
        return [] if issubclass(kind, _OPAQUE) else gc.get_referents(item)


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)
