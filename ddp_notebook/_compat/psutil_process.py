"""psutil's view of a process, also in a sandbox whose /proc has nothing but the processes."""

from typing import Any

import psutil


def process(pid: int | None = None) -> psutil.Process:
    """The process with this id, or this one."""
    try:
        psutil.boot_time()
    except (OSError, RuntimeError):
        # psutil adds it to each process's start time, which we need only to tell processes apart.
        package: Any = psutil
        package._psplatform.boot_time = lambda: 0.0
    return psutil.Process(pid)
