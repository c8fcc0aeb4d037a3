"""Adapters round torch.distributed's private parts."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

module: Any = distributed_c10d
_destroy = dist.destroy_process_group  # the one that cells see spares the default group


def live_groups() -> dict[dist.ProcessGroup, tuple[str, tuple[int, ...]]]:
    """The groups that this rank is in, oldest first, each with its name and its ranks."""
    try:
        names, ranks = dict(module._world.pg_names), dict(module._world.pg_group_ranks)
    except AttributeError:
        return {}
    return {group: (name, tuple(ranks[group])) for group, name in names.items() if group in ranks}


def sequence_number(group: Any) -> int:
    """How many operations were issued on a group. Gloo counts sends and receives too."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # a backend that does not count
        return 0


def backend_of(group: Any) -> str:
    """The backend that a group's sequence number counts for, by the name that it records under.

    The group's own name for it will not do: from torch 2.15, "nccl" is served by "nccl2".
    """
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    return str(group._get_backend(devices[0]).name() if devices else group.name())


def has_hooked_recorders() -> bool:
    """Whether this torch can record a group's operations through a hook."""
    return hasattr(getattr(module, "_world", None), "pg_flight_recorder_hooks")


def is_hooked(group: Any) -> bool:
    """Whether a hook records this group's operations, and not the backend itself."""
    hooked = getattr(module._world, "pg_flight_recorder_hooks", ())
    return group in hooked and backend_of(group) not in ("nccl", "xccl")


def timeout_of(group: Any) -> float | None:
    """A group's timeout in seconds."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return None


def abort(groups: list[Any], prepare_thread: Any) -> list[threading.Thread]:
    """Begin to abort device communicators. All at once, since one abort may wait for another."""

    def run(group: Any) -> None:
        prepare_thread()
        group.abort()

    threads = [
        threading.Thread(target=run, args=[group], name="ddp_notebook-abort", daemon=True)
        for group in groups
    ]
    for thread in threads:
        thread.start()
    return threads


def discard_groups() -> None:
    """Drop every group. Abort those on a device first, or this waits for their kernels."""
    if dist.is_initialized():
        _destroy()
    set_group_count(0)  # a failed init has counted too


def group_count() -> int:
    """The counter from which the next group gets its name."""
    with contextlib.suppress(AttributeError):
        return int(module._world.group_count)
    return 0


def set_group_count(count: int) -> None:
    """Set that counter, which must be equal on all ranks."""
    with contextlib.suppress(AttributeError):
        module._world.group_count = count


@contextlib.contextmanager
def naming_next_group(name: str) -> Iterator[None]:
    """Give a new group an old one's name, by which meshes and compiled graphs look it up."""
    original = module._process_group_name
    module._process_group_name = lambda *args, **kwargs: name
    try:
        yield
    finally:
        module._process_group_name = original
