"""Makes the operations on a device's streams, which a verdict needs, from the log of calls.

The flight recorder's entries are matched to the calls by time. Reading the recorder needs the
driver. While that is blocked, the calls alone give the operations.
"""

import bisect
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ddp_notebook._compat import torch_frames
from ddp_notebook._compat.flight_recorder import Entry
from ddp_notebook.engine.distributed.call_log import BACKWARD, Call, CallLog
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.records.snapshots import Comm, Operation

_UNREAD = 512  # collectives of one communicator; more do not fit in the queue behind a stuck one
_AFTER_ALL = 1e30  # a time that is later than any call


def recorded(
    log: CallLog, entries: Sequence[Entry], errors: Mapping[Comm, str], latest: int
) -> list[Operation]:
    """The pending operations, the `latest` collectives and each route's last transfer.

    `errors` are those that NCCL has reported.
    """
    calls = log.latest()
    by_thread = defaultdict(list)
    for each in calls:
        by_thread[each.thread].append(each)
    matched = [(entry, _call_of(entry, by_thread)) for entry in entries]
    # A communicator runs its operations in order, so one that has ended vouches for all before.
    ended = (entry for entry, call in matched if _has_surely_ended(log, entry, call))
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


def unread(log: CallLog, issued: Mapping[Comm, int], errors: Mapping[Comm, str]) -> list[Operation]:
    """The operations on these communicators that are not known to have ended.

    This makes no call to the driver.
    """
    calls = log.latest()
    passed = {call: log.has_passed(call) for call in calls}
    found = _transfers(calls, passed)
    for comm, count in issued.items():
        pending: list[Operation] = []
        for number, (earliest, latest), call in _numbered(calls, comm, count):
            if passed[call] if call else number <= log.all_done.get(comm, 0):
                pending.clear()  # a communicator runs its operations in order
            else:
                described = _described(_outline(comm, number, call), call, False, earliest)
                pending.append(replace(described, holds_from=max(described.holds_from, latest)))
        found += pending
    return _with_errors([replace(each, unread=not each.done) for each in found], errors)


def _has_surely_ended(log: CallLog, entry: Entry, call: Call | None) -> bool:
    """Whether an operation has ended. The flight recorder alone cannot tell.

    Without a watchdog, the older backend's entries point at events that have been reused. The
    newer one's are brought up to date once a second, and never while a thread is inside NCCL.
    """
    passed = call is not None and log.has_passed(call)
    return entry.retired_whole or passed or entry.created_ns < log.all_done_at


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
