"""Reads a checkpoint's tensors in pieces, and checks each against its checksum."""

import contextlib
import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ddp_notebook._compat import dcp_files, torch_nn
from ddp_notebook._compat.dcp_files import Chunk, Shape
from ddp_notebook.training.checkpoints import archives, folders, plan, safe_pickle


class Reader(contextlib.ExitStack):
    """The open files of one save, in either format. Damage raises ValueError, with the file."""

    def __init__(self, folder: Path, manifest: folders.Manifest) -> None:
        super().__init__()
        folders.require_files(folder, manifest)
        self._data, self._manifest = folder / manifest["folder"], manifest
        self._files: dict[str, io.BufferedReader] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        pickled = (self._data / folders.INDEX).read_bytes()
        if manifest["format"] > 1 and zlib.crc32(pickled) != manifest["index_crc32"]:
            raise self._damaged(folders.INDEX, "its checksum has changed")
        try:
            self.index = dcp_files.parsed_index(pickled)
        except Exception as error:
            raise self._damaged(folders.INDEX, f"{error!s:.200}") from None

    def read_bytes(self, key: str) -> bytes:
        tensor = torch.empty(self._stored(key).shape, dtype=torch.uint8, device="cpu")
        self.fill(key, tensor)
        return bytes(archives.memory_of(tensor))

    def fill(self, key: str, target: torch.Tensor, *, check_only: bool = False) -> None:
        """Copy a stored tensor into `target`. A DTensor takes this rank's part of it."""
        stored, local = self._stored(key), torch_nn.local_part(target.detach())
        if stored.shape != target.shape:
            raise self._damaged(folders.INDEX, f"it has the shape {list(stored.shape)} for {key}")
        sharded = torch_nn.is_dtensor(target)
        block = dcp_files.shard_offsets(target) if sharded else (0,) * local.ndim, local.shape
        missing = local.numel()
        for chunk in stored.chunks:
            if not all(shared := plan.overlap(chunk[:2], block)):
                continue
            missing -= math.prod(map(len, shared))
            for offsets, piece in self._pieces(key, chunk, stored.dtype):
                if not check_only:
                    _copy(piece, offsets, local, block[0])
        if missing:
            raise ValueError(
                f"the checkpoint has only a part of {key}. Load it with as many ranks as saved "
                "it, and with the model sharded in the same way."
            )

    def _stored(self, key: str) -> dcp_files.StoredTensor:
        if key not in self.index:
            raise self._damaged(folders.INDEX, f"it lacks {key}")
        return self.index[key]

    def _pieces(
        self, key: str, chunk: Chunk, dtype: torch.dtype
    ) -> Iterator[tuple[Shape, torch.Tensor]]:
        """A chunk's values with their offsets. Each piece is valid until the next is taken."""
        if chunk.file not in self._manifest["files"]:
            raise self._damaged(folders.INDEX, f"it names the file {chunk.file!r}")
        if not (file := self._files.get(chunk.file)):
            file = self._files[chunk.file] = self.enter_context(
                (self._data / chunk.file).open("rb")
            )
        if self._manifest["format"] == 1:
            yield chunk.offsets, self._archived(key, chunk, dtype, _Window(file, chunk))
            return
        frame, crc = archives.frame(chunk.sizes, dtype), 0
        file.seek(chunk.start)
        head = file.read(len(frame.head))
        for offsets, sizes in _by_rows(chunk, dtype):
            if len(self._buffer) < (length := math.prod(sizes) * dtype.itemsize):
                self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")  # never two at once
                self._buffer = self._buffer.new_empty(max(length, archives.PIECE_BYTES))
            piece = self._buffer[:length]
            file.readinto(memory := archives.memory_of(piece))
            crc = zlib.crc32(memory, crc)
            yield offsets, piece.view(dtype).view(sizes)
        if head != frame.head or (tail := frame.tail(crc)) != file.read(len(tail)):
            raise self._damaged(chunk.file, f"the checksum of {key} has changed")

    def _archived(self, key: str, chunk: Chunk, dtype: torch.dtype, file: Any) -> torch.Tensor:
        """A chunk of format 1, which `torch.save` wrote with any strides, and mostly with CRCs."""
        try:
            with zipfile.ZipFile(file) as archive:
                has_crcs = any(member.CRC for member in archive.infolist())
                if has_crcs and archive.testzip():
                    raise ValueError("its checksum has changed")
            file.seek(0)
            tensor: torch.Tensor = safe_pickle.load(file, key)
            if (tensor.shape, tensor.dtype) != (chunk.sizes, dtype):
                raise ValueError("it has another shape or dtype than .metadata says")
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive may raise anything
            raise self._damaged(chunk.file, f"at {key}, {error!s:.200}") from None
        return tensor

    def _damaged(self, name: str, how: str) -> ValueError:
        return ValueError(f"{self._data / name} is damaged: {how}. Use another copy.")


def _by_rows(chunk: Chunk, dtype: torch.dtype) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and the sizes of the pieces in which a chunk is read."""
    if not chunk.sizes:
        yield (), ()
        return
    (first, *offsets), (rows, *sizes) = chunk.offsets, chunk.sizes
    for row in range(0, rows, step := archives.rows_in_a_piece(chunk.sizes, dtype)):
        yield (first + row, *offsets), (min(step, rows - row), *sizes)


def _copy(source: torch.Tensor, at: Shape, target: torch.Tensor, target_at: Shape) -> None:
    """Copy what two blocks of a tensor share."""
    with torch.inference_mode(target.is_inference()):
        if (at, source.shape) != (target_at, target.shape):
            shared = plan.overlap((at, source.shape), (target_at, target.shape))
            for dim, span in enumerate(shared):
                if not span:
                    return
                source = source.narrow(dim, span.start - at[dim], len(span))
                target = target.narrow(dim, span.start - target_at[dim], len(span))
        target.copy_(source)


class _Window(io.RawIOBase):
    """One chunk's bytes, as a file."""

    def __init__(self, file: Any, chunk: Chunk) -> None:
        self._file, self._chunk, self._at = file, chunk, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._chunk.length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._chunk.start + self._at)
        left = max(0, self._chunk.length - self._at)
        self._at += (count := self._file.readinto(memoryview(buffer)[:left]))
        return int(count)
