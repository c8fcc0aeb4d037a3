"""Decides which saved file is this kernel's notebook, for `%ddp export`."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path

import psutil
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook._compat import psutil_process
from ddp_notebook.magics import notebook_files
from ddp_notebook.magics.notebook_files import CodeCell, code_cells
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.journal import Entry
from ddp_notebook.views.frontend import is_headless
from ddp_notebook.views.words import listed

Files = dict[Path, list[CodeCell]]


def find(shell: InteractiveShell, entries: Sequence[Entry], command: str) -> Path | str:
    """The file, or else why there is none. `entries` are the cells that have run on the ranks.

    Raises ArgumentError if it may be any of several that differ. Its advice repeats the `command`.
    """
    if is_headless():  # a name in its environment is that of the notebook that started the runner
        return "a runner such as papermill is running them"
    if named := notebook_files.named_now(shell):
        files = {path: code_cells(path) for path in named}
        files = {path: cells for path, cells in files.items() if _has_any(cells, entries)}
    elif first := notebook_files.named_at_start(shell):
        # A rename or a save since the start shows in a file's time of change. Older copies do not.
        named = [first]
        others = filter(_changed_since_start, notebook_files.newest_in([first.parent]))
        files = {path: code_cells(path) for path in [first, *others]}
        files = {path: cells for path, cells in files.items() if _is_same(cells, entries)}
    else:
        return "the front end names no saved notebook"
    if not files:
        return f"none of them is saved in {listed(path.name for path in named)}"
    return _only_one(files, _running_cell(shell), command)


def _has_any(cells: list[CodeCell], entries: Sequence[Entry]) -> bool:
    ids, texts = {cell.cell_id for cell in cells if cell.cell_id}, {cell.source for cell in cells}
    return any(each.cell_id in ids or texts & _texts(each) for each in entries)


def _is_same(cells: list[CodeCell], entries: Sequence[Entry]) -> bool:
    """Whether a cell has both the id and the text of one that has run.

    Some tools number cells, so an id alone proves little. A file without ids needs every text.
    """
    by_id = {cell.cell_id: cell.source for cell in cells if cell.cell_id}
    if by_id and any(each.cell_id for each in entries):
        return any(by_id.get(each.cell_id or "") in _texts(each) for each in entries)
    texts, present = {cell.source for cell in cells}, [e for e in entries if e.deleted is None]
    return bool(present) and all(texts & _texts(each) for each in present)


def _texts(entry: Entry) -> set[str]:
    return {source.strip() for source in entry.sources}


def _only_one(files: Files, running: str | None, command: str) -> Path:
    """Copies of a notebook have its cells' ids. One that lacks the running cell is an older one."""
    newer = {p: cells for p, cells in files.items() if running in (c.cell_id for c in cells)}
    files = newer if running and newer else files
    if len({tuple(cell.source for cell in cells) for cells in files.values()}) == 1:
        return next(iter(files))
    lines = [f"    {command} --notebook {shlex.quote(str(path))}" for path in sorted(files)]
    raise ArgumentError(
        "Nothing was written, since several files have this notebook's cells, and they differ. "
        "Save this notebook, and run the line that names it:\n" + "\n".join(lines)
    )


def _running_cell(shell: InteractiveShell) -> str | None:
    with contextlib.suppress(AttributeError, KeyError):  # a terminal has no kernel
        return str(shell.kernel.get_parent()["metadata"]["cellId"])  # type: ignore[attr-defined]
    return None


def _changed_since_start(path: Path) -> bool:
    with contextlib.suppress(OSError, psutil.Error):
        return path.stat().st_ctime >= psutil_process.process().create_time()
    return True
