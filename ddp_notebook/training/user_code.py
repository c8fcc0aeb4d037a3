"""Reads what the user's own code, and no library's, says: its globals, and its count of steps."""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import sys
from types import CodeType, FrameType
from typing import Any

from ddp_notebook import global_names
from ddp_notebook.records.series import StepNumber
from ddp_notebook.source_files import is_library

_STEPS = ("global_step", "step", "iter_num")  # the first that a frame has is taken
_EPOCH = "epoch"
_CODES = 4096  # that are remembered
_Counts = tuple[tuple[str, list[range]], ...]
_counts: dict[int, tuple[CodeType, _Counts]] = {}  # by id, since a code's hash is slow


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not (is_library(file) if file else kind.__module__ in sys.builtin_module_names)


@functools.lru_cache(_CODES)
def globals_read(code: CodeType) -> list[str]:
    return [] if is_library(code.co_filename) else global_names.needed(code)


def step_number(frame: FrameType | None) -> StepNumber | None:
    """The `step` and `epoch` variables of the user's loop, in this frame or in its callers."""
    step = epoch = None
    while frame is not None:
        code = frame.f_code
        if (known := _counts.get(id(code))) is None:
            if len(_counts) >= _CODES:
                _counts.clear()
            known = _counts[id(code)] = code, _counts_in(code)
        line = frame.f_lineno if known[1] else 0
        current = [name for name, spans in known[1] if any(line in span for span in spans)]
        for name, value in _values(frame, current) if current else ():
            if type(value) is int and name == _EPOCH:
                epoch = value if epoch is None else epoch
            elif type(value) is int and step is None:
                step = value
        frame = None if code.co_name == "<module>" else frame.f_back
    return None if step is None else StepNumber(step, epoch)


def _values(frame: FrameType, names: list[str]) -> list[tuple[str, Any]]:
    own, code = frame.f_locals, frame.f_code
    found = [(name, own.get(name, frame.f_globals.get(name))) for name in names]
    # Before 3.13 a function's are a copy, which would keep this step's tensors alive.
    is_copy = type(own) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and not (frame.f_trace or {"locals", "vars", "exec"} & set(code.co_names)):
        own.clear()
    return found


def _counts_in(code: CodeType) -> _Counts:
    """The counts that this code assigns, each with the lines in which its value is current.

    Those are the lines of the loop that assigns it. Elsewhere it may be left from another loop.
    """
    names = {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
    wanted = [name for name in (*_STEPS, _EPOCH) if name in names]
    if not wanted or is_library(code.co_filename):
        return ()
    lines: dict[str, list[range]] = {name: [] for name in wanted}
    for each in dis.get_instructions(code):
        if each.opname == "STORE_GLOBAL" and each.argval in lines and code.co_name != "<module>":
            lines[each.argval].append(range(sys.maxsize))
    with contextlib.suppress(SyntaxError):
        for loop in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            if isinstance(loop, ast.For | ast.While):
                for name in lines.keys() & _assigned(loop):
                    lines[name].append(range(loop.lineno, (loop.end_lineno or 0) + 1))
    return tuple((name, spans) for name, spans in lines.items() if spans)


def _assigned(loop: ast.For | ast.While) -> set[str]:
    """Its own variables and those that its body assigns, apart from inner loops' own."""
    found, nodes = set[str](), list(ast.iter_child_nodes(loop))
    for node in nodes:  # it grows
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.For):
            nodes += node.body
        elif not isinstance(node, ast.comprehension | ast.FunctionDef | ast.ClassDef):
            nodes += ast.iter_child_nodes(node)
    return found
