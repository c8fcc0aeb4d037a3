"""Gives epochs to a user's samplers and streams, and notices when the user gives them one."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

on_chosen: list[Callable[[Any, int], None]] = []  # called with the object and the user's epoch

_chosen: Any = WeakIdKeyDictionary()  # by the user, and not yet used by a pass
_known: Any = WeakIdKeyDictionary()  # the `epoch` attribute after the last `set_epoch` or read
_telling: list[object] = []  # has an item while we are the caller


class _WatchedMethod:
    """A class's `set_epoch`, which reports its calls. A class that is pickled has its own again.

    It is on the class, since a copy of an object would keep calling the original's wrapper.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def watched(source: Any, *args: Any, **kwargs: Any) -> Any:
            result = function(source, *args, **kwargs)
            epoch = next(iter([*args, *kwargs.values()]), None)
            if not _telling and hasattr(epoch, "__index__"):
                _choose(source, operator.index(epoch))  # type: ignore[arg-type]
            return result

        self._function, self._watched = function, watched

    def __get__(self, source: Any, owner: type | None = None) -> Any:
        return self._function if source is None else self._watched.__get__(source, owner)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._function,), 0)


def watch(source: Any) -> int | None:
    """Notice calls of its `set_epoch` from now on. Returns the epoch that the user has chosen."""
    if inspect.isfunction(method := inspect.getattr_static(type(source), "set_epoch", None)):
        type(source).set_epoch = _WatchedMethod(method)
    _notice_attribute(source)
    return _chosen.get(source)  # type: ignore[no-any-return]


def tell(sources: Sequence[Any], epoch: int) -> None:
    """Call each one's `set_epoch`, as a pass begins."""
    _telling.append(None)
    try:
        for each in sources:
            each.set_epoch(epoch)
    finally:
        _telling.pop()
    for each in sources:
        _known[each] = getattr(each, "epoch", None)
        _chosen.pop(each, None)


def reading(sources: Sequence[Any], chunks: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """The same chunks. An epoch that a source gives itself as it is read is not the user's."""
    while True:
        for each in sources:
            _notice_attribute(each)
        chunk = next(chunks, None)
        for each in sources:
            _known[each] = getattr(each, "epoch", None)
        if chunk is None:
            return
        yield chunk


def _notice_attribute(source: Any) -> None:
    """An assignment, or a call from before it was watched, shows only in the attribute."""
    epoch = getattr(source, "epoch", None)
    if type(epoch) is int and epoch != _known.get(source, 0):
        _choose(source, epoch)


def _choose(source: Any, epoch: int) -> None:
    _chosen[source], _known[source] = epoch, getattr(source, "epoch", None)
    for listener in on_chosen:
        listener(source, epoch)
