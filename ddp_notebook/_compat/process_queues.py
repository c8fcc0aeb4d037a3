"""Adapters for the private parts of multiprocessing's queues and pools."""

import inspect
import traceback
from collections.abc import Callable
from multiprocessing import pool, synchronize
from typing import Any

_FRAMES = 6  # from a pickler's hook up to the function that writes to a queue


def writes_for_forks() -> bool | None:
    """Whether the queue that this thread is pickling for is one that only forks can read.

    It is None if there is no queue, as with a pipe. Nothing tells a pickler where its bytes go.
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES):
        if (frame := frame and frame.f_back) is None:
            break
        if frame.f_globals.get("__name__") in ("multiprocessing.queues", "multiprocessing.pool"):
            names = frame.f_locals
            queue = names.get("outqueue") or names.get("self")
            lock: Any = names.get("writelock") or getattr(queue, "_wlock", None)
            if isinstance(lock, synchronize.SemLock):
                return lock._semlock.name is None  # type: ignore[attr-defined]
    return None


def pool_worker(
    tasks: Any, results: Any, initializer: Callable[..., None] | None, arguments: Any, *rest: Any
) -> None:
    """A pool's worker. If its initializer raises, each task fails, and no new worker is started."""
    try:
        if initializer:
            initializer(*arguments)
    except Exception:
        error = RuntimeError(f"The pool's initializer raised.\n{traceback.format_exc()}")
        for job, position, *_ in iter(tasks.get, None):
            results.put((job, position, (False, error)))
    else:
        pool.worker(tasks, results, None, (), *rest)  # type: ignore[attr-defined]
