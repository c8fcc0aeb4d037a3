"""Takes the tensors out of a nested state for a checkpoint, and puts them back.

What is left is the outline. Each tensor's place in it has a dict, so that an outline needs no class
of ours. That names the tensor's key in the checkpoint, or has None if the key is the path.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._compat import torch_nn

KEY = "ddp_notebook.tensor"


def is_stored_apart(value: Any) -> bool:
    """Whether it is a dense tensor, or a shard of one. Any other is pickled with the outline."""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return (plain and not value.is_quantized) or torch_nn.is_dtensor(value)


def is_placeholder(value: Any) -> bool:
    return type(value) is dict and KEY in value


def mapped(value: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `change(path, leaf)` in each leaf's place."""
    kind = type(value)
    if kind in (dict, OrderedDict) and not is_placeholder(value):
        # The text of another kind of key may differ from one process to the next.
        return kind(
            (key, mapped(each, f"{path}.{key if type(key) in (str, int) else f'#{n}'}", change))
            for n, (key, each) in enumerate(value.items())
        )
    if kind in (list, tuple):
        return kind(mapped(each, f"{path}.{n}", change) for n, each in enumerate(value))
    return change(path, value)


def mapped_saved(
    saved: dict[str, Any], name: str, change: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """As `mapped`, for the parts of an object's saved state whose tensors are stored apart."""
    parts = {"state": name, "hook": f"{name}/hook"}
    return saved | {k: mapped(saved[k], path, change) for k, path in parts.items() if k in saved}


def leaves(value: Any, path: str, wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The wanted leaves, by their paths."""
    found: dict[str, Any] = {}
    mapped(value, path, lambda at, leaf: found.setdefault(at, leaf) if wanted(leaf) else None)
    return found
