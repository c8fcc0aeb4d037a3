"""File locks that keep saves and loads of one path apart. The system frees a killed process's."""

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PATIENCE_SECONDS = 300.0
_QUIET_SECONDS = 3.0


def take(file: IO[bytes], *, shared: bool = False) -> bool:
    """Lock a file until it is closed. Returns false if another has it."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # this file system has no locks
        pass
    return True


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[bool]:
    """Try to hold a lock whose file is made for it, and yield whether that worked.

    The holder removes the file before the block ends.
    """
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("ab"))
            held = take(file) and _is_at(file, path)
        except FileNotFoundError:  # the last holder has renamed or removed the folder
            held = False
        yield held


def _is_at(file: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


def attempts(verb: str, path: Path) -> Iterator[None]:
    """Yield each time that it is worth trying again, and at last raise TimeoutError."""
    began, said = time.monotonic(), False
    while (waited := time.monotonic() - began) < PATIENCE_SECONDS:
        yield
        if waited > _QUIET_SECONDS and not said:
            print(f"{verb}: waiting for another run, which is saving to {path}.", file=sys.stderr)
            said = True
        time.sleep(0.002 + min(waited / 100, 0.1))
    raise TimeoutError(
        f"another run has been saving to {path} for {PATIENCE_SECONDS:.0f} s. Stop that run, or "
        "give this one another path."
    )
