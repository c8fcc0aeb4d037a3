"""After a NameError, finds every name that the cell would still lack."""

import ast
import builtins
import dis
import functools
import linecache
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from ddp_notebook import global_names
from ddp_notebook.records.jobs import CELL_FILE
from ddp_notebook.serialization import definitions
from ddp_notebook.training import search

_STORES = ("STORE_NAME", "STORE_GLOBAL")
_METHODS = (FunctionType, staticmethod, classmethod, property)


def missing_names(error: BaseException) -> tuple[str, ...]:
    """The undefined globals of the cell, and of the functions and classes from cells it uses."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if CELL_FILE.fullmatch(frame.f_code.co_filename)]
    if type(error) is not NameError or not frames:
        return ()
    namespace, source = frames[0].f_globals, linecache.getlines(frames[0].f_code.co_filename)
    try:
        cell = compile("".join(source), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:  # IPython compiles statement by statement, and had not come that far
        cell = frames[0].f_code
    names = needed_names(cell, namespace, [frame.f_code for frame in frames[1:]])
    return tuple(name for name in names if name not in namespace and name not in vars(builtins))


def needed_names(
    cell: CodeType, namespace: dict[str, Any], called: Sequence[CodeType] = ()
) -> list[str]:
    """The globals that a cell reads before it assigns them, also through code from other cells."""
    names = global_names.needed(cell)
    own = {each.argval for each in dis.get_instructions(cell) if each.opname.startswith(_STORES)}
    pieces = list(called)
    for name in names:  # it grows
        pieces += _code_of(namespace.get(name), namespace)
        more = (each for code in pieces for each in global_names.needed(code))
        names += [each for each in dict.fromkeys(more) if each not in {*names, *own}]
        pieces = []
    return names


def _code_of(value: Any, namespace: dict[str, Any]) -> Iterator[CodeType]:
    """The code from cells that this value, or one that it holds, may run. It runs no property."""
    held = (each for _, each in search.walk({"": value}))
    holders = [each for each in held if type(each) is not FunctionType]
    inside = (member for each in holders for _, member in search.members(each))
    waiting, seen = [value, *filter(_may_have_code, inside)], dict[int, Any]()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen[id(each)], kind = each, type(each)
        if kind is FunctionType and each.__globals__ is namespace:
            yield each.__code__
        waiting += _wrapped_by(each)
        if each is value or (_may_have_code(each) and kind is not FunctionType):
            waiting += _members(each)
        if kind is MethodType:
            waiting += _members(each.__self__)


def _may_have_code(value: Any) -> bool:
    return callable(value) or definitions.from_cell(type(value))


def _members(value: Any) -> list[Any]:
    """The methods of a class, or of an object's class."""
    kind = value if issubclass(type(value), type) else type(value)
    members = (member for owner in kind.__mro__ for member in vars(owner).values())
    return [each for each in members if type(each) in _METHODS or _wrapped(each) is not None]


def _wrapped_by(value: Any) -> list[Any]:
    """What a decorator, a partial or a method calls."""
    kind = type(value)
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is functools.partial:
        return [value.func, *filter(callable, (*value.args, *value.keywords.values()))]
    closure = search.members(value) if kind is FunctionType else ()
    return [_wrapped(value), *(each for _, each in closure if callable(each))]


def _wrapped(value: Any) -> Any:
    return search.attributes(value).get("__wrapped__") if callable(value) else None
