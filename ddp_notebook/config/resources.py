"""Checks and reserves what the ranks need on this machine: memory, descriptors, disk and ports."""

import contextlib
import os
import resource
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from ddp_notebook import limits
from ddp_notebook._compat.psutil_process import process
from ddp_notebook.config.container import RANK_BYTES
from ddp_notebook.records.errors import ArgumentError, ClusterError

# With too few, ZeroMQ aborts the process that it is in. The ranks inherit the notebook's limit.
_DESCRIPTORS, _DESCRIPTORS_PER_RANK = 96, 12
_SCRATCH_BYTES = 1 << 20  # for connection files and the first logs
_CONTROLLER_PORTS = 16


def refuse_too_few_descriptors(n: int) -> None:
    """Refuse to start `n` ranks if this process could not open their connections."""
    limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _DESCRIPTORS + n * _DESCRIPTORS_PER_RANK
    try:
        spare = limit - process().num_fds()
    except OSError:  # counting them takes one too
        spare = 0
    if limit != resource.RLIM_INFINITY and spare < needed:
        wanted = limit + max(needed, 1024)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        advice = (
            "Close some files, or raise the limit with:\n    import resource; "
            f"resource.setrlimit(resource.RLIMIT_NOFILE, ({wanted}, {hard}))"
            if wanted - limit + spare >= needed
            else "Close some files, or start Jupyter with a higher `ulimit -n`."
        )
        raise ClusterError(
            f"The ranks need about {needed} file descriptors, and the notebook has {spare} left of "
            f"its {limit}. {advice}"
        )


def scratch_folder() -> Path:
    """Make a private temporary folder, and check that its disk has room."""
    parent, folder = os.environ.get("TMPDIR") or None, None
    try:
        folder = Path(tempfile.mkdtemp(prefix="ddp_notebook-", dir=parent))
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_SCRATCH_BYTES))
    except OSError as error:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        where = parent or (folder and folder.parent) or "the temporary folder"
        raise ClusterError(
            f"The ranks need a little room in {where}: {error.strerror}. Free some, or choose "
            "another folder with %env TMPDIR=PATH"
        ) from None
    return folder.absolute()


def restore_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(0, "it is now another user's")
    except OSError as error:
        raise ClusterError(f"A new rank needs the folder {folder}: {error.strerror}.") from None


def refuse_too_many(n: int, freed: int = 0) -> None:
    """Refuse `n` ranks if they would not fit in the available memory plus `freed` bytes."""
    free = limits.free_memory() + freed
    if n > 1 and n * RANK_BYTES > free:
        raise ArgumentError(
            f"-n {n}: that many ranks need about {n * RANK_BYTES / 2**30:,.1f} GiB of memory "
            f"before any model, and {free / 2**30:,.1f} GiB is free. "
            f"Use at most -n {max(1, free // RANK_BYTES)}."
        )


class PortReservation(contextlib.ExitStack):
    """Free ports, kept bound so that no other process gets one before the controller does.

    ipyparallel picks free ports well before it binds them, which races with a second notebook.
    Linux lets it bind beside our idle sockets; elsewhere we must close them first.
    """

    def __init__(self, ip: str) -> None:
        super().__init__()
        self.ports: list[int] = []
        for _ in range(_CONTROLLER_PORTS):
            held = self.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind((ip, 0))
            self.ports.append(held.getsockname()[1])
        if sys.platform != "linux":
            self.close()
