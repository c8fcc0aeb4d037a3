"""Reads and sets the state of the global random generators."""

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

States = Mapping[str, Any]  # by the name of the library, or by the type of the device


def states(device: torch.device | None = None, *, torch_only: bool = False) -> dict[str, Any]:
    """The states of Python's, NumPy's and torch's generators, and of that of a device."""
    found: dict[str, Any] = {"torch": as_bytes(torch.get_rng_state())}
    if not torch_only:
        found["python"] = random.getstate()
        if numpy := sys.modules.get("numpy"):
            found["numpy"] = numpy.random.get_state()
    if device and device.type != "cpu":
        found[device.type] = as_bytes(torch.get_device_module(device).get_rng_state(device))
    return found


def set_states(saved: States, device: torch.device | None = None) -> None:
    if "python" in saved:
        random.setstate(saved["python"])
    torch.set_rng_state(as_tensor(saved["torch"]))
    if "numpy" in saved and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(saved["numpy"])
    if device and device.type in saved:
        torch.get_device_module(device).set_rng_state(as_tensor(saved[device.type]), device)


@contextlib.contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """After the block, the generators are as they were before it."""
    before = states(device)
    try:
        yield
    finally:
        set_states(before, device)


def as_bytes(state: torch.Tensor) -> bytes:
    """A tensor takes many times as long to pickle, and a loader's worker does so for each batch."""
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
