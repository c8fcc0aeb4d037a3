"""Gives a job that has stopped its verdict, and makes the ranks fit for the next one."""

import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ddp_notebook import logs
from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker
from ddp_notebook.coordinator.jobs.job import Job, State
from ddp_notebook.coordinator.jobs.supervisor import Supervisor
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.recovery.regrouping import CannotRegroup, Regrouping
from ddp_notebook.coordinator.recovery.repair import Repairer
from ddp_notebook.coordinator.recovery.replacements import Replacements
from ddp_notebook.coordinator.rpc.client import RanksGone, RpcClient
from ddp_notebook.coordinator.rpc.waiting import GaveUp, WaitLimit
from ddp_notebook.diagnosis.verdict import judge
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ClusterError, InterruptCount, Refusal
from ddp_notebook.records.replicas import Delivery
from ddp_notebook.records.requests import JobRequest
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.records.verdicts import Verdict
from ddp_notebook.views.verdict.text import earlier_fault_text, verdict_text
from ddp_notebook.views.words import ranks_text, spans

_log = logging.getLogger(__name__)
_ADVICE_AFTER_FAILURE = (
    "The next cell tries again. Meanwhile %ddp pull NAME --rank R still reaches the living ranks. "
    "To start afresh: %ddp restart"
)
_MEMORY_SECONDS = 3.0
_OUTPUT_LINES = 20
_ATTEMPTS = 3  # of a repair during which ranks keep dying


class Recovery:
    """The state of a recovery, which may outlast the job that needed it.

    It clears `idle` when it forms the group again. `begin` sends a job of the repair's own.
    """

    def __init__(
        self,
        plan: Plan,
        workers: WorkerGroup,
        tracker: ChangeTracker,
        idle: dict[int, Snapshot],
        begin: Callable[[JobRequest[Any], Sequence[int]], Supervisor],
    ) -> None:
        self._plan, self._workers, self._rpc, self._tracker = plan, workers, workers.rpc, tracker
        self._idle, self._begin = idle, begin
        self._regrouping: Regrouping | None = None  # until the group has been formed again
        self._repairer: Repairer | None = None  # until the last job's replicas have been compared
        self._replaced: dict[int, int | None] = {}  # exit codes, since the last report
        self.replacements = Replacements(self._rpc)

    @property
    def is_regrouping(self) -> bool:
        return self._regrouping is not None

    def conclude(self, job: Job, limit: WaitLimit | None) -> tuple[Verdict | None, list[str]]:
        """Diagnose a STUCK or RECOVERING job, and recover the latter. Returns verdict and notes."""
        rpc, verdict = self._rpc, self._judge(job)
        notes, deaths, job.judged = [], dict(job.evidence.deaths), True
        if verdict:
            self._tracker.note_fault()
        try:
            if job.state is State.STUCK:
                notes.append(_stuck_note(rpc, job.holdouts))
            else:
                self._tracker.reconcile({r: each.epochs for r, each in job.outcomes.items()})
                with rpc.limited(limit):
                    self._recover(job, verdict, notes)
        except RanksGone as error:
            notes.append(f"{error}\nThe next cell will replace it.")
        except CannotRegroup as error:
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
        evidence.trained = {r for r, each in job.outcomes.items() if each.trained or each.stepped}
        failed = ((rank, each.failed_backward) for rank, each in job.outcomes.items())
        evidence.failed_backwards = {rank: error for rank, error in failed if error}
        evidence.unsynced = self.replacements.unsynced
        evidence.resident = {rank: each.resident for rank, each in job.latest.items()}
        with logs.contained("explain the failure"):
            if -signal.SIGKILL in evidence.deaths.values() and not (job.judged or job.busy):
                evidence.memory = self._survivors_memory()
            lacks_names = any(f.type == "NameError" for f in evidence.failures.values())
            return judge(evidence, callers.notebook_names() if lacks_names else ())
        return Verdict("died" if evidence.deaths else "raised", (), "the cell failed", ())

    def _survivors_memory(self) -> dict[int, MemoryUse]:
        """One living rank's. It ran the same code as one that the system may have killed."""
        free = [rank for rank in self._rpc.living if not self._rpc.workers[rank].busy]
        return self._rpc.call_main(free[:1], requests.memory_use()).results_within(_MEMORY_SECONDS)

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
                    notes += self.replacements.advice(self._replaced)
                notes += repairer.last_notes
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
            self._tracker.started(regrouping.deaths)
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
        job = (supervisor := self._begin(requests.repair(source, deliveries), rpc.ranks)).job
        with rpc.limited(None):  # a copy may take long, and shows a status of its own
            supervisor.wait(InterruptCount(), limit.is_refused if limit else None)
        replaced, self._replaced = self._replaced, {}
        verdict, notes = self.conclude(job, limit)
        # The report of the job that is being repaired says what to do about a death.
        self._replaced = replaced | (job.evidence.deaths if job.state is State.DONE else {})
        if verdict:
            return verdict.headline if self._replaced != replaced else verdict_text(verdict)
        return "\n".join(notes) if job.state is State.STUCK else None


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
        "are kept: %ddp pull still works, with --rank R, on the ranks that answer. Try again "
        f"later, or give up only the variables there with %ddp restart --ranks {spans(busy)}"
    )
