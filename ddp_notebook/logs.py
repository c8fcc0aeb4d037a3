"""The `ddp_notebook` logger, and telling our own bugs from other errors. Runs in every process.

A host's processes all append to one file in its scratch folder, which `%ddp logs` shows.
"""

import contextlib
import dis
import logging
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

PACKAGE = os.path.dirname(__file__) + os.sep
FILE_NAME = "ddp_notebook.log"
BUG = "This is a bug in ddp_notebook. Please report it, with this traceback and %ddp logs."
_FROM_BACKEND = re.compile(r"gloo[/\\]|NCCL|CUDA|by peer")

_logger = logging.getLogger("ddp_notebook")
_logger.addHandler(logging.NullHandler())
_reported: Counter[str] = Counter()


class _Appender(logging.Handler):
    """A handler that reopens its file each time, to survive a fork, a full disk or its removal."""

    path = Path()

    def emit(self, record: logging.LogRecord) -> None:
        append(self.path, f"{self.format(record)}\n")


_appender = _Appender()


def write_to(folder: str | Path, process: str) -> None:
    """Log this process's records in `folder`, and keep them from the user's root handlers."""
    _appender.path = Path(folder, FILE_NAME)
    _appender.setFormatter(logging.Formatter(f"%(asctime)s {process} %(name)s: %(message)s"))
    _logger.addHandler(_appender)
    _logger.setLevel(_logger.level or logging.INFO)
    _logger.propagate = False
    _reported.clear()


def append(path: Path, text: str) -> None:
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)


def is_unexpected(error: BaseException) -> bool:
    """Whether an error is neither one that we report on purpose, nor the system's or torch's."""
    return isinstance(error, Exception) and not (
        isinstance(error, OSError | MemoryError)
        or type(error).__module__.startswith(("torch", "ddp_notebook", "IPython.core.error"))
        or (isinstance(error, RuntimeError) and _FROM_BACKEND.search(str(error)))
    )


def is_our_mistake(error: BaseException) -> bool:
    """Whether an error in a user's cell may come from a bug in our code that the cell called.

    It may if it arose in one of our frames, and neither from a `raise` nor from a call, which may
    have passed on the user's arguments.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not (last and last.tb_frame.f_code.co_filename.startswith(PACKAGE)):
        return False
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return isinstance(error, AssertionError) or not re.search("CALL|RAISE", instruction)


def describe(error: BaseException) -> str:
    """Log an error in our own code, and return its whole traceback."""
    _logger.error("Internal error", exc_info=error)
    text = "".join(traceback.format_exception(error)).rstrip()
    return f"{text}\n{BUG}" if is_unexpected(error) else text


def mark_as_bug(error: BaseException) -> None:
    """If an error is unexpected, log it and add `BUG` as a note."""
    if is_unexpected(error) and BUG not in getattr(error, "__notes__", ()):
        _logger.error("Internal error", exc_info=error)
        error.add_note(BUG)
        # IPython 7 shows no notes, so give it Python's own traceback to show.
        text = "".join(traceback.format_exception(error))
        vars(error)["_render_traceback_"] = text.splitlines


@contextlib.contextmanager
def marking_bugs() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        mark_as_bug(error)
        raise


@contextlib.contextmanager
def contained(task: str, sequel: str = "", *, ours: bool = True) -> Iterator[None]:
    """Suppress an error in the block, and print once that we could not do `task`.

    Pass `ours=False` if the block calls into the user's objects: the traceback then goes only to
    the log. `sequel` is a sentence that tells the user the consequence.
    """
    try:
        yield
    except Exception as error:
        _reported[key := f"{task} {type(error)}"] += 1
        # The log gets the 1st, 2nd, 4th, 8th and so on, so that a loop cannot fill the disk.
        frames = describe(error) if _reported[key].bit_count() == 1 else ""
        if _reported[key] == 1:
            text = f"ddp_notebook could not {task} ({type(error).__name__}: {error}). {sequel}"
            print(text.rstrip(), *[frames] * ours, sep="\n", file=sys.stderr)


def observing(what: str) -> contextlib.AbstractContextManager[None]:
    """Keep an error in a rank's bookkeeping about `what` away from the user's code."""
    sequel = "Your code goes on, but that is not checked, nor repaired after a failure."
    return contained(f"follow {what}", sequel, ours=False)
