"""Runs jobs on the ranks, one at a time, and takes each through its recovery."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker
from ddp_notebook.coordinator.jobs.job import Job, State
from ddp_notebook.coordinator.jobs.retries import Retrier
from ddp_notebook.coordinator.jobs.runs import AnyRun, Run, error_of
from ddp_notebook.coordinator.jobs.supervisor import Supervisor
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import Transcript
from ddp_notebook.coordinator.recovery.concluding import Recovery
from ddp_notebook.coordinator.rpc.client import Calls
from ddp_notebook.coordinator.rpc.waiting import WaitLimit
from ddp_notebook.diagnosis.mistakes import silent_mistakes
from ddp_notebook.records import requests
from ddp_notebook.records.effects import merged
from ddp_notebook.records.errors import ClusterError, InterruptCount, interruption
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.requests import JobRequest, T
from ddp_notebook.records.roster import EndedCell, OpenCell
from ddp_notebook.records.series import Event
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.records.verdicts import CellEnding, Evidence, Verdict
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.verdict.text import verdict_text

_RESUME_SECONDS = 5.0


class Runner:
    """The owner of a session's jobs. It runs one at a time, and resumes any that is not DONE.

    The jobs in a pause have a runner of their own, which is told how the `idle` ranks stand.
    """

    def __init__(
        self,
        plan: Plan,
        workers: WorkerGroup,
        tracker: ChangeTracker,
        idle: Mapping[int, Snapshot] | None = None,
    ) -> None:
        self._workers, self._rpc, self._tracker = workers, workers.rpc, tracker
        self._idle = dict(idle or {})
        self._jobs: list[Supervisor] = []  # a repair's copy is a job within another's recovery
        self._recovery = Recovery(plan, workers, tracker, self._idle, self.begin)
        self._pointed_out: set[str] = set()  # the models whose silent mistake has been named
        self.failed: list[int] = []  # the ranks on which the last cell raised, root causes first
        self.last_cell: CellEnding | None = None
        self.replacements = self._recovery.replacements
        self.on_cell: Callable[[OpenCell | EndedCell | None], None] = lambda _: None
        self._retrier = Retrier(self, workers, tracker)

    @property
    def unfinished(self) -> bool:
        self._jobs = [each for each in self._jobs if each.job.state is not State.DONE]
        return bool(self._jobs)

    @property
    def left_broken(self) -> bool:
        """Whether an unfinished job has aborted the group, or its recovery has left it."""
        return self.unfinished and any(
            each.job.aborted or each.job.state is State.RECOVERING for each in self._jobs
        )

    def run(
        self,
        work: JobRequest[T],
        ranks: Sequence[int],
        timeout: float | None = None,
        *,
        rank0_first: bool = False,
    ) -> tuple[dict[int, Outcome[T]], list[RankOutput]]:
        """Run a job to its end and recover from it. Raises if it failed or was interrupted."""
        run = self.new_run(work, ranks, timeout, rank0_first=rank0_first)
        with (caller := callers.current()).held_interrupts() as interrupts:
            self._rpc.transcripts.show(run.transcript, caller.area)
            self.drive(run, interrupts)
        run.show_ending(caller.area)
        if error := run.error:
            raise error
        return run.outcomes, run.transcript.outputs()

    def new_run(
        self, work: JobRequest[T], ranks: Sequence[int], timeout: float | None, *, rank0_first: bool
    ) -> Run[T]:
        """Get the ranks ready for this work, as `prepare` does. Nothing is sent until `advance`."""
        self.prepare(timeout)
        if work.where != "utility":
            self._tracker.begin()
        self._rpc.logs.mark()
        turns = [ranks[:1], ranks[1:]] if rank0_first and len(ranks) > 1 else [ranks]
        return Run(work, ranks, timeout, turns, Transcript(ranks), moved=self._tracker.moved)

    def advance(self, run: AnyRun) -> Supervisor:
        """Send a run's next turn, unless one is under way."""
        if run.supervisor is None:
            self._retrier.prepare(run)
            self._rpc.transcripts.receive_into(run.transcript)
            job = self._rpc.new_id()
            if run.work.where == "cell":
                cell, left = run.work.args[0], run.retries.left if run.retries else None
                self.on_cell(
                    OpenCell(job, cell, run.token, run.ranks, run.turns, run.timeout, left)
                )
            run.supervisor = self.begin(run.work, turn := run.turns.pop(0), run.timeout, job)
            run.supervisor.job.evidence.out_of_turn = set(run.ranks) - set(turn)
            run.supervisor.job.evidence.is_cell = run.work.where == "cell"
            run.supervisor.job.evidence.alone = run.function == "map"
        return run.supervisor

    def drive(
        self,
        run: AnyRun,
        interrupts: InterruptCount,
        gate: AbstractContextManager[object] | None = None,
    ) -> None:
        """Take a run to its end, from wherever it is, and recover. The run then says how it ended.

        Any thread may do this. `gate` is `Supervisor.wait`'s.
        """
        with self._rpc.transcripts.driving(run.transcript):
            while True:
                job = (supervisor := self.advance(run)).job
                supervisor.wait(interrupts, gate=gate)
                run.verdict, notes = self._recovery.conclude(
                    job, WaitLimit(interrupts, job.deadline)
                )
                run.outcomes, run.notes = run.outcomes | job.outcomes, run.notes + notes
                run.supervisor = None
                if self._retrier.retry(run, job, interrupts):
                    continue
                if run.verdict or interrupts.count or self.unfinished or not run.turns:
                    break
            self._retrier.finish(run)
            run.interrupted = interrupts.count > 0
            self._sum_up(run, job.evidence)
            if run.verdict and run.transcript.charted and not run.interrupted:
                ranks = run.verdict.culprits if run.function == "map" else None
                self._rpc.transcripts.mark(Event("fault", run.verdict.headline), ranks)
            with self._rpc.transcripts.lock:  # a kernel that attaches sees it running, or ended
                run.ended = True

    def _sum_up(self, run: AnyRun, evidence: Evidence) -> None:
        run.add_divergences()
        where, verdict = run.work.where, run.verdict
        run.warnings += [note for each in run.outcomes.values() for note in each.notes]
        samples = {rank: each.samples for rank, each in run.outcomes.items()}
        mistakes = silent_mistakes(samples, len(self._rpc.ranks))
        run.warnings += [line for key, line in mistakes.items() if key not in self._pointed_out]
        self._pointed_out.update(mistakes)
        for rank, failure in evidence.failures.items():
            if failure.refused and where != "cell":
                run.refusal = f"On rank {rank}: {failure.message}"
                return
        if where != "utility":
            culprits = verdict.culprits if verdict else ()
            raised = sorted(evidence.failures, key=lambda rank: (rank not in culprits, rank))
            self.failed = raised + sorted(evidence.consequences)
        if where == "cell":
            outcomes = map(run.outcomes.get, run.ranks)
            run.effects = merged([each.effects if each else None for each in outcomes])
            report = verdict_text(verdict) if verdict else "\n".join(run.notes)
            self.last_cell = CellEnding(run.label, verdict.kind if verdict else "finished", report)

    def begin(
        self,
        work: JobRequest[Any],
        ranks: Sequence[int],
        timeout: float | None = None,
        number: int | None = None,
    ) -> Supervisor:
        """Send a job, and return without waiting for it."""
        job_id = number or self._rpc.new_id()
        changes = functools.partial(self._tracker.changes, reload=work.where != "utility")
        self._workers.prompts.clear()
        calls = self._rpc.call_main(ranks, lambda r: requests.run_job(job_id, changes(r), work))
        return self._add_job(job_id, calls, timeout)

    def take_over(self, job: int, ranks: Sequence[int], timeout: float | None) -> Supervisor:
        """Supervise a cell's job that an earlier coordinator has sent. It may have ended."""
        calls = self._rpc.call_main(ranks, requests.outcome_of(job))
        self._rpc.send_queued(directly=True)  # a rank may have yet to join the controller
        supervisor = self._add_job(job, calls, timeout)
        supervisor.job.evidence.is_cell = job >= 0
        return supervisor

    def carry_out(
        self, work: JobRequest[Any], ranks: Sequence[int], stop: InterruptCount, limit: WaitLimit
    ) -> tuple[Job, list[str]]:
        """Run one of our own jobs within `drive`, and recover. Returns it with the notes."""
        (supervisor := self.begin(work, ranks)).wait(stop)
        return supervisor.job, self._recovery.conclude(supervisor.job, limit)[1]

    def finish_recovery(self, limit: WaitLimit) -> tuple[Job, list[str]]:
        """Within `drive`, replace dead ranks and go on with a recovery, unless a job is STUCK."""
        for each in self._jobs:
            if each.job.state is State.RECOVERING:
                each.job.enter(State.DONE)
        if self.unfinished:
            return self._jobs[-1].job, []
        supervisor = self._add_job(self._rpc.new_id(), Calls(self._rpc))
        supervisor.note_endings()
        supervisor.job.enter(State.RECOVERING)
        return supervisor.job, self._recovery.conclude(supervisor.job, limit)[1]

    def rehearse(self, work: JobRequest[None], timeout: float) -> Verdict | None:
        """Run a job that is meant to fail, and recover from it without showing anything."""
        self.prepare()
        with callers.current().held_interrupts() as interrupts:
            (supervisor := self.begin(work, self._rpc.ranks, timeout)).wait(interrupts)
            return self._recovery.conclude(supervisor.job, WaitLimit(interrupts))[0]

    def prepare(self, timeout: float | None = None) -> None:
        """Finish any earlier job or recovery, and replace dead ranks. Raises to report a death."""
        if warning := self._workers.controller_warning():
            _warn([warning])
        if self.unfinished or self._rpc.dead:
            verdict, notes, interrupted = self._resume(timeout)
            skipped = "What you have just asked for was not run."
            if verdict and verdict.kind == "died":
                verdict = replace(verdict, repairs=(*verdict.repairs, skipped))
                raise error_of(verdict, interrupted=interrupted) or RankError(verdict)
            if interrupted:
                raise interruption("\n".join([skipped, *notes]))
            if self.unfinished:
                raise ClusterError("\n".join(notes))
            self.on_cell(None)
            _warn(["\n".join(notes)] if notes else [])

    def update(self, ranks: Sequence[int]) -> None:
        """Bring these ranks up to date with the notebook, without a job."""
        self._tracker.begin()
        changes = functools.partial(self._tracker.changes, reload=True)
        notes = self._rpc.call_main(ranks, lambda rank: requests.catch_up(changes(rank))).results()
        _warn([note for own in notes.values() for note in own])

    def replace(self, ranks: Sequence[int]) -> list[str]:
        """Kill these ranks and start others in their place. Returns what to tell the user."""
        self._workers.require_controller()
        self._workers.kill(ranks)
        _, notes, interrupted = self._resume(None)
        if interrupted:
            raise interruption("\n".join(notes))
        return notes

    def _add_job(
        self, number: int, calls: Calls[Outcome[Any]], timeout: float | None = None
    ) -> Supervisor:
        supervisor = Supervisor(self._workers, number, calls, self._idle, timeout)
        self._jobs.append(supervisor)
        return supervisor

    def _resume(self, timeout: float | None) -> tuple[Verdict | None, list[str], bool]:
        """Finish an earlier job or recovery. Returns the verdict, notes and whether interrupted.

        If no job is still on the ranks, an empty one is made to carry the recovery and new deaths.
        """
        rpc, deadline = self._rpc, time.monotonic() + (timeout or math.inf)
        for each in self._jobs:
            if each.job.state is State.RECOVERING and each.job.judged:
                each.job.enter(State.DONE)
        if not (on_ranks := self.unfinished):
            self._add_job(rpc.new_id(), Calls(rpc))
        job = (supervisor := self._jobs[-1]).job
        ended = job.state is State.RECOVERING  # while another thread drove it
        caller, transcript = callers.current(), Transcript([])
        with caller.held_interrupts() as interrupts, rpc.transcripts.driving(transcript):
            rpc.transcripts.show(transcript, caller.area)
            if (on_ranks or (rpc.dead and not self._recovery.is_regrouping)) and not ended:
                job.resume(time.monotonic(), _RESUME_SECONDS)
                supervisor.wait(interrupts)
            else:  # the ranks may be inside a recovery's own calls, which a poll would misread
                supervisor.note_endings()
                job.enter(State.RECOVERING)
            return *self._recovery.conclude(
                job, WaitLimit(interrupts, deadline)
            ), interrupts.count > 0


def _warn(notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        callers.current().area.warn(note)
