"""Describes how a job has ended, and what it has left unfinished."""

import asyncio
import bdb
import os
import traceback
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from ddp_notebook._compat import torch_ddp, torch_frames
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.group import Group
from ddp_notebook.engine.features.memory.meter import Meter
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs import failures
from ddp_notebook.engine.jobs.snapshots import Snapshots
from ddp_notebook.engine.jobs.state import JobState
from ddp_notebook.engine.recovery.summaries import Summarizer, backward_error, unreduced_parameters
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.interrupts import Aborted, Interrupts
from ddp_notebook.logs import marking_bugs
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.replicas import Samples
from ddp_notebook.records.snapshots import CONTEXT_LOST, Snapshot
from ddp_notebook.training import model_records
from ddp_notebook.training.state.objects import TrainingObjects

# What a job that we stop may end with. The last two come of refusing it its input.
_STOPS = (KeyboardInterrupt, asyncio.CancelledError, Aborted, EOFError, bdb.BdbQuit)


@dataclass(eq=False, kw_only=True)
class OutcomeReader:
    """The maker of a job's `Outcome`. After an error it never waits for the device."""

    group: Group
    tracker: OperationTracker
    interrupts: Interrupts
    variables: Variables
    objects: TrainingObjects
    meter: Meter
    snapshots: Snapshots

    @marking_bugs()
    def read(self, job: JobState, *, threaded: bool) -> Outcome[Any]:
        """The outcome, without a value. `threaded` says that a thread of the user's has trained.

        That thread's models are in the middle of some step, and differ by rank, for no fault.
        """
        self.group.remember()
        raised, steps = job.error, job.steps
        if raised and self.group.accelerator.error():
            return Outcome(Snapshot(broken=CONTEXT_LOST), failure=tracebacks.describe(raised))
        failure = failures.describe(raised, self.meter) if raised else None
        self.tracker.failed |= bool(failure and failure.transport)
        halfway = self._note_unfinished(job, threaded)
        # These frames hold the group, and a recovery is quicker when nothing does.
        failures.clear_frames(raised, under=os.path.dirname(dist.__file__))
        # Lightning turns an Interrupt into an exit.
        cause = raised.__context__ if isinstance(raised, SystemExit) else raised
        # After an error the device may be stuck, and reading checksums would block.
        settled = not (raised or threaded)
        broken = self.snapshots.broken()
        snapshot = self.snapshots.observer.at_rest(broken=broken, device_idle=settled)
        if not threaded:
            steps.replicas.finish(failed=bool(raised))
        summarizer = Summarizer(self.variables, self.objects, steps.progress)
        return Outcome(
            snapshot=replace(snapshot, thread_trains=threaded),
            failure=failure,
            stopped=isinstance(cause, _STOPS) and self.interrupts.was_stopped(job.number),
            epochs=self.variables.epochs(),
            replicas=summarizer.trained_models() if settled else {},
            samples=steps.mistakes.take() if settled else Samples(shares=None),
            stepped=steps.clock.most_steps > 0,
            trained=bool(steps.progress.touched() or steps.clock.stepped()),
            unreduced=tuple(unreduced_parameters()) if halfway and not raised else (),
            backward_error=backward_error() if halfway else "",
            failed_backward=job.failed_backward,
        )

    def compiled_since(self, moment: int) -> tuple[str | None, ...]:
        """The names of the models that got compiled code since `last_compile` gave this."""
        models = [each for each in model_records.live() if each.recency[0] > moment]
        return tuple(map(self.variables.name_of, sorted(models, key=lambda each: each.recency)))

    def _note_unfinished(self, job: JobState, threaded: bool) -> bool:
        """Record the models that are halfway through a backward. Returns whether there are any."""
        raised, models = job.error, [] if threaded else model_records.live()
        busy = (each for each in models if torch_ddp.awaited_gradients(each.ddp) is not None)
        halfway = [each for each in busy if raised or not torch_ddp.finalizes_by_hand(each.ddp)]
        job.unfinished_backward = bool(halfway)
        # A reducer that was waiting for its all-reduces already counts itself idle.
        frames = traceback.walk_tb(raised.__traceback__ if raised else None)
        in_backward = any(torch_frames.is_backward(frame.f_code) for frame, _ in frames)
        # On a stream, backward returns before its all-reduces have run.
        queued = raised and not threaded and self.tracker.calls.ran_backward(since=job.began_ns)
        if in_backward or queued:
            halfway += filter(None, [model_records.last_used()])
        job.steps.progress.note_unfinished(halfway)
        return bool(halfway)


def last_compile() -> int:
    return max((record.recency[0] for record in model_records.live()), default=0)
