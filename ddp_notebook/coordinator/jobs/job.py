"""The state machine of a job. It reads no clock, and uses no threads or connections.

A job is one request that the ranks run under supervision, such as a cell. Its driver, a
`Supervisor`, reports what the ranks do and what time it is, and may pause and resume at any point.

    RUNNING ──────────────────────► RECOVERING ──► DONE
       │ Interrupt, timeout, abort      ▲ every rank has ended the job
       └──────► STOPPING ───────────────┘
    Either of the first two becomes STUCK when ranks do not end in time, until `resume`.
"""

import enum
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ddp_notebook.coordinator.rpc.waiting import GIVE_UP_SECONDS, QUIET_SECONDS
from ddp_notebook.diagnosis import deadlock
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.records.verdicts import Evidence
from ddp_notebook.views.words import ranks_text

_log = logging.getLogger(__name__)
STALL_SECONDS = 3.0  # without progress, after which a stopped job's transfers count as stuck


class State(enum.Enum):
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    STUCK = enum.auto()
    RECOVERING = enum.auto()  # the replicas are compared, and whatever broke is repaired
    DONE = enum.auto()


TRANSITIONS = {
    State.RUNNING: {State.STOPPING, State.STUCK, State.RECOVERING},
    State.STOPPING: {State.STUCK, State.RECOVERING},
    State.STUCK: {State.RUNNING, State.STOPPING},
    State.RECOVERING: {State.DONE},
    State.DONE: set(),
}


@dataclass(frozen=True)
class Poll:
    """A snapshot of every living rank."""

    snapshots: dict[int, Snapshot]
    unchanged_for: float  # seconds; 0 unless the poll before was the same


class Actions(Protocol):
    """The operations on the ranks that a job asks its driver to perform."""

    def interrupt(self, ranks: Sequence[int], times: int) -> None: ...

    def full_snapshots(self) -> dict[int, Snapshot]: ...

    def abort(self, snapshots: Mapping[int, Snapshot], working: Collection[int]) -> None: ...


class Job:
    """The state machine of one job. It updates `idle`, each rank's snapshot after its last job."""

    def __init__(
        self,
        evidence: Evidence,
        actions: Actions,
        idle: dict[int, Snapshot],
        now: float,
        timeout: float | None = None,
    ) -> None:
        self.evidence, self._actions, self._idle, self._timeout = evidence, actions, idle, timeout
        self.state = State.RUNNING
        self.began = now
        self.outcomes: dict[int, Outcome[Any]] = {}
        self.stops = 0  # how often the ranks were told to stop
        self.aborted = self.judged = False  # the latter is set by whoever diagnoses it
        self.latest: Mapping[int, Snapshot] = {}  # these two are set by the driver
        self.silent: Collection[int] = ()  # the ranks that do not answer polls
        self._interrupted = False  # since it began or was resumed
        self._background = False  # other threads communicate, so uneven counts prove nothing
        self._give_up_at = self._first_poll_after_abort = math.inf
        self._progress: tuple[object, float] = (None, now)  # what was last seen, and since when

    @property
    def active(self) -> bool:
        """Whether the driver should go on reporting."""
        return self.state in (State.RUNNING, State.STOPPING)

    @property
    def busy(self) -> list[int]:
        """The living ranks that are still in the job."""
        ended = {*self.outcomes, *self.evidence.deaths}
        return [rank for rank in self.evidence.chosen if rank not in ended]

    @property
    def holdouts(self) -> list[int]:
        """The ranks that do not answer, or else the busy ones that are not merely waiting."""
        waiting = {rank for rank, snapshot in self.latest.items() if snapshot.wait}
        silent = sorted(set(self.silent) - set(self.evidence.deaths))
        return silent or [rank for rank in self.busy if rank not in waiting] or self.busy

    @property
    def thread_trains(self) -> bool:
        """Whether a thread of the user's was training as a rank began or ended the job."""
        return any(outcome.snapshot.thread_trains for outcome in self.outcomes.values())

    @property
    def deadline(self) -> float:
        return math.inf if self._timeout is None else self.began + self._timeout

    @property
    def regroup_reason(self) -> str:
        """Why the group must be formed again, if it must. Ask once the job is RECOVERING."""
        idle = self._of_the_living(self._idle)
        if self.evidence.deaths:
            return f"{ranks_text(self.evidence.deaths)} died"
        if self.aborted:
            return "collectives were left that could never complete"
        if broken := next((snapshot.broken for snapshot in idle.values() if snapshot.broken), ""):
            return broken
        uneven = not (self._background or self.thread_trains) and not deadlock.level(idle)
        return "the ranks had issued different numbers of operations" if uneven else ""

    @property
    def _cannot_finish(self) -> bool:
        """Whether it was stopped, or has lost a rank that the others need."""
        return bool(self.stops or (self.evidence.deaths and not self.evidence.alone))

    def enter(self, state: State) -> None:
        """Make a transition. The driver itself enters only RECOVERING and DONE."""
        if state is not self.state:
            assert state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
            level = logging.INFO if self.evidence.troubled else logging.DEBUG
            _log.log(level, "%s -> %s; busy: %s", self.state.name, state.name, self.busy)
            self.state = state

    def resume(self, now: float, seconds: float) -> None:
        """Continue a job that had no driver. It becomes STUCK again after this many seconds."""
        self.enter(State.STOPPING if self.stops or self.aborted else State.RUNNING)
        self.evidence.unstopped, self._interrupted, self._give_up_at = [], False, now + seconds

    def note_endings(
        self, outcomes: Mapping[int, Outcome[Any]], deaths: dict[int, int | None]
    ) -> bool:
        """Take all outcomes and exit codes so far. Returns whether any is new."""
        evidence = self.evidence
        news, evidence.deaths = deaths != evidence.deaths, deaths
        for rank in (rank for rank in self.busy if rank in outcomes):
            news = True
            outcome = self.outcomes[rank] = outcomes[rank]
            self._idle[rank] = outcome.snapshot
            evidence.snapshots.setdefault(rank, outcome.snapshot)
            if outcome.failure is None:
                if not self.aborted and not self.stops:
                    evidence.finished.add(rank)
            elif outcome.stopped or self.aborted:
                evidence.consequences[rank] = outcome.failure
            else:
                evidence.failures[rank] = outcome.failure
        if deaths:  # a dead rank's peers may have noticed before we did
            for rank in [rank for rank, f in evidence.failures.items() if f.transport]:
                evidence.consequences[rank] = evidence.failures.pop(rank)
        if news and not self.busy and (self.aborted or not self.regroup_reason):
            self.enter(State.RECOVERING)
        return news

    def interrupt(self) -> None:
        self.evidence.interrupted = self._interrupted = True
        self._stop()

    def stop_without_group(self) -> None:
        """Stop a paused job, since another has aborted the group and could not form it again."""
        self.aborted = True
        self.interrupt()

    def note_poll(self, poll: Poll, now: float) -> bool:
        """Abort if the poll proves that nothing can move. Returns whether to poll again soon."""
        evidence, busy, snapshots = self.evidence, self.busy, poll.snapshots
        if len(snapshots) + len(evidence.deaths) != len(evidence.ranks):
            return False  # a rank has died since `note_endings`
        if self.aborted:
            self._first_poll_after_abort = min(self._first_poll_after_abort, now)
        if not all(snapshots[rank].wait for rank in busy):
            return False  # someone is still working
        found = deadlock.blockages(snapshots)
        background = any(snapshot.background_busy for snapshot in snapshots.values())
        if not busy:
            self._idle.update(snapshots)
            # Unless ranks failed unevenly, ignore the operations that other threads have pending.
            uneven_end = len({str(outcome.failure) for outcome in self.outcomes.values()}) > 1
            found = [each for each in found if uneven_end or not each.operation.background]
            self._background = background or any(s.background_waits for s in snapshots.values())
            if not found and not self.regroup_reason:
                self.enter(State.RECOVERING)
                return False
        if not poll.unchanged_for:
            return True  # a deadlock is proved only by two equal polls
        if min(poll.unchanged_for, now - self._first_poll_after_abort) > GIVE_UP_SECONDS:
            self._give_up_at = now
        stalled = self._cannot_finish and poll.unchanged_for > STALL_SECONDS
        moving = background or deadlock.in_flight(snapshots)
        if (moving and not stalled) or self._spares_a_save(snapshots):
            return False
        if self.aborted or busy or found:
            if not self.aborted and evidence.timeout is None:
                evidence.blockages = found
            self._abort(snapshots, working=())
        if not busy:
            self.enter(State.RECOVERING)
        return False

    def tick(self, now: float, suspended: Collection[int] = ()) -> None:
        """Act on the time that has passed. `suspended` ranks are silent because of SIGSTOP."""
        late = now > self.deadline
        if late and self.busy and not self.stops:
            self.evidence.timeout = self._timeout
            self._record_stacks()
            self._stop()
        if late or self._interrupted:
            deaf = suspended or (self.silent and not self.busy)  # these will not stop soon
            seconds = QUIET_SECONDS if deaf else GIVE_UP_SECONDS
            self._give_up_at = min(self._give_up_at, now + seconds)
        if self._cannot_finish:
            self._abort_as_a_last_resort(now)
        if now >= self._give_up_at:
            self.evidence.unstopped = self.busy
            self.evidence.snapshots |= {r: s for r, s in self.latest.items() if r in self.busy}
            self.enter(State.STUCK)

    def _stop(self) -> None:
        self.stops += 1
        self.enter(State.STOPPING)
        self._actions.interrupt(self.busy, self.stops)

    def _abort(self, snapshots: Mapping[int, Snapshot], working: Collection[int]) -> None:
        if not self.aborted and self.evidence.timeout is None:
            self._record_stacks()  # first, since the abort changes them
        self.aborted = True
        self.enter(State.STOPPING)
        self._actions.abort(snapshots, working)

    def _abort_as_a_last_resort(self, now: float) -> None:
        """After a stop or a death, abort for a rank that may be blocked where no wait is seen."""
        snapshots, busy = self._of_the_living(self.latest), self.busy
        counts = [
            (s.issued, s.sent, s.received, sum(not op.done for op in s.operations))
            for s in snapshots.values()
        ]
        if self._progress[0] != (busy, counts):
            self._progress = (busy, counts), now
        seconds, silent = now - self._progress[1], snapshots.keys() & self.silent
        if self.aborted:
            stuck = silent or any(snapshots[rank].held_up for rank in busy)
            if stuck and seconds > STALL_SECONDS + GIVE_UP_SECONDS:
                self._give_up_at = now
        elif (
            seconds > STALL_SECONDS
            and (silent or any(snapshots[rank].may_be_stuck for rank in busy))
            and not self._spares_a_save(snapshots)
        ):
            working = {r for r in busy if not (snapshots[r].wait or snapshots[r].held_up)}
            self._abort(snapshots, working - silent)

    def _spares_a_save(self, snapshots: Mapping[int, Snapshot]) -> bool:
        """Whether to wait for a background checkpoint: through one Interrupt, but not a death."""
        saving = any(snapshot.background_inside for snapshot in snapshots.values())
        return saving and self.stops < 2 and not self.evidence.deaths

    def _record_stacks(self) -> None:
        evidence, snapshots = self.evidence, self._actions.full_snapshots()
        evidence.snapshots = {**self.latest, **snapshots}
        if len(snapshots) + len(evidence.deaths) == len(evidence.ranks):
            evidence.blockages = deadlock.blockages(snapshots) or evidence.blockages

    def _of_the_living(self, snapshots: Mapping[int, Snapshot]) -> dict[int, Snapshot]:
        living = (rank for rank in self.evidence.ranks if rank not in self.evidence.deaths)
        return {rank: snapshots.get(rank, Snapshot()) for rank in living}
