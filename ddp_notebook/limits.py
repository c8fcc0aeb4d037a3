"""The cores and the memory that this process may use, within the limits of its cgroups."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with the limit and the usage, and the prefix in memory.stat, for versions 2 and 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|out of memory|can(?:'t|not) allocate memory|_ALLOC_FAILED", re.IGNORECASE
)


def visible_cores() -> int:
    """The cores that this process may run on. Libraries start a thread for each."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cores() -> int:
    """How many cores this process may keep busy."""
    found = [visible_cores()]
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" or -1
                quota, period = (int(n) for name in names for n in _read(folder / name))
                found += [max(1, quota // period)] if quota > 0 else []
    return min(found)


def free_memory() -> int:
    """The bytes that can still be allocated. Cached files count as free."""
    try:
        found = [psutil.virtual_memory().available]
    except OSError:  # there is no /proc/meminfo
        found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                found.append(int(*_read(folder / limit)))
                # Without the statistics, the usage might be all cached files.
                words = _read(folder / "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = sum(stat.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                found[-1] -= max(0, int(*_read(folder / usage)) - cached)
    return max(0, min(found))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that the memory of the host or of a device has run out."""
    texts = [type(error).__name__, *(each for each in error.args if isinstance(each, str))]
    return isinstance(error, MemoryError) or any(map(_OUT_OF_MEMORY.search, texts))


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, whose limits all apply.

    A container may see its own cgroup at the top, and the host's path in /proc.
    """
    paths = {"": "/", controller: "/"}  # version 2 has no name
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, names, path = line.split(":", 2)
            paths |= {name: path for name in names.split(",") if name in paths}
    for name, path in paths.items():
        own = Path(path.lstrip("/"))
        yield from (_CGROUPS / name / each for each in (own, *own.parents))


def _read(path: Path) -> list[str]:
    return path.read_text().split()
