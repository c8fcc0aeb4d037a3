"""Records the operations that this rank has issued, and which threads wait for them.

Collectives come from torch's own counters and flight recorder, so they cost nothing here. The
calls that those miss (sends, receives, making a group) are wrapped.
"""

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ddp_notebook._compat import c10d, flight_recorder, patches
from ddp_notebook.engine.distributed import stream_operations
from ddp_notebook.engine.distributed.call_log import Call, CallLog
from ddp_notebook.engine.distributed.rendezvous import call_on_new_thread
from ddp_notebook.engine.distributed.scripts import FORKED
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.device import ANSWER_SECONDS, Accelerator
from ddp_notebook.engine.runtime.device_thread import DriverBlocked
from ddp_notebook.records.snapshots import HELD, Comm, Operation, Route
from ddp_notebook.views.words import ranks_text

_LATEST = 16
_UNWAITED = 256
# What ProcessGroup's methods take between the tensors and the tag.
_PEER_ARGUMENT = {"send": ["dstRank"], "recv": ["srcRank"], "any": []}


class OperationTracker:
    """A record of this rank's collectives, sends and receives, and of the threads that wait.

    It calls `guard` after every wait, which raises once the job is aborted.
    """

    def __init__(
        self, rank: int, world_size: int, accelerator: Accelerator, guard: Callable[[], None]
    ) -> None:
        self._rank, self._world = rank, tuple(range(world_size))
        self._accelerator, self._guard = accelerator, guard
        self._serial, self._pid = itertools.count(), os.getpid()
        self.waiting: dict[int, tuple[int, Operation | None]] = {}  # by thread
        self._from_anyone: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._recorder = flight_recorder.Recorder()
        self._held: dict[int, Operation] = {}  # by thread
        # Given a transfer whose peer and number are known, its group, its tensors and its call.
        self.around_transfer: Callable[[Operation, Any, Any, Any], Any] = lambda *args: args[-1]()
        self._begin()
        self._install()

    def _begin(self) -> None:
        self.failed = False
        self._recorder.begin()
        # How far each group's sequence number has run ahead of the recorder's numbering.
        self._lead: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # How far transfers have moved it. None once a thread's may have raced with a collective.
        self._moved: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self._transfers: weakref.WeakKeyDictionary[Any, Operation] = weakref.WeakKeyDictionary()
        self._unwaited: dict[Operation, None] = {}  # Gloo's transfers, oldest first
        self.calls = CallLog(self._accelerator, self.issued, self._guard)
        self.batches: dict[int, Call] = {}  # by thread, between the start and the end of coalescing
        self._errors: dict[Comm, str] = {}
        self._blocking_calls: Counter[Comm] = Counter()
        self.sent: Counter[Route] = Counter()
        self.received: Counter[Route] = Counter()

    def issued(self) -> dict[Comm, int]:
        """How many collectives were issued on each communicator."""
        return self._sent_out() | {held.comm: held.number for held in list(self._held.values())}

    def _sent_out(self) -> dict[Comm, int]:
        counts = dict(self._blocking_calls)
        for group, comm in c10d.live_groups().items():
            counts[Comm(*comm)] = c10d.sequence_number(group) - self._lead.get(group, 0)
        return counts

    def next_number(self, group: Any) -> int | None:
        """A number that a group's next collective has on every rank, if one is known."""
        moved = self._moved.get(group, 0)
        if moved is None or threading.get_ident() in self.batches:
            return None
        return c10d.sequence_number(group) - moved + 1

    def times_made(self, comm: Comm) -> int:
        """How many groups have had this name and these ranks."""
        return self._blocking_calls[Comm(f"new_group {comm.name}", comm.members)]

    def operations(
        self, *, places: bool, patience: float = ANSWER_SECONDS
    ) -> tuple[Operation, ...]:
        """The pending operations and the latest others. This reads the recorder: use sparingly.

        It waits no longer than `patience` seconds for the device's driver.
        """
        groups = c10d.live_groups()
        counts = {group: c10d.sequence_number(group) for group in filter(c10d.is_hooked, groups)}
        queried = [group for group in groups if c10d.is_streamed(group) and group not in counts]
        entries = self._recorder.entries(groups.keys() - queried, stacks=places)
        latest = {entry.comm: entry.number for entry in entries if not entry.is_p2p}
        for group, count in counts.items():  # a hook has a count of its own
            if (number := latest.get(Comm(*groups[group]))) is not None:
                self._lead[group] = count - number
        streamed = {Comm(*comm) for group, comm in groups.items() if c10d.is_streamed(group)}
        on_host = [each for each in entries if each.comm not in streamed and not each.is_p2p]
        on_host = [each for each in on_host if not c10d.is_alone(each.comm.name)]  # it has no peer
        pending = [position for position, each in enumerate(on_host) if not each.done]
        kept = {*range(len(on_host))[-_LATEST:], *pending[:_UNWAITED]}
        on_device = [each for each in entries if each.comm in streamed]

        def read_device() -> list[flight_recorder.Entry]:
            self._accelerator.progress.update()
            return on_device + self._recorder.entries(queried, stacks=places)

        queued: list[Operation] = []
        try:
            if streamed:
                read = self._accelerator.ask(read_device, patience)
                queued = stream_operations.recorded(self.calls, read, self.errors(), _LATEST)
        except DriverBlocked:
            issued = {comm: count for comm, count in self._sent_out().items() if comm in streamed}
            queued = stream_operations.unread(self.calls, issued, self.errors())
        return (
            *(on_host[i].operation(tracebacks.users_place) for i in sorted(kept)),
            *queued,
            *list(self._held.values()),
            *list(self._unwaited),
        )

    def errors(self) -> dict[Comm, str]:
        """The errors that NCCL has reported, by communicator."""
        for group, comm in c10d.live_groups().items():
            if c10d.is_streamed(group) and (error := c10d.error_of(group)):
                self._errors[Comm(*comm)] = error
        return dict(self._errors)

    def raise_errors(self) -> None:
        """Raise what `errors` has found, since NCCL's watchdog only logs it."""
        for comm, error in list(self._errors.items()):
            raise dist.DistBackendError(
                f"NCCL has reported {error} in the group of {ranks_text(comm.members)}. "
                "%ddp logs has its own words."
            )

    @contextlib.contextmanager
    def waiting_for(self, operation: Operation | None, thread: int = 0) -> Iterator[None]:
        """Record that a thread, by default the caller, waits for this operation or else for any."""
        thread = thread or threading.get_ident()
        outer, self.waiting[thread] = self.waiting.get(thread), (next(self._serial), operation)
        try:
            yield
        finally:
            if outer:
                self.waiting[thread] = outer
            else:
                self.waiting.pop(thread, None)

    @contextlib.contextmanager
    def holding(
        self, kind: str, comm: Comm, payload: str, thread: int, streamed: bool
    ) -> Iterator[None]:
        """Record that `thread` holds a collective back, as one that matches no peer's."""
        self._held[thread] = replace(
            self._here(kind, comm, self.issued()[comm] + 1),
            payload=payload,
            elements=f"{HELD} {payload}",
            asked=HELD,
            background=thread != threading.main_thread().ident,
            issued_at=time.time_ns() if streamed else 0,
        )
        try:
            with self.waiting_for(None, thread):
                yield
        finally:
            del self._held[thread]

    def _install(self) -> None:
        patches.work_wait.wrap(self._wait)
        patches.future_wait.wrap(self._wait)
        patches.send.wrap(self._transfer("send"))
        patches.recv.wrap(self._transfer("recv"))
        patches.recv_any.wrap(self._transfer("any"))
        patches.monitored_barrier.wrap(self._monitored_barrier)
        patches.new_group.wrap(self._new_group)
        patches.split_group.wrap(self._split_group)

    def _wait(self, original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != self._pid and isinstance(work, dist.Work):
            raise RuntimeError(FORKED)
        operation = self._transfers.pop(work, None) if self._transfers else None
        self.calls.note_wait(work)
        wait = functools.partial(original, work, *args, **kwargs)
        try:
            with self.waiting_for(operation):
                from_anyone = self._from_anyone and work in self._from_anyone
                result = self._wait_for_any_source(wait, work) if from_anyone else wait()
        except RuntimeError:
            self.failed |= isinstance(work, dist.Work)  # Gloo closes a connection that fails
            raise
        if operation and operation.route:
            self._unwaited.pop(operation, None)
            if operation.route.source is None:
                source = operation.comm.members[c10d.source_of(work)]
                self.received[operation.route] -= 1
                self.received[operation.route._replace(source=source)] += 1
        self._guard()
        return result

    def _wait_for_any_source(self, wait: Callable[[], Any], work: Any) -> Any:
        """Wait for a receive from any source on another thread, since no abort can wake it."""
        if self._from_anyone[work] != self._recorder.began_ns:
            raise RuntimeError("This receive was posted on a group that has since been replaced.")
        return call_on_new_thread(wait, self._guard, "recv")

    def _transfer(self, kind: str) -> Callable[..., Any]:
        def issue(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
            send = functools.partial(original, group, *args, **kwargs)
            names = ["tensors", *_PEER_ARGUMENT[kind], "tag"]
            given = dict(zip(names, args, strict=False)) | kwargs
            try:
                comm = Comm(*c10d.live_groups()[group])
                peer = None if kind == "any" else comm.members[int(given[names[1]])]
                queued = c10d.is_streamed(group)  # and so with no tags
                tag = 0 if queued else int(given.get("tag", 0))
            except (LookupError, TypeError, ValueError):
                comm = None
            if comm is None:  # torch is the judge of such a call
                return send()
            if kind == "send" and peer is not None:
                route, counts = Route(comm, self._rank, peer, tag), self.sent
            else:
                route, counts = Route(comm, peer, self._rank, tag), self.received
            counts[route] += 1
            operation = self._here("send" if kind == "send" else "recv", comm, counts[route])
            operation = replace(operation, route=route)
            # A receive from any source may take this one's message. No error may end a batch.
            from_anyone = kind != "send" and counts[route._replace(source=None)]
            if not from_anyone and threading.get_ident() not in self.batches:
                tensors = given.get("tensors")
                send = functools.partial(self.around_transfer, operation, group, tensors, send)
            try:
                with self._not_a_collective(group):
                    work = self._queue(operation, group, send) if queued else send()
            except BaseException:
                counts[route] -= 1
                raise
            if queued:
                return work
            self._unwaited[operation] = None
            if len(self._unwaited) > _UNWAITED:
                del self._unwaited[next(iter(self._unwaited))]
            self._transfers[work] = operation
            if kind == "any":
                self._from_anyone[work] = self._recorder.began_ns
            return work

        return issue

    def _queue(self, transfer: Operation, group: Any, issue: Callable[[], Any]) -> Any:
        """Put a send or a receive on a stream. The first to a peer blocks until that connects."""
        batch = self.batches.get(threading.get_ident())
        call = batch or self.calls.begin()
        call.transfers.append(transfer)
        try:
            if batch:
                return issue()
            with self.calls.during(call), self.waiting_for(None):
                work = issue()
        except BaseException:
            call.transfers.pop()
            raise
        self.calls.note_asynchronous(call, work, group)
        return work

    def _monitored_barrier(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        name, ranks = c10d.live_groups().get(group, ("", ()))
        # The recorder has no entry for it. Gloo's own skips two numbers.
        skips = 0 if c10d.is_hooked(group) else 2
        with (
            self._not_a_collective(group, skips),
            self.blocking_call("monitored_barrier", name, ranks),
        ):
            return original(group, *args, **kwargs)

    def _new_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        _, _, ranks, _, _, name = c10d.new_group_arguments(args, kwargs)
        if c10d.is_alone(name):
            return original(*args, **kwargs)
        if not ranks:
            self._begin()  # a new default group
        elif self._rank not in ranks:
            return original(*args, **kwargs)
        with self.blocking_call("new_group", name, ranks or self._world):
            return original(*args, **kwargs)

    def _split_group(self, original: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
        if not c10d.is_streamed(parent):  # on NCCL, every rank of the parent takes part
            return original(parent, *args, **kwargs)
        with self.blocking_call("split_group", *c10d.live_groups().get(parent, ("", ()))):
            return original(parent, *args, **kwargs)

    @contextlib.contextmanager
    def blocking_call(self, kind: str, name: str, ranks: tuple[int, ...]) -> Iterator[None]:
        """Record a blocking call that all of `ranks` must make, on a `Comm` of its own."""
        comm = Comm(f"{kind} {name}", ranks)
        self._blocking_calls[comm] += 1
        try:
            with self.waiting_for(self._here(kind, comm, self._blocking_calls[comm])):
                yield
        except RuntimeError:
            self.failed = True
            raise

    @contextlib.contextmanager
    def _not_a_collective(self, group: Any, skips: int = 0) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            self._moved[group] = None
        before = c10d.sequence_number(group)
        try:
            yield
        finally:
            lead = c10d.sequence_number(group) - before - skips
            self._lead[group] = self._lead.get(group, 0) + lead
            if (moved := self._moved.get(group, 0)) is not None:
                self._moved[group] = moved + lead + skips

    def _here(self, kind: str, comm: Comm, number: int) -> Operation:
        frames = ((f.f_code.co_filename, f.f_lineno) for f in tracebacks.frames(sys._getframe()))
        background = threading.current_thread() is not threading.main_thread()
        place = tracebacks.users_place(frames)
        return Operation(kind, comm, number, background=background, place=place)
