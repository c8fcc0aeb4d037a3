"""Reads another thread's stack without ever holding one of its frames.

A frame that we hold keeps its variables alive after its function has returned. That is enough to
break code that counts on a destructor running on time, as DDPOptimizer's does. So each walk is
one chain of C iterators, during which no other thread can run.

The collector is off meanwhile. In Python 3.11 making a frame object can start it, a finalizer then
lets the other thread move on, and the walk reads freed memory.
"""

import ctypes
import gc
import operator
import sys
from collections.abc import Iterator
from itertools import accumulate, chain, compress, islice, repeat, takewhile
from types import CodeType
from typing import Any, NamedTuple

# Reading `f_code` calls audit hooks, such as filelock's, and in their Python code threads switch.
_code_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetCode", ctypes.pythonapi)
)


class FrameInfo(NamedTuple):
    """A copy of what we need from one frame."""

    code: CodeType
    line: int | None
    instruction: int
    names: dict[str, Any]  # its globals


def _frames(thread: int) -> Iterator[Any]:
    everyones = map(operator.call, [sys._current_frames])  # called only when the walk begins
    top = map(operator.methodcaller("get", thread), everyones)
    return takewhile(bool, accumulate(chain[Any](top, repeat("f_back")), getattr))


def _in_one_go(walk: Iterator[Any]) -> list[Any]:
    was_on: list[bool] = []
    off = map(operator.call, [gc.disable])
    note = map(was_on.append, map(operator.call, [gc.isenabled]))
    restore = map(operator.call, compress([gc.enable], was_on))
    return list(filter(None, chain(note, off, walk, restore)))


def _read(frames: Iterator[Any], *names: str) -> list[tuple[CodeType, Any]]:
    """Each frame's code, with a tuple of these attributes."""
    held: list[Any] = []
    take, release = map(held.append, frames), map(operator.call, [held.clear])
    fields = map(operator.attrgetter(*names), held)
    found = _in_one_go(chain(take, map(_code_of, held), fields, release))
    return list(zip(found[: len(found) // 2], found[len(found) // 2 :], strict=True))


def stack_of(thread: int) -> list[FrameInfo]:
    found = _read(_frames(thread), "f_lineno", "f_lasti", "f_globals")
    return [FrameInfo(code, *fields) for code, fields in found]


def variables_of(thread: int, depth: int, code: CodeType) -> dict[str, Any]:
    """The variables of a frame of a waiting thread, or none if the thread has moved on."""
    found = _read(islice(_frames(thread), depth, depth + 1), "f_locals", "f_lasti")
    return dict(found[0][1][0]) if found and found[0][0] is code else {}
