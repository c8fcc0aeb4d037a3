"""Keeps the memory of arrays and storages, so that those which share it do on a new rank too."""

import ctypes
import mmap
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ddp_notebook.engine.features.retries.blobs import Blob, Blobs
from ddp_notebook.engine.runtime.device import bytes_of

_ALIGNMENT = 16


class Span(NamedTuple):
    """The addresses from an object's first byte to just past its last."""

    low: int
    high: int


class _Place(NamedTuple):
    block: int
    offset: int
    length: int


class _View(NamedTuple):
    """How an array reads its memory."""

    kind: str  # a class of NumPy's
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # of its first element, within the span or the mapping
    writeable: bool


@dataclass
class Memory:
    """The memory of some storages and arrays. Those that overlap are in one block."""

    blocks: list[tuple[Blob, int]]  # each with its distance from an aligned address
    files: list[tuple[Any, ...]]  # the arguments of `numpy.memmap`
    storages: list[_Place]
    arrays: list[tuple[_Place | int, _View]]  # a number is that of a file

    def load(self, blobs: Blobs) -> tuple[list[torch.Tensor], list[Any]]:
        """The storages' bytes and the arrays, as `keep` was given them."""
        blocks = [_read(blobs, *each) for each in self.blocks]
        files = [import_module("numpy").memmap(*each) for each in self.files]

        def part(place: _Place) -> torch.Tensor:
            block = blocks[place.block]
            if place.length == len(block.untyped_storage()):
                return block
            first = int(block.storage_offset()) + place.offset
            return bytes_of(block.untyped_storage()[first : first + place.length])

        arrays = [
            _array(files[at] if isinstance(at, int) else part(at).numpy(), view)
            for at, view in self.arrays
        ]
        return list(map(part, self.storages)), arrays


def keep(storages: Sequence[torch.Tensor], arrays: Sequence[Any], blobs: Blobs) -> Memory:
    """Write these storages' bytes, and these arrays, each of which must be `is_plain`."""
    memory, places = Memory([], [], [], []), dict[int, _Place]()
    on_host = [each for each in storages if each.is_cpu and len(each)]
    items = [*on_host, *(each for each in arrays if mapping_of(each) is None)]
    spans = list(map(span_of, items))
    for (low, high), members in overlapping(spans):
        for n in members:
            place = _Place(len(memory.blocks), spans[n].low - low, spans[n].high - spans[n].low)
            places[id(items[n])] = place
        blobs.check_room(high - low, at=low)
        data = torch.frombuffer(
            (ctypes.c_ubyte * (high - low)).from_address(low), dtype=torch.uint8
        )
        memory.blocks.append((blobs.put(data), low % _ALIGNMENT if members[1:] else 0))
    for storage in storages:
        if id(storage) not in places:
            places[id(storage)] = _Place(len(memory.blocks), 0, len(storage))
            memory.blocks.append((blobs.put(storage), 0))
        memory.storages.append(places[id(storage)])
    files: dict[int, int] = {}
    for array in arrays:
        if (root := mapping_of(array)) is None:
            memory.arrays.append((places[id(array)], _view(array, span_of(array).low)))
            continue
        if files.setdefault(id(root), len(memory.files)) == len(memory.files):
            mode = "r" if root.mode == "r" else "r+"  # never one that would empty the file
            memory.files.append((root.filename, "u1", mode, root.offset, root.nbytes))
        memory.arrays.append((files[id(root)], _view(array, span_of(root).low)))
    return memory


def is_plain(item: Any) -> bool:
    """Whether it is an array that its memory and its layout describe in full."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(item) not in (numpy.ndarray, numpy.memmap):
        return False
    return bool(item.size and item.itemsize and not item.dtype.hasobject)


def mapping_of(array: Any) -> Any:
    """The `memmap` that an array is a view of, if its contents are a file's and not the rank's."""
    ndarray = sys.modules["numpy"].ndarray
    while isinstance(array.base, ndarray) or type(array.base).__name__ == "DummyArray":
        array = array.base  # `as_strided` puts the second kind between two arrays
    is_file = isinstance(array.base, mmap.mmap) and getattr(array, "filename", None) is not None
    return array if is_file and array.mode != "c" else None


def span_of(item: Any) -> Span:
    """Of an array with elements, or of a flat tensor of bytes."""
    if isinstance(item, torch.Tensor):
        return Span(item.data_ptr(), item.data_ptr() + len(item))
    first = item.ctypes.data
    reaches = [(n - 1) * stride for n, stride in zip(item.shape, item.strides, strict=True)]
    back, on = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return Span(first + back, first + on + item.itemsize)


def overlapping(spans: Iterable[Span]) -> list[tuple[Span, list[int]]]:
    """The stretches of memory that these spans cover, each with the positions of those in it."""
    found: list[tuple[Span, list[int]]] = []
    for n, span in sorted(enumerate(spans), key=lambda each: each[1]):
        if found and span.low < found[-1][0].high:
            (low, high), members = found[-1]
            members.append(n)
            found[-1] = Span(low, max(high, span.high)), members
        else:
            found.append((span, [n]))
    return found


def _view(array: Any, low: int) -> _View:
    layout = array.dtype, array.shape, array.strides, array.ctypes.data - low
    return _View(type(array).__name__, *layout, array.flags.writeable)


def _array(buffer: Any, view: _View) -> Any:
    numpy = import_module("numpy")
    kind = getattr(numpy, view.kind)
    array = numpy.ndarray.__new__(kind, view.shape, view.dtype, buffer, view.offset, view.strides)
    if kind is numpy.memmap:
        array.__array_finalize__(buffer)  # which gives it the file's name
    if not view.writeable:
        array.flags.writeable = False
    return array


def _read(blobs: Blobs, blob: Blob, padding: int) -> torch.Tensor:
    if not padding:
        return blobs.read(blob)
    data = torch.zeros(padding + blob.length, dtype=torch.uint8, device="cpu")[padding:]
    blobs.fill(data, blob)
    return data
