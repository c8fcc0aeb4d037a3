"""The calls of CUDA that torch makes with the GIL held, made without it.

Any of them blocks while another thread holds the driver's lock, which may last until a stuck
collective is aborted, and the abort needs the GIL. Other kinds of device get torch's own calls.
"""

import ctypes
import functools
from typing import Any

import torch

from ddp_notebook._compat import native

_NOT_READY = 600
_EMPTY_KERNEL = b".version 5.0\n.target sm_60\n.address_size 64\n.visible .entry empty() { ret; }\n"


def set_device(device: torch.device) -> None:
    """Make a device the calling thread's."""
    if not _is_cuda(device):
        torch.accelerator.set_device_index(device.index)
    elif torch.cuda.current_device() != device.index:
        _call("cudaSetDevice", device.index)


def stream_is_done(stream: torch.Stream) -> bool:
    """Whether a stream of the calling thread's device has no work left."""
    if not _is_cuda(stream.device):
        return stream.query()
    return _call("cudaStreamQuery", _handle(stream))


def event_is_done(event: Any) -> bool:
    """Whether a stream has come to an event that was recorded on it."""
    if not _is_cuda(event.device):
        return bool(event.query())
    return _call("cudaEventQuery", ctypes.c_void_p(event.cuda_event))


def is_capturing(stream: torch.Stream) -> bool:
    """Whether the calling thread's stream, which is given, is capturing a CUDA graph."""
    if not _is_cuda(stream.device):
        return stream.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    _call("cudaStreamIsCapturing", _handle(stream), ctypes.byref(status := ctypes.c_int()))
    return bool(status.value)


def load_a_kernel() -> None:
    """Load a new kernel onto the calling thread's NVIDIA GPU, as Triton does, for good."""
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    if code := (
        driver.cuModuleLoadData(ctypes.byref(module), _EMPTY_KERNEL)
        or driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"empty")
    ):
        raise RuntimeError(f"The driver could not load an empty kernel: error {code}.")


def _is_cuda(device: torch.device) -> bool:
    """ROCm's devices are called "cuda" too, but it has other functions."""
    return device.type == "cuda" and native.function("cudaStreamQuery") is not None


@functools.cache
def _handle(stream: torch.Stream) -> ctypes.c_void_p:
    ids = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return ctypes.c_void_p(torch.cuda.Stream(**ids).cuda_stream)


def _call(name: str, *arguments: Any) -> bool:
    """Call the runtime. Returns False for "not ready", and raises for an error, as torch does."""
    code = native.function(name)(*arguments)
    if code not in (0, _NOT_READY):
        native.function("cudaGetLastError")()
        describe = native.function("cudaGetErrorString")
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA error: {describe(code).decode()}")
    return not code
