"""Puts a running job aside for a pause, and checks that the ranks can go on with it."""

import contextlib
import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook.diagnosis import deadlock
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs.abort import AbortHandler
from ddp_notebook.engine.jobs.pause_guard import preserved
from ddp_notebook.engine.jobs.snapshots import Snapshots
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.recovery.sharded_models import ShardedModels
from ddp_notebook.engine.runtime.interrupts import Interrupts
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records.messages import Paused
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.training import metrics

_POLL_SECONDS = 0.002
_OUT_OF_STEP = (
    "A --now cell has left the ranks out of step, and could not be repaired then, so the run has "
    "stopped between two steps. Run its cell again."
)


@dataclass(eq=False, kw_only=True)
class JobSuspender:
    """The beginning and the end of a pause, on the main thread."""

    jobs: JobStack
    interrupts: Interrupts
    tracker: OperationTracker
    aborts: AbortHandler
    snapshots: Snapshots
    variables: Variables
    sharded: ShardedModels
    device: torch.device
    _broken = ""  # why the group needed a recovery as the last pause ended

    @contextlib.contextmanager
    def suspended(self, token: int, step: int) -> Iterator[None]:
        """Put the running job aside, and tell the notebook. Other jobs may run in the block."""
        self.aborts.await_device()
        metrics.recorder.flush()
        with preserved(self.variables, self.device), self.jobs.paused(), metrics.recorder.paused():
            snapshot = self.snapshots.observer.at_rest(broken="", device_idle=True)
            nanny.send(Paused(token, step, snapshot))
            yield
            self.sharded.reshard()
            self.jobs.forget_last_error()  # the run needs the memory that its frames hold
            self._broken = self.snapshots.broken()
        self.jobs.current.steps.throughput.restart()
        if (rollback := self.aborts.rollback) and not rollback.at_risk:
            rollback.reset()

    def rejoin(self, token: int, ranks: Sequence[int]) -> None:
        """Wait for these ranks on the group's store, and raise unless their collectives pair up.

        The notebook repairs what a cell in the pause has broken. But it may have been killed, or
        have given up on a rank, and the run would then match its all-reduces with that cell's.
        """
        if not dist.is_initialized():
            raise RuntimeError(_OUT_OF_STEP)
        world: Any = dist.group.WORLD
        store, keys = world.get_group_store(), {r: f"ddp_notebook/pause/{token}/{r}" for r in ranks}
        own = Snapshot(self.tracker.issued(), broken=self._broken)
        store.set(keys[dist.get_rank()], pickle.dumps(own))
        began = time.monotonic()
        with self.tracker.blocking_call("the end of a pause", "", tuple(ranks)):
            while not store.check(list(keys.values())):
                self.interrupts.at_boundary()
                time.sleep(min(_POLL_SECONDS + (time.monotonic() - began) / 20, 0.1))
        snapshots = {rank: pickle.loads(store.get(key)) for rank, key in keys.items()}
        if any(each.broken for each in snapshots.values()) or not deadlock.level(snapshots):
            raise RuntimeError(_OUT_OF_STEP)
