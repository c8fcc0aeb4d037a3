"""Writes and reads many small tensors quickly, in the format of torch.distributed.checkpoint.

That format has one `torch.save` archive for each tensor, which takes about 0.4 ms to make or to
open. The archives of one shape and dtype differ only in their data and its CRC, so we have torch
make one, and fill it in for the others.
"""

import contextlib
import ctypes
import functools
import io
import os
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.storage import WriteResult

from ddp_notebook._compat import dcp_files, torch_nn

_FILE = "__0_1.distcp"  # as torch would name rank 0's second file
_SMALL_BYTES = 1 << 16
_ALIKE = 16  # tensors of one shape and dtype, from which a template pays


class _Template:
    """The archive of a tensor of this shape and dtype, without its data and its CRC."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        blank = torch.zeros(shape.numel() * dtype.itemsize, dtype=torch.uint8, device="cpu")
        torch.save(blank.view(dtype).view(shape).clone(), buffer := io.BytesIO())
        entry = next(e for e in zipfile.ZipFile(buffer).infolist() if e.filename.endswith("data/0"))
        whole, local_header = buffer.getvalue(), entry.header_offset
        start = local_header + 30 + sum(struct.unpack_from("<HH", whole, local_header + 26))
        self.head, self.length = whole[:start], len(whole)
        self._tail = whole[start + blank.numel() :].split(_crc(bytes(blank.numel())))
        # The CRC follows the data, and comes again in the directory, unless torch computes none.
        self.usable = len(self._tail) == 3 and entry.compress_size == blank.numel()
        properties, offsets = records.TensorProperties(dtype), torch.Size([0] * len(shape))
        self.chunk = records.ChunkStorageMetadata(offsets, shape)
        self.record = records.TensorStorageMetadata(properties, shape, [self.chunk])

    def filled(self, data: bytes) -> bytes:
        return self.head + data + _crc(data).join(self._tail)


_template = functools.lru_cache(maxsize=256)(_Template)


def _crc(data: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(data))


def select(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of these dense tensors for which a template is quicker."""
    whole = {k: t for k, t in tensors.items() if not (torch_nn.is_dtensor(t) or t.is_meta)}
    layouts = {k: (t.shape, t.dtype) for k, t in whole.items() if 0 < t.nbytes <= _SMALL_BYTES}
    counts = Counter(layouts.values())
    common = {each for each, n in counts.items() if n >= _ALIKE and _template(*each).usable}
    return {key: tensors[key] for key, layout in layouts.items() if layout in common}


def write(tensors: Mapping[str, torch.Tensor], folder: Path, metadata: Any) -> list[WriteResult]:
    """Write what `select` returned to a file of its own, and add it to the metadata."""
    results, offset = [], 0
    with open(folder / _FILE, "wb") as file:
        for key, tensor in tensors.items():
            template = _template(tensor.shape, tensor.dtype)
            dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            length = file.write(template.filled(ctypes.string_at(dense.data_ptr(), dense.nbytes)))
            metadata.state_dict_metadata[key] = template.record
            metadata.planner_data[key] = tuple(key.split(".", 1))
            index = records.MetadataIndex(key, template.chunk.offsets, 0)
            results.append(
                WriteResult(index, length, dcp_files.storage_info(_FILE, offset, length))
            )
            offset += length
        file.flush()
        os.fsync(file.fileno())
    return results


def read(tensors: Mapping[str, torch.Tensor], folder: Path, metadata: Any) -> set[str]:
    """Fill the new CPU tensors whose archives match a template, and return their keys.

    torch reads the others, and so reports any damage.
    """
    filled = set()
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda name: stack.enter_context(open(folder / name, "rb")))
        for key, tensor in select(tensors).items():
            template = _template(tensor.shape, tensor.dtype)
            info = metadata.storage_data.get(records.MetadataIndex(key, template.chunk.offsets))
            if info is None or not tensor.is_cpu:
                continue
            name, offset, length = dcp_files.location(info)
            opened(name).seek(offset)
            archive, start = opened(name).read(min(length, template.length)), len(template.head)
            data = archive[start : start + tensor.nbytes]
            whole = len(archive) == length == template.length and archive.startswith(template.head)
            if whole and _crc(data) in archive[start + len(data) :]:
                ctypes.memmove(tensor.data_ptr(), data, len(data))
                filled.add(key)
    return filled
