"""Adds what the notebook itself holds to the ranks' accounts of their memory."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace

from ddp_notebook._compat.psutil_process import process
from ddp_notebook.records.usage import MemoryUse


def with_notebook(uses: Mapping[int, MemoryUse], *, same_machine: bool) -> dict[int, MemoryUse]:
    """These figures, with the notebook named among each device's other processes."""
    if not same_machine:
        return dict(uses)
    return {rank: replace(use, other_processes=_others(rank, uses)) for rank, use in uses.items()}


def _others(rank: int, uses: Mapping[int, MemoryUse]) -> dict[str, int]:
    use = uses[rank]
    if use.device == "cpu":
        peers = sum(each.in_use + each.cache for other, each in uses.items() if other != rank)
        return {"the notebook": process().memory_info().rss} | {"the other ranks": peers}
    own = f"process {os.getpid()} "
    found = {"the notebook" if k.startswith(own) else k: n for k, n in use.other_processes.items()}
    if "the notebook" not in found and (held := _reserved_here(use.device_id)):
        for rest in list(found)[-1:]:  # what no process was named for
            found[rest] = max(0, found[rest] - held)
        found["the notebook"] = held
    return found


def _reserved_here(device_id: str) -> int:
    """What the notebook's own torch holds on a GPU. If it has not used CUDA, this does not."""
    if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
        return 0
    indices = range(torch.cuda.device_count())
    same = (i for i in indices if str(torch.cuda.get_device_properties(i).uuid) == device_id)
    return sum(map(torch.cuda.memory_reserved, same))
