"""The objects that the user has declared as training state, with `track`."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training.state import nested


class Declaration:
    """The record that one object is tracked. It ends when nothing else holds the object.

    A dict, a list or a namespace takes no weak reference, so it is held until `live` finds that
    no other reference to it is left.
    """

    def __init__(self, value: Any, per_rank: bool) -> None:
        self.per_rank = per_rank
        self.key: str | None = None  # by which the ranks know it, unless it had one already
        self._weak = weakref.ref(value) if type(value).__weakrefoffset__ else None
        self._held = None if self._weak else value

    @property
    def value(self) -> Any:
        """The object, or None if it is gone."""
        return self._weak() if self._weak else self._held

    def is_in_use(self) -> bool:
        # One reference is the attribute, and the other is the argument.
        return self._weak() is not None if self._weak else sys.getrefcount(self._held) > 2


_declared: dict[int, Declaration] = {}  # by the object's id
on_new: list[Callable[[Declaration, str], None]] = []  # told where it was made


def declare(value: Any, *, per_rank: bool, origin: str = "") -> None:
    """Record an object, or change its `per_rank`. `origin` is the same on all ranks."""
    if known := of(value):
        known.per_rank = per_rank
        return
    if not on_new:  # nothing repairs this process, and nothing would release the object
        return
    live()
    declaration = _declared[id(value)] = Declaration(value, per_rank)
    for listener in on_new:
        listener(declaration, origin)


def of(value: Any) -> Declaration | None:
    found = _declared.get(id(value))
    return found if found and found.value is value else None


def live() -> list[Any]:
    """The tracked objects, oldest first. This also releases those that are no longer in use."""
    for identity, declaration in list(_declared.items()):
        if not declaration.is_in_use():
            _declared.pop(identity, None)
    return [value for each in list(_declared.values()) if (value := each.value) is not None]


def per_rank_objects() -> dict[int, Any]:
    """By id, the objects that are each rank's own, and the tensors of the modules among them."""
    own = [value for value in live() if (declaration := of(value)) and declaration.per_rank]
    tensors = torch_nn.tensors_of(each for each in own if issubclass(type(each), torch.nn.Module))
    return {id(each): each for each in (*own, *tensors) if each is not None}


def per_rank_test() -> Callable[[Any], bool]:
    """A test for those objects. It also knows their tensors as a `state_dict` has detached them."""
    own = per_rank_objects()
    storages = {nested.storage_of(each) for each in own.values()} - {None}
    return lambda value: id(value) in own or bool(storages and nested.storage_of(value) in storages)
