"""The bytes before and after a tensor's values that make them a `torch.save` archive.

torch.distributed.checkpoint stores each tensor as such an archive. `torch.save` and `torch.load`
take 0.4 ms for one, and need the whole tensor in memory. With these bytes the values can be
written and read in pieces. They are part of format 2: the reader compares them, so they must not
change.
"""

import ctypes
import functools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ddp_notebook._compat.dcp_files import Shape

PIECE_BYTES = 8 << 20
_ZIP64, _IN_EXTRA, _CRC_FOLLOWS, _DAY = 45, 0xFFFFFFFF, 8, 33  # the day is 1 January 1980
_VALUES = b"archive/data/0"


class Frame:
    """The zip records around the values of a contiguous tensor of one shape and dtype."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.nbytes = size = math.prod(shape) * dtype.itemsize
        head = directory = b""
        members = {b"data.pkl": _pickle(shape, dtype), b"byteorder": b"little", b"version": b"3\n"}
        for name, data in members.items():
            name = b"archive/" + name
            fields = _fields(0, zlib.crc32(data), len(data), name, b"")
            directory += _listing(fields, len(head)) + name
            head += b"PK\3\4" + fields + name + data
        self._sizes = struct.pack("<QQ", size, size)
        self._extra = struct.pack("<HH", 1, 16) + self._sizes
        self._directory, self._values_at = directory, len(head)
        fields = _fields(_CRC_FOLLOWS, 0, _IN_EXTRA, _VALUES, self._extra)
        self.head = head + b"PK\3\4" + fields + _VALUES + self._extra
        self.length = len(self.head) + size + len(self.tail(0))

    def tail(self, crc: int) -> bytes:
        """What follows values with this CRC-32."""
        descriptor = b"PK\7\10" + struct.pack("<I", crc) + self._sizes
        fields = _fields(_CRC_FOLLOWS, crc, _IN_EXTRA, _VALUES, self._extra)
        directory = self._directory + _listing(fields, self._values_at) + _VALUES + self._extra
        start, length = len(self.head) + self.nbytes + len(descriptor), len(directory)
        end = b"PK\6\6" + struct.pack("<QHH8xQQQQ", 44, _ZIP64, _ZIP64, 4, 4, length, start)
        end += b"PK\6\7" + struct.pack("<4xQI", start + length, 1)
        end += b"PK\5\6" + struct.pack("<4xHHII2x", 4, 4, length, _IN_EXTRA)
        return descriptor + directory + end


frame = functools.lru_cache(maxsize=1024)(Frame)


def _fields(flags: int, crc: int, size: int, name: bytes, extra: bytes) -> bytes:
    """What a member's header and its entry in the directory both say."""
    return struct.pack("<HH4xHIIIHH", _ZIP64, flags, _DAY, crc, size, size, len(name), len(extra))


def _listing(fields: bytes, offset: int) -> bytes:
    return b"PK\1\2" + struct.pack("<H", _ZIP64) + fields + struct.pack("<10xI", offset)


def _pickle(shape: Shape, dtype: torch.dtype) -> bytes:
    """The call that makes the tensor of its storage, in the opcodes that `torch.load` accepts."""

    def numbers(*values: int) -> bytes:
        return b"".join(b"\x8a\x08" + struct.pack("<q", value) for value in values)

    def text(value: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value

    strides = (math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
    storage = text(b"storage") + b"ctorch.storage\nUntypedStorage\n" + text(b"0") + text(b"cpu")
    arguments = (
        b"(" + storage + numbers(math.prod(shape) * dtype.itemsize) + b"tQ" + numbers(0),
        b"(" + numbers(*shape) + b"t(" + numbers(*strides) + b"t",
        b"\x89ccollections\nOrderedDict\n)R",  # it needs no gradient, and has no hooks
        b"c" + str(dtype).replace(".", "\n").encode() + b"\n",
    )
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v3\n(" + b"".join(arguments) + b"tR."


def rows_in_a_piece(shape: Shape, dtype: torch.dtype) -> int:
    return max(1, PIECE_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def memory_of(tensor: torch.Tensor) -> Any:
    """The bytes of a contiguous tensor on the CPU, for as long as the tensor lives."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def value_bytes(tensor: torch.Tensor) -> Iterator[Any]:
    """A dense tensor's values in row-major order. Each piece is valid until the next is taken."""
    rows = rows_in_a_piece(tensor.shape, tensor.dtype) if tensor.nbytes > PIECE_BYTES else 0
    for piece in tensor.split(rows) if rows else (tensor,):
        if not (piece.is_cpu and piece.is_contiguous()) or piece.is_conj() or piece.is_neg():
            piece = piece.resolve_conj().resolve_neg().cpu().contiguous()
        yield memory_of(piece)
