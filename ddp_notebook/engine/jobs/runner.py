"""Runs one job on this rank, and reports how it ended."""

import asyncio
import bdb
import contextlib
import gc
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_ddp, torch_frames
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.group import Group
from ddp_notebook.engine.distributed.stream_hooks import nccl_aborts_by_itself
from ddp_notebook.engine.features.memory.garbage import Collector
from ddp_notebook.engine.features.memory.meter import Meter
from ddp_notebook.engine.features.throughput import PaceMeter
from ddp_notebook.engine.ipython import debugging
from ddp_notebook.engine.ipython.console import Console
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs import failures
from ddp_notebook.engine.jobs.changes import ChangeApplier
from ddp_notebook.engine.jobs.observer import Observer
from ddp_notebook.engine.jobs.pause_check import rejoin
from ddp_notebook.engine.jobs.pause_guard import preserved
from ddp_notebook.engine.recovery.mistakes import MistakeDetector
from ddp_notebook.engine.recovery.progress import ProgressTracker
from ddp_notebook.engine.recovery.rollback import Rollback
from ddp_notebook.engine.recovery.sharded_models import ShardedModels
from ddp_notebook.engine.recovery.summaries import Summarizer, unreduced_parameters
from ddp_notebook.engine.runtime import memory_totals, tracebacks
from ddp_notebook.engine.runtime.interrupts import Aborted, Interrupts
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.engine.runtime.training_threads import TrainingThreads
from ddp_notebook.logs import marking_bugs
from ddp_notebook.records.jobs import CatchUp, Outcome
from ddp_notebook.records.messages import Paused
from ddp_notebook.records.replicas import Samples
from ddp_notebook.records.snapshots import LeftGroups, Snapshot
from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.training import cuda_graphs, metrics, model_records

# What a job that we stop may end with. The last two come of refusing it its input.
_STOPS = (KeyboardInterrupt, asyncio.CancelledError, Aborted, EOFError, bdb.BdbQuit)
_log = logging.getLogger(__name__)
_CONTEXT_LOST = "a GPU's context was lost"
_SAVE_SECONDS = 0.5  # for which one request waits, before the notebook has to ask again


@dataclass(eq=False)
class Executor:
    """The runner of jobs, such as cells and copies between ranks, and the handler of aborts."""

    _group: Group
    _tracker: OperationTracker
    _interrupts: Interrupts
    _variables: Variables
    _progress: ProgressTracker
    _summarizer: Summarizer
    _rollback: Rollback | None
    _console: Console
    _observer: Observer
    _catching_up: ChangeApplier
    _sampler: MistakeDetector
    _sharded: ShardedModels
    _threads: TrainingThreads
    _pacer: PaceMeter
    _meter: Meter
    _collector: Collector
    _faulted = _running = _paused = unfinished_backward = False
    _broken_in_pause = ""
    _error: BaseException | None = None
    last_error: BaseException | None = None

    async def run(
        self, job: int, changes: CatchUp, work: Callable[[], Any], *, keep_last_error: bool
    ) -> Outcome[Any]:
        """Run `work`, which may be async. `keep_last_error` leaves that for the debugger."""
        if not keep_last_error:
            self._release_frames()
            self._collector.collect_if_due()
        try:
            with self._console.watched():
                return await self._run(job, changes, work)
        finally:
            self._collector.note_job()
            if self._error is None:  # else at the next job: a broken group must not be freed here
                self._collector.collect_if_due()
            self.last_error, self._error = self.last_error if keep_last_error else self._error, None

    async def _run(self, job: int, changes: CatchUp, work: Callable[[], Any]) -> Outcome[Any]:
        self._began_ns = time.time_ns()
        if not self._paused:
            metrics.recorder.reset(changes.next_steps)
            self._threads.begin_job()
        self._progress.name_objects_after(job)
        if not self._threads.alive:  # or it would find its records gone in the middle of a step
            self._begin_records()
        value, notes, compiled = None, [], _last_compile()
        with self._interrupts.during(job):
            self._running = True
            try:
                notes = [] if self._paused else self._catching_up.apply(changes)
                value = work()
                value = await value if asyncio.iscoroutine(value) else value
                if self._group.on_device:
                    self._await_device()
            except BaseException as error:
                self._error, value = error, None
            self._running = False
        debugging.stop_tracing()
        if not self._threads.alive:
            torch_ddp.leave_forward()
        try:
            if not (self._error and self._group.on_device):  # or the device may be stuck
                metrics.recorder.flush()
            outcome = self._outcome(job, value, compiled=self._compiled_since(compiled))
            if self._threads.overlap_the_job and not outcome.snapshot.thread_trains:
                # That thread has begun to train while the outcome was read.
                outcome = self._outcome(job, value, compiled=outcome.compiled)
            return replace(outcome, notes=tuple(notes))
        except Exception as error:  # a lost CUDA context fails here too: keep the first error
            failure = tracebacks.describe(self._error or error)
            return Outcome(Snapshot(broken="a rank's state could not be read"), failure=failure)

    def _begin_records(self) -> None:
        self._progress.begin_job()
        self._sampler.begin_job()
        if not self._paused:
            self._sharded.begin_job()
            self._pacer.begin_job()
        if self._rollback:
            self._rollback.begin_job()

    @contextlib.contextmanager
    def suspended(self, token: int, step: int) -> Iterator[None]:
        """Put the running job aside, and tell the notebook. Other jobs may run in the block."""
        if self._group.on_device:
            self._await_device()
        metrics.recorder.flush()
        with (
            attributes_kept(self, "_began_ns", "_running", "_paused", "unfinished_backward"),
            self._progress.job_kept(),
            self._sampler.job_kept(),
            preserved(self._variables, self._group.device),
        ):
            self._running, self._paused = False, True
            nanny.send(Paused(token, step, self._observer.at_rest(broken="")))
            yield
            self._sharded.reshard()
            self._release_frames()  # the run needs the memory that a failed cell's frames hold
            self._broken_in_pause = self._broken()
        if self._rollback and not self._rollback.at_risk:
            self._rollback.begin_job()

    def memory_use(self) -> MemoryUse:
        return self._meter.measure(self.last_error, running=self._running or self._paused)

    def rejoin(self, token: int, ranks: Sequence[int]) -> None:
        own = Snapshot(self._tracker.issued(), broken=self._broken_in_pause)
        rejoin(self._tracker, own, self._interrupts.at_boundary, token, ranks)

    def work_snapshot(self) -> Snapshot | None:
        """A snapshot, unless neither a job nor a training thread is running."""
        return self.snapshot(False, True) if self._running or self._threads.alive else None

    def _await_device(self) -> None:
        """Wait for the job's kernels. Otherwise a stuck one would hang a later cell."""
        since = time.time_ns()
        self._group.accelerator.synchronize()
        self._interrupts.guard()
        self._tracker.calls.note_all_done(since)
        if self._rollback:
            self._rollback.forget()
        self._tracker.errors()
        self._tracker.raise_errors()

    def _compiled_since(self, moment: int) -> tuple[str | None, ...]:
        models = [each for each in model_records.live() if each.capture.compiled > moment]
        return tuple(map(self._variables.name_of, sorted(models, key=lambda each: each.recency)))

    @marking_bugs()
    def _outcome(self, job: int, value: Any, *, compiled: tuple[str | None, ...]) -> Outcome[Any]:
        self._group.remember()
        raised = self._error
        if raised and self._group.accelerator.error():
            return Outcome(Snapshot(broken=_CONTEXT_LOST), failure=tracebacks.describe(raised))
        failure = failures.describe(raised, self._meter) if raised else None
        self._tracker.failed |= bool(failure and failure.transport)
        # A thread's models are in the middle of some step, and differ by rank, for no fault.
        threaded = self._threads.overlap_the_job
        models = [] if threaded else model_records.live()
        busy = (w for w in models if torch_ddp.awaited_gradients(w.ddp) is not None)
        halfway = [each for each in busy if raised or not torch_ddp.finalizes_by_hand(each.ddp)]
        self.unfinished_backward = bool(halfway)
        # A reducer that was waiting for its all-reduces already counts itself idle.
        frames = traceback.walk_tb(raised.__traceback__ if raised else None)
        in_backward = any(torch_frames.is_backward(frame.f_code) for frame, _ in frames)
        # On a stream, backward returns before its all-reduces have run.
        queued = raised and not threaded and self._tracker.calls.ran_backward(since=self._began_ns)
        if in_backward or queued:
            halfway += filter(None, [model_records.last_used()])
        self._progress.note_unfinished(halfway)
        # These frames hold the group, and a recovery is quicker when nothing does.
        failures.clear_frames(raised, under=os.path.dirname(dist.__file__))
        # Lightning turns an Interrupt into an exit.
        cause = raised.__context__ if isinstance(raised, SystemExit) else raised
        stopped = isinstance(cause, _STOPS)
        return Outcome(
            snapshot=replace(self._observer.at_rest(broken=self._broken()), thread_trains=threaded),
            value=value,
            failure=failure,
            stopped=stopped and self._interrupts.was_stopped(job),
            epochs=self._variables.epochs(),
            # After an error the device may be stuck, and reading checksums would block.
            replicas={} if raised or threaded else self._summarizer.trained_models(),
            samples=Samples() if raised or threaded else self._sampler.take(),
            compiled=compiled,
            trained=bool(self._progress.touched() or self._progress.steps),
            unreduced=tuple(unreduced_parameters()) if halfway and not raised else (),
        )

    def snapshot(self, full: bool, thorough: bool = False) -> Snapshot:
        """Take a snapshot, on the side thread. The GPU is not read while a graph is captured."""
        with cuda_graphs.reading() as allowed:
            if allowed or not self._running:
                pace = self._pacer.pace() if self._running and not self._paused else None
                return replace(
                    self._snapshot(full, thorough), pace=pace, resident=memory_totals.resident()
                )
        issued = self._tracker.issued()
        return Snapshot(issued, may_be_stuck=True, activity="capturing a CUDA graph")

    def _snapshot(self, full: bool, thorough: bool) -> Snapshot:
        running, broken = self._running, self._broken()
        # On a lost context nothing that was issued will run, and the recorder cannot be read.
        if not running and self._group.accelerator.error():
            return Snapshot(broken=_CONTEXT_LOST)
        try:
            return self._observer.snapshot(running, broken, full=full, thorough=thorough)
        except RuntimeError:
            if not self._group.accelerator.error():
                raise
            return Snapshot(broken=_CONTEXT_LOST, activity="running")

    def prepare_abort(self, job: int, waiter: bool, faulted: bool) -> bool:
        self._faulted = faulted
        if self._rollback:
            self._rollback.open()
        self._interrupts.release(job, waiter=waiter)
        if self._rollback is None:
            return True
        return self._rollback.save(self._has_pending, _SAVE_SECONDS)

    def abort(self, in_time: bool) -> None:
        _log.info("Aborting the groups")
        if self._rollback:
            # In these modes torch aborts by itself, before anything can be saved.
            by_torch = self._faulted and nccl_aborts_by_itself()
            self._rollback.close(trusted=in_time and not by_torch)
            if self._rollback.at_risk:  # its values that are not read yet will be garbage
                metrics.recorder.discard()
        self._group.abort()

    def leave(self) -> LeftGroups:
        left, rollback = self._group.leave(), self._rollback
        if rollback is None or left.device_error:
            return left
        if rollback.aborted:
            rollback.restore()
        if self.last_error and failures.is_out_of_memory(self.last_error):
            failures.clear_frames(self.last_error)  # the repair needs memory too
            gc.collect()
            torch.accelerator.empty_cache()  # NCCL allocates outside torch's cache
        undone, unsaved = rollback.undone, rollback.unsaved
        rollback.undone, rollback.unsaved = False, ()  # each is reported once
        return replace(left, undid_steps=undone, unprotected=rollback.lost, unsaved=unsaved)

    def before_read(self) -> None:
        """Make the device's memory fit to be pulled, without waiting for a stuck stream."""
        if threading.current_thread() is threading.main_thread():
            self._group.accelerator.synchronize()
            self._sharded.abandon_steps()
        elif self._rollback and self._rollback.aborted and not self._running:
            self._rollback.restore(patience=_SAVE_SECONDS)

    def _has_pending(self) -> bool:
        return any(not op.done for op in self._tracker.operations(places=False))

    def _broken(self) -> str:
        if self._tracker.failed or (self._group.on_device and self._tracker.errors()):
            return "a collective had failed"
        if self.unfinished_backward:
            return "DDP had not finished a backward"
        return "" if dist.is_initialized() else "the group had been destroyed"

    def _release_frames(self) -> None:
        """Drop the last error. Its frames hold activations, which may have filled the memory."""
        error, self.last_error = self.last_error, None
        if error is not None:
            exhausted = failures.is_out_of_memory(error)
            failures.clear_frames(error)
            del error
            if exhausted:
                gc.collect()  # slow, but those frames may have held cycles


def _last_compile() -> int:
    return max((watched.capture.compiled for watched in model_records.live()), default=0)
