"""Finds Gloo's sockets and shuts them down, which is the only way to unblock a rank on Gloo.

`abort()` does nothing there, but a wait raises as soon as its socket is shut down.
"""

import contextlib
import ctypes
import os
import socket
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ddp_notebook._compat import c10d, patches
from ddp_notebook.engine.runtime.nanny_link import nanny

T = TypeVar("T")
_PR_SET_TIMERSLACK = 29
_SLACK_NS = 100_000_000


def _open_sockets() -> dict[int, int]:
    """The inode of each open socket, by descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found[descriptor] = status.st_ino
    return found


def _connections(sockets: dict[int, int]) -> Iterator[tuple[int, socket.socket]]:
    """Copies of the TCP connections among these. Numbers get reused, so compare the inodes."""
    for descriptor, inode in sockets.items():
        with contextlib.suppress(OSError):
            copy = os.dup(descriptor)
            if os.fstat(copy).st_ino != inode:
                os.close(copy)
                continue
            with socket.socket(fileno=copy) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    connection.getpeername()  # raises for a listener
                    yield descriptor, connection


@contextlib.contextmanager
def relaxed_timers() -> Iterator[None]:
    """Let the timers of threads that start in the block run late.

    Gloo's event loop wakes every 10 ms for nothing, which is most of an idle rank's use of the CPU.
    Data wakes it at once either way.
    """
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_TIMERSLACK, _SLACK_NS, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, 0, 0, 0, 0)  # the default


class GlooSockets:
    """A record of the sockets that appeared while groups were being made."""

    def __init__(self) -> None:
        self._sockets: dict[int, int] = {}
        self.store_port = 0
        patches.new_group.wrap(self._noting)
        patches.split_group.wrap(self._noting)

    def shut_down(self, *, store: bool) -> None:
        """Shut the connections down, and with `store` also those that groups are made through.

        Gloo does not wake a transfer that is under way, so do it only when no data is moving.
        """
        chosen = dict(self._sockets)
        if store:
            everything = _open_sockets()
            for descriptor, connection in _connections(everything):
                if self._is_store(connection):
                    chosen[descriptor] = everything[descriptor]
        for _, connection in _connections(chosen):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def new_store_client(self, connect: Callable[[], T]) -> tuple[T, list[socket.socket]]:
        """What `connect` returns, and a copy of the connection that it has made to the store."""
        before, client, copies = set(_open_sockets().values()), connect(), []
        new = {fd: inode for fd, inode in _open_sockets().items() if inode not in before}
        for _, connection in _connections(new):
            with contextlib.suppress(OSError):
                if connection.getpeername()[1] == self.store_port:
                    copies.append(connection.dup())
        return client, copies

    def _is_store(self, connection: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            return self.store_port in (connection.getpeername()[1], connection.getsockname()[1])
        return False

    def _noting(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        before = set(_open_sockets().values())
        with c10d.without_gloos_greeting():
            made = original(*args, **kwargs)
        now = _open_sockets()
        new = {descriptor: inode for descriptor, inode in now.items() if inode not in before}
        sockets = {fd: inode for fd, inode in self._sockets.items() if now.get(fd) == inode}
        for descriptor, connection in _connections(new):
            # Gloo gives its sockets a receive timeout, which tells them from another thread's.
            timed = any(connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))
            if timed and not self._is_store(connection):
                sockets[descriptor] = new[descriptor]
        self._sockets = sockets
        nanny.hold_sockets(connection for _, connection in _connections(sockets))
        return made
