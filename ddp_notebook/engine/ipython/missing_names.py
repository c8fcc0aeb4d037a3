"""After a NameError, finds every name that the cell would still lack."""

import ast
import builtins
import dis
import linecache
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from ddp_notebook import global_names
from ddp_notebook.records.jobs import CELL_FILE

_STORES = ("STORE_NAME", "STORE_GLOBAL")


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
    """The code from cells that calling this value may run. It runs no property."""
    kind = value if issubclass(type(value), type) else type(value)
    members = (member for owner in kind.__mro__ for member in vars(owner).values())
    for each in (value, *members):
        if type(each) is FunctionType and each.__globals__ is namespace:
            yield each.__code__
