"""Keeps the bytes of tensors and arrays in a folder, once for each content."""

import ctypes
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.retries import LIMIT_VARIABLE
from ddp_notebook.views.words import size

_DEFAULT_GIB = 32.0
_HOST = torch.device("cpu")
_CHUNK_BYTES = 16 << 20
_SMALL_BYTES = 4096  # so few stay in memory


class Blob(NamedTuple):
    """Bytes that have been kept."""

    length: int
    digest: str  # the name of their file
    data: bytes | None = None  # if they are too few for a file


class Blobs:
    """The writer and reader of one cell's folder, which the ranks on a host share.

    It takes flat tensors of bytes, on any device. `check` is called between chunks, and may raise.
    """

    def __init__(self, folder: Path, check: Callable[[], None] = lambda: None) -> None:
        self._folder, self._check, self._used = folder, check, 0
        self._limit = _limit()
        self._known: dict[tuple[torch.device, int, int], tuple[Blob, torch.Tensor]] = {}

    def put(self, data: torch.Tensor) -> Blob:
        """Keep these bytes. Raises ClusterError if they pass the limit."""
        place = data.device, data.data_ptr(), len(data)
        if place not in self._known:
            self.count(len(data))
            self._known[place] = self._put(data), data  # held, so that its address is not reused
        return self._known[place][0]

    def count(self, length: int) -> None:
        self.check_room(length)
        self._used += length

    def check_room(self, length: int, at: int | None = None) -> None:
        """Raise if so many more bytes pass the limit, unless those `at` this address are kept."""
        if self._used + length > self._limit and (_HOST, at, length) not in self._known:
            raise ClusterError(
                f"The cell was not run. --retries keeps a copy of the variables, and they have "
                f"more than {size(self._limit)}. Delete those that it does not need, or raise the "
                f"limit with: %env {LIMIT_VARIABLE}=GIB"
            )

    def write(self, name: str, chunks: Iterator[memoryview], length: int) -> None:
        """Write a file that appears whole or not at all."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if 2 * length > (free := shutil.disk_usage(self._folder).free):
            raise ClusterError(
                f"The cell was not run. --retries keeps a copy of the variables in "
                f"{self._folder.parent}, which has only {size(free)} free. Free some room, or "
                "choose another folder with %env TMPDIR=PATH before %ddp start."
            )
        partial = self._folder / f"{name}.{os.getpid()}"
        with partial.open("wb") as file:
            file.writelines(chunks)
        partial.replace(self._folder / name)

    def has(self, blob: Blob) -> bool:
        path = self._folder / blob.digest
        return blob.data is not None or (path.is_file() and path.stat().st_size == blob.length)

    def fill(self, data: torch.Tensor, blob: Blob) -> None:
        """Give these bytes the kept values, unless they have them, as mapped files often do."""
        if blob.data is None:
            if self._digest(data) != blob.digest:
                self._read_into(data, blob)
        elif b"".join(self._chunks(data)) != blob.data:
            data.copy_(torch.frombuffer(bytearray(blob.data), dtype=torch.uint8))

    def read(self, blob: Blob, device: torch.device | str = "cpu") -> torch.Tensor:
        data = torch.empty(blob.length, dtype=torch.uint8, device=device)
        if blob.data is None:
            self._read_into(data, blob)
        else:
            self.fill(data, blob)
        return data

    def _put(self, data: torch.Tensor) -> Blob:
        if len(data) <= _SMALL_BYTES:
            return Blob(len(data), "", b"".join(self._chunks(data)))
        blob = Blob(len(data), self._digest(data))
        if not self.has(blob):
            self.write(blob.digest, self._chunks(data), blob.length)
        return blob

    def _read_into(self, data: torch.Tensor, blob: Blob) -> None:
        digest = hashlib.sha256()
        with (self._folder / blob.digest).open("rb") as file:
            for chunk in data.split(_CHUNK_BYTES):
                file.readinto(buffer := bytearray(len(chunk)))
                digest.update(buffer)
                chunk.copy_(torch.frombuffer(buffer, dtype=torch.uint8))
        if digest.hexdigest() != blob.digest:
            raise ClusterError(f"{self._folder / blob.digest} has been damaged.")

    def _digest(self, data: torch.Tensor) -> str:
        digest = hashlib.sha256()
        for chunk in self._chunks(data):
            digest.update(chunk)
        return digest.hexdigest()

    def _chunks(self, data: torch.Tensor) -> Iterator[memoryview]:
        for chunk in data.split(_CHUNK_BYTES) if len(data) else ():
            self._check()
            on_host = chunk.cpu()
            memory = (ctypes.c_ubyte * len(chunk)).from_address(on_host.data_ptr())
            memory.owner = on_host  # type: ignore[attr-defined]
            yield memoryview(memory)


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GIB
    try:
        return float(text) * 2**30
    except ValueError:
        raise ClusterError(f"{LIMIT_VARIABLE} is {text!r}. Give a number of GiB.") from None
