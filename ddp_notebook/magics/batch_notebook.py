"""Finds the notebook that papermill, nbconvert or nbclient is running, and how far it has come."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ddp_notebook.magics.notebook_files import code_cells, newest_in, of_runner

_INJECTED = "# Parameters"  # how the cell that papermill adds begins


class BatchNotebook:
    """The files that may be the running notebook. A file counts if it has the cells that have run.

    Such a runner does not name the file to its kernel. So it is looked for on the runner's command
    line, and failing that in the kernel's `folder` and the runner's.
    """

    def __init__(self, folder: Path, history: Sequence[str]) -> None:
        (named, folders), ran = of_runner(folder), _comparable(history)
        self._notebooks = _having(ran, named) or _having(ran, newest_in(folders))

    def has_ended(self, history: Sequence[str]) -> bool | None:
        """Whether the last of these cells was its last. None if no file tells, or they disagree."""
        ran = _comparable(history)
        answers = {end == len(cells) for cells in self._notebooks for end in _ends(ran, cells)}
        return answers.pop() if len(answers) == 1 else None


def _having(ran: list[str], paths: Iterable[Path]) -> list[list[str]]:
    return [cells for cells in map(_cells, set(paths)) if _ends(ran, cells)]


def _cells(path: Path) -> list[str]:
    """The cells that a runner would run."""
    return _comparable(cell.source for cell in code_cells(path) if not cell.skipped)


def _comparable(sources: Iterable[str]) -> list[str]:
    stripped = (source.strip() for source in sources)
    return [each for each in stripped if each and each.partition("\n")[0] != _INJECTED]


def _ends(ran: list[str], cells: list[str]) -> list[int]:
    """The places in `cells` after which just those of `ran` have come, in a row."""
    ends = range(len(ran), len(cells) + 1) if ran else ()
    return [end for end in ends if cells[end - len(ran) : end] == ran]
