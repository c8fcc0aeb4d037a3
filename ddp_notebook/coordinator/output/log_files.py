"""Keeps each rank's output in log files, for `%ddp logs` and for error reports."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ddp_notebook import logs
from ddp_notebook.records.messages import STDERR_BEGIN, STDERR_END, Display, Output, Text
from ddp_notebook.views.output.screen import settled_text

_OWN = -2  # used in place of a rank, for the file of the `ddp_notebook` logger
_BYTES_FOR_ALL, _BYTES_FOR_ONE, _OWN_BYTES = 1 << 20, 32 << 20, 64 << 10
FILE_BYTES = 64 << 20  # a rank keeps its current file and the one before


class Logs:
    """The log files: one for each rank, written by the transport's thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[int, BinaryIO] = {}
        self._lock = threading.Lock()
        self._since_mark: Counter[int] = Counter()

    def path(self, rank: int) -> Path:
        if rank == _OWN:
            return self._folder / logs.FILE_NAME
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

    def excerpt(self, ranks: Sequence[int], *, alone: bool) -> str:
        """What `%ddp logs` shows. One rank that is asked for `alone` gets more room."""
        sections = []
        for rank in (*ranks, _OWN):
            limit = _BYTES_FOR_ONE if alone else _BYTES_FOR_ALL // len(ranks)
            text, whole = self.read(rank, _OWN_BYTES if rank == _OWN else limit)
            more = "the file" if alone or rank == _OWN else f"%ddp logs --rank {rank}"
            whose = "ddp_notebook's own log" if rank == _OWN else f"Rank {rank}"
            sections.append(f"{whose}, from {self.path(rank)}")
            sections += [text] if whole else [f"… this is only the end; {more} has more …", text]
        return "\n".join(sections)

    def mark(self) -> None:
        """Note that a job begins, for `tail(since_mark=True)`."""
        with self._lock:
            self._since_mark.clear()

    def tail(self, rank: int, lines: int, *, since_mark: bool = False) -> str:
        limit = 200 * lines
        if since_mark and not self._since_mark[rank]:
            return ""
        # One byte more, since `read` drops what comes before the first line break.
        text, _ = self.read(rank, min(limit, self._since_mark[rank] + 1) if since_mark else limit)
        return "\n".join(text.rstrip().split("\n")[-lines:])

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()

    def _older(self, rank: int) -> Path:
        return self.path(rank).with_suffix(".older.log")
