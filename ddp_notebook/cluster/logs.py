"""Everything each rank has printed, on disk."""

import contextlib
import os
import threading
from collections import Counter
from pathlib import Path
from typing import BinaryIO

from ddp_notebook.records.messages import STDERR_BEGIN, STDERR_END, Display, Output, Text
from ddp_notebook.views.screen import settled_text

FILE_BYTES = 64 << 20  # a rank keeps its current file and the one before


class Logs:
    """One file for each rank, written by the switchboard's thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[int, BinaryIO] = {}
        self._lock = threading.Lock()
        self._since_mark: Counter[int] = Counter()

    def path(self, rank: int) -> Path:
        """The rank's current file."""
        return self._folder / (f"rank-{rank}.log" if rank >= 0 else "controller.log")

    def write(self, rank: int, output: Output) -> None:
        """Append output. A full disk loses log lines, and nothing else."""
        if isinstance(output, Text):
            text = output.text.replace(STDERR_BEGIN, "").replace(STDERR_END, "")
        elif isinstance(output, Display) and not output.update:
            text = f"{output.data.get('text/plain', '<display>')}\n"
        else:
            return
        with self._lock, contextlib.suppress(OSError):
            if rank not in self._files:
                self._files[rank] = self.path(rank).open("ab", buffering=0)
            file = self._files[rank]
            self._since_mark[rank] += file.write(text.encode(errors="backslashreplace"))
            if file.tell() > FILE_BYTES:
                self._files.pop(rank).close()
                self.path(rank).replace(self._older(rank))

    def read(self, rank: int, limit: int) -> tuple[str, bool]:
        """The last `limit` bytes as a terminal would leave them, and whether that is all."""
        data, whole = b"", True
        with self._lock:
            for path in (self.path(rank), self._older(rank)):
                with contextlib.suppress(OSError), path.open("rb") as file:
                    start = max(0, file.seek(0, os.SEEK_END) - (limit - len(data)))
                    whole = whole and start == 0
                    file.seek(start)
                    data = file.read() + data
        text = data.decode(errors="replace")
        if not whole:
            text = text.partition("\n")[2] or text
        return settled_text(text), whole

    def mark(self) -> None:
        """Note that a job begins."""
        with self._lock:
            self._since_mark.clear()

    def tail(self, rank: int, lines: int, *, since_mark: bool = False) -> str:
        """The last few lines."""
        limit = 200 * lines
        if since_mark and not self._since_mark[rank]:
            return ""
        # One byte more, since `read` drops what comes before the first line break.
        text, _ = self.read(rank, min(limit, self._since_mark[rank] + 1) if since_mark else limit)
        return "\n".join(text.rstrip().split("\n")[-lines:])

    def close(self) -> None:
        """Close the files."""
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()

    def _older(self, rank: int) -> Path:
        return self.path(rank).with_suffix(".older.log")
