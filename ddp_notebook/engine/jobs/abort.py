"""Frees this rank from collectives that can never complete, and keeps its last good step."""

import gc
import logging
import threading
from dataclasses import dataclass, replace

from ddp_notebook import limits
from ddp_notebook._compat import c10d
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.group import Group
from ddp_notebook.engine.distributed.stream_hooks import nccl_aborts_by_itself
from ddp_notebook.engine.jobs import failures
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.recovery.rollback import Rollback
from ddp_notebook.engine.recovery.sharded_models import ShardedModels
from ddp_notebook.engine.runtime.interrupts import Interrupts
from ddp_notebook.records.snapshots import LeftGroups
from ddp_notebook.training import metrics

_log = logging.getLogger(__name__)
_SAVE_SECONDS = 0.5  # for which one request waits, before the notebook has to ask again


@dataclass(eq=False, kw_only=True)
class AbortHandler:
    """A rank's part in an abort, and the waits for its device that an abort can end.

    The notebook calls `prepare` and `abort` on the side thread, and then `leave` on the main one.
    There is a `rollback` if collectives are queued on a device's stream.
    """

    jobs: JobStack
    group: Group
    tracker: OperationTracker
    interrupts: Interrupts
    rollback: Rollback | None
    sharded: ShardedModels
    _faulted = False

    def prepare(self, job: int, waiter: bool, faulted: bool) -> bool:
        """Announce the abort, and begin to save the last good step. Returns whether it is saved."""
        self._faulted = faulted
        c10d.mute_log(True)  # before any rank aborts. Leaving the groups turns it on again.
        if self.rollback:
            self.rollback.open()
        self.interrupts.release(job, waiter=waiter)
        if self.rollback is None:
            return True
        return self.rollback.save(self._has_pending, _SAVE_SECONDS)

    def abort(self, in_time: bool) -> None:
        _log.info("Aborting the groups")
        dropped = []  # freed last: the allocator may be waiting for the device, with its lock held
        if self.rollback:
            # In these modes torch aborts by itself, before anything can be saved.
            by_torch = self._faulted and nccl_aborts_by_itself()
            sole = self.tracker.calls.sole_call()
            self.rollback.close(trusted=in_time and not by_torch, sole=sole)
            if self.rollback.at_risk:  # its values that are not read yet will be garbage
                dropped = metrics.recorder.discard()
        self.group.abort()
        dropped.clear()

    def leave(self) -> LeftGroups:
        """Drop the groups, and put the saved step back."""
        left, rollback, error = self.group.leave(), self.rollback, self.jobs.last_error
        if rollback is None or left.device_error:
            return left
        if rollback.aborted:
            rollback.restore()
        if error and limits.is_out_of_memory(error):
            failures.clear_frames(error)  # the repair needs memory too
            gc.collect()
        undone, unsaved = rollback.undone, rollback.unsaved
        rollback.undone, rollback.unsaved = False, ()  # each is reported once
        return replace(left, undid_steps=undone, unprotected=rollback.lost, unsaved=unsaved)

    def await_device(self) -> None:
        """Wait for the job's kernels, if it has any. A stuck one would hang a later cell."""
        if self.rollback is None:
            return
        with self.tracker.calls.synchronizing():
            self.group.accelerator.synchronize()
            self.interrupts.guard()
        self.rollback.forget()
        self.tracker.errors()
        self.tracker.raise_errors()

    def before_read(self) -> None:
        """Make the device's memory fit to be pulled, without waiting for a stuck stream."""
        if threading.current_thread() is threading.main_thread():
            self.group.accelerator.synchronize()
            self.sharded.abandon_steps()
        elif self.rollback and self.rollback.aborted and not self.jobs.current.running:
            self.rollback.restore(patience=_SAVE_SECONDS)

    def _has_pending(self) -> bool:
        return any(not op.done for op in self.tracker.operations(places=False))
