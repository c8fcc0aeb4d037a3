"""The parts of `%ddp doctor` that run on any device: a description, timings and a failure."""

import contextlib
import os
import platform
import shutil
import statistics
import time

import torch
import torch.distributed as dist

from ddp_notebook._compat import features
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.records.checkup import RankInfo
from ddp_notebook.views.words import size

_OF_CUDA = ("CUDA_VISIBLE", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS")
_SETTINGS = ("NCCL_", "TORCH_NCCL_", "TORCH_DIST", "TORCH_FR_", "GLOO_", "OMP_NUM", *_OF_CUDA)
_REPEATS = 5


def examine(device: torch.device) -> RankInfo:
    software = {"python": platform.python_version(), "torch": str(torch.__version__)}
    software["system"] = platform.platform()
    if torch.version.cuda:
        software["CUDA"] = torch.version.cuda
        if dist.is_nccl_available():
            software["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    hardware = platform.machine()
    if device.type != "cpu":
        properties = torch.get_device_module(device).get_device_properties(device)
        hardware = f"{properties.name}, {size(properties.total_memory)}"
    shared = "none"
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        shared = f"{size(usage.free)} free of {size(usage.total)}"
    compilers = filter(None, (os.environ.get("CXX"), "g++", "clang++"))
    return RankInfo(
        software=software,
        hardware=hardware,
        shared_memory=shared,
        compiler=next(filter(None, map(shutil.which, compilers)), ""),
        settings={k: v for k, v in sorted(os.environ.items()) if k.startswith(_SETTINGS)},
        unavailable=tuple(filter(None, map(features.unavailable, features.ALL))),
        all_reduce={n: _all_reduce_seconds(n, device) for n in (4, 16 << 20)},
        lacks_bfloat16=device.type == "cuda"
        and not torch.cuda.is_bf16_supported(including_emulation=False),
    )


def drill(tracker: OperationTracker, device: torch.device) -> None:
    if dist.get_rank() == dist.get_world_size() - 1:
        tracker.failed = True  # so that even a rank with no peers forms its group again
        raise RuntimeError("This is a drill.")
    dist.all_reduce(torch.zeros(1, device=device))


def _all_reduce_seconds(size_bytes: int, device: torch.device) -> float:
    times, peers = [], dist.get_world_size()
    for _ in range(_REPEATS + 1):
        values = torch.ones(size_bytes // 4, dtype=torch.float32, device=device)
        values[-1].item()  # waits for the device
        began = time.perf_counter()
        dist.all_reduce(values)
        total = values[-1].item()
        times.append(time.perf_counter() - began)
        if total != peers:
            raise RuntimeError(f"An all-reduce of ones over {peers} ranks gave {total}.")
    return statistics.median(times[1:])
