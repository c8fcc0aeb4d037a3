"""Sends requests to the ranks, and waits for their replies.

ipyparallel's `Client` cannot do this. It does not reach an engine that is busy, its replies travel
apart from the output, and its hub keeps every request.
"""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from ddp_notebook import channel
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.output.log_files import Logs
from ddp_notebook.coordinator.output.routing import Transcripts
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.coordinator.rpc.waiting import QUIET_SECONDS, GaveUp, WaitLimit
from ddp_notebook.coordinator.rpc.worker import Call, Worker
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.messages import Reply
from ddp_notebook.records.requests import MainRequest, NannyRequest, Request, SideRequest, T
from ddp_notebook.views.words import ending, ranks_text

_log = logging.getLogger(__name__)
CONTROLLER = -1  # the controller's key among the workers
_TICK_SECONDS = 0.02
_DEATH_NOTICE_SECONDS = 1.0


class RanksGone(ClusterError):
    """The error when ranks die before they answer."""


class NoAnswer(ClusterError):
    """The error when ranks do not answer in time."""


class Closed(ClusterError):
    """The error in a thread that waits on the connections as they are closed."""


class _ThreadState(threading.local):
    limit: WaitLimit | None = None


class Calls(dict[int, Call[T]]):
    """Requests that have been sent, by rank. Nobody has to wait for them."""

    def __init__(self, rpc: "RpcClient", *, to_nannies: bool = False) -> None:
        self._rpc, self._to_nannies = rpc, to_nannies

    @property
    def waiting(self) -> list[int]:
        return [rank for rank, call in self.items() if not call.reply]

    @property
    def replies(self) -> dict[int, Reply[T]]:
        return {rank: call.reply for rank, call in self.items() if call.reply}

    @property
    def succeeded(self) -> dict[int, T]:
        """The values of the replies so far that are not errors."""
        return {rank: cast(T, each.value) for rank, each in self.replies.items() if not each.error}

    def results_within(self, timeout: float | None) -> dict[int, T]:
        """Wait for the replies. Ranks that are late, fail or die are left out."""

        def awaited() -> list[int]:
            workers = (self._rpc.workers[rank] for rank in self.waiting)
            return [w.rank for w in workers if not (w.nanny_gone if self._to_nannies else w.dead)]

        if self:
            rpc = self._rpc
            rpc.wait(lambda: not awaited(), timeout, whom=lambda: rpc.describe(awaited()))
        return self.succeeded

    def results(self, timeout: float | None = None) -> dict[int, T]:
        """Wait for all replies. The first error or death raises, since the rest may wait on it."""
        rpc = self._rpc

        def errors() -> dict[int, Reply[T]]:
            return {rank: reply for rank, reply in self.replies.items() if reply.error}

        def gone() -> list[int]:
            return [rank for rank in self if rpc.workers[rank].dead]

        def whom() -> str:
            return rpc.describe([r for r in self.waiting if rpc.workers[r].stopped] or self.waiting)

        rpc.wait(lambda: bool(errors() or gone() or not self.waiting), timeout, whom=whom)
        if errors() and self.waiting:  # the errors may come from a death that is not reported yet
            rpc.wait(lambda: bool(gone() or not self.waiting), _DEATH_NOTICE_SECONDS)
        if gone() and (self.waiting or errors()):
            raise RanksGone("\n".join(map(rpc.exit_report, gone())))
        if failed := errors():
            first = failed[min(failed)]
            alike = ranks_text(rank for rank in failed if failed[rank].error == first.error)
            raise (ArgumentError if first.refused else ClusterError)(f"On {alike}: {first.error}")
        if late := self.waiting:
            raise NoAnswer(f"No answer from {ranks_text(late)} in {timeout:g} s.")
        return self.succeeded


class RpcClient:
    """The sender of `records.requests`. Pass one request for all ranks, or a function of rank.

    Several threads may use it.
    """

    def __init__(self, transport: Transport, transcripts: Transcripts, logs: Logs) -> None:
        self._transport, self.transcripts, self.logs = transport, transcripts, logs
        self.closed = ""  # why no wait can end any more
        self.workers: dict[int, Worker] = {}
        # From the time, so that a coordinator which takes over has higher ones.
        self.new_id = itertools.count(time.time_ns() // 1000).__next__
        self._thread = _ThreadState()
        self._wakes: dict[object, queue.SimpleQueue[None]] = {}  # one for each wait

    @property
    def limit(self) -> WaitLimit | None:
        """The limit on the calling thread's waits."""
        return self._thread.limit

    @property
    def ranks(self) -> list[int]:
        """Every rank, dead or alive."""
        return sorted(rank for rank in self.workers if rank != CONTROLLER)

    @property
    def dead(self) -> list[int]:
        return [rank for rank in self.ranks if self.workers[rank].dead]

    @property
    def living(self) -> list[int]:
        return [rank for rank in self.ranks if not self.workers[rank].dead]

    @property
    def controller_died(self) -> bool:
        return CONTROLLER in self.workers and self.workers[CONTROLLER].dead

    def call_main(
        self, ranks: Iterable[int], request: MainRequest[T] | Callable[[int], MainRequest[T]]
    ) -> Calls[T]:
        """Call the ranks' main threads. Each answers in order, once it is free."""
        calls = Calls[T](self)
        for worker, numbered in self._register(calls, ranks, request):
            worker.last_call = calls[worker.rank]
            if worker.in_pause:
                self.call_side([worker.rank], requests.in_pause(numbered))
                continue
            worker.queued[numbered.id] = numbered
            if not self.controller_died:
                self._transport.send_to_engine(worker.name, numbered)
        self.send_queued()
        return calls

    def call_side(
        self, ranks: Iterable[int], request: SideRequest[T] | Callable[[int], SideRequest[T]]
    ) -> Calls[T]:
        """Call the ranks' side threads, which answer even during a cell."""
        calls = Calls[T](self)
        for worker, numbered in self._register(calls, ranks, request):
            self._transport.send(worker.name, numbered)
        return calls

    def call_nanny(self, ranks: Iterable[int], request: NannyRequest[T]) -> Calls[T]:
        """Call the ranks' parent processes, which answer even for a dead rank."""
        calls = Calls[T](self, to_nannies=True)
        for worker, numbered in self._register(calls, ranks, request):
            self._transport.send(channel.nanny_of(worker.name), numbered)
        return calls

    def wait(
        self,
        ready: Callable[[], bool],
        timeout: float | None = None,
        tick: float = _TICK_SECONDS,
        whom: Callable[[], str] | None = None,
    ) -> bool:
        """Wait until `ready()`, and return False if `timeout` passes first.

        `ready` is checked at each `tick` and after each message. A long wait shows `whom` it is
        for. Where Interrupts are held, a wait with no timeout raises `GaveUp` after one.
        Elsewhere any wait raises KeyboardInterrupt.
        """
        began, limit, caller = time.monotonic(), self.limit, callers.current()
        if limit is None and timeout is None and (interrupts := caller.held):
            limit = WaitLimit(interrupts)
        with self.transcripts.passing_status() as show, self._woken() as wakes:
            self.send_queued()
            while not ready():
                if self.closed:
                    raise Closed(self.closed)
                caller.raise_if_interrupted()
                waited = time.monotonic() - began
                if (left := tick if timeout is None else timeout - waited) <= 0:
                    return False
                if limit and limit.is_over(waited):
                    who = whom() if whom else "the ranks"
                    raise GaveUp(f"No answer from {who} in {waited:.0f} s.")
                if whom and waited > QUIET_SECONDS:
                    end = " Interrupt stops waiting." if limit or not caller.held else ""
                    show(f"Waiting for {whom()}, for {waited:.0f} s now.{end}")
                with contextlib.suppress(queue.Empty):
                    wakes.get(timeout=min(left, tick))
                self.send_queued()
        return True

    def wake(self) -> None:
        """Make `wait` check its condition now."""
        for wakes in list(self._wakes.values()):
            if wakes.empty():
                wakes.put(None)

    @contextlib.contextmanager
    def _woken(self) -> Iterator[queue.SimpleQueue[None]]:
        wakes = queue.SimpleQueue[None]()
        try:
            self._wakes[wakes] = wakes
            yield wakes
        finally:
            self._wakes.pop(wakes, None)

    @contextlib.contextmanager
    def limited(self, limit: WaitLimit | None) -> Iterator[None]:
        """Within the block, a wait raises `GaveUp` once this limit is over."""
        outer, self._thread.limit = self.limit, limit
        try:
            yield
        finally:
            self._thread.limit = outer

    def describe(self, ranks: Iterable[int]) -> str:
        """These ranks in words, with the command that resumes any that a signal has stopped."""
        ranks = list(ranks)
        pids = " ".join(str(self.workers[rank].pid) for rank in ranks if self.workers[rank].stopped)
        return ranks_text(ranks) + (f" (stopped by a signal: kill -CONT {pids})" if pids else "")

    def exit_report(self, rank: int) -> str:
        """How a process ended, with its last output."""
        who = "ipyparallel's controller" if rank == CONTROLLER else f"Rank {rank}"
        said = f" Its last output:\n{last}" if (last := self.logs.tail(rank, 20)) else ""
        return f"{who} died: {ending(self.workers[rank].exit_code)}.{said}"

    def _register(
        self, calls: Calls[T], ranks: Iterable[int], request: Any
    ) -> Iterator[tuple[Worker, Request[Any, T]]]:
        for rank in ranks:
            numbered = replace(request(rank) if callable(request) else request, id=self.new_id())
            calls[rank] = self.workers[rank].pending[numbered.id] = Call()
            _log.debug("Request %d to rank %d: %s", numbered.id, rank, numbered.name)
            yield self.workers[rank], numbered

    def send_queued(self, *, directly: bool = False) -> None:
        """Once the controller has died, send what is unanswered by side thread instead.

        Ranks drop repeats.
        """
        for worker in list(self.workers.values()) if directly or self.controller_died else []:
            for key in sorted(worker.queued):
                if request := worker.queued.pop(key, None):
                    self.call_side([worker.rank], requests.resend(request))
