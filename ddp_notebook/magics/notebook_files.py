"""Finds the files that may be this kernel's notebook, and reads their code cells.

No name is proof: a notebook may have been renamed since its kernel started, and another may have
its old name. So whoever uses these files first compares their cells with those that have run.
"""

import contextlib
import http.client
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook._compat import psutil_process

_MOST_FILES = 100  # of a folder, the newest
_SERVER_SECONDS = 3


class CodeCell(NamedTuple):
    """A code cell as a file has it."""

    cell_id: str | None
    source: str
    skipped: bool  # by papermill, nbconvert and nbclient


def code_cells(path: Path) -> list[CodeCell]:
    """A file's code cells. There are none if it is no notebook."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if path.is_file():
            cells = json.loads(path.read_bytes())["cells"]
            return [_code_cell(cell) for cell in cells if cell["cell_type"] == "code"]
    return []


def _code_cell(cell: dict[str, Any]) -> CodeCell:
    metadata = cell.get("metadata", {})
    cell_id = str(metadata.get("id") or cell.get("id") or "")  # Colab's is first
    skipped = "skip-execution" in metadata.get("tags", ())
    return CodeCell(cell_id or None, "".join(cell["source"]).strip(), skipped)


def newest_in(folders: Iterable[Path]) -> list[Path]:
    found = []
    for folder in set(folders):
        with contextlib.suppress(OSError):
            paths = filter(Path.is_file, folder.glob("*.ipynb"))
            found += sorted(paths, key=lambda path: path.stat().st_mtime)[-_MOST_FILES:]
    return found


def of_runner(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files on the command line of a runner such as papermill, and the folders to search.

    `folder` is the kernel's.
    """
    named, folders = list[Path](), [folder]
    with contextlib.suppress(psutil.Error, OSError):
        if runner := psutil_process.process().parent():
            folders.append(Path(runner.cwd()))
            words = [word for word in runner.cmdline() if word.endswith(".ipynb")]
            named = [each / word for word in words for each in folders]
    return named, folders


def named_now(shell: InteractiveShell) -> list[Path]:
    """The files that VS Code, or the server that started this kernel, says are open on it."""
    name = shell.user_ns.get("__vsc_ipynb_file__")
    paths = [Path(name)] if isinstance(name, str) else _asked_of_server()
    return [path for path in paths if path.suffix == ".ipynb" and os.path.isfile(path)]


def named_at_start(shell: InteractiveShell) -> Path | None:
    """The name that the notebook had when Jupyter's server started this kernel."""
    if (path := Path(os.environ.get("JPY_SESSION_NAME", ""))).suffix != ".ipynb":
        return None
    # An older server gives the path from its own root. The kernel began in the notebook's folder.
    return path if path.is_absolute() else Path(shell.starting_dir, path.name)


def _asked_of_server() -> list[Path]:
    """Only a server that is an ancestor of this process is asked, as its own file describes it."""
    from ipykernel.connect import get_connection_file

    failures = (OSError, ValueError, LookupError, TypeError, RuntimeError, psutil.Error)
    with contextlib.suppress(*failures, http.client.HTTPException):
        connection = Path(get_connection_file())
        for ancestor in psutil_process.process().parents():
            for file in connection.parent.glob(f"??server-{ancestor.pid}.json"):
                server = json.loads(file.read_bytes())
                root = server.get("root_dir") or server["notebook_dir"]
                return [
                    Path(root, session["path"])
                    for session in _sessions(server["url"], server["token"])
                    if f"kernel-{(session['kernel'] or {}).get('id')}" == connection.stem
                ]
    return []


def _sessions(url: str, token: str) -> Any:
    """With `http.client`, no proxy or redirection takes the token elsewhere."""
    parts = urlsplit(url)
    kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
    with contextlib.closing(kinds[parts.scheme](parts.netloc, timeout=_SERVER_SECONDS)) as link:
        headers = {"Authorization": f"token {token}"} if token else {}
        link.request("GET", f"{parts.path.rstrip('/')}/api/sessions", headers=headers)
        response = link.getresponse()
        return json.load(response) if response.status == http.HTTPStatus.OK else []
