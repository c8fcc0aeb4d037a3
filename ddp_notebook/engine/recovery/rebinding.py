"""Replaces references to old process groups with the new groups, wherever they are held.

A DDP model's new reducer gets the parameters that the old one had. Frozen ones require gradients
while it is made, since torch's reducer crashes otherwise.
"""

import contextlib
import gc
import itertools
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

from ddp_notebook._compat import torch_ddp
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.training import search
from ddp_notebook.training.state.modules import live_models


def rebind(successors: Mapping[Any, Any], variables: Variables) -> list[str]:
    """Swap groups in place, and give every DDP model a new reducer.

    Returns the variables that still hold an old group. Using one raises, since its connections
    are gone.
    """
    swaps = {id(old): new for old, new in successors.items() if new is not None}
    stale = set(map(id, successors))
    models = live_models()
    for ddp in models.values():
        ddp.process_group = swaps.get(id(ddp.process_group), ddp.process_group)
        torch_ddp.swap_hook_states(ddp, swaps)
    if _held_elsewhere(successors):
        _swap_in(variables.namespace, swaps)
        for _, value in search.walk(variables.own()):
            if not stale.isdisjoint(map(id, search.attributes(value).values())):
                _swap_in(value, swaps)
    if _held_elsewhere(successors):  # searching the heap takes a good part of a second
        for holder in _holders(successors):
            if holder is not successors:
                _swap_in(holder, swaps)
    for record, ddp in models.items():
        if id(ddp.process_group) not in stale:
            record.renew_reducer_if_possible()
            ddp.require_forward_param_sync = ddp.require_backward_grad_sync = True
    if not _held_elsewhere(successors):
        return []

    def holds_stale(value: Any) -> bool:
        return not stale.isdisjoint(map(id, (value, *search.attributes(value).values())))

    held = {name: search.walk({name: value}) for name, value in variables.public().items()}
    return [name for name, inside in held.items() if any(holds_stale(v) for _, v in inside)]


def _held_elsewhere(groups: Mapping[Any, Any]) -> bool:
    """Whether any of these keys has more references than a key that only its dict holds."""
    alone, *counts = (sys.getrefcount(key) for keys in ({object(): None}, groups) for key in keys)
    return any(count > alone for count in counts)


def _holders(groups: Collection[Any]) -> list[Any]:
    gc.unfreeze()  # what the agent loaded is hidden from searches too
    # The collector does not track a dict that holds only such things as groups and strings.
    tracked = gc.get_objects()
    # Python 3.12.3 gives freed objects as referents of the module `_asyncio`, and hangs afterwards.
    others = (each for each in tracked if not issubclass(type(each), types.ModuleType))
    untracked = itertools.filterfalse(gc.is_tracked, gc.get_referents(*others))
    ids = set(map(id, groups))
    dicts = [d for d in untracked if type(d) is dict and not ids.isdisjoint(map(id, d.values()))]
    functions = [each for each in tracked if type(each) is types.FunctionType]
    functions = [f for f in functions if not ids.isdisjoint(map(id, f.__defaults__ or ()))]
    return [*gc.get_referrers(*groups), *dicts, *functions]


def _swap_in(holder: Any, swaps: Mapping[int, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = swaps.get(id(holder.cell_contents), holder.cell_contents)
    elif isinstance(holder, types.FunctionType):
        holder.__defaults__ = tuple(swaps.get(id(item), item) for item in holder.__defaults__ or ())
    elif isinstance(holder, list):
        holder[:] = [swaps.get(id(item), item) for item in holder]
    elif isinstance(holder, dict):
        for key, value in list(dict.items(holder)):
            if id(value) in swaps:
                dict.__setitem__(holder, key, swaps[id(value)])
    elif not isinstance(holder, tuple | types.FrameType):
        with contextlib.suppress(TypeError):
            _swap_in(vars(holder), swaps)
        for _, slot, old in search.slots(holder):
            if id(old) in swaps:
                slot.__set__(holder, swaps[id(old)])
