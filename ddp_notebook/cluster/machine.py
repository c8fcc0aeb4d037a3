"""Whether the notebook's machine can hold the ranks."""

import contextlib
from pathlib import Path

import psutil

from ddp_notebook.records.errors import ArgumentError

# Private memory of a CPU rank that has loaded torch for itself, plus its warden's.
RANK_BYTES = 220 << 20

_CGROUP = Path("/sys/fs/cgroup")


def refuse_too_many(n: int, freed: int = 0) -> None:
    """Refuse `n` ranks if memory cannot hold them once `freed` bytes have come back."""
    free = psutil.virtual_memory().available + freed
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int((_CGROUP / limit).read_text()))
    if n * RANK_BYTES > free:
        raise ArgumentError(
            f"-n {n}: that many ranks need about {n * RANK_BYTES / 2**30:,.1f} GiB of memory "
            f"before any model, and {free / 2**30:,.1f} GiB is free. "
            f"Use at most -n {free // RANK_BYTES}."
        )
