"""Answers the notebook's question of what this rank is doing."""

from dataclasses import dataclass, replace

import torch.distributed as dist

from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.group import Group
from ddp_notebook.engine.jobs.observer import Observer
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.runtime import memory_totals
from ddp_notebook.records.snapshots import CONTEXT_LOST, Snapshot
from ddp_notebook.training import cuda_graphs


@dataclass(eq=False, kw_only=True)
class Snapshots:
    """The source of a rank's snapshots: what the observer sees, and the state of its job."""

    jobs: JobStack
    group: Group
    tracker: OperationTracker
    observer: Observer

    def take(self, full: bool, thorough: bool = False) -> Snapshot:
        """Take a snapshot, on the side thread. The GPU is not read while a graph is captured."""
        with cuda_graphs.reading() as allowed:
            job = self.jobs.current
            if allowed or not job.running:
                pace = job.steps.throughput.pace() if job.running and not job.in_pause else None
                snapshot = self._observe(full, thorough)
                return replace(snapshot, pace=pace, resident=memory_totals.resident())
        issued = self.tracker.issued()
        return Snapshot(issued, may_be_stuck=True, activity="capturing a CUDA graph")

    def broken(self) -> str:
        """Why the group needs a recovery before its next collective, or nothing."""
        if self.tracker.failed or (self.group.on_device and self.tracker.errors()):
            return "a collective had failed"
        if self.jobs.current.unfinished_backward:
            return "DDP had not finished a backward"
        return "" if dist.is_initialized() else "the group had been destroyed"

    def _observe(self, full: bool, thorough: bool) -> Snapshot:
        running, broken = self.jobs.current.running, self.broken()
        # On a lost context nothing that was issued will run, and the recorder cannot be read.
        if not running and self.group.accelerator.error():
            return Snapshot(broken=CONTEXT_LOST)
        try:
            return self.observer.snapshot(running, broken, full=full, thorough=thorough)
        except RuntimeError:
            if not self.group.accelerator.error():
                raise
            return Snapshot(broken=CONTEXT_LOST, activity="running")
