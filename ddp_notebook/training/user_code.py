"""Reads what the user's own code, and no library's, says: its globals, and its count of steps."""

import dis
import functools
import inspect
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ddp_notebook import global_names
from ddp_notebook.records.series import StepNumber

_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}/",
    "<frozen",
)
_STEPS = ("global_step", "step", "iteration", "iter_num")  # the first that a frame has is taken
_EPOCH = "epoch"
_CODES = 4096  # that are remembered
_counts: dict[int, tuple[CodeType, tuple[str, ...]]] = {}  # by id, since a code's hash is slow


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages/" in file


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not (_is_library(file) if file else kind.__module__ in sys.builtin_module_names)


@functools.lru_cache(_CODES)
def globals_read(code: CodeType) -> list[str]:
    return [] if _is_library(code.co_filename) else global_names.needed(code)


def step_number(frame: FrameType | None) -> StepNumber | None:
    """The `step` and `epoch` variables of the user's loop, in this frame or in its callers."""
    step = epoch = None
    while frame is not None:
        code = frame.f_code
        if (known := _counts.get(id(code))) is None:
            if len(_counts) >= _CODES:
                _counts.clear()
            known = _counts[id(code)] = code, _counts_in(code)
        for name, value in _values(frame, known[1]) if known[1] else ():
            if type(value) is int and name == _EPOCH:
                epoch = value if epoch is None else epoch
            elif type(value) is int and step is None:
                step = value
        frame = None if code.co_name == "<module>" else frame.f_back
    return None if step is None else StepNumber(step, epoch)


def _values(frame: FrameType, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    own, code = frame.f_locals, frame.f_code
    found = [(name, own.get(name, frame.f_globals.get(name))) for name in names]
    # Before 3.13 a function's are a copy, which would keep this step's tensors alive.
    is_copy = type(own) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and not (frame.f_trace or {"locals", "vars", "exec"} & set(code.co_names)):
        own.clear()
    return found


def _counts_in(code: CodeType) -> tuple[str, ...]:
    """Those that it assigns in a loop, or as globals. One that it only reads may be stale."""
    if _is_library(code.co_filename):
        return ()
    steps = list(dis.get_instructions(code))
    # A jump forward gives an empty span.
    loops = [(each.argval, each.offset) for each in steps if each.opcode in dis.hasjrel]
    assigned = set[str]()
    for each in steps:
        is_store = each.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF"))
        in_loop = is_store and any(start <= each.offset <= end for start, end in loops)
        if in_loop or each.opname == "STORE_GLOBAL":  # from 3.13 one may have two names
            assigned.update(each.argval if type(each.argval) is tuple else [each.argval])
    return tuple(name for name in (*_STEPS, _EPOCH) if name in assigned)
