"""Numbered messages in both directions, over a socket that may break and be replaced."""

import contextlib
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

from ddp_notebook.protocol import codec

# A message's number, that of the last one received, and how many parts follow. 0 is a receipt.
_HEADER = struct.Struct("!QQI")
_RECEIPT_BYTES = 256 << 10  # are received at most before a receipt is sent
_BEHIND_BYTES = 4 << 20
_JOINED_BYTES = 64 << 10  # a smaller message is sent in one piece


class Link:
    """One end of a connection between a kernel and its coordinator.

    A message is kept until the other end has it, so none is lost or repeated when the socket is
    replaced. Sending never blocks, so a frozen peer holds up nobody.
    """

    def __init__(self, heartbeat: float | None = None) -> None:
        """With `heartbeat`, something is sent at least once in so many seconds."""
        self.received = 0  # the number of the last message
        self._heartbeat, self._sent = heartbeat, 0
        self._kept: deque[tuple[int, int, list[memoryview]]] = deque()  # number, bytes and pieces
        self._kept_bytes = self._unconfirmed_bytes = 0
        self._socket: socket.socket | None = None
        self._unwritten: deque[memoryview] = deque()
        self._changed = threading.Condition()

    @property
    def connected(self) -> bool:
        return self._socket is not None

    @property
    def is_behind(self) -> bool:
        """Whether the other end is absent or slow, so that what can wait should."""
        return self._socket is None or self._kept_bytes > _BEHIND_BYTES

    def send(self, message: object) -> None:
        parts = [memoryview(part).cast("B") for part in codec.encode(message)]
        lengths = struct.pack(f"!{len(parts)}Q", *map(len, parts))
        size = sum(map(len, parts))
        with self._changed:
            self._sent += 1
            pieces = [memoryview(self._header(self._sent, len(parts)) + lengths), *parts]
            pieces = [memoryview(b"".join(pieces))] if size < _JOINED_BYTES else pieces
            self._kept.append((self._sent, size, pieces))
            self._kept_bytes += size
            self._write(pieces)

    def plug(self, connection: socket.socket, their_last: int) -> None:
        """Use this socket from now on. `their_last` is the other end's `received`."""
        with self._changed:
            self.unplug()
            self._forget(their_last)
            self._socket = connection
            self._unwritten = deque(piece for *_, pieces in self._kept for piece in pieces)
            work = connection, self._unwritten
        threading.Thread(
            target=self._drain, args=work, name="ddp_notebook-out", daemon=True
        ).start()

    def unplug(self) -> None:
        """End the present connection, and with it `messages`."""
        with self._changed:
            connection, self._socket = self._socket, None
            self._changed.notify_all()
        if connection:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def flush(self, seconds: float) -> None:
        """Wait until all that was sent has been written to the socket."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._socket and self._unwritten), seconds)

    def messages(self, connection: socket.socket, file: BinaryIO) -> Iterator[Any]:
        """Read the plugged socket's file until it ends. A bad message comes as its error."""
        with contextlib.suppress(OSError, EOFError):
            while True:
                number, theirs, count = _HEADER.unpack(_read(file, _HEADER.size))
                lengths = struct.unpack(f"!{count}Q", _read(file, 8 * count))
                parts = [_read(file, length) for length in lengths]
                with self._changed:
                    if self._socket is not connection:
                        return
                    self._forget(theirs)
                    self.received = max(self.received, number)
                    self._unconfirmed_bytes += sum(lengths)
                    if self._unconfirmed_bytes > _RECEIPT_BYTES:
                        self._send_receipt()
                if number:
                    yield _decoded(parts)
                del parts
        with self._changed:
            if self._socket is connection:
                self.unplug()

    def _header(self, number: int, parts: int) -> bytes:
        self._unconfirmed_bytes = 0
        return _HEADER.pack(number, self.received, parts)

    def _send_receipt(self) -> None:
        self._write([memoryview(self._header(0, 0))])

    def _forget(self, last: int) -> None:
        while self._kept and self._kept[0][0] <= last:
            self._kept_bytes -= self._kept.popleft()[1]

    def _write(self, pieces: list[memoryview]) -> None:
        """Write what the socket takes at once, and leave the rest to the writing thread."""
        if self._socket is None:
            return
        if len(pieces) == 1 and not self._unwritten:
            with contextlib.suppress(OSError):
                pieces = [pieces[0][self._socket.send(pieces[0], socket.MSG_DONTWAIT) :]]
        if pieces[0]:
            self._unwritten += pieces
            self._changed.notify_all()

    def _drain(self, connection: socket.socket, unwritten: deque[memoryview]) -> None:
        def has_work() -> bool:
            return bool(unwritten) or self._socket is not connection

        with contextlib.suppress(OSError):  # the reader notices that too
            while True:
                with self._changed:
                    if not self._changed.wait_for(has_work, self._heartbeat):
                        self._send_receipt()
                        continue
                    if self._socket is not connection:
                        return
                connection.sendall(unwritten[0])
                with self._changed:
                    unwritten.popleft()
                    self._changed.notify_all()


def _read(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data


def _decoded(parts: list[bytes]) -> Any:
    try:
        return codec.decode(parts)
    except (ValueError, TypeError, ImportError) as error:
        return error
