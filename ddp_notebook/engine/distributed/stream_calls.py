"""Records what the flight recorder leaves out about operations on a device's stream.

NCCL's calls return before their work is done, so a rank waits at some later line, and a later
operation may be queued behind a stuck one. To judge that, each call notes its time, its line and
whether the stream waits for it. The recorder's entries are then matched to the calls by time.

Reading the recorder needs the driver. While that is blocked, the calls alone give the operations.
"""

import bisect
import contextlib
import math
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from ddp_notebook._compat import c10d, torch_frames
from ddp_notebook._compat.flight_recorder import Entry
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.engine.runtime.stream_progress import Mark
from ddp_notebook.records.snapshots import Comm, Operation

_KEPT_CALLS = 1024  # about as many as a stream's launch queue holds
_UNREAD = 512  # collectives of one communicator; more do not fit in the queue behind a stuck one
_AFTER_ALL = 1e30  # a time that is later than any call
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
        self._all_done_at = 0
        self._all_done: Mapping[Comm, int] = {}  # the counts at that time
        self._backward: Call | None = None
        self._awaited: Call | None = None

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
    def awaited(self, backward: Call) -> Iterator[None]:
        """Note that within the block, the cell's thread queues nothing but this backward."""
        self._awaited = backward
        try:
            yield
        finally:
            self._awaited = None

    def only_backward_is_queued(self) -> bool:
        """Whether all the work that is left is known to belong to an `awaited` backward."""
        call = self._awaited
        return bool(call and call.mark and self._accelerator.progress.has_passed(call.mark))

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
            call.holds_from == math.inf and not self._has_passed(call) for call in list(self._calls)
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
        self._all_done_at, self._all_done = before

    def operations(
        self, entries: Sequence[Entry], errors: Mapping[Comm, str], latest: int
    ) -> list[Operation]:
        """The pending operations, the `latest` collectives and each route's last transfer.

        `errors` are those that NCCL has reported.
        """
        calls = list(self._calls)
        by_thread = defaultdict(list)
        for each in calls:
            by_thread[each.thread].append(each)
        matched = [(entry, _call_of(entry, by_thread)) for entry in entries]
        # A communicator runs its operations in order, so one that has ended vouches for all before.
        ended = (entry for entry, call in matched if self._has_surely_ended(entry, call))
        ended_at = {entry.comm: entry.created_ns for entry in ended}
        # Of a coalesced operation's entries only the last has events, so here the last wins.
        collectives: dict[tuple[Comm, int], tuple[Entry, Call | None, bool]] = {}
        call_is_done: dict[Call | None, bool] = {}
        for entry, call in matched:
            # While its call lasts, an entry's end event is not recorded yet, and reads as complete.
            inside = call and call.thread != BACKWARD and call.ended == math.inf
            done = entry.created_ns <= ended_at.get(entry.comm, 0)
            done = call_is_done[call] = done or (not inside and entry.done)
            if not entry.is_p2p:
                collectives[entry.comm, entry.number] = entry, call, done

        recent = set(list(collectives)[-latest:])
        found = [
            _described(entry.operation(tracebacks.users_place), call, done, entry.created_ns)
            for key, (entry, call, done) in collectives.items()
            if not done or key in recent
        ]
        return _with_errors(found + _transfers(calls, call_is_done), errors)

    def unread_operations(
        self, issued: Mapping[Comm, int], errors: Mapping[Comm, str]
    ) -> list[Operation]:
        """The operations on these communicators that are not known to have ended.

        This makes no call to the driver.
        """
        calls = list(self._calls)
        passed = {call: self._has_passed(call) for call in calls}
        found = _transfers(calls, passed)
        for comm, count in issued.items():
            pending: list[Operation] = []
            for number, (earliest, latest), call in _numbered(calls, comm, count):
                if passed[call] if call else number <= self._all_done.get(comm, 0):
                    pending.clear()  # a communicator runs its operations in order
                else:
                    described = _described(_outline(comm, number, call), call, False, earliest)
                    pending.append(replace(described, holds_from=max(described.holds_from, latest)))
            found += pending
        return _with_errors([replace(each, unread=not each.done) for each in found], errors)

    def _has_surely_ended(self, entry: Entry, call: Call | None) -> bool:
        """Whether an operation has ended. The flight recorder alone cannot tell.

        Without a watchdog, the older backend's entries point at events that have been reused. The
        newer one's are brought up to date once a second, and never while a thread is inside NCCL.
        """
        passed = call is not None and self._has_passed(call)
        return entry.retired_whole or passed or entry.created_ns < self._all_done_at

    def _has_passed(self, call: Call) -> bool:
        reached = self._accelerator.progress.reached(call.waiter or call.stream)
        return max(call.ended, call.holds_from) < reached or call.ended < self._all_done_at


def _numbered(
    calls: list[Call], comm: Comm, count: int
) -> Iterator[tuple[int, tuple[int, float], Call | None]]:
    """The latest collectives: each one's number, the times between which it was issued, its call.

    Native code issues some within a backward, and some between two calls.
    """
    first = max(count - _UNREAD, calls[0].before.get(comm, 0) if calls else 0) + 1
    owners: dict[int, Call] = {}
    earliest: dict[int, float] = {}
    for call in calls:  # one that is inside another comes later
        last = count if call.after is None else call.after.get(comm, 0)
        if call.comm in (None, comm) and not call.transfers:
            own = range(max(first, call.before.get(comm, 0) + 1), last + 1)
            owners |= dict.fromkeys(own, call)
        if call.ended < math.inf:
            earliest[max(first, last + 1)] = call.ended
    moment = 0
    for number in range(first, count + 1):
        owner = owners.get(number)
        moment = max(moment + 1, owner.began if owner else int(earliest.get(number, 0)))
        if owner:
            latest = min(owner.ended, _AFTER_ALL)
        else:
            after = bisect.bisect_left(calls, number, key=lambda call: call.before.get(comm, 0))
            latest = calls[after].began if after < len(calls) else _AFTER_ALL
        yield number, (moment, latest), owner


def _outline(comm: Comm, number: int, call: Call | None) -> Operation:
    kind = call and ("all_reduce" if call.thread == BACKWARD else call.kind)
    return Operation(kind or "collective", comm, number, background=_is_background(call))


def _is_background(call: Call | None) -> bool:
    """Whether a thread other than the cell's made a call, and not on behalf of its backward."""
    if call is None or call.thread in (BACKWARD, str(threading.main_thread().ident)):
        return False
    return not any(torch_frames.is_backward(code) for code, _ in call.stack)


def _transfers(calls: list[Call], is_done: Mapping[Any, bool]) -> list[Operation]:
    """The pending sends and receives, and each route's last one."""
    last = {transfer.route: transfer for call in calls for transfer in call.transfers}
    found: list[Operation] = []
    for call in calls:
        done = is_done.get(call, call.ended < math.inf)
        kept = (each for each in call.transfers if not done or last.get(each.route) is each)
        found += (_described(each, call, done, call.began) for each in kept)
    return found


def _with_errors(operations: list[Operation], errors: Mapping[Comm, str]) -> list[Operation]:
    return [
        each if each.done else replace(each, error=errors.get(each.comm, ""))
        for each in sorted(operations, key=lambda each: each.issued_at)
    ]


def _call_of(entry: Entry, by_thread: Mapping[str, list[Call]]) -> Call | None:
    created = entry.created_ns
    for thread in (entry.thread, *[BACKWARD] * entry.by_autograd):
        calls = by_thread.get(thread, [])
        after = bisect.bisect_right(calls, created, key=lambda call: call.began)
        if after and created <= calls[after - 1].ended:
            return calls[after - 1]
    return None


def _described(operation: Operation, call: Call | None, done: bool, issued_at: int) -> Operation:
    operation = replace(operation, done=done, issued_at=issued_at)
    if call is None:
        return operation
    codes = [code for code, _ in call.stack]
    asked = "" if _is_background(call) or torch_frames.may_stand_in(codes) else call.kind
    return replace(
        operation,
        asked=BACKWARD if call.thread == BACKWARD else asked,
        holds_from=call.holds_from,
        root=call.root,
        call=torch_frames.c10d_call(codes),
        stage=BACKWARD if call.thread == BACKWARD else torch_frames.ddp_stage(codes),
        place=tracebacks.users_place((code.co_filename, line) for code, line in call.stack)
        or operation.place,
    )
