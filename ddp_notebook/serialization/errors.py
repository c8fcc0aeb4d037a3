"""Copies an exception to another process as itself, even one whose constructor pickle misuses."""

import contextlib
from typing import Any

from ddp_notebook.records.functions import ERROR, ErrorCopies
from ddp_notebook.records.transfers import Holdings
from ddp_notebook.serialization.packing import Substitute, parcel_of
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.unpacking import Arrival


class _WithoutConstructor:
    """What is pickled in place of an error whose `args` are not its constructor's arguments."""

    def __init__(self, kind: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _made, self._parts


def _made(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def copies_of(error: Exception, theirs: Holdings, substitute: Substitute) -> ErrorCopies:
    """The error as pickle would copy it, then without its constructor, then with only its text."""
    kind, text, copies = type(error), _text(error), []
    whole = _WithoutConstructor(kind, error.args, vars(error))
    for form in (error, whole, _WithoutConstructor(kind, (text,), {})):
        with contextlib.suppress(SerializationError):
            copies.append(parcel_of({ERROR: form}, theirs, substitute))
    return ErrorCopies(f"{kind.__module__}.{kind.__qualname__}", text, tuple(copies))


def loaded(error: ErrorCopies) -> Exception | None:
    """The first copy that reads as the error did, or else any that loads."""
    found: list[Exception] = []
    for copy in error.copies:
        with contextlib.suppress(SerializationError):
            found.append(Arrival.of(copy).load("cpu")[ERROR])
    return min(found, key=lambda each: _text(each) != error.text, default=None)


def _text(error: Exception) -> str:
    with contextlib.suppress(Exception):  # its class is the user's
        return str(error)
    return ""
