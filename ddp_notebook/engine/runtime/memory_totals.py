"""A device's memory as its allocator, its driver and the system count it."""

import contextlib
import ctypes
import functools
import os
import resource
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import psutil
import torch

from ddp_notebook import limits
from ddp_notebook._compat.psutil_process import process


class Totals(NamedTuple):
    """A device's memory in bytes, as its allocator and its driver count it."""

    in_use: int
    cache: int
    capacity: int
    other_processes: dict[str, int]
    device_id: str = ""


class _MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`, whose ninth field is the memory that it keeps after `free`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


def of(device: torch.device) -> Totals:
    if device.type == "cpu":
        ram, room = resident(), limits.free_memory()
        cache = min(_freed_by_malloc(), ram)
        return Totals(ram - cache, cache, ram + room, {})
    used, reserved = in_use(device), torch.accelerator.memory_reserved(device.index)
    module = torch.get_device_module(device)
    capacity, others = module.get_device_properties(device).total_memory, _processes(device)
    with contextlib.suppress(RuntimeError):  # on a full device, even this may fail
        outside = capacity - module.mem_get_info(device)[0] - reserved - sum(others.values())
        others["the driver, NCCL and any processes not listed"] = max(0, outside)
    return Totals(used, reserved - used, capacity, others, _uuid(device))


def resident() -> int:
    return int(process().memory_info().rss)


def in_use(device: torch.device) -> int:
    return resident() if device.type == "cpu" else torch.accelerator.memory_allocated(device.index)


def most_ever(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device.index)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def gpu_percent(device: torch.device) -> int | None:
    """How much of the time a kernel has lately been running, where NVML can tell."""
    if found := _nvml(device):
        with contextlib.suppress(found[0].NVMLError):
            return int(found[0].nvmlDeviceGetUtilizationRates(found[1]).gpu)
    return None


def _processes(device: torch.device) -> dict[str, int]:
    """The other processes on a GPU. None is named in a container, where the ids are others."""
    if (found := _nvml(device)) is None:
        return {}
    used = {}
    with contextlib.suppress(found[0].NVMLError):
        running = found[0].nvmlDeviceGetComputeRunningProcesses(found[1])
        used = {each.pid: each.usedGpuMemory or 0 for each in running}
    return {_named(pid): n for pid, n in used.items() if pid != os.getpid() and os.getpid() in used}


def _named(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return f"process {pid} ({process(pid).name()})"
    return f"process {pid}"


def _uuid(device: torch.device) -> str:
    return str(getattr(torch.get_device_module(device).get_device_properties(device), "uuid", ""))


@functools.cache
def _nvml(device: torch.device) -> tuple[Any, Any] | None:
    """The library, and its handle of this GPU."""
    if device.type == "cuda" and ("pynvml" in sys.modules or find_spec("pynvml")):
        import pynvml  # late: the agent, which forks the ranks, must not have loaded NVML

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{_uuid(device)}")
    return None


def _freed_by_malloc() -> int:
    """What glibc has kept of freed memory. Other C libraries do not say."""
    if (info := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    info.restype = _MallocInfo
    return int(info().free)
