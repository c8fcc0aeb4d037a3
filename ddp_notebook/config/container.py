"""Fits the ranks to what a container allows, and says what that costs. Pure functions."""

import os
from collections.abc import Mapping

from ddp_notebook.records.launch import Machine, Placement
from ddp_notebook.views.words import count, size

# Private memory of a CPU rank that has loaded torch for itself, plus its nanny's.
RANK_BYTES = 220 << 20
# Between GPUs that cannot reach each other's memory, NCCL takes about 10 MiB of /dev/shm for each
# connection. A rank has several in each group, and a DataLoader's workers need the rest.
_SHARED_BYTES_PER_RANK = 128 << 20
_MOST_COMPILE_WORKERS = 32  # Inductor's own limit
# Where matplotlib and Triton write, which is otherwise in the home folder.
_CACHES = {"MPLCONFIGDIR": "matplotlib", "TRITON_HOME": "triton"}


def fewer_ranks(machine: Machine, n: int, freed: int) -> tuple[int, list[str]]:
    """As many of `n` ranks as fit in the free memory plus `freed` bytes, and a note if not all."""
    free = machine.limits.free_memory + freed
    fit = min(n, max(1, free // RANK_BYTES))
    note = (
        f"The memory that is free, {size(free)}, has room for {count(fit, 'rank')} and not {n}. "
        "For more, free some and run %ddp restart."
    )
    return fit, [note] * (fit < n)


def too_few_cores(machine: Machine, placement: Placement, launcher: str | None) -> list[str]:
    """A note if a host's GPU ranks outnumber the cores that they may use."""
    if (ranks := _gpu_ranks(placement)) <= machine.cores:
        return []
    if launcher == "slurm":
        advice = (
            "Each node runs one Slurm task for all its ranks, so start with --launcher-option "
            f"cpus-per-task={ranks}, and more for a DataLoader's workers."
        )
    elif "SLURM_JOB_ID" in machine.environ:
        advice = (
            f"Run in a Slurm job with --cpus-per-task={ranks}, and more for a DataLoader's workers."
        )
    else:
        advice = "Allow them more cores, or start fewer ranks."
    return [
        f"{ranks} GPU ranks share {count(machine.cores, 'CPU core')}, so the GPUs may wait for "
        f"their kernels to be launched. {advice}"
    ]


def _gpu_ranks(placement: Placement) -> int:
    return sum(device != "cpu" for device in placement.devices)


def variables(
    machine: Machine, placement: Placement, inherited: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The environment with what this host's limits call for, and a note for each limit.

    `inherited` has OMP_NUM_THREADS, and its values are kept.
    """
    limits, ranks = machine.limits, len(placement.devices)
    added, notes = {}, []
    has_quota = machine.cores < limits.visible_cores
    # On each GPU rank Inductor would start a process for each visible core. CPU ranks use threads,
    # and wait for each other's builds of the same kernels, so fewer would leave cores idle.
    if has_quota or _gpu_ranks(placement):
        workers = min(_MOST_COMPILE_WORKERS, max(1, machine.cores // ranks))
        added["TORCHINDUCTOR_COMPILE_THREADS"] = str(workers)
    if has_quota:
        notes.append(
            f"A CPU quota allows {machine.cores} of the {limits.visible_cores} cores, so each rank "
            f"has OMP_NUM_THREADS={inherited['OMP_NUM_THREADS']}."
        )
    shared = limits.shared_memory
    if shared is not None and shared < _SHARED_BYTES_PER_RANK * ranks:
        note = (
            f"/dev/shm has only {size(shared)} free. A DataLoader's workers pass batches through "
            "it, so use num_workers=0 for large batches."
        )
        if "nccl" in placement.backend and ranks > 1 and "NCCL_SHM_DISABLE" not in inherited:
            added["NCCL_SHM_DISABLE"] = "1"
            note += (
                " Between GPUs with no direct link NCCL uses sockets instead, which are slower. "
                "To try /dev/shm all the same, start with --env NCCL_SHM_DISABLE=0."
            )
        notes.append(note)
    if not limits.home_writable:
        added |= {name: os.path.join(machine.folder, own) for name, own in _CACHES.items()}
        notes.append(
            "The home folder is read-only, so matplotlib's and Triton's caches last only until the "
            "ranks stop. For Hugging Face's downloads, start with --env HF_HOME=PATH."
        )
    if not limits.subreaper:
        notes.append(
            "This sandbox allows no subreaper, so a daemon that a cell starts in a new session may "
            "outlive the ranks."
        )
    return {**added, **inherited}, notes
