"""Polls all ranks for snapshots during a job, without blocking."""

import time
from collections.abc import Iterable

from ddp_notebook.coordinator.jobs.job import Poll
from ddp_notebook.coordinator.rpc.client import Calls, RpcClient
from ddp_notebook.records import requests
from ddp_notebook.records.snapshots import Snapshot

_FAST_SECONDS = 0.04
_STAY_FAST_SECONDS = 0.5
_SILENT_SECONDS = 1.0
_SLOW_SECONDS = 1.0  # while every rank is issuing new collectives


class SnapshotPoller:
    """A schedule of polls that never overlap, so two equal ones prove that no rank has moved."""

    def __init__(self, rpc: RpcClient, first_after: float) -> None:
        self._rpc = rpc
        self._due = time.monotonic() + first_after
        self._asked = Calls[Snapshot](rpc)
        self._asked_at = self._fast_until = 0.0
        self._busy: frozenset[int] = frozenset()
        self._last: tuple[frozenset[int], dict[int, Snapshot]] | None = None
        self._same_since = 0.0
        self.latest: dict[int, Snapshot] = {}
        self.silent: set[int] = set()
        self.thorough = False  # ranks on a device then read their operations at every stall

    @property
    def answered(self) -> bool:
        """Whether a whole poll is waiting to be taken."""
        return bool(self._asked) and not self._asked.waiting

    @property
    def seconds_left(self) -> float:
        """How long `advance` has nothing to do, unless a poll is answered."""
        return (self._asked_at + _SILENT_SECONDS if self._asked else self._due) - time.monotonic()

    def hurry(self) -> None:
        self._due = min(self._due, self._asked_at + _FAST_SECONDS)

    def expect_news(self) -> None:
        """Poll often for a while, since a rank has ended or was stopped, and others may block."""
        now = time.monotonic()
        self._due, self._fast_until = min(self._due, now + _FAST_SECONDS), now + _STAY_FAST_SECONDS

    def _ask(self, ranks: Iterable[int]) -> None:
        self._asked |= self._rpc.call_side(ranks, requests.snapshot(False, self.thorough))

    def advance(self, busy: frozenset[int], interval: float) -> Poll | None:
        """Return a poll that has just ended, if `busy` is what it was when the poll began."""
        now, living = time.monotonic(), self._rpc.living
        if not self._asked:
            if now >= self._due:
                self._busy, self._asked_at = busy, now
                self._ask(living)
                if not living:
                    return Poll({}, interval)
            return None

        for rank in self._asked.keys() - living:
            del self._asked[rank]
        replies = self._asked.replies
        snapshots = {rank: reply.value for rank, reply in replies.items() if reply.value}
        self.latest.update(snapshots)
        if len(replies) < len(self._asked):
            if now - self._asked_at > _SILENT_SECONDS:  # keep the others' snapshots up to date
                self.silent = set(self._asked) - set(replies)
                self._ask(replies)
                self._asked_at, self._last = now, None
            return None

        earlier = self._last[1] if self._last else {}
        if all(r in earlier and s.issued != earlier[r].issued for r, s in snapshots.items()):
            interval = _SLOW_SECONDS
        interval = _FAST_SECONDS if now < self._fast_until else interval
        self._asked.clear()
        self.silent, self._due = set(), now + interval
        if busy != self._busy or len(snapshots) < len(living):
            self._last = None
            self.hurry()
            return None
        if self._last != (busy, snapshots):
            self._last, self._same_since = (busy, snapshots), now
        return Poll(snapshots, now - self._same_since)
