"""Where the first rank to reach an operation says what it issues, for the later ones to compare.

The claims are in a file if all ranks are on one host, and otherwise in the store. A claim that is
missing or was overwritten costs only a check, so no rank waits for another to make one.
"""

import contextlib
import fcntl
import marshal
import mmap
import os
import select
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.records.snapshots import Comm, Operation

BACKWARD, HOOKED = "backward", "hooked"
_TURN = 1024  # a sequence uses its slots in turn, so a rank that is this far behind is not checked
_SLOTS, _SLOT_BYTES = 4096, 512
_LOCK_SECONDS = 2.0
_WITHDRAWN = b"-"
Shapes = Sequence[tuple[str, Sequence[int]]]  # each tensor's dtype and sizes
Change = Callable[[bytes], bytes]


class Claim(NamedTuple):
    """What some ranks issue as the `number`th operation of a sequence.

    One of kind `BACKWARD` is made before it is known that DDP will issue anything, and is withdrawn
    if it has not. Its `shapes` tell apart the models that may.
    """

    sequence: str
    number: int
    ranks: list[int]
    kind: str
    shapes: Shapes
    by_user: bool = False
    during: str = ""  # `BACKWARD`, or `HOOKED` for a backward that runs a communication hook


class Table(Protocol):
    """Slots that all ranks share."""

    is_local: bool

    def update(self, slot: int, change: Change) -> bytes:
        """Change a slot atomically. Returns its new value, which is empty if it cannot be read."""

    def close(self) -> None: ...


class FileTable:
    """Slots in a file that the ranks map into memory."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self._file, size = open(path, "a+b", buffering=0), _SLOTS * _SLOT_BYTES  # noqa: SIM115
        try:
            self._file.truncate(size)
            if sys.platform == "linux":  # or a write to a full disk would end the process
                os.posix_fallocate(self._file.fileno(), 0, size)
            self._memory = mmap.mmap(self._file.fileno(), size)
        except OSError:
            self._file.close()
            raise

    def update(self, slot: int, change: Change) -> bytes:
        start, memory, file = slot * _SLOT_BYTES, self._memory, self._file.fileno()
        try:
            if not _locked(file, start):
                return b""
            old = memory[start + 2 : start + 2 + int.from_bytes(memory[start : start + 2])]
            if (new := change(old)) != old and len(new) + 2 <= _SLOT_BYTES:
                memory[start : start + 2 + len(new)] = len(new).to_bytes(2) + new
            return new
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_UN, 1, start)

    def close(self) -> None:
        self._memory.close()
        self._file.close()


def _locked(file: int, start: int) -> bool:
    """Lock one byte, unless its holder seems to be stopped or the file system has no locks."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start)  # which no fork inherits
        except (BlockingIOError, PermissionError):
            time.sleep(0.00005)
        except OSError:
            break
        else:
            return True
    return False


class StoreTable:
    """Slots in a store, through a client that no other code uses. An update takes one request.

    `connections` has a copy of the client's socket.
    """

    is_local = False

    def __init__(
        self, store: dist.Store, connections: list[socket.socket], tracker: OperationTracker
    ) -> None:
        self._store, self._connections, self._tracker = store, connections, tracker
        self._values: dict[int, Any] = {}  # as the store last had them
        self._request = Operation("store", Comm("store", ()), 0)  # it needs no peer
        self._hang_ups = select.poll()
        for each in connections:
            self._hang_ups.register(each, select.POLLIN)

    def update(self, slot: int, change: Change) -> bytes:
        # Once rank 0 has died, a request would print a page of C++ frames.
        if self._hang_ups.poll(0):
            return b""
        old = self._values.get(slot, b"")
        new: Any = change(old)
        with contextlib.suppress(dist.DistError), self._tracker.waiting_for(self._request):
            while True:
                old = self._values[slot] = self._store.compare_set(f"claims/{slot}", old, new)
                if old == new or old == (new := change(old)):
                    return old
        return b""

    def close(self) -> None:
        for each in self._connections:
            each.close()


class Claims:
    """This rank's access to the claims that were made since the default group was formed."""

    def __init__(self, table: Table | None) -> None:
        self._table, self._lock = table, threading.Lock()

    def make(self, own: Claim) -> Claim | None:
        """Make a claim, unless a peer has made one first. Returns that one.

        A backward that shares a model with a peer's backward is the same claim.
        """
        value, first = _encoded(own), None

        def change(old: bytes) -> bytes:
            nonlocal first
            found, first = _decoded(old), None
            if found is None or found.sequence != own.sequence or found.number < own.number:
                return value
            if found.number > own.number:
                return old
            if found.ranks == own.ranks:
                return value
            if not (found.kind == own.kind == BACKWARD and _share_a_model(found, own)):
                first = found
            # So that it outlasts the first rank's withdrawal. That is not worth a second request.
            elif self._table and self._table.is_local and own.ranks[0] not in found.ranks:
                return _encoded(found._replace(ranks=found.ranks + own.ranks))
            return old

        return first if self._update(own, change) else None

    def withdraw(self, own: Claim) -> None:
        """Take back the claim of an operation that was not issued. The next one gets its number."""

        def change(old: bytes) -> bytes:
            found = _decoded(old)
            if found is None or found[:2] != own[:2]:
                return old
            others = [rank for rank in found.ranks if rank not in own.ranks]
            return _encoded(found._replace(ranks=others)) if others else _WITHDRAWN

        self._update(own, change)

    def find(self, sequence: str, number: int) -> Claim | None:
        """The claim that some rank has made for this operation, if any."""
        found = _decoded(self._update(Claim(sequence, number, [], "", ()), lambda old: old))
        return found if found and found[:2] == (sequence, number) else None

    def close(self) -> None:
        with self._lock:
            table, self._table = self._table, None
        if table:
            table.close()

    def _update(self, claim: Claim, change: Change) -> bytes:
        slot = (zlib.crc32(claim.sequence.encode()) + claim.number % _TURN) % _SLOTS
        with self._lock:
            return self._table.update(slot, change) if self._table else b""


def _encoded(claim: Claim) -> bytes:
    return marshal.dumps(tuple[Any, ...](claim), 4)  # quicker than JSON


def _decoded(value: bytes) -> Claim | None:
    return Claim(*marshal.loads(value)) if value and value != _WITHDRAWN else None


def _share_a_model(first: Claim, second: Claim) -> bool:
    return not {name for name, _ in first.shapes}.isdisjoint(name for name, _ in second.shapes)
