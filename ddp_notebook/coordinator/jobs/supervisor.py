"""Drives one `Job`: reports the ranks' events to it, and carries out the actions it decides on."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.jobs.job import Job
from ddp_notebook.coordinator.jobs.polling import SnapshotPoller
from ddp_notebook.coordinator.jobs.prompts import Prompter
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import Transcript
from ddp_notebook.coordinator.recovery.aborting import abort
from ddp_notebook.coordinator.rpc.client import Calls
from ddp_notebook.coordinator.rpc.waiting import QUIET_SECONDS
from ddp_notebook.logs import contained
from ddp_notebook.records import requests
from ddp_notebook.records.errors import InterruptCount
from ddp_notebook.records.jobs import Failure, Outcome
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.records.verdicts import Evidence
from ddp_notebook.views.verdict.text import pace_text, status_text

_TICK_SECONDS = 0.04
_FRAME_SECONDS = 0.1
_SLEEP_SECONDS = 1.0
_POLL_SECONDS = 0.25  # unless a verdict seems near
_ANSWER_SECONDS = 1.0


class Supervisor:
    """The driver of one job. Any single thread may call `step`, at any rate; `wait` loops on it."""

    def __init__(
        self,
        workers: WorkerGroup,
        job_id: int,
        calls: Calls[Outcome[Any]],
        idle: dict[int, Snapshot],
        timeout: float | None = None,
    ) -> None:
        self._workers, self._rpc, self.id, self._calls = workers, workers.rpc, job_id, calls
        evidence = Evidence(self._rpc.ranks, sorted(calls))
        self.job = Job(evidence, self, idle, time.monotonic(), timeout)
        self.poll_afresh()

    def poll_afresh(self) -> None:
        """Forget the earlier polls, as is due after a time in which nobody called `step`."""
        self._poller = SnapshotPoller(self._rpc, first_after=_POLL_SECONDS)
        self._interrupts, self._interrupted_at = Calls[None](self._rpc), math.inf
        self._stops_sent = 0  # ranks ignore a repeat

    def note_endings(self) -> None:
        """Tell the job which ranks have ended it, and which have died."""
        replies = self._calls.replies.items()
        outcomes = {
            r: each.value or _internal_error_outcome(each.error or "") for r, each in replies
        }
        deaths = {rank: self._rpc.workers[rank].exit_code for rank in self._rpc.dead}
        if self.job.note_endings(outcomes, deaths):
            self._poller.expect_news()

    def step(self, *, interrupt: bool = False) -> None:
        """Bring an active job up to date. Only recording stacks and aborting make this wait."""
        job, poller, rpc = self.job, self._poller, self._rpc
        self.note_endings()
        if job.active and interrupt:
            job.interrupt()
        if job.active and self._stops_sent < job.stops:
            self.interrupt(job.busy, job.stops)
        if time.monotonic() - self._interrupted_at > _ANSWER_SECONDS:
            # C code that holds the GIL silences the side thread, but may still check for signals.
            self._interrupted_at = math.inf
            rpc.call_nanny(self._interrupts.waiting, requests.send_signal(signal.SIGINT))
        poller.thorough = bool(job.stops or job.evidence.deaths)
        poll = poller.advance(frozenset(job.busy), _POLL_SECONDS) if job.active else None
        job.latest, job.silent = poller.latest, poller.silent
        if poll and job.note_poll(poll, time.monotonic()):
            poller.hurry()
        if job.active:
            job.tick(time.monotonic(), [rank for rank in job.silent if rpc.workers[rank].stopped])

    def wait(
        self,
        interrupts: InterruptCount,
        stop_when: Callable[[float], bool] | None = None,
        gate: AbstractContextManager[object] | None = None,
    ) -> None:
        """Call `step`, show the output and serve `input()` prompts while the job is active.

        `stop_when` is given the seconds so far, and acts as an Interrupt once it returns True.
        A job that can be paused has a `gate`, a lock that whoever pauses the job holds meanwhile.
        """
        job, rpc, prompts = self.job, self._rpc, self._workers.prompts
        handled, undrawn, prompted = 0, False, False
        transcript, caller = rpc.transcripts.driven, callers.current()
        prompter = Prompter(self._workers, transcript)

        def has_event() -> bool:
            ended = any(self._calls[rank].reply for rank in job.busy)
            died = len(rpc.dead) > len(job.evidence.deaths)
            changed = died or rpc.transcripts.has_undrawn_output != undrawn
            asked = any(rank in prompts for rank in job.busy) and not prompted
            return ended or changed or asked or interrupts.count > handled or self._poller.answered

        while job.active:
            if stop_when and not interrupts.count and stop_when(time.monotonic() - job.began):
                interrupts.count += 1
            before, handled = handled, interrupts.count
            with gate or contextlib.nullcontext():
                self.step(interrupt=handled > before)
            if job.active:
                stopped = bool(job.stops or job.aborted)
                with contained("ask for input", "Interrupt the cell."):
                    if stopped or caller.present:  # in the background, it is `wait` that asks
                        # The time that the user takes to answer does not count toward --timeout.
                        job.began += prompter.serve(job.busy, interrupts, stopped=stopped)
                with contained("show the ranks' status", "The cell goes on."):
                    rpc.transcripts.refresh(self._status(transcript, background=not caller.present))
                undrawn, prompted = rpc.transcripts.has_undrawn_output, bool(prompts)
                rpc.wait(has_event, self._pause(undrawn), tick=_SLEEP_SECONDS)
        if job.evidence.troubled:
            with contained("show the ranks' status"):
                rpc.transcripts.refresh("The cell has stopped, and the ranks are being repaired …")

    def interrupt(self, ranks: Sequence[int], times: int) -> None:
        self._poller.expect_news()
        self._interrupts = self._rpc.call_side(ranks, requests.interrupt(self.id, times))
        self._interrupted_at, self._stops_sent = time.monotonic(), times

    def full_snapshots(self) -> dict[int, Snapshot]:
        calls = self._rpc.call_side(self._rpc.living, requests.snapshot(full=True))
        return calls.results_within(_ANSWER_SECONDS)

    def abort(self, snapshots: Mapping[int, Snapshot], working: Collection[int]) -> None:
        abort(self._rpc, self.id, snapshots, working=working, silent=self.job.silent)

    def _pause(self, undrawn: bool) -> float:
        """How long to sleep if nothing happens. Each wake-up takes time from the ranks' cores."""
        if self.job.stops or (self._workers.prompts and callers.current().present):
            return _TICK_SECONDS
        to_deadline = self.job.deadline - time.monotonic() if self.job.busy else math.inf
        frame = _FRAME_SECONDS if undrawn else _SLEEP_SECONDS
        return max(min(self._poller.seconds_left, frame, to_deadline), 0.005)

    def _status(self, transcript: Transcript, *, background: bool) -> str:
        job, evidence, now = self.job, self.job.evidence, time.monotonic()
        quiet = now - max(job.began, transcript.last_output) > QUIET_SECONDS
        paces = {rank: s.pace for rank, s in job.latest.items() if s.pace and rank in job.busy}
        pace = pace_text(paces) if now - job.began > QUIET_SECONDS else ""
        news = "\n".join(filter(None, [transcript.news, pace]))
        troubled = self._calls and (evidence.failures or evidence.deaths)
        advice = "%ddp interrupt stops the cell." if background else "Interrupt stops the cell."
        if background:
            does = "shows its input box" if self._workers.prompts else "follows it"
            advice = f"%ddp wait {does}. {advice}"
        # Where a rank is says nothing while all of them make steps.
        if not (troubled or job.silent) and (not quiet or paces.keys() == set(job.busy)) and pace:
            return f"{status_text(now - job.began, {}, {}, advice)}{news}"
        if not (quiet or troubled or (job.silent and paces)):
            return transcript.news
        where = {}
        for rank in evidence.ranks:
            snapshot = job.latest.get(rank)
            if rank in evidence.deaths:
                where[rank] = "died"
            elif rank in job.busy:
                doing = f"{snapshot.activity}\n{snapshot.place}".strip() if snapshot else "running"
                where[rank] = "running, and too busy to answer" if rank in job.silent else doing
            else:
                state = "raised" if rank in evidence.failures else "finished"
                where[rank] = state if rank in evidence.chosen else evidence.absence(rank)
                if rank in job.silent:
                    where[rank] += ", and does not answer"
                elif snapshot and snapshot.background_busy:
                    where[rank] += ", with a thread that may still communicate"
        for rank in job.silent:
            if self._rpc.workers[rank].stopped:
                where[rank] = f"stopped by a signal: kill -CONT {self._rpc.workers[rank].pid}"
        status = status_text(now - job.began, evidence.failures, where, advice, bool(troubled))
        return "\n".join(filter(None, [status, transcript.news]))


def _internal_error_outcome(error: str) -> Outcome[Any]:
    """The outcome on a rank where our own handler of the job has failed."""
    failure = Failure("InternalError", error, error, "")
    return Outcome(Snapshot(broken="a rank's state could not be read"), failure=failure)
