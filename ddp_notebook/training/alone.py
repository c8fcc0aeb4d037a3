"""Lets one process work as if it had no peers, and then go back to them."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch.distributed as dist

from ddp_notebook._compat import accelerate, c10d
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.training import process

# LOCAL_RANK stays, since programs choose their device by it.
_VARIABLES = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": "0"}
_VARIABLES |= {"GROUP_WORLD_SIZE": "1", "ROLE_RANK": "0", "ROLE_WORLD_SIZE": "1"}


@contextlib.contextmanager
def world_of_one() -> Iterator[None]:
    """Within the block this process is rank 0 of 1. It needs no peer to begin or to end.

    The default group is a new one, with the same backend. It and every group made within the block
    are destroyed at the end. Whatever holds an earlier group, as DDP does, still uses that.
    """
    process.ensure_group()
    backend, device = dist.get_backend(), dist.group.WORLD.bound_device_id  # type: ignore[union-attr]
    with _variables_replaced(), accelerate.state_set_aside(), c10d.default_group_set_aside():
        with attributes_kept(sys, "excepthook"):  # torch wraps it once more on each init
            store = dist.HashStore()
            dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=device)
        yield


@contextlib.contextmanager
def _variables_replaced() -> Iterator[None]:
    earlier = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    os.environ.update({name: _VARIABLES[name] for name in earlier})
    try:
        yield
    finally:
        os.environ.update(earlier)
