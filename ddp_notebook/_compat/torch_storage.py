"""Adapters for the private parts of tensors' storages. This module does not import torch."""

import sys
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
