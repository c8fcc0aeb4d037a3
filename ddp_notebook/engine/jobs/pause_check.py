"""Has the ranks check, as a pause ends, that their next collectives will pair up.

The notebook repairs what a cell in the pause has broken. But it may have been killed, or have
given up on a rank, and the run would then match its all-reduces with that cell's.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from ddp_notebook.diagnosis import deadlock
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.records.snapshots import Snapshot

_POLL_SECONDS = 0.002
_OUT_OF_STEP = (
    "A --now cell has left the ranks out of step, and could not be repaired then, so the run has "
    "stopped between two steps. Run its cell again."
)


def rejoin(
    tracker: OperationTracker,
    own: Snapshot,
    check: Callable[[], None],
    token: int,
    ranks: Sequence[int],
) -> None:
    """Wait for all these ranks on the group's store. `check` raises if the job is stopped."""
    if not dist.is_initialized():
        raise RuntimeError(_OUT_OF_STEP)
    world: Any = dist.group.WORLD
    store, keys = world.get_group_store(), {r: f"ddp_notebook/pause/{token}/{r}" for r in ranks}
    store.set(keys[dist.get_rank()], pickle.dumps(own))
    began = time.monotonic()
    with tracker.blocking_call("the end of a pause", "", tuple(ranks)):
        while not store.check(list(keys.values())):
            check()
            time.sleep(min(_POLL_SECONDS + (time.monotonic() - began) / 20, 0.1))
    snapshots = {rank: pickle.loads(store.get(key)) for rank, key in keys.items()}
    if any(each.broken for each in snapshots.values()) or not deadlock.level(snapshots):
        raise RuntimeError(_OUT_OF_STEP)
