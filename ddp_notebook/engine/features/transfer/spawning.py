"""Sends cells' classes and functions to spawned processes: a pool's, a DataLoader's or any other.

A forked process has its parent's definitions. A spawned one would look for them in a script. So
they travel by value, when it starts and in each message. Its results name them.
"""

import functools
import multiprocessing
import pickle
import sys
from multiprocessing import context, pool, reduction
from typing import Any

from ddp_notebook._compat import process_queues
from ddp_notebook.serialization import main_module

_has_spawned = False


def install() -> None:
    reduction.ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]


def _by_value(pickler: object, item: Any) -> Any:
    global _has_spawned
    is_starting = context.get_spawning_popen() is not None
    _has_spawned |= is_starting
    if is_starting and item is pool.worker:  # type: ignore[attr-defined]
        return functools.partial, (process_queues.pool_worker,)
    in_script = hasattr(sys.modules["__main__"], "__file__")  # under %run, the child imports it
    if in_script or not main_module.is_definition(item) or not (is_starting or _is_for_spawned()):
        return NotImplemented
    parcel = main_module.pack(item)
    # A process that is running may have made its own of a global.
    if lack := parcel.lack(lambda name: not is_starting and name != parcel.name):
        raise pickle.PicklingError(lack)
    return _load, (parcel,)


def _is_for_spawned() -> bool:
    """Whether the message that is being pickled may go to a process that this one spawns."""
    for_forks = process_queues.writes_for_forks()
    is_rank = multiprocessing.parent_process() is None
    return not for_forks and (_has_spawned or (is_rank and for_forks is not None))


def _load(parcel: main_module.Parcel) -> Any:
    install()  # this process may spawn others
    return main_module.unpack(parcel)
