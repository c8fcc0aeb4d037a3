"""Keeps the values given to `log`, and reads them later without holding up the device."""

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any

import torch

from ddp_notebook._compat import cuda_calls, torch_nn
from ddp_notebook.training import cuda_graphs

_COPIED_AT_ONCE = 1 << 15
_POLL_SECONDS = 0.001


def kept(name: str, value: Any) -> tuple[Any, Any]:
    """A copy of the value that later changes cannot reach, and the stream that will compute it."""
    if not isinstance(value, torch.Tensor):
        with contextlib.suppress(TypeError, ValueError):
            if not isinstance(value, str | bytes):
                return float(value), None
        raise TypeError(f"log: {name}={value!r:.60} is not a number. Print it instead.")
    value = torch_nn.local_part(value.detach())
    if value.numel() != 1 or value.is_complex() or value.is_meta:
        raise TypeError(
            f"log: {name} is a {value.dtype} tensor of shape {list(value.shape)}, and not one real "
            f"number. Reduce it first, as in {name}=x.mean()."
        )
    if value.is_cuda:
        cuda_graphs.install()
        if not cuda_graphs.capturing():
            _pinned(value.device)
    stream = None if value.is_cpu else torch.accelerator.current_stream(value.device)
    return value.clone(), stream


def read(entries: Iterable[tuple[Any, Any]]) -> list[float]:
    """What `kept` has given, as floats, with one copy from the device for many."""
    values, alike = [], dict[Any, list[int]]()
    for position, (value, stream) in enumerate(entries):
        values.append(value)
        if not isinstance(value, float):
            alike.setdefault((stream, value.dtype, value.shape), []).append(position)
    for (stream, *_), positions in alike.items():
        if stream:  # this thread's device is 0 until it says otherwise
            cuda_calls.set_device(stream.device)
        with stream or contextlib.nullcontext():
            stacked = torch.stack([values[each] for each in positions]).flatten()
            numbers = _download(stacked) if stacked.is_cuda else stacked.tolist()
        for position, number in zip(positions, numbers, strict=True):
            values[position] = float(number)
    return values


@functools.cache
def _pinned(device: torch.device) -> tuple[torch.Tensor, Any]:
    """A pinned buffer and an event, for reading a GPU's values. Pinning may wait for the GPU."""
    with torch.inference_mode(False):
        pinned = torch.empty(_COPIED_AT_ONCE, dtype=torch.float64, device="cpu", pin_memory=True)
    return pinned, torch.cuda.Event()


def _download(values: torch.Tensor) -> list[float]:
    """Read a GPU's values. A copy to pageable memory would hold up the training's launches."""
    pinned, event = _pinned(values.device)
    numbers: list[float] = []
    for part in values.double().split(_COPIED_AT_ONCE):
        copy = pinned[: len(part)].copy_(part, non_blocking=True)
        event.record()
        while not cuda_calls.event_is_done(event):
            time.sleep(_POLL_SECONDS)
        numbers += copy.tolist()
    return numbers
