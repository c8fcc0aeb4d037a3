"""Reads the notebook's file, and works out what its cells would do on the ranks."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from ddp_notebook.config.settings import numbers
from ddp_notebook.export.selection import SavedCell
from ddp_notebook.magics import flags
from ddp_notebook.magics.auto import is_plain
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.journal import LocalCell, Step

_LINE_MAGIC = re.compile(r"^\s*%ddp +(\w+)(.*)", re.MULTILINE)
_TIMING = re.compile(r"\A(\s*%%(time|capture)\b.*\n)+")  # they run the cell magic under them


class SavedNotebook:
    """A notebook's code `cells`, and the flags of its last `%ddp start`."""

    def __init__(self, path: Path, literals: Mapping[str, str | None]) -> None:
        """`literals` has the last value that was pushed under each name, as source code."""
        import nbformat  # late: it is slow to load

        self._literals, self._auto, self._history = literals, False, list[LocalCell]()
        self.path, self.start_flags = path, dict[str, Any]()
        try:
            self.saved_at = path.stat().st_mtime
            cells = [
                (c.get("id"), c.cell_type, c.source, c.metadata)
                for c in nbformat.read(path, 4).cells
            ]
        except Exception as error:  # nbformat raises many kinds for a file that is not a notebook
            why = error.strerror if isinstance(error, OSError) else f"{error!s:.200}"
            raise ArgumentError(
                f"Cannot read the notebook {path}: {why}. Name a saved .ipynb with --notebook."
            ) from None
        self.cells = [
            self._cell(f"cell {number}", metadata.get("id") or cell_id, source)  # Colab's is first
            for number, (cell_id, kind, source, metadata) in enumerate(cells, 1)
            if kind == "code"
        ]

    def _cell(self, label: str, cell_id: str | None, source: str) -> SavedCell:
        if not (self._auto and is_plain(source)):
            self._history.append(LocalCell(label, source))
        cell = self._read(label, cell_id, source)
        for number, step in enumerate(step for step in cell.steps if step.pushed):
            step.history, step.place = self._history, (len(self._history), number)
        return cell

    def _read(self, label: str, cell_id: str | None, source: str) -> SavedCell:
        head, _, code = _TIMING.sub("", source).lstrip().partition("\n")
        if head.split()[:1] == ["%%ddp"]:
            return SavedCell(cell_id, source, [self._on_ranks(label, head, code)])
        if self._auto and is_plain(source):
            return SavedCell(cell_id, source, [Step(label, source, ending="finished")])
        steps, restarts = [], False
        for name, given in _line_magics(source):
            if name == "push" and given["now"]:
                steps.append(
                    _in_a_pause("%ddp push", Step(label, pushed=self._pushed(given["names"])))
                )
            elif name == "push":
                steps.append(Step(label, pushed=self._pushed(given["names"]), ending="finished"))
            elif name == "auto":
                self._auto = given["state"] == "on"
            elif name == "start":
                self.start_flags = given
            elif name == "stop" or (name == "restart" and given.pop("ranks") is None):
                restarts = True
                self.start_flags |= {key: value for key, value in given.items() if value}
        return SavedCell(cell_id, source, steps, restarts)

    def _on_ranks(self, label: str, head: str, code: str) -> Step:
        try:
            given = flags.COMMANDS["%%ddp"].parse(flags.split(head)[1:])
            ranks = None if given["ranks"] is None else numbers(given["ranks"], "--ranks")
        except (UsageError, ArgumentError):
            return Step(label)  # it would raise
        pushed, wrapped = self._pushed(given["push"]), tuple(given["wrap"])
        step = Step(label, code, ranks, given["rank0_first"], pushed, wrapped, ending="finished")
        return _in_a_pause("%%ddp", step) if given["now"] else step

    def _pushed(self, names: list[str]) -> dict[str, str | None]:
        return {name: self._literals.get(name) for name in names}


def _in_a_pause(magic: str, step: Step) -> Step:
    return Step(step.label, command=f"{magic} --now", paused_for=step, ending="finished")


def _line_magics(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The subcommand and the flags of each valid `%ddp` line."""
    for name, rest in _LINE_MAGIC.findall(source):
        with contextlib.suppress(UsageError):
            yield name, flags.subcommand(name).parse(flags.split(rest))
