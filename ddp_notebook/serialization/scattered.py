"""Reads and writes many pieces of memory in place, as one long run of bytes."""

import bisect
import ctypes
import itertools
import mmap
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_HUGE_BYTES = 4 << 20
_CPU = operator.methodcaller("cpu")

Download = Callable[[Any], Any]  # copies a storage from a device to the CPU


class ScatteredBytes:
    """Memoryviews and storages, taken as one run of bytes. Only CPU memory can be written."""

    def __init__(self, pieces: Sequence[Any]) -> None:
        self._pieces = pieces
        self._starts = list(itertools.accumulate(map(len, pieces), initial=0))

    def read(self, start: int, stop: int, download: Download = _CPU) -> bytes | memoryview:
        """These bytes, or as many of them as there are."""
        views = list(self._views(start, min(stop, self._starts[-1]), download))
        return views[0] if len(views) == 1 else b"".join(views)

    def write(self, start: int, data: Any) -> None:
        rest = memoryview(data).cast("B")
        for view in self._views(start, start + len(rest), _CPU):
            view[:], rest = rest[: len(view)], rest[len(view) :]

    def _views(self, start: int, stop: int, download: Download) -> Iterator[memoryview]:
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            yield _view(self._pieces[index], start - first, end - first, download)
            start = end


def prefer_huge_pages(storage: Any) -> None:
    """Ask Linux for large pages. Faulting in small ones takes most of the time of a copy."""
    if len(storage) >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -storage.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(storage.data_ptr() + skip), len(storage) - skip
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def _view(piece: Any, start: int, stop: int, download: Download) -> memoryview:
    if isinstance(piece, memoryview):
        return piece[start:stop]
    if piece.device.type != "cpu":
        piece, start, stop = download(piece[start:stop]), 0, stop - start
    memory: Any = (ctypes.c_ubyte * (stop - start)).from_address(piece.data_ptr() + start)
    memory.owner = piece
    return memoryview(memory).cast("B")
