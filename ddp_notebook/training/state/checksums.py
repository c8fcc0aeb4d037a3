"""Checksums by which the ranks' state is compared without being sent."""

import functools
import numbers
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from ddp_notebook._compat import torch_nn

_CHUNK = 1 << 20


class Checksum:
    """A hash of tensors and plain values in nested containers. Other objects count by their type.

    The tensors' part is computed on their device, so nothing waits for it until `int` is called.
    """

    def __init__(self, value: Any) -> None:
        self._sums: list[torch.Tensor] = []
        self._outline = zlib.crc32(ascii(self._visit(value)).encode())

    def __int__(self) -> int:
        return hash((self._outline, *map(int, self._sums)))

    def _visit(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._sums += map(_tensor_checksum, _dense_parts(value))
            return tuple(value.shape)
        if isinstance(value, Mapping):
            plain = [key for key in value if isinstance(key, str | int)]
            keys = sorted(plain, key=str) if len(plain) == len(value) else list(value)
            return [(self._visit(key), self._visit(value[key])) for key in keys]
        if isinstance(value, list | tuple | deque):
            return list(map(self._visit, value))
        if isinstance(value, set | frozenset):
            return sorted(ascii(self._visit(each)) for each in value if not torch.is_tensor(each))
        if type(value).__name__ == "ndarray" and not value.dtype.hasobject:
            return value.shape, zlib.crc32(value.tobytes())
        return value if isinstance(value, str | bytes | numbers.Number) else type(value).__name__


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_meta:
        return []
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.int_repr()] if tensor.is_quantized else torch_nn.plain_parts(tensor) or []


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randint(2**31 - 1, (_CHUNK,), generator=generator, device="cpu")
        return (drawn | 1).to(device, torch.int32)


def _tensor_checksum(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return _weighted_sum(tensor)
    except torch.OutOfMemoryError:  # a repair must work on a full device
        return _weighted_sum(tensor.detach().cpu())


def _weighted_sum(tensor: torch.Tensor) -> torch.Tensor:
    """A hash of the bits and their positions."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))
    words = flat.view(torch.int8 if flat.element_size() == 1 else torch.int16)
    weights, length = _weights(tensor.device), words.numel()
    if length <= _CHUNK:
        return (words * weights[:length]).sum(dtype=torch.int32)
    total = words.new_zeros((), dtype=torch.int32)
    for chunk in words.split(_CHUNK):
        total = total * 31 + (chunk * weights[: len(chunk)]).sum(dtype=torch.int32)
    return total
