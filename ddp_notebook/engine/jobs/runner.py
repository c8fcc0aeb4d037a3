"""Runs one job on this rank."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ddp_notebook._compat import torch_ddp
from ddp_notebook.engine.features.memory.garbage import Collector
from ddp_notebook.engine.ipython import debugging
from ddp_notebook.engine.ipython.console import Console
from ddp_notebook.engine.jobs.abort import AbortHandler
from ddp_notebook.engine.jobs.changes import ChangeApplier
from ddp_notebook.engine.jobs.outcomes import OutcomeReader, last_compile
from ddp_notebook.engine.jobs.state import JobStack, JobState
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.interrupts import Interrupts
from ddp_notebook.records.jobs import CatchUp, Outcome
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.training import metrics


@dataclass(eq=False, kw_only=True)
class JobRunner:
    """The runner of jobs, such as cells and copies between ranks, on the main thread."""

    jobs: JobStack
    interrupts: Interrupts
    console: Console
    changes: ChangeApplier
    collector: Collector
    aborts: AbortHandler
    outcomes: OutcomeReader

    async def run(
        self, number: int, changes: CatchUp, work: Callable[[], Any], *, keep_last_error: bool
    ) -> Outcome[Any]:
        """Run `work`, which may be async. `keep_last_error` leaves that for the debugger."""
        if not keep_last_error:
            self.jobs.forget_last_error()
            self.collector.collect_if_due()
        job = self.jobs.begin(number)
        if not job.in_pause:
            metrics.recorder.reset(changes.next_steps, job.steps.clock, models=changes.run_models)
        try:
            with self.console.watched():
                outcome = await self._run(job, changes, work)
            if outcome.failure:
                job.batches.note_failure()
                self.aborts.sharded.drop_unaveraged_gradients(job.steps.clock)
            return outcome
        finally:
            self.collector.note_job()
            if job.error is None:  # else at the next job: a broken group must not be freed here
                self.collector.collect_if_due()
            if not keep_last_error:
                self.jobs.last_error = job.error
            job.error = None

    async def _run(self, job: JobState, changes: CatchUp, work: Callable[[], Any]) -> Outcome[Any]:
        value, notes, compiled, threads = None, [], last_compile(), self.jobs.threads
        with self.interrupts.during(job.number):
            job.running = True
            try:
                notes = [] if job.in_pause else self.changes.apply(changes)
                value = work()
                value = await value if asyncio.iscoroutine(value) else value
                self.aborts.await_device()
            except BaseException as error:
                job.error, value = error, None
            job.running = False
        debugging.stop_tracing()
        if not threads.alive:
            torch_ddp.leave_forward()
        try:
            if not (job.error and self.aborts.rollback):  # or the device may be stuck
                metrics.recorder.flush()
            names = self.outcomes.compiled_since(compiled)
            threaded = job.began_with_a_thread or threads.alive
            outcome = self.outcomes.read(job, threaded=threaded)
            if not threaded and threads.alive:  # it has begun to train while the outcome was read
                outcome = self.outcomes.read(job, threaded=True)
            return replace(outcome, value=value, notes=tuple(notes), compiled=names)
        except Exception as error:  # a lost CUDA context fails here too: keep the first error
            failure = tracebacks.describe(job.error or error)
            return Outcome(Snapshot(broken="a rank's state could not be read"), failure=failure)
