"""The folders that describe this user's kept ranks, one for each set.

A folder has the connection file, the notebook's saved state and two lock files. The attached
notebook holds one lock, and an agent on this machine the other. A lock ends with its process, so
neither a stale file nor a reused process id can be taken for a living process.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_runtime_dir

from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.views.words import duration, listed

FORMAT = 1
_ABANDONED_SECONDS = 3600  # after which a folder that has no connection file is removed
_BUSY_SECONDS = 8.0  # for which a terminal that asks for the status may hold the lock
_HAND_OVER_SECONDS = 20.0

_held: dict[Path, int] = {}  # the lock files that this process holds, each with its descriptor


@dataclass(frozen=True)
class Connection:
    """The content of a connection file. docs/long-runs.md describes it."""

    name: str
    software: str
    machine: str
    keep_seconds: float
    headline: str
    hosts: list[str]  # none if the ranks are on `machine`
    ranks: list[dict[str, Any]]
    last_cell: str
    notebook_pid: int
    agent_pid: int | None
    folder: str
    endpoint: list[str] | None


class ClusterFolder:
    """The folder of one kept cluster, with its connection file, saved state and locks."""

    def __init__(self, path: Path) -> None:
        self.path, self.state_file = path, path / "state.pickle"
        self.agent_lock, self._lock = path / "agent.lock", path / "notebook.lock"
        self._wanted = path / "wanted"

    @classmethod
    def create(cls) -> "ClusterFolder":
        """A new folder, with this process attached."""
        try:
            _root().mkdir(0o700, parents=True, exist_ok=True)
            kept = cls(Path(tempfile.mkdtemp(prefix="kept-", dir=_root())))
        except OSError as error:
            raise ClusterError(
                f"--keep needs to write in {_root()}: {error.strerror}. Choose another folder with "
                "%env JUPYTER_RUNTIME_DIR=PATH"
            ) from None
        _acquire(kept._lock)
        return kept

    @property
    def name(self) -> str:
        return str(self._document().get("name", self.path.name))

    @property
    def connection(self) -> Connection:
        """The connection file. Raises if it is in a format that this version does not know."""
        document = self._document()
        if (version := document.get("format")) == FORMAT:
            with contextlib.suppress(KeyError):
                return Connection(**{each.name: document[each.name] for each in fields(Connection)})
        raise ClusterError(
            f"The connection file of {self.name} has format {version!r}, and this ddp_notebook "
            f"reads format {FORMAT}. Use the version that started them, or upgrade."
        )

    @property
    def is_ours(self) -> bool:
        return self._lock in _held

    @property
    def attached(self) -> bool:
        return _is_held(self._lock)

    @property
    def agent_lives(self) -> bool:
        return _is_held(self.agent_lock)

    @property
    def is_wanted(self) -> bool:
        """Whether another process asks this one to let go."""
        return self._wanted.exists()

    def summary(self) -> str:
        """One line that says which ranks these are, and who has them."""
        try:
            own = self.connection
        except ClusterError as error:
            return str(error)
        away = "" if own.machine == socket.gethostname() else f", started from {own.machine}"
        hosts = f" on {listed(own.hosts)}" if own.hosts else ""
        state = f"attached to process {own.notebook_pid}" if self.attached else "not attached"
        state += f"; {own.last_cell} when last seen" * own.last_cell.endswith(" running")
        how = f"kept{hosts} for {duration(own.keep_seconds)}{away}"
        return f"{own.name}: {own.headline}; {how}; {state}"

    def write(self, connection: Connection) -> None:
        text = json.dumps({"format": FORMAT, **asdict(connection)}, indent=1)
        self.replace(self.path / "connection.json", text.encode())

    def replace(self, path: Path, data: bytes) -> None:
        """Replace a file in one step. Only its owner can read it."""
        partial = path.with_suffix(".partial")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
        partial.replace(path)

    def take(self, *, force: bool, how: str) -> None:
        """Become the attached process. With `force` the present one is asked to let go.

        `how` is the command that would do so, for the error when it is left out.
        """
        pid, began = self.connection.notebook_pid, time.monotonic()
        try:
            while not _acquire(self._lock):
                waited = time.monotonic() - began
                if force and waited > _HAND_OVER_SECONDS:
                    raise ClusterError(
                        f"Process {pid} has {self.name}, and does not answer. Shut that kernel "
                        "down, which leaves the ranks running, and try again."
                    )
                if force:
                    self._wanted.touch()
                elif waited > (_BUSY_SECONDS if (self.path / "visit").exists() else 0.5):
                    raise ClusterError(
                        f"{self.name} is attached to another kernel, process {pid}. To go ahead "
                        f"all the same, run:\n    {how}"
                    )
                time.sleep(0.05)
        finally:
            if force or self.is_ours:
                self._wanted.unlink(missing_ok=True)

    @contextlib.contextmanager
    def visit(self, *, force: bool, how: str) -> Iterator[None]:
        """As `take`, for a few seconds. A notebook that wants to attach meanwhile waits."""
        self.take(force=force, how=how)
        try:
            (self.path / "visit").touch()
            yield
        finally:
            (self.path / "visit").unlink(missing_ok=True)
            self.release()

    def release(self) -> None:
        if self._lock in _held:
            os.close(_held.pop(self._lock))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()

    def remove_if_stale(self) -> bool:
        """Remove the folder if its ranks are known to have ended. Returns whether it names none."""
        if not self._document():
            with contextlib.suppress(OSError):
                if time.time() - self.path.stat().st_mtime > _ABANDONED_SECONDS:
                    self._remove_if_unused()
            return True
        with contextlib.suppress(ClusterError):
            own = self.connection
            if not (own.hosts or self.agent_lives) and own.machine == socket.gethostname():
                self._remove_if_unused()
                return True
        return False

    def _remove_if_unused(self) -> None:
        if not (self.attached or self.agent_lives):
            self.remove()

    def _document(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / "connection.json").read_bytes()))
        return {}


def everything() -> list[ClusterFolder]:
    """This user's kept ranks, by name."""
    found = []
    for path in _root().glob("kept-*"):
        with contextlib.suppress(OSError):
            found += [ClusterFolder(path)] * (path.stat().st_uid == os.getuid())
    return sorted((each for each in found if not each.remove_if_stale()), key=lambda k: k.name)


def others_note() -> list[str]:
    """A note that names the kept ranks which this process does not have, or no note."""
    lines = [f"  {each.summary()}" for each in everything() if not each.is_ours]
    advice = (
        "%ddp attach NAME joins them, once %ddp stop has ended any ranks of this kernel's. To end "
        "them instead: python -m ddp_notebook stop NAME"
    )
    return ["\n".join(["These kept ranks hold their devices:", *lines, advice])] * bool(lines)


def find(name: str | None) -> ClusterFolder:
    """The kept ranks with this name, or with no name the only ones."""
    known = everything()
    found = [each for each in known if name in (None, each.name)]
    if len(found) == 1 or (found and name):
        return found[0]
    if not known:
        raise ClusterError(
            "There are no kept ranks: none were started with %ddp start --keep, or they have ended."
        )
    which = "Several are kept" if name is None else f"None are kept as {name!r}"
    raise ArgumentError(
        "\n  ".join([f"{which}. Name one of these:", *map(ClusterFolder.summary, known)])
    )


def free_name(asked: str | None) -> str:
    """The name for new kept ranks. Those that this process has are about to be replaced."""
    taken = {each.name for each in everything() if not each.is_ours}
    if asked in taken:
        raise ArgumentError(
            f"Ranks are already kept as {asked}. Choose another --name, or join them with:\n"
            f"    %ddp attach {asked}"
        )
    return asked or next(f"run{n}" for n in itertools.count(1) if f"run{n}" not in taken)


def _root() -> Path:
    return Path(jupyter_runtime_dir(), "ddp_notebook").absolute()


def _acquire(path: Path) -> bool:
    """Take a lock. Unlike flock's, it does not pass to forks, which might outlive this process."""
    if path not in _held:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return False
        _held[path] = descriptor
    return True


def _is_held(path: Path) -> bool:
    if path in _held:  # closing another descriptor of that file would release it
        return True
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
