"""A rank's connection to its nanny. All output goes through it, and so stays in order."""

import faulthandler
import io
import os
import socket
import sys
import threading
from collections.abc import Iterable
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from ddp_notebook import channel
from ddp_notebook.records import messages
from ddp_notebook.records.messages import STDERR_BEGIN, STDERR_END

_ATOMIC_BYTES = 4000  # a pipe keeps a write of this size in one piece


class _MarkedStderr(io.FileIO):
    def write(self, data: Any) -> int:
        data = bytes(data)
        for start in range(0, len(data), _ATOMIC_BYTES):
            chunk = data[start : start + _ATOMIC_BYTES]
            os.write(2, STDERR_BEGIN.encode() + chunk + STDERR_END.encode())
        return len(data)


class NannyLink:
    """A rank's connection to its nanny: a pipe for stdout and stderr, and a socket for the rest."""

    def __init__(self) -> None:
        self._link: Connection | None = None
        self._lock = threading.RLock()

    def open(self) -> None:
        """Take over the inherited descriptors, and replace `sys.stdout` and `sys.stderr`."""
        descriptor = int(os.environ.pop(messages.NANNY_FD))
        os.set_inheritable(descriptor, False)
        self._link = Connection(descriptor)
        os.register_at_fork(after_in_child=self._close)
        crash = int(os.environ.pop(messages.CRASH_FD))
        os.set_inheritable(crash, False)
        faulthandler.enable(crash, all_threads=False)
        os.register_at_fork(after_in_child=faulthandler.disable)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            for raw in (io.FileIO(1, "w", closefd=False), _MarkedStderr(2, "w", closefd=False))
        )

    def send(self, message: object) -> None:
        """Send a message, and wait until the nanny has put it behind the text so far."""
        if self._link is None:  # a forked worker can only print
            if isinstance(message, messages.Display):
                print(message.data.get("text/plain", ""))
            return
        self.exchange(self._link, channel.dumps(message))

    def hold_sockets(self, connections: Iterable[socket.socket]) -> None:
        """Have the nanny keep these open if we die, instead of those it had."""
        if self._link is not None:
            self.exchange(self._link, messages.DROP_SOCKETS)
            for connection in connections:
                self.exchange(self._link, messages.HOLD_SOCKET, connection)

    def exchange(self, link: Connection, payload: bytes, held: socket.socket | None = None) -> None:
        with self._lock:
            link.send_bytes(payload)
            if held:
                send_handle(link, held.fileno(), 0)
            link.recv_bytes()

    def _close(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None


nanny = NannyLink()
