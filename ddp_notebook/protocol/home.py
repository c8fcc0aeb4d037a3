"""A coordinator's private folder, and how to start or reach the coordinator that it belongs to.

A lock there ends with its process, so neither a stale file nor a reused process id can be taken
for a living process.
"""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ddp_notebook import own_copy
from ddp_notebook.records.errors import ClusterError

_BOOT = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.load(open(sys.argv[1]))['path']; "
    "from ddp_notebook.coordinator.main import main; main(*sys.argv[1:])"
)
_LONGEST_SOCKET_PATH = 100


class Home:
    """The folder of one coordinator."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.boot = self.path / "boot.json"  # how to start the coordinator
        self.roster = self.path / "roster.json"  # exists for as long as there are ranks
        self.job = self.path / "job.json"
        self.journal = self.path / "journal.json"
        self.report = self.path / "report.json"
        self.lock, self.agent_lock = self.path / "coordinator.lock", self.path / "agent.lock"
        self._log = self.path / "coordinator.out"
        self.process: subprocess.Popen[bytes] | None = None  # the last that was started here

    @classmethod
    def make(cls, prefix: str) -> "Home":
        """A new folder that outlasts a reboot, for kept ranks."""
        try:
            root().mkdir(0o700, parents=True, exist_ok=True)
            return cls(tempfile.mkdtemp(prefix=prefix, dir=root()))
        except OSError as error:
            raise ClusterError(
                f"--keep needs to write in {root()}: {error.strerror}. Choose another folder with "
                "%env JUPYTER_RUNTIME_DIR=PATH"
            ) from None

    def prepare(self, *, kept: bool) -> None:
        """Have the coordinator use this process's Python. A kept one gets its own package."""
        try:
            first = [own_copy.make(self.path)] if kept else []
            path = list(dict.fromkeys([*first, *map(os.fspath, sys.path), own_copy.ROOT]))
            self.write(
                self.boot, json.dumps({"python": sys.executable, "path": path, "kept": kept})
            )
        except OSError as error:
            self.remove()
            raise ClusterError(f"The ranks need a little room in {self.path}: {error}") from None

    def start(self) -> socket.socket:
        """Start a coordinator, and return a connection to it. One that finds another exits."""
        boot, (ours, theirs) = json.loads(self.boot.read_bytes()), socket.socketpair()
        argv = [boot["python"], "-P", "-c", _BOOT, str(self.boot), str(theirs.fileno())]
        with theirs, open(self._log, "ab", opener=_private) as log:
            # In a session of its own, the notebook's Interrupt does not reach it.
            self.process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return ours

    def connect(self) -> socket.socket | None:
        """A connection to the coordinator, if it is kept and alive."""
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError, ConnectionError), self._socket() as path:
            connection.connect(path)
            return connection
        connection.close()
        return None

    def reach(self) -> socket.socket | None:
        """As `connect`, but a coordinator that was killed is started again. None: no ranks live."""
        return self.connect() or (self.start() if self.roster.exists() else None)

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        with self._socket() as path:
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
            os.chmod(path, 0o600)
        listener.listen()
        return listener

    def write(self, path: Path, text: str) -> None:
        """Replace a file in one step. Only its owner can read it."""
        partial = path.with_suffix(".partial")
        with open(partial, "w", encoding="utf-8", opener=_private) as file:
            file.write(text)
        partial.replace(path)

    def last_words(self) -> str:
        """The end of what the coordinator's process has printed."""
        with contextlib.suppress(OSError):
            return self._log.read_text(errors="replace")[-3000:].strip()
        return ""

    def keep_only(self, *names: str) -> None:
        """Remove all but these files, once the ranks have ended."""
        self.roster.unlink(missing_ok=True)
        for path in self.path.glob("*"):
            if path.name not in names:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextlib.contextmanager
    def _socket(self) -> Iterator[str]:
        """The socket's path. On Linux one that is too long is reached through a descriptor."""
        if len(os.fsencode(path := self.path / "socket")) <= _LONGEST_SOCKET_PATH:
            yield str(path)
            return
        folder = os.open(self.path, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/socket"
        finally:
            os.close(folder)


def root() -> Path:
    """The folder that holds this user's kept clusters."""
    from jupyter_core.paths import jupyter_runtime_dir

    return Path(jupyter_runtime_dir(), "ddp_notebook").absolute()


def acquire(lock: Path) -> int | None:
    """Take a lock, and return its descriptor. Unlike flock's, it does not pass to forks."""
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def is_held(lock: Path) -> bool:
    """Whether another process holds a lock. Asking would release this process's own."""
    try:
        with lock.open("r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
