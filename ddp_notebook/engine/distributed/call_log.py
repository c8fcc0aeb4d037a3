"""Records what the flight recorder leaves out about operations on a device's stream.

NCCL's calls return before their work is done, so a rank waits at some later line, and a later
operation may be queued behind a stuck one. To judge that, each call notes its time, its line and
whether the stream waits for it.
"""

import contextlib
import itertools
import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from ddp_notebook._compat import c10d
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.engine.runtime.stream_progress import Mark
from ddp_notebook.records.snapshots import Comm, Operation

_KEPT_CALLS = 1024  # about as many as a stream's launch queue holds
_UNKNOWN = object()  # stands for a stream
BACKWARD = "backward"  # stands for the thread of operations that autograd issues


@dataclass(eq=False)
class Call:
    """A call from Python that queues collectives. Times are `time.time_ns`, like the recorder's."""

    thread: str
    began: int
    stack: list[tuple[CodeType, int | None]]  # innermost first
    stream: Any
    mark: Mark | None  # on that stream, as the call began
    before: Mapping[Comm, int]  # how many collectives had been issued as it began
    after: Mapping[Comm, int] | None = None  # and as it ended
    kind: str = ""
    comm: Comm | None = None  # if it is for one alone
    ended: float = math.inf
    holds_from: float = 0  # when its stream began to wait for it: never, if asynchronous
    waiter: Any = None  # the stream that waits for it, if that is another
    root: int | None = None
    timeout: float | None = None  # its group's, if it is asynchronous
    transfers: list[Operation] = field(default_factory=list)  # its sends and receives

    @property
    def only_sends(self) -> bool:
        """Then it writes nothing, so an abort leaves no garbage for later work to read."""
        return bool(self.transfers) and all(each.kind == "send" for each in self.transfers)

    def issued(self) -> dict[Comm, int]:
        """For each communicator on which it has issued collectives, the count as it ended."""
        counts = (self.after or {}).items()
        return {c: n for c, n in counts if self.comm in (None, c) and n > self.before.get(c, 0)}


class SoleCall(NamedTuple):
    """The only call whose work an abort can spoil."""

    began: int
    operands: Any  # a collective's arguments. A backward has none, since it writes only gradients.


class CallLog:
    """A log of the latest calls that queued collectives on the present groups.

    `issued` counts the collectives of each communicator. `guard` raises once the job is aborted.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        issued: Callable[[], Mapping[Comm, int]],
        guard: Callable[[], None],
    ) -> None:
        self._accelerator, self._issued, self._guard = accelerator, issued, guard
        self._calls: deque[Call] = deque(maxlen=_KEPT_CALLS)
        self._by_work: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
        self.all_done_at = 0  # all that was issued before this time has ended
        self.all_done: Mapping[Comm, int] = {}  # the counts at that time
        self._backward: Call | None = None
        self._awaited: tuple[Call, Any] | None = None  # with its operands
        self._finished: dict[Comm, int] = {}  # how many collectives a thread has waited for

    def begin(self, thread: str | None = None) -> Call:
        """Note that the calling thread enters a call."""
        stack = [(each.f_code, each.f_lineno) for each in tracebacks.frames(sys._getframe(1))]
        # On autograd's thread, as in FSDP's hooks, the user's line is that of the backward.
        if self._backward and self._backward.ended == math.inf:
            stack += self._backward.stack
        mark = self._accelerator.mark()
        stream = mark.stream if mark else self._accelerator.note_stream()
        name = thread or str(threading.get_ident())
        call = Call(name, time.time_ns(), stack, stream, mark, self._issued())
        self._calls.append(call)
        if thread == BACKWARD:
            self._backward = call
        return call

    def unlogged(self) -> Call:
        """A call that begins now, and is left out of the log since it seldom issues anything."""
        return Call(str(threading.get_ident()), time.time_ns(), [], None, None, self._issued())

    def ran_backward(self, since: int) -> bool:
        return self._backward is not None and self._backward.began > since

    @contextlib.contextmanager
    def during(self, call: Call) -> Iterator[Call]:
        try:
            yield call
        except BaseException as error:
            call.holds_from = math.inf  # a backward that fails has not waited for its all-reduces
            if isinstance(error, RuntimeError):  # as from an aborted group
                self._guard()  # the weights are put back before the user's handlers run
            raise
        finally:
            call.after, call.ended = self._issued(), time.time_ns()

    @contextlib.contextmanager
    def awaited(self, call: Call, operands: Any = ()) -> Iterator[None]:
        """Note that within the block, the cell's thread queues nothing but this call."""
        self._awaited = call, operands
        try:
            yield
        finally:
            self._awaited = None

    def sole_call(self) -> SoleCall | None:
        """The `awaited` call, if nothing that was queued before it can be behind a collective.

        This makes no call to the driver.
        """
        if (awaited := self._awaited) is None:
            return None
        call, operands = awaited
        if any(self._may_run_beside(each, call) for each in self.latest() if each is not call):
            return None
        reached = call.mark and self._accelerator.progress.has_passed(call.mark)
        transfers = any(each.transfers and not self.has_passed(each) for each in self.latest())
        if reached or (self.have_finished(call.before) and not transfers):
            return SoleCall(call.began, operands)
        return None

    def _may_run_beside(self, other: Call, call: Call) -> bool:
        """Whether another call may still write, although `call`'s stream has not waited for it."""
        waiter = other.waiter if other.began < call.began else None  # DDP waits for its hook's
        elsewhere = waiter is _UNKNOWN or (waiter is not None and waiter != call.stream)
        if not (other.holds_from == math.inf or elsewhere):
            return False
        if other.only_sends or self.has_passed(other):
            return False
        return bool(other.transfers) or not self.have_finished(other.issued())

    def note_finished(self, call: Call) -> None:
        """Note that the stream has passed a call, and so all earlier collectives of its groups.

        That leaves out the last ones within it, if they are asynchronous and not waited for.
        """
        counts = call.issued()
        for inner in itertools.takewhile(lambda c: c.began > call.began, reversed(self.latest())):
            for comm, count in inner.issued().items() if inner.holds_from == math.inf else ():
                if counts.get(comm) == count:
                    counts[comm] = inner.before.get(comm, 0)
        for comm, count in counts.items():
            self._finished[comm] = max(count, self._finished.get(comm, 0))

    def have_finished(self, counts: Mapping[Comm, int]) -> bool:
        """Whether so many of each communicator's collectives on the device are known to be done."""
        groups = c10d.live_groups()
        return all(
            counts.get(comm, 0) <= max(self._finished.get(comm, 0), self.all_done.get(comm, 0))
            for comm in (Comm(*groups[group]) for group in filter(c10d.is_streamed, groups))
        )

    def in_progress(self) -> bool:
        """Whether a thread may be inside NCCL."""
        return any(call.ended == math.inf for call in list(self._calls))

    def note_asynchronous(self, call: Call, work: Any, group: Any) -> None:
        """Note that the stream does not wait for this call until someone waits for its `work`."""
        call.holds_from, call.timeout = math.inf, c10d.timeout_of(group)
        if work is not None:
            self._by_work[work] = call

    def call_of(self, work: Any) -> Call | None:
        """The asynchronous call that returned `work`, until someone has waited for it."""
        return self._by_work.get(work)

    def left_open(self) -> bool:
        """Whether an asynchronous call may be pending that nobody has waited for yet."""
        return any(
            call.holds_from == math.inf and not self.has_passed(call) for call in list(self._calls)
        )

    def note_wait(self, work: Any) -> None:
        """Note that the stream now waits for the call that returned `work`."""
        if self._by_work and (call := self._by_work.pop(work, None)):
            call.holds_from, call.waiter = time.time_ns(), self._accelerator.note_stream()

    def note_future(self, work: Any) -> None:
        """Note that an unknown stream may now wait for the call that returned `work`."""
        if call := self._by_work.get(work):
            call.holds_from, call.waiter = time.time_ns(), _UNKNOWN

    @contextlib.contextmanager
    def synchronizing(self) -> Iterator[None]:
        """Unless the block raises, note that all that was issued before it is done."""
        before = time.time_ns(), self._issued()
        yield
        self.all_done_at, self.all_done = before

    def latest(self) -> list[Call]:
        """The calls, oldest first."""
        return list(self._calls)

    def has_passed(self, call: Call) -> bool:
        """Whether a call's work is known to have ended. This makes no call to the driver."""
        reached = self._accelerator.progress.reached(call.waiter or call.stream)
        return max(call.ended, call.holds_from) < reached or call.ended < self.all_done_at
