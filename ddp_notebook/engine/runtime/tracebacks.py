"""Formats errors and stacks with the user's frames, libraries' folded, and none of ours."""

import itertools
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import FrameType

import ipykernel
import IPython

from ddp_notebook import source_files
from ddp_notebook._compat import dynamo
from ddp_notebook.engine.runtime.stacks import FrameInfo
from ddp_notebook.logs import BUG, PACKAGE, is_our_mistake, mark_as_bug
from ddp_notebook.records.jobs import CELL_FILE, Failure
from ddp_notebook.views.words import count

_HIDDEN = (PACKAGE, *(f"{m.__path__[0]}{os.sep}" for m in (IPython, ipykernel)), "<decorator-gen-")
_CELL_IN_TEXT = re.compile(rf'File "{CELL_FILE.pattern}"')
_FOLDED = "<folded>"  # the file name of a frame that stands for several
_LONGEST = 30_000

scripts: set[str] = set()  # the files that %run has run


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The calling thread's own stack, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(filename: str) -> bool:
    """Whether a file is a cell or the user's own module, rather than a library."""
    library = source_files.is_library(filename) or filename.startswith((*_HIDDEN, "<"))
    return not library or bool(CELL_FILE.fullmatch(filename))


def users_place(stack: Iterable[tuple[str, int | None]]) -> str:
    """The innermost line of a cell or a script, with its text. The stack is innermost first."""
    for filename, line in stack:
        if (cell := CELL_FILE.fullmatch(filename)) or filename in scripts:
            name = f"Cell {cell[1]}" if cell else os.path.basename(filename)
            text = linecache.getline(filename, line or 0).strip()
            return f"{name}, line {line}: {text if len(text) <= 72 else text[:71] + '…'}"
    return ""


def stack_text(stack: Sequence[FrameInfo]) -> str:
    """A stack, innermost first, as a traceback would show it from the cell down."""
    cells = [i for i, step in enumerate(stack) if CELL_FILE.fullmatch(step.code.co_filename)]
    summary = traceback.StackSummary.from_list(
        traceback.FrameSummary(step.code.co_filename, step.line, step.code.co_name)
        for step in reversed(stack[: max(cells, default=-1) + 1])
        if not is_hidden(step.code.co_filename)
    )
    return _shortened(_with_cell_names(summary.format()))


def describe(error: BaseException) -> Failure:
    """An exception as plain data. Our frames are kept only if the mistake is ours."""
    if is_our_mistake(error):
        mark_as_bug(error)
    summary = traceback.TracebackException.from_exception(error, compact=True)
    if BUG in getattr(error, "__notes__", ()):
        return _failure(error, summary)
    for each in _linked(summary):
        each.stack[:] = [frame for frame in each.stack if not is_hidden(frame.filename)]
    whole = _failure(error, summary)
    if compiling := dynamo.cause_of(error):
        return _while_compiling(whole, summary.stack, *compiling)
    for each in _linked(summary):
        each.stack[:] = _folded(each.stack)
    folded = _failure(error, summary).traceback
    return whole if folded == whole.traceback else _with_unfolded(whole, folded)


def is_hidden(filename: str) -> bool:
    return filename.startswith(_HIDDEN)


def _failure(error: BaseException, summary: traceback.TracebackException) -> Failure:
    return Failure(
        type=type(error).__name__,
        message=_shortened(str(summary)),
        traceback=_shortened(_with_cell_names(summary.format())),
        place=_place(summary.stack),
    )


def _with_unfolded(whole: Failure, folded: str) -> Failure:
    return replace(whole, traceback=folded, unfolded=whole.traceback)


def _place(stack: Sequence[traceback.FrameSummary]) -> str:
    return users_place((frame.filename, frame.lineno) for frame in reversed(stack))


def _while_compiling(
    whole: Failure,
    running: Sequence[traceback.FrameSummary],
    cause: BaseException,
    traced: Sequence[traceback.FrameSummary],
) -> Failure:
    """The cause first, and then the frames down to the line that Dynamo was tracing."""
    kind, message = type(cause).__name__, _shortened(str(cause).partition("\nfrom user code:")[0])
    sizes = dynamo.sizes_in(cause)
    message = re.sub(r"\bs\d+\b", lambda symbol: str(sizes.get(symbol[0], symbol[0])), message)
    stack = [*running, *(frame for frame in traced if not is_hidden(frame.filename))]
    shown = traceback.StackSummary.from_list(_folded(stack, keep_last=bool(traced)))
    frames = _with_cell_names(shown.format())
    text = f"{kind}: {message.strip()}\n\nRaised while compiling (most recent call last):\n{frames}"
    found = replace(_with_unfolded(whole, _shortened(text)), from_compiler=whole.message)
    return replace(found, type=kind, message=message.strip(), place=_place(stack))


def _linked(summary: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    yield summary
    for other in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if other is not None:
            yield from _linked(other)


def _folded(
    stack: Sequence[traceback.FrameSummary], *, keep_last: bool = True
) -> list[traceback.FrameSummary]:
    """The stack with one line for each run of libraries' frames.

    After the user's last frame, the last one of each library stays: one of them has the mistake.
    """
    users = [n for n, frame in enumerate(stack) if is_users(frame.filename)]
    after = range(max(users, default=-1) + 1, len(stack))
    kept = {*users, *{_library(stack[n].filename): n for n in after if keep_last}.values()}
    shown = []
    for is_kept, group in itertools.groupby(range(len(stack)), kept.__contains__):
        run = [stack[n] for n in group]
        if not is_kept and len(run) > 1:
            libraries = ", ".join(dict.fromkeys(_library(frame.filename) for frame in run))
            text = f"{count(len(run), 'frame')} in {libraries}"
            run = [traceback.FrameSummary(_FOLDED, 0, text, line="")]
        shown += run
    return shown


def _library(filename: str) -> str:
    if installed := re.search(r".*-packages/(\w+)", filename):
        return installed[1]
    is_pythons = filename.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return "Python" if is_pythons else "generated code"


def _with_cell_names(lines: Iterable[str]) -> str:
    text = _CELL_IN_TEXT.sub(r"Cell \1", "".join(lines))
    text = re.sub(rf'File "{_FOLDED}", line 0, in (.*)', r"… \1 …", text)
    return re.sub(r"(?m)^(\s*Cell .*), in <module>$", r"\1", text).rstrip()


def _shortened(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}\n… cut …\n{text[-_LONGEST // 2 :]}"
