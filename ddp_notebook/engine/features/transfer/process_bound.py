"""Handles the parts of an object that belong to one process, when it is sent to another rank.

A trainer may hold an open file, a lock or its rank's number. None of these should keep its model
and optimizer from reaching a new rank.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import search

# The attributes in which frameworks keep a rank's number, and the variable that has the same.
_NUMBERS = {
    **dict.fromkeys(["process_index", "global_rank", "_global_rank"], "RANK"),
    **dict.fromkeys(["local_process_index", "local_rank", "_local_rank"], "LOCAL_RANK"),
}


class NotCopied:
    """A placeholder on a new rank for an object that could not be sent. Using it raises."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __repr__(self) -> str:
        return f"<a {self._what} that %ddp sync could not copy>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"This was a {self._what} on the rank that %ddp sync took it from, and could not be "
            f"copied. Assign it again, with %%ddp --ranks {os.environ['RANK']}."
        )

    __call__ = __enter__ = __exit__ = __iter__ = __next__ = _refuse


def reduce_or_replace(item: Any, reduce: Callable[[Any], Any], replaced: list[Any]) -> Any:
    """Reduce an object for pickle. One that cannot be becomes `NotCopied`, and joins `replaced`."""
    if type(item) is weakref.ref:  # a dead one points to a set that nothing keeps
        return weakref.ref, (set() if item() is None else item(),)
    if torch_nn.is_instance(item, "_BaseDataLoaderIter"):  # its loader starts workers again
        return type(None), ()
    try:
        return reduce(item)
    except Exception:
        replaced.append(item)
        return NotCopied, (type(item).__name__,)


def is_widget(item: Any) -> bool:
    """Whether it is an ipywidget. A copy of one would have no view in the front end."""
    widgets = sys.modules.get("ipywidgets")
    return widgets is not None and issubclass(type(item), widgets.Widget)


def is_singleton(item: Any) -> bool:
    """Whether all objects of its class share one dict of attributes, as Accelerate's states do."""
    shared = vars(type(item)).get("_shared_state")
    return type(shared) is dict and getattr(item, "__dict__", None) is shared


def reduce_singleton(item: Any) -> Any:
    """Reduce a singleton for pickle, so that it fills in its class's state where that is empty."""
    return _singleton, (type(item),), dict(vars(item)), None, None, _fill


def related_singletons(item: Any) -> list[Any]:
    """An object of each such class in the same module, since they look one another up."""
    classes = [c for c in vars(sys.modules[type(item).__module__]).values() if type(c) is type]
    return [_singleton(c) for c in classes if type(vars(c).get("_shared_state")) is dict]


def own_numbers(item: Any) -> list[str]:
    """The attributes in which an object keeps this rank's number, by their usual names."""
    own = {} if issubclass(type(item), type) else search.attributes(item)
    names = (name for name in _NUMBERS.keys() & own.keys() if type(own[name]) is int)
    return [name for name in names if own[name] == int(os.environ[_NUMBERS[name]])]


def renumber(objects: Iterable[tuple[Any, list[str]]]) -> None:
    """Give objects that have arrived this rank's number, in what `own_numbers` has found."""
    for item, names in objects:
        for name in names:
            object.__setattr__(item, name, int(os.environ[_NUMBERS[name]]))


def may_keep_rank(item: Any) -> bool:
    """Whether an object's `rank` is this rank's number. It is not changed: LoRA has one too."""
    value = None if issubclass(type(item), torch.nn.Module) else search.attributes(item).get("rank")
    return type(value) is int and value == int(os.environ["RANK"])


def _singleton(kind: Any) -> Any:
    item = object.__new__(kind)
    item.__dict__ = vars(kind)["_shared_state"]
    return item


def _fill(item: Any, state: dict[str, Any]) -> None:
    vars(item).update(state | vars(item))
