"""The state of a DDP model's communication hook, such as PowerSGD's count of iterations.

Its numbers usually decide which collectives the hook issues, so the ranks must agree on them. Its
tensors, such as the errors that compression has left, are each rank's own.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.training.search import attributes
from ddp_notebook.training.wrapper.wrapper_settings import POWER_SGD_TENSORS


def state_of(ddp: Any) -> Any:
    """The object that was registered with the hook, unless that is just a group."""
    state = torch_ddp.hook_state(ddp)
    return None if isinstance(state, dist.ProcessGroup) else state


def numbers(state: Any) -> dict[Any, Any]:
    """The state's numbers and flags, by attribute, key or position."""
    return {key: item for key, item in _fields(state).items() if type(item) in (int, float, bool)}


def set_numbers(state: Any, values: Mapping[Any, Any]) -> None:
    present = numbers(state)
    for key, value in values.items():
        if present.get(key) != value:
            if isinstance(state, dict | list):
                state[key] = value
            else:
                setattr(state, key, value)


def has_tensors(state: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in torch_nn.tree_leaves(_fields(state)))


def drop_compression_memory(state: Any) -> bool:
    """Have PowerSGD start its tensors afresh. Returns whether there were any."""
    if not torch_nn.is_instance(state, "PowerSGDState"):
        return False
    had = has_tensors(state)
    for name in POWER_SGD_TENSORS:
        getattr(state, name).clear()
    state.rng.seed(state.iter)  # the ranks must draw the same projections
    return had


def _fields(state: Any) -> dict[Any, Any]:
    if isinstance(state, list):
        return dict(enumerate(state))
    return dict(state) if isinstance(state, dict) else attributes(state)
