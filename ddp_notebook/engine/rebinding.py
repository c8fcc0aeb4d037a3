"""Pointing whatever held an old process group at its successor."""

import contextlib
import gc
import types
from collections.abc import Mapping
from typing import Any

import torch

from ddp_notebook.engine.variables import Variables
from ddp_notebook.training import internals, watching

_SEARCH_DEPTH = 4
_SEARCH_OBJECTS = 2000


def rebind(successors: Mapping[Any, Any], variables: Variables) -> list[str]:
    """Swap groups in place, and give every DDP model a new reducer.

    Returns the variables that still hold an old group. Using one raises, since its connections
    are gone.
    """
    swaps = {id(old): new for old, new in successors.items() if new is not None}
    for holder in gc.get_referrers(*successors) if swaps else ():
        if holder is not successors:
            _swap_in(holder, swaps)
    stale = set(map(id, successors))
    for watched in watching.live():
        if id(watched.ddp.process_group) not in stale:
            internals.swap_hook_states(watched.ddp, swaps)
            watched.renew_reducer()
    return [name for name, value in variables.public().items() if _holds(value, stale)]


def _swap_in(holder: Any, swaps: Mapping[int, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = swaps.get(id(holder.cell_contents), holder.cell_contents)
    elif isinstance(holder, list):
        holder[:] = [swaps.get(id(item), item) for item in holder]
    elif isinstance(holder, dict):
        for key, value in list(dict.items(holder)):
            if id(value) in swaps:
                dict.__setitem__(holder, key, swaps[id(value)])
    elif not isinstance(holder, tuple | types.FrameType):
        with contextlib.suppress(TypeError):
            _swap_in(vars(holder), swaps)
        for kind in type(holder).__mro__:
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        slot.__set__(holder, swaps.get(id(old := slot.__get__(holder)), old))


def _holds(value: object, stale: set[int]) -> bool:
    """A bounded search through containers and attributes."""
    level = [value]
    for _ in range(_SEARCH_DEPTH):
        if not stale.isdisjoint(map(id, level)):
            return True
        opaque = (type, types.ModuleType, types.FrameType, torch.Tensor, BaseException)
        inner = []
        for item in level:
            if issubclass(type(item), types.FunctionType):
                inner += [item.__defaults__, item.__closure__]  # type: ignore[attr-defined]
            elif not issubclass(type(item), opaque) and not _is_long(item):
                inner += gc.get_referents(item)
        level = inner[:_SEARCH_OBJECTS]
    return False


def _is_long(item: Any) -> bool:
    return type(item) in (list, tuple, dict, set) and len(item) > _SEARCH_OBJECTS
