"""Keeps a rank's Gloo connections open after its death, until its peers can safely close them.

If a connection breaks in the middle of a message, Gloo never wakes the thread that waits for it,
and the surviving rank hangs for good. So the nanny holds a copy of each socket. After a death it
completes half-sent messages with filler, and discards what arrives. The peers can then abort.
"""

import contextlib
import select
import socket
import time
from collections.abc import Collection
from typing import Any

# As floats these bytes are NaN. As a message header they are an opcode that Gloo skips.
_FILLER = b"\xff" * (1 << 18)
_PERIOD_SECONDS = 0.1
_QUIET_PERIODS = 3  # in a row, since a busy machine may not run us or the peer for a whole one
_FILLER_READING_PERIODS = 20  # enough for a peer to read the filler in both sockets' buffers
_SOCKET_BYTES = 1 << 14  # a send that stops half way has written at least this much
_LONGEST_SECONDS = 10.0
# A peer reads a payload in large pieces, and filler that is not one a header at a time.
_PAYLOAD_BYTES_PER_SECOND = 200e6


class HeldSockets:
    """A nanny's copies of its rank's Gloo sockets."""

    def __init__(self) -> None:
        self._connections: list[socket.socket] = []

    def add(self, descriptor: int) -> None:
        self._connections.append(socket.socket(fileno=descriptor))

    def clear(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def ends(self) -> list[tuple[Any, Any]]:
        """Each connection's own address and its peer's."""
        return list(filter(None, map(_ends, self._connections)))

    def finish_messages(self, of_the_dead: Collection[tuple[Any, Any]]) -> None:
        """Send filler and discard input until no transfer with the dead rank is under way.

        `of_the_dead` are the `ends` of all dead ranks. Two of those would send each other filler
        until the time is up, so the connections between them are left alone.
        """
        live = [c for c in self._connections if (own := _ends(c)) and own[::-1] not in of_the_dead]
        # Gloo writes only once it has nothing left to read, so filler holds up a peer's sends.
        deadline = time.monotonic() + _LONGEST_SECONDS
        _exchange(live, b"", 1, deadline)
        if _exchange(live, _FILLER, _QUIET_PERIODS, deadline) > _SOCKET_BYTES:
            _exchange(live, b"", _FILLER_READING_PERIODS, deadline)


def _exchange(live: list[socket.socket], filler: bytes, periods: int, deadline: float) -> int:
    """Send and discard until no payload has moved for so many periods. Returns the bytes read."""
    total = quiet = 0
    while live and quiet < periods and time.monotonic() < deadline:
        received, sent, until = 0, 0, time.monotonic() + _PERIOD_SECONDS
        while live and (left := until - time.monotonic()) > 0:
            poller = select.poll()
            for connection in live:
                poller.register(connection, select.POLLIN | (select.POLLOUT if filler else 0))
            poller.poll(left * 1000)
            for connection in list(live):
                try:
                    with contextlib.suppress(BlockingIOError):
                        received += len(connection.recv(1 << 20, socket.MSG_DONTWAIT))
                    with contextlib.suppress(BlockingIOError):
                        sent += connection.send(filler, socket.MSG_DONTWAIT)
                except OSError:
                    live.remove(connection)
        moving = received or sent >= _PAYLOAD_BYTES_PER_SECOND * _PERIOD_SECONDS * len(live)
        total, quiet = total + received, 0 if moving else quiet + 1
    return total


def _ends(connection: socket.socket) -> tuple[Any, Any] | None:
    with contextlib.suppress(OSError):
        return connection.getsockname(), connection.getpeername()
    return None
