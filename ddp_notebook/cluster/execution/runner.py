"""Runs jobs on the ranks, and recovers from their faults so that the next job can run."""

import functools
import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ddp_notebook import logs
from ddp_notebook.cluster.config.planning import Plan
from ddp_notebook.cluster.execution.following import Follower
from ddp_notebook.cluster.execution.job import Job, State
from ddp_notebook.cluster.execution.supervisor import Supervisor
from ddp_notebook.cluster.launch.worker_group import WorkerGroup
from ddp_notebook.cluster.recovery.regrouping import ContextLost, Regrouping
from ddp_notebook.cluster.recovery.repair import Repairer
from ddp_notebook.cluster.recovery.replacements import Replacements
from ddp_notebook.cluster.rpc.client import Calls, RanksGone, RpcClient
from ddp_notebook.cluster.rpc.keyboard import InterruptCount, held_interrupts, interruption
from ddp_notebook.cluster.rpc.waiting import GaveUp, WaitLimit
from ddp_notebook.diagnosis.judging import judge
from ddp_notebook.diagnosis.mistakes import silent_mistakes
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError, ClusterError, Refusal
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.replicas import Delivery
from ddp_notebook.records.requests import JobRequest, T
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.records.verdicts import CellEnding, Verdict
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.frontend import notebook_names, show_verdict
from ddp_notebook.views.verdict.text import earlier_fault_text, verdict_text
from ddp_notebook.views.words import ranks_text, spans

_log = logging.getLogger(__name__)
_ADVICE_AFTER_FAILURE = (
    "The next cell tries again. Meanwhile %ddp pull NAME --rank R still reaches the living ranks. "
    "To start afresh: %ddp restart"
)
_RESUME_SECONDS = 5.0
_OUTPUT_LINES = 20
_ATTEMPTS = 3  # of a repair during which ranks keep dying


class Runner:
    """The owner of a session's jobs. It runs one at a time, and resumes any that is not DONE."""

    def __init__(self, plan: Plan, workers: WorkerGroup, follower: Follower) -> None:
        self._plan, self._workers, self._rpc, self._follower = plan, workers, workers.rpc, follower
        self._idle: dict[int, Snapshot] = {}
        self._jobs: list[Supervisor] = []  # a repair's copy is a job within another's recovery
        self._regrouping: Regrouping | None = None  # until the group has been formed again
        self._repairer: Repairer | None = None  # until the last job's replicas have been compared
        self._replaced: dict[int, int | None] = {}  # exit codes, since the last report
        self._pointed_out: set[str] = set()  # the models whose silent mistake has been named
        self.failed: list[int] = []  # the ranks on which the last cell raised, root causes first
        self.last_cell: CellEnding | None = None
        self.replacements = Replacements(self._rpc)

    @property
    def unfinished(self) -> bool:
        self._jobs = [each for each in self._jobs if each.job.state is not State.DONE]
        return bool(self._jobs)

    @logs.marking_bugs()
    def run(
        self,
        work: JobRequest[T],
        ranks: Sequence[int],
        timeout: float | None = None,
        *,
        rank0_first: bool = False,
    ) -> tuple[dict[int, Outcome[T]], list[RankOutput]]:
        """Run a job to its end and recover from it. Raises if it failed or was interrupted."""
        self.prepare(timeout)
        if work.where != "utility":
            _warn(self._follower.look(work.args[0].code if work.where == "cell" else ""))
        rpc, outcomes, notes = self._rpc, dict[int, Outcome[T]](), list[str]()
        with held_interrupts(rpc.wake) as interrupts:
            rpc.transcripts.begin(ranks)
            rpc.logs.mark()
            try:
                for turn in [ranks[:1], ranks[1:]] if rank0_first and len(ranks) > 1 else [ranks]:
                    job = (supervisor := self.begin(work, turn, timeout)).job
                    job.evidence.out_of_turn = set(ranks) - set(turn)
                    job.evidence.is_cell = work.where == "cell"
                    supervisor.wait(interrupts)
                    verdict, more = self._conclude(job, WaitLimit(interrupts, job.deadline))
                    outcomes, notes = outcomes | job.outcomes, notes + more
                    if verdict or interrupts.count or self.unfinished:
                        break
            finally:
                outputs = rpc.transcripts.end()
        _warn([note for each in outcomes.values() for note in each.notes])
        mistakes = silent_mistakes({rank: each.samples for rank, each in outcomes.items()})
        _warn([line for key, line in mistakes.items() if key not in self._pointed_out])
        self._pointed_out.update(mistakes)
        failures = job.evidence.failures
        for rank, failure in failures.items():
            if failure.refused and work.where != "cell":
                raise ArgumentError(f"On rank {rank}: {failure.message}")
        if work.where != "utility":
            self.failed = sorted(failures) + sorted(job.evidence.consequences)
        if work.where == "cell":
            report = verdict_text(verdict) if verdict else "\n".join(notes)
            outcome = verdict.kind if verdict else "finished"
            self.last_cell = CellEnding(work.args[0].label, outcome, report)
        self._announce(verdict, notes, interrupted=interrupts.count > 0)
        return outcomes, outputs

    def begin(
        self, work: JobRequest[Any], ranks: Sequence[int], timeout: float | None = None
    ) -> Supervisor:
        """Send a job, and return without waiting for it."""
        job_id = self._rpc.new_id()
        changes = functools.partial(self._follower.changes, reload=work.where != "utility")
        self._workers.prompts.clear()
        calls = self._rpc.call_main(ranks, lambda r: requests.run_job(job_id, changes(r), work))
        self._jobs.append(Supervisor(self._workers, job_id, calls, self._idle, timeout))
        return self._jobs[-1]

    def rehearse(self, work: JobRequest[None], timeout: float) -> Verdict | None:
        """Run a job that is meant to fail, and recover from it without showing anything."""
        self.prepare()
        with held_interrupts(self._rpc.wake) as interrupts:
            (supervisor := self.begin(work, self._rpc.ranks, timeout)).wait(interrupts)
            return self._conclude(supervisor.job, WaitLimit(interrupts))[0]

    def prepare(self, timeout: float | None = None) -> None:
        """Finish any earlier job or recovery, and replace dead ranks. Raises to report a death."""
        if warning := self._workers.controller_warning():
            print(warning, file=sys.stderr)
        if self.unfinished or self._rpc.dead:
            verdict, notes, interrupted = self._resume(timeout)
            skipped = "What you have just asked for was not run."
            if verdict and verdict.kind == "died":
                verdict = replace(verdict, repairs=(*verdict.repairs, skipped))
                self._announce(verdict, [], interrupted)
            if interrupted:
                raise interruption("\n".join([skipped, *notes]))
            if self.unfinished:
                raise ClusterError("\n".join(notes))
            self._announce(None, notes)

    def update(self, ranks: Sequence[int]) -> None:
        """Bring these ranks up to date with the notebook, without a job."""
        _warn(self._follower.look())
        changes = functools.partial(self._follower.changes, reload=True)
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

    def _resume(self, timeout: float | None) -> tuple[Verdict | None, list[str], bool]:
        """Finish an earlier job or recovery. Returns the verdict, notes and whether interrupted.

        If no job is still on the ranks, an empty one is made to carry the recovery and new deaths.
        """
        rpc, deadline = self._rpc, time.monotonic() + (timeout or math.inf)
        for each in self._jobs:
            if each.job.state is State.RECOVERING and each.job.judged:
                each.job.enter(State.DONE)
        if not (on_ranks := self.unfinished):
            self._jobs.append(Supervisor(self._workers, rpc.new_id(), Calls(rpc), self._idle))
        job = (supervisor := self._jobs[-1]).job
        ended = job.state is State.RECOVERING  # while another thread drove it
        with held_interrupts(rpc.wake) as interrupts:
            rpc.transcripts.begin([])
            try:
                if (on_ranks or (rpc.dead and not self._regrouping)) and not ended:
                    job.resume(time.monotonic(), _RESUME_SECONDS)
                    supervisor.wait(interrupts)
                else:  # the ranks may be inside a recovery's own calls, which a poll would misread
                    supervisor.note_endings()
                    job.enter(State.RECOVERING)
                return *self._conclude(job, WaitLimit(interrupts, deadline)), interrupts.count > 0
            finally:
                rpc.transcripts.end()

    def _conclude(self, job: Job, limit: WaitLimit | None) -> tuple[Verdict | None, list[str]]:
        """Diagnose a STUCK or RECOVERING job, and recover the latter. Returns verdict and notes."""
        rpc, verdict = self._rpc, self._judge(job)
        notes, deaths, job.judged = [], dict(job.evidence.deaths), True
        if verdict:
            self._follower.note_fault()
        try:
            if job.state is State.STUCK:
                notes.append(_stuck_note(rpc, job.holdouts))
            else:
                self._follower.reconcile({r: each.epochs for r, each in job.outcomes.items()})
                with rpc.limited(limit):
                    self._recover(job, verdict, notes)
        except RanksGone as error:
            notes.append(f"{error}\nThe next cell will replace it.")
        except ContextLost as error:
            notes.append(str(error))
        except GaveUp as error:
            notes.append(f"The repair is not finished. {error}\n{_advice_after_giving_up(rpc)}")
        except ClusterError as error:
            notes.append(f"The repair failed. {error}\n{_ADVICE_AFTER_FAILURE}")
        if job.evidence.deaths != deaths:
            if verdict and not deaths:  # the death's verdict replaces this one
                notes.insert(0, earlier_fault_text(verdict, job.evidence.deaths))
            verdict = self._judge(job)
        if verdict or notes:
            _log.info("\n".join([verdict.headline if verdict else "After a job:", *notes]))
        return verdict and replace(verdict, repairs=tuple(notes)), notes

    def _judge(self, job: Job) -> Verdict | None:
        evidence, tail = job.evidence, self._rpc.logs.tail
        if not evidence.troubled:
            return None
        evidence.output = {r: tail(r, _OUTPUT_LINES, since_mark=True) for r in evidence.ranks}
        evidence.trained = {rank for rank, each in job.outcomes.items() if each.trained}
        evidence.unsynced = self.replacements.unsynced
        with logs.contained("explain the failure"):
            return judge(evidence, notebook_names())
        return Verdict("died" if evidence.deaths else "raised", (), "the cell failed", ())

    def _recover(self, job: Job, verdict: Verdict | None, notes: list[str]) -> None:
        """Form the group again if need be, and repair the replicas. A new death starts over."""
        # The replicas are compared for the job that broke the group, however late that is.
        repairer = self._repairer = self._repairer or Repairer(self._rpc, job, verdict)
        reason = job.regroup_reason
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if reason or self._regrouping:
                    repairer.regrouped = True
                    notes += self._regroup(reason, job)
                notes += self._repair(repairer)
                job.evidence.deaths |= self._replaced
                if self._replaced:
                    notes.append(self.replacements.advice(self._replaced))
                break
            except RanksGone:
                if self._regrouping or not attempts_left:
                    raise
                reason = f"{ranks_text(self._rpc.dead)} died during the repair"
        self._repairer, self._replaced = None, {}
        job.enter(State.DONE)

    def _repair(self, repairer: Repairer) -> list[str]:
        """Run the repair. An error in it becomes a note, so that later cells can still run."""
        try:
            return repairer.run(self._copy, self._replaced)
        except (GaveUp, RanksGone):
            raise
        except Exception as error:
            why = error if isinstance(error, Refusal) else logs.describe(error)
            return [f"The replicas were not compared, and may differ: run %ddp sync. {why}"]

    def _regroup(self, reason: str, job: Job) -> list[str]:
        regrouping = self._regrouping or Regrouping(self._plan, self._workers, reason)
        self._regrouping = regrouping
        try:
            regrouping.run(self._idle)
        finally:
            self._idle.clear()
            self._follower.started(regrouping.deaths)
            self.replacements.add(regrouping.deaths)
            self._replaced |= regrouping.deaths
            job.evidence.deaths = regrouping.deaths | job.evidence.deaths
        self._regrouping = None
        return regrouping.notes(self.replacements.incomplete)

    def _copy(self, source: int, deliveries: Mapping[int, Delivery]) -> str | None:
        """Copy state as a part of a repair. Returns the report if that fails."""
        rpc, limit = self._rpc, self._rpc.limit
        rpc.call_main([source], requests.prepare_sync(deliveries)).results()
        # That job makes the ranks forget the one before, so this comparison cannot be repeated.
        self._repairer = None
        job = (supervisor := self.begin(requests.repair(source, deliveries), rpc.ranks)).job
        with rpc.limited(None):  # a copy may take long, and shows a status of its own
            supervisor.wait(InterruptCount(), limit.is_refused if limit else None)
        replaced, self._replaced = self._replaced, {}
        verdict, notes = self._conclude(job, limit)
        # The report of the job that is being repaired says what to do about a death.
        self._replaced = replaced | (job.evidence.deaths if job.state is State.DONE else {})
        if verdict:
            return verdict.headline if self._replaced != replaced else verdict_text(verdict)
        return "\n".join(notes) if job.state is State.STUCK else None

    def _announce(
        self, verdict: Verdict | None, notes: list[str], interrupted: bool = False
    ) -> None:
        if verdict is None and notes:
            print("\n".join(notes), file=sys.stderr)
        if verdict and verdict.culprits:
            show_verdict(verdict)
        if interrupted:
            raise interruption(verdict_text(verdict) if verdict else "the cell had already ended")
        if verdict:
            raise RankError(verdict)


def _warn(notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)


def _advice_after_giving_up(rpc: RpcClient) -> str:
    busy = [rank for rank in rpc.living if rpc.workers[rank].busy]
    stopped = [rank for rank in busy if rpc.workers[rank].stopped] or busy
    replacing = f" To give up only the variables there: %ddp restart --ranks {spans(stopped)}"
    return (
        "The next cell goes on with it. Meanwhile %ddp pull NAME --rank R reaches the ranks that "
        f"answer.{replacing if 0 < len(stopped) < len(rpc.ranks) else ''}"
    )


def _stuck_note(rpc: RpcClient, busy: Sequence[int]) -> str:
    if not busy:
        return "A background thread is still communicating. The repair waits for it: try again."
    return (
        f"Still busy: {rpc.describe(busy)}. Nothing can run until that ends, and all variables "
        "are kept: %ddp pull still works. Try again later, or give up only the variables there "
        f"with %ddp restart --ranks {spans(busy)}"
    )
