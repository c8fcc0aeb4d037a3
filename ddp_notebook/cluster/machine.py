"""What this machine has, found without importing torch into the notebook."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from ddp_notebook.cluster.processes import python_running, search_path
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.launch import Hardware

# Private memory of an idle CPU rank that has imported torch, plus its warden's.
RANK_BYTES = 220 << 20

_CGROUP = Path("/sys/fs/cgroup")


def probe(environ: Mapping[str, str]) -> Hardware:
    """Ask torch, in a process of its own."""
    done = subprocess.run(
        python_running("ddp_notebook.engine.probe"),
        input=pickle.dumps(search_path()),
        capture_output=True,
        env=environ,
        check=False,
    )
    if done.returncode:
        raise ClusterError(
            f"torch could not be loaded by {sys.executable} (exit code {done.returncode}):\n"
            + done.stderr.decode(errors="replace")[-4000:].rstrip()
        )
    hardware: Hardware = pickle.loads(done.stdout)
    return hardware


def cores() -> int:
    """The cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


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
