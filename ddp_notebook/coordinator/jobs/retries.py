"""Runs a cell again after a fault, under `--retries`. It draws nothing, so any thread may."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker
from ddp_notebook.coordinator.jobs.job import Job
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.rpc.waiting import WaitLimit
from ddp_notebook.diagnosis import retry_policy
from ddp_notebook.diagnosis.comparison import ReplicaComparison
from ddp_notebook.diagnosis.retry_policy import Fault
from ddp_notebook.records import requests
from ddp_notebook.records.errors import InterruptCount
from ddp_notebook.records.jobs import Epoch
from ddp_notebook.records.retries import Attempt, Readiness
from ddp_notebook.records.roster import RetriesLeft
from ddp_notebook.records.snapshots import CONTEXT_LOST
from ddp_notebook.views.words import alike, listed, ranks_text

if TYPE_CHECKING:
    from ddp_notebook.coordinator.jobs.runner import Runner
    from ddp_notebook.coordinator.jobs.runs import AnyRun

_log = logging.getLogger(__name__)
_ROUNDS = 5  # of getting the ranks ready, while more of them die
_FORGET_SECONDS = 30.0


@dataclass(eq=False)
class RetryHistory:
    """One run's retries so far, and what the coordinator knew of the ranks as it began."""

    key: int
    limit: int
    epochs: dict[int, dict[str, Epoch]]
    replacements: tuple[set[int], set[int], set[int]]  # the empty, the incomplete, and all ever
    faults: list[Fault] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    refusal: str = ""  # set by whoever ends the run on purpose

    @property
    def left(self) -> RetriesLeft:
        return RetriesLeft(self.key, self.limit - len(self.faults), self.epochs, self.replacements)


class _NoRetry(Exception):
    """The reason why a cell is not run again."""


class Retrier:
    """The part of a `Runner` that starts a failed cell again. Call it on the driving thread.

    Each rank keeps the state that it began the cell with, and each attempt begins from that.
    """

    def __init__(self, runner: "Runner", workers: WorkerGroup, tracker: ChangeTracker) -> None:
        self._runner, self._workers, self._tracker = runner, workers, tracker
        self._rpc = workers.rpc

    def prepare(self, run: "AnyRun") -> None:
        """If a run's cell has retries, have the ranks keep their state. Call it before any turn."""
        if run.work.where != "cell" or run.retries or not (cell := run.work.args[0]).retries:
            return
        new, key = self._runner.replacements, self._rpc.new_id()
        known = set(new.empty), set(new.incomplete), set(new.ever)
        run.retries = RetryHistory(key, cell.retries, self._tracker.epochs(), known)
        together = frozenset(run.ranks if len(run.turns) == 1 else ())
        transcripts = self._rpc.transcripts
        attempt = Attempt(key, together, transcripts.next_steps(), transcripts.run_models())
        run.work = replace(run.work, args=(replace(cell, attempt=attempt),))

    def retry(self, run: "AnyRun", job: Job, interrupts: InterruptCount) -> bool:
        """Send the turn again that this job was, once it is concluded, or add why not to the run.

        Returns whether it was sent. Until then, the living ranks' variables are not changed.
        """
        if not (run.retries and run.verdict):
            return False
        try:
            line = self._get_ready(run, run.retries, job, interrupts)
        except _NoRetry as reason:
            _log.info("%s is not retried: %s", run.label, reason)
            _add_notes(run, [f"Not retried: {reason}."])
            return False
        self._begin_again(run, run.retries, job, line)
        return True

    def finish(self, run: "AnyRun") -> None:
        """Free what the ranks have kept for a run that has ended."""
        if not (history := run.retries):
            return
        rpc = self._rpc
        free = [rank for rank in rpc.living if not rpc.workers[rank].busy]
        rpc.call_main(free, requests.forget_attempts(history.key)).results_within(_FORGET_SECONDS)
        if history.lines:  # a long output loses its middle, and a cell may clear it
            with rpc.transcripts.lock:
                shown = run.transcript.outputs()[0].text
            _add_notes(run, [line for line in history.lines if line not in shown])

    def _get_ready(
        self, run: "AnyRun", history: RetryHistory, job: Job, interrupts: InterruptCount
    ) -> str:
        """Returns the retry's line, or raises `_NoRetry`."""
        assert run.verdict
        when, evidence = time.strftime("%b %d %H:%M:%S"), job.evidence
        lost = [r for r, each in job.outcomes.items() if each.snapshot.broken == CONTEXT_LOST]
        _check(job, interrupts)
        if history.refusal:
            raise _NoRetry(history.refusal)
        if isinstance(fault := retry_policy.classify(run.verdict, evidence, lost), str):
            raise _NoRetry(fault)
        if reason := retry_policy.refusal(fault, history.faults, history.limit):
            raise _NoRetry(reason)
        if lost := [rank for rank in lost if rank in self._rpc.living]:
            self._workers.kill(lost)
        answers, new = self._ask_ranks(run, history, job, interrupts)

        order = sorted(answers, key=lambda rank: (rank not in evidence.failures, rank))
        progress = next(filter(None, (answers[rank].progress for rank in order)), None)
        fault = replace(fault, progress=progress)
        if reason := retry_policy.refusal(fault, history.faults, history.limit):
            raise _NoRetry(reason)
        for problem, ranks in alike({r: each.problem for r, each in answers.items()}).items():
            if problem:
                raise _NoRetry(f"on {ranks_text(ranks)}, {problem}")
        self._pause(fault, history, job, interrupts)

        history.faults.append(fault)
        parts = [f"{when}: {fault.text}{fault.where}."]
        parts.append(f"Retry {len(history.faults):,} of {history.limit:,}.")
        if others := new - set(evidence.deaths):
            parts.append(f"Also replaced {ranks_text(others)}.")
        for names, ranks in alike({r: each.lacking for r, each in answers.items()}).items():
            if names:
                parts.append(f"Not restored on {ranks_text(ranks)}: {listed(names, 12)}.")
        if evidence.steered_at is not None:
            parts.append("What --now has changed is undone, unless a checkpoint has it.")
        return " ".join(parts)

    def _ask_ranks(
        self, run: "AnyRun", history: RetryHistory, job: Job, interrupts: InterruptCount
    ) -> tuple[Mapping[int, Readiness], set[int]]:
        """Finish the recovery, and have new ranks read their state. Also returns those ranks."""
        runner, chosen, new = self._runner, job.evidence.chosen, set(job.evidence.deaths)
        for _ in range(_ROUNDS):
            limit = WaitLimit(interrupts, job.deadline)
            if runner.unfinished or self._rpc.dead:
                new.update(self._rpc.dead)
                carrier, notes = runner.finish_recovery(limit)
            else:
                if absent := new - set(chosen):
                    raise _NoRetry(f"{ranks_text(absent)} died, and was not running the cell")
                work = requests.prepare_retry(history.key, frozenset(new))
                carrier, notes = runner.carry_out(work, chosen, interrupts, limit)
                if not (carrier.evidence.troubled or runner.unfinished):
                    return {
                        r: each.value for r, each in carrier.outcomes.items() if each.value
                    }, new
            new.update(carrier.evidence.deaths)
            if carrier.evidence.deaths or runner.unfinished:  # their advice replaces the earlier
                _add_notes(run, [note for note in notes if note not in run.notes])
            _check(job, interrupts)
            if failures := list(carrier.evidence.failures.items()):
                raise _NoRetry(f"rank {failures[0][0]} failed again ({failures[0][1].message})")
            if runner.unfinished and not self._rpc.dead:
                raise _NoRetry("the repair did not finish")
        raise _NoRetry("ranks kept dying during the repair")

    def _pause(
        self, fault: Fault, history: RetryHistory, job: Job, interrupts: InterruptCount
    ) -> None:
        now = time.monotonic()
        seconds = retry_policy.pause_seconds(fault, history.faults, now - job.began)
        if seconds >= 1:
            status = f"{fault.text}{fault.where}. Retrying in {math.ceil(seconds)} s."
            self._rpc.transcripts.refresh(status)
        self._rpc.wait(lambda: interrupts.count > 0, min(seconds, job.deadline - now))
        _check(job, interrupts)

    def _begin_again(self, run: "AnyRun", history: RetryHistory, job: Job, line: str) -> None:
        transcripts, new = self._rpc.transcripts, self._runner.replacements
        _log.info("%s: %s", run.label, line)
        history.lines.append(line)
        with transcripts.lock:
            for screen in run.transcript.screens.values():
                screen.add_line(line)
            run.transcript.replicas = ReplicaComparison()
            run.transcript.note_output()
            if run.transcript.charted:
                transcripts.store.mark_retry()
        new.empty, new.incomplete, new.ever = map(set, history.replacements)
        new.unsynced = new.unsynced if new.incomplete else None
        self._tracker.go_back(history.epochs)
        self._rpc.logs.mark()
        run.verdict, run.notes = None, []
        run.turns.insert(0, job.evidence.chosen)
        self._runner.advance(run).job.began = job.began  # so that --timeout covers all attempts


def _check(job: Job, interrupts: InterruptCount) -> None:
    if interrupts.count:
        raise _NoRetry(retry_policy.INTERRUPTED)
    if time.monotonic() >= job.deadline:
        raise _NoRetry(retry_policy.TIMED_OUT)


def _add_notes(run: "AnyRun", notes: list[str]) -> None:
    run.notes += notes
    if run.verdict:
        run.verdict = replace(run.verdict, repairs=(*run.verdict.repairs, *notes))
