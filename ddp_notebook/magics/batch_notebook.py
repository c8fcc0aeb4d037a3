"""Finds the notebook that papermill, nbconvert or nbclient is running, and how far it has come."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from ddp_notebook._compat import psutil_process

_INJECTED = "# Parameters"  # how the cell that papermill adds begins
_MOST_FILES = 100  # of a folder, the newest


class BatchNotebook:
    """The files that may be the running notebook. A file counts if it has the cells that have run.

    Such a runner does not name the file to its kernel. So it is looked for on the runner's command
    line, and failing that in the kernel's `folder` and the runner's.
    """

    def __init__(self, folder: Path, history: Sequence[str]) -> None:
        named, folders, ran = list[Path](), [folder], _comparable(history)
        with contextlib.suppress(psutil.Error, OSError):
            if runner := psutil_process.process().parent():
                folders.append(Path(runner.cwd()))
                words = [word for word in runner.cmdline() if word.endswith(".ipynb")]
                named = [each / word for word in words for each in folders]
        self._notebooks = _having(ran, named) or _having(ran, _newest_in(folders))

    def has_ended(self, history: Sequence[str]) -> bool | None:
        """Whether the last of these cells was its last. None if no file tells, or they disagree."""
        ran = _comparable(history)
        answers = {end == len(cells) for cells in self._notebooks for end in _ends(ran, cells)}
        return answers.pop() if len(answers) == 1 else None


def _having(ran: list[str], paths: Iterable[Path]) -> list[list[str]]:
    return [cells for cells in map(_cells, set(paths)) if _ends(ran, cells)]


def _newest_in(folders: list[Path]) -> list[Path]:
    found = []
    for folder in set(folders):
        with contextlib.suppress(OSError):
            paths = filter(Path.is_file, folder.glob("*.ipynb"))
            found += sorted(paths, key=lambda path: path.stat().st_mtime)[-_MOST_FILES:]
    return found


def _cells(path: Path) -> list[str]:
    """The cells that a runner would run. There are none if the file is no notebook."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if path.is_file():
            return _comparable(
                "".join(cell["source"])
                for cell in json.loads(path.read_bytes())["cells"]
                if cell["cell_type"] == "code"
                if "skip-execution" not in cell.get("metadata", {}).get("tags", ())
            )
    return []


def _comparable(sources: Iterable[str]) -> list[str]:
    stripped = (source.strip() for source in sources)
    return [each for each in stripped if each and each.partition("\n")[0] != _INJECTED]


def _ends(ran: list[str], cells: list[str]) -> list[int]:
    """The places in `cells` after which just those of `ran` have come, in a row."""
    ends = range(len(ran), len(cells) + 1) if ran else ()
    return [end for end in ends if cells[end - len(ran) : end] == ran]
