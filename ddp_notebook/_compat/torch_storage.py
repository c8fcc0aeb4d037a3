"""Adapters for the private parts of tensors' storages. This module does not import torch."""

import sys
from collections import Counter
from importlib import import_module
from typing import Any

# What is said of a tensor that `is_readable` refuses, after its name.
OVERWRITTEN = (
    "has no values any more, as when a CUDA graph has run again since it returned that tensor. "
    "Keep a clone() of such an output"
)


def is_readable(storage: Any) -> bool:
    """Whether torch gives the address of a storage, or of a dense tensor. It makes no CUDA call.

    When a graph that `torch.compile` has captured runs again, its earlier outputs are freed. Their
    views and detached aliases keep a storage of the old size, whose every use raises.
    """
    try:
        storage.data_ptr()
    except RuntimeError:
        return False
    return True


def untyped(item: Any) -> tuple[Any, Any] | None:
    """The untyped storage and the dtype of a storage of either kind, or None for anything else."""
    if (torch := sys.modules.get("torch")) and type(item) is torch.storage.TypedStorage:
        return item._untyped_storage, item.dtype
    return (item, torch.uint8) if torch and type(item) is torch.UntypedStorage else None


def typed(storage: Any, dtype: Any) -> Any:
    """What a pickled tensor is rebuilt from, without torch's warning that it is deprecated."""
    kind = import_module("torch").storage.TypedStorage
    return kind(wrap_storage=storage, dtype=dtype, _internal=True)


def used_elsewhere(tensors: list[Any]) -> list[Any]:
    """Those of these dense tensors whose memory would outlive all of them. It makes no CUDA call.

    Python's references do not show a view, a tensor that autograd has saved, or borrowed memory.
    """
    count_of = import_module("torch")._C._storage_Use_Count
    bases = [each._base for each in tensors if each._base is not None]
    gradients = [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    holders = Counter(map(id, [*bases, *gradients]))
    everything = {id(each): each for each in [*tensors, *bases]}
    storages = {key: each.untyped_storage() for key, each in everything.items()}
    users = Counter(storage._cdata for storage in storages.values())
    # Each count includes one for the Python object through which it is read.
    shared = {
        storage._cdata
        for key, storage in storages.items()
        if everything[key]._use_count() > holders[key] + 1
        or count_of(storage._cdata) > users[storage._cdata] + 1
        or not storage.resizable()
    }
    return [each for each in tensors if storages[id(each)]._cdata in shared]


def base_of(tensor: Any) -> Any:
    """The tensor that a view was taken from, or None."""
    return tensor._base
