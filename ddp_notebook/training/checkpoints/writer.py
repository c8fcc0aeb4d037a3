"""Writes a checkpoint's files."""

import contextlib
import os
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import torch

from ddp_notebook._compat import dcp_files
from ddp_notebook.training.checkpoints import archives, folders

_FLUSH_SECONDS = 0.005


def write_tensors(path: Path, tensors: Iterable[torch.Tensor]) -> None:
    """Write an archive of each dense tensor, and wait until the disk has them."""
    with open(path, "xb", buffering=1 << 20) as file:
        with _flushing(file):
            for tensor in tensors:
                frame, crc = archives.frame(tensor.shape, tensor.dtype), 0
                file.write(frame.head)
                for piece in archives.value_bytes(tensor):
                    file.write(piece)
                    crc = zlib.crc32(piece, crc)
                file.write(frame.tail(crc))
            file.flush()
        os.fsync(file.fileno())


def write_index(data: Path, index: Mapping[str, dcp_files.StoredTensor]) -> int:
    """Write `.metadata`, and return its CRC-32."""
    folders.write_synced(data / folders.INDEX, pickled := dcp_files.index_bytes(index))
    return zlib.crc32(pickled)


@contextlib.contextmanager
def _flushing(file: IO[bytes]) -> Iterator[None]:
    """Send a file to the disk while it is written, so that the last fsync has little to do."""
    done = threading.Event()

    def flush() -> None:
        # With a descriptor of its own, an error is still reported to the writer's.
        with contextlib.suppress(OSError), open(file.name, "rb") as own:
            while not done.wait(_FLUSH_SECONDS):
                os.fsync(own.fileno())

    (flusher := threading.Thread(target=flush, name="ddp_notebook-flush")).start()
    try:
        yield
    finally:
        done.set()
        flusher.join()
