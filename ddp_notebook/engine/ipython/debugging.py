"""pdb on a rank. It reads through `input()`, and so from the notebook."""

import os
import pdb
import sys
from types import FrameType, TracebackType
from typing import Any

from ddp_notebook.engine.ipython.shell import RankShell
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.records.errors import ArgumentError


class _Debugger(pdb.Pdb):
    """A pdb that shows the user's frames and their callees, but not ours or IPython's."""

    def __init__(self) -> None:
        super().__init__(nosigint=True)

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        whole, index = super().get_stack(f, t)
        cell = max((i for i, (frame, _) in enumerate(whole) if _runs_cell(frame)), default=0)
        stack = [e for e in whole[cell:] if not tracebacks.is_hidden(e[0].f_code.co_filename)]
        if f is not None:
            return (stack, stack.index(whole[index])) if whole[index] in stack else (whole, index)
        own = (
            i for i, (each, _) in enumerate(stack) if tracebacks.is_users(each.f_code.co_filename)
        )
        return stack, max(own, default=0)

    def stop_here(self, frame: FrameType) -> bool:
        return (
            super().stop_here(frame)
            and any(map(_runs_cell, tracebacks.frames(frame)))
            and not _called_by_us(frame)
        )


def _runs_cell(frame: FrameType) -> bool:
    return frame.f_code is RankShell.run_statement.__code__


def _called_by_us(frame: FrameType) -> bool:
    """Whether this frame is ours, or a library's under one of ours with no user's in between."""
    for each in tracebacks.frames(frame):
        if tracebacks.is_users(each.f_code.co_filename):
            return False
        if tracebacks.is_hidden(each.f_code.co_filename):
            return True
    return True


def install() -> None:
    """Have `breakpoint()` and `pdb.set_trace()` use our debugger."""

    def set_trace(*, header: str | None = None, **_: Any) -> None:
        debugger = _Debugger()
        if header:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))

    pdb.set_trace = set_trace
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = set_trace  # ipykernel's debugpy has taken it


def stop_tracing() -> None:
    """End a debugger that was still stepping when its cell ended."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), pdb.Pdb):
        sys.settrace(None)


def post_mortem(error: BaseException | None) -> None:
    if error is None:
        raise ArgumentError(
            "its last cell raised nothing. An error's frames are kept until the next cell runs "
            "there, so run the failing cell again, and then %ddp debug."
        )
    debugger = _Debugger()
    debugger.reset()
    if not debugger.get_stack(None, error.__traceback__)[0]:
        raise ArgumentError(f"its {type(error).__name__} came before any code ran: fix the cell.")
    failure = tracebacks.describe(error)
    debugger.message(f"{failure.type}: {failure.message}".rstrip(": "))
    debugger.interaction(None, error.__traceback__)
