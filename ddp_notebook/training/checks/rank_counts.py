"""Finds a number that the user's code took from the number of ranks earlier, and that a step reads.

In one process it would have another value. An int does not say where it came from, so this follows
assignments, arguments and results through the user's source.
"""

import ast
import contextlib
import itertools
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ddp_notebook.source_files import is_library
from ddp_notebook.training.checks.number_flow import ATTRIBUTE, COUNT_NAMES, GLOBAL, Flow, Place
from ddp_notebook.training.user_code import globals_read

_LOCALS = ".<locals>."


class Reads:
    """The numbers that the user's functions can read by name while `watched` lasts."""

    def __init__(self) -> None:
        self._numbers = defaultdict[Place, set[float | None]](set)  # None for a tensor
        self._codes: set[CodeType] = set()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        earlier: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            if hasattr(earlier, "enable"):  # cProfile's
                earlier.enable()

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "return" or is_library(code.co_filename):
            return
        self._codes.add(code)
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        found = [((GLOBAL, name), frame.f_globals.get(name)) for name in globals_read(code)]
        *outer, own = itertools.accumulate(code.co_qualname.split(_LOCALS), _nested)
        for name, value in dict(frame.f_locals).items():
            scopes = outer if name in code.co_freevars else [own]
            found += [((scope, name), value) for scope in scopes]
        for _ in range(2):  # as far as `self.config.name`
            found += [each for _, owner in found for each in _members(owner, names)]
        for place, value in found:
            if type(value) in (int, float):
                self._numbers[place].add(value)
            elif type(value) is torch.Tensor and not value.ndim:
                self._numbers[place].add(None)

    def taken_from(self, world_size: int, script: str | None) -> list[str]:
        """The names that had their number from the ranks', and not from the one process."""
        files = [*linecache.cache, *filter(None, [script]), *(c.co_filename for c in self._codes)]
        flow = Flow()
        for file in dict.fromkeys(files):
            if not is_library(file):
                ran = {code.co_firstlineno for code in self._codes if code.co_filename == file}
                with contextlib.suppress(SyntaxError, ValueError):
                    flow.add(ast.parse("".join(linecache.getlines(file))), ran)
        found = flow.from_the_count()
        stale = (
            place[1]
            for place, values in self._numbers.items()
            if (place in found or place[1] in COUNT_NAMES)
            and (not found.get(place, True) or world_size in values)
        )
        return list(dict.fromkeys(stale))


def _nested(outer: str, inner: str) -> str:
    return f"{outer}{_LOCALS}{inner}"


def _members(owner: Any, names: set[str]) -> list[tuple[Place, Any]]:
    """An object's attributes or a dict's items with these names. This runs none of its code."""
    tables: list[Any] = [owner] if issubclass(type(owner), dict) else [dict(vars(type(owner)))]
    with contextlib.suppress(AttributeError):
        tables.append(dict(object.__getattribute__(owner, "__dict__")))
        tables.append(tables[-1].get("_buffers", {}))
    held = ((name, dict.get(table, name)) for table in tables for name in names)
    return [((ATTRIBUTE, name), value) for name, value in held if value is not None]
