"""Errors as text, with the user's frames and without ours or IPython's."""

import os
import re
import traceback
from collections.abc import Iterable

import ipykernel
import IPython

from ddp_notebook.records.jobs import CELL_FILE, Failure

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HIDDEN = (PACKAGE, *(f"{m.__path__[0]}{os.sep}" for m in (IPython, ipykernel)), "<decorator-gen-")
_CELL_IN_TEXT = re.compile(rf'File "{CELL_FILE.pattern}"')
_LONGEST = 30_000


def is_hidden(filename: str) -> bool:
    """Whether frames of this file are machinery."""
    return filename.startswith(_HIDDEN)


def describe(error: BaseException) -> Failure:
    """An exception as plain data."""
    summary = traceback.TracebackException.from_exception(error, compact=True)
    places = [
        place(frame.filename, frame.lineno)
        for frame in summary.stack
        if CELL_FILE.fullmatch(frame.filename)
    ]
    _hide_frames(summary)
    return Failure(
        type=type(error).__name__,
        message=_shortened(str(summary)),
        traceback=_shortened(_with_cell_names(summary.format())),
        place=places[-1] if places else "",
    )


def place(filename: str, line: int | None) -> str:
    """``Cell In[3], line 2``, or the same for a file."""
    cell = CELL_FILE.fullmatch(filename)
    return f"{f'Cell {cell[1]}' if cell else filename}, line {line}"


def _hide_frames(summary: traceback.TracebackException) -> None:
    summary.stack[:] = [frame for frame in summary.stack if not is_hidden(frame.filename)]
    for other in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if other is not None:
            _hide_frames(other)


def _with_cell_names(lines: Iterable[str]) -> str:
    text = _CELL_IN_TEXT.sub(r"Cell \1", "".join(lines))
    return re.sub(r"(?m)^(\s*Cell .*), in <module>$", r"\1", text).rstrip()


def _shortened(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}\n… cut …\n{text[-_LONGEST // 2 :]}"
