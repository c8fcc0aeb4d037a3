"""Stops a collective whose tensors do not match a peer's, before any data is sent.

Gloo would end the process, and NCCL would hang or give garbage. The first rank to reach a
collective writes its shapes to the store and goes on. Each later rank reads them in the same
request, and goes on only if its own agree. So no rank waits for another here.
"""

import contextlib
import json
import math
import os
import select
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import c10d, patches, torch_frames
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.records.snapshots import Comm, Operation, ShapeMismatchError

_SLOTS = 1024  # keys are used in turn, so a rank that is this far behind is not checked
_UNUSED = b"[0]"  # any other value is a collective's number, a rank, and its shapes
_PLAIN = (torch.Tensor, torch.nn.Parameter)
Shapes = list[tuple[str, Sequence[int]]]  # each tensor's dtype and sizes


@dataclass
class _GroupState:
    comm: Comm
    prefix: str
    issued: int = 0  # the number of the last collective that was checked
    values: dict[str, bytes] = field(default_factory=dict)  # as the store last had them


class ShapeCheck:
    """The wrapper of the collectives that the user's code calls.

    `guard` raises once the job is aborted.
    """

    def __init__(self, rank: int, tracker: OperationTracker, guard: Callable[[], None]) -> None:
        self._rank, self._tracker, self._guard, self._pid = rank, tracker, guard, os.getpid()
        self._store: dist.Store | None = None
        self._connections: list[socket.socket] = []
        self._hang_ups, self._lock = select.poll(), threading.Lock()
        self._groups = weakref.WeakKeyDictionary[Any, _GroupState]()
        self._request = Operation("store", Comm("store", (rank,)), 0)  # it needs no peer

    def install(self) -> None:
        """Wrap the collectives. Call it after the other wrappers, so that this one runs first."""
        patches.collectives.wrap(self._collective)

    def use(self, store: dist.Store, connections: list[socket.socket]) -> None:
        """Take a new default group's store, which no other code uses, and a copy of its socket."""
        for each in self._connections:
            each.close()
        self._store, self._connections, self._hang_ups = store, connections, select.poll()
        self._groups.clear()
        for each in connections:
            self._hang_ups.register(each, select.POLLIN)

    def _collective(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        call = torch_frames.users_collective(sys._getframe(2))
        if call is None or os.getpid() != self._pid:
            return original(group, *args, **kwargs)
        state, number = self._state_of(group), self._tracker.next_number(group)
        # The number stands still on a backend that does not count.
        if state is None or number is None or number <= state.issued:
            return original(group, *args, **kwargs)
        try:
            kind, tensors = c10d.collective_tensors(original.__name__, args, group.size())
            parts = dict(_parts(kind, tensors, state.comm.members, self._rank))
        except (AttributeError, LookupError, TypeError, ValueError):  # torch is the judge of those
            parts = {}
        by_key = {f"{state.prefix}/{name}/{number % _SLOTS}": each for name, each in parts.items()}
        try:
            for key, shapes in by_key.items():
                rank, theirs = self._first(state, key, number, shapes)
                if theirs is not shapes and not _all_agree(shapes, theirs):
                    self._guard()
                    given = {self._rank: shapes, rank: theirs}
                    raise ShapeMismatchError(_mismatch_text(call or kind, kind, given))
            work = original(group, *args, **kwargs)
        except BaseException:
            for key in by_key:  # take it back, since the next collective gets the same number
                if json.loads(state.values.get(key, _UNUSED))[:2] == [number, self._rank]:
                    self._swap(state, key, _UNUSED)
            raise
        state.issued = number
        return work

    def _state_of(self, group: Any) -> _GroupState | None:
        state = self._groups.get(group)
        if state is None and group.size() > 1 and (known := c10d.live_groups().get(group)):
            comm = Comm(*known)
            prefix = f"shapes/{comm.name}/{hash(comm.members)}/{self._tracker.times_made(comm)}"
            state = self._groups[group] = _GroupState(comm, prefix)
        return state

    def _first(self, state: _GroupState, key: str, number: int, own: Shapes) -> tuple[int, Shapes]:
        """The rank that came first to a collective, and its shapes. If unknown, this rank's."""
        value = json.dumps([number, self._rank, own]).encode()
        while (found := self._swap(state, key, value)) not in (None, value):
            latest, *first = json.loads(found)
            if latest == number:
                return first[0], first[1]
            if latest > number:
                break
        return self._rank, own

    def _swap(self, state: _GroupState, key: str, value: bytes) -> Any:
        """Write a key unless a peer has changed it. Returns its value, or None with no store."""
        with self._lock:
            # Once rank 0 has died, a request would print a page of C++ frames.
            if self._store is None or self._hang_ups.poll(0):
                return None
            with contextlib.suppress(dist.DistError), self._tracker.waiting_for(self._request):
                expected: Any = state.values.get(key, b"")
                found = state.values[key] = self._store.compare_set(key, expected, value)  # type: ignore[arg-type]
                return found
        return None


def _parts(
    kind: str, tensors: Sequence[Any], members: Sequence[int], rank: int
) -> Iterator[tuple[str, Shapes]]:
    """What must be the same on all ranks or, for an all-to-all, on each pair. Each has a name."""
    if not tensors or any(type(each) not in _PLAIN or each.is_meta for each in tensors):
        return
    shapes: Shapes = [(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in tensors]
    if kind != "all_to_all":
        yield kind, shapes
        return
    outputs, inputs = shapes[: len(members)], shapes[len(members) :]
    for peer, received, sent in zip(members, outputs, inputs, strict=True):
        if peer != rank:
            upwards_first = [sent, received] if rank < peer else [received, sent]
            yield f"{kind} {min(rank, peer)} {max(rank, peer)}", upwards_first


def _all_agree(ours: Shapes, theirs: Shapes) -> bool:
    return len(ours) == len(theirs) and all(map(_agree, ours, theirs))


def _agree(ours: tuple[str, Sequence[int]], theirs: tuple[str, Sequence[int]]) -> bool:
    """Whether two tensors have the same dtype and shape. A flat buffer fits any shape."""
    if ours[0] != theirs[0] or math.prod(ours[1]) != math.prod(theirs[1]):
        return False
    first, second = ([size for size in sizes if size != 1] for _, sizes in (ours, theirs))
    return first == second or 0 in first or min(len(first), len(second)) < 2


def _mismatch_text(call: str, kind: str, given: dict[int, Shapes]) -> str:
    (low, first), (high, second) = (
        (rank, [f"{dtype}{list(sizes)}" for dtype, sizes in shapes])
        for rank, shapes in sorted(given.items())
    )
    if kind == "all_to_all":
        return (
            f"In {call}, rank {low} sends {first[0]} to rank {high}, which expects {second[0]}, "
            f"and rank {high} sends {second[1]} to rank {low}, which expects {first[1]}. Exchange "
            "the sizes first, and make each output as large as what is sent to it."
        )
    advice = "Give it the same shape and dtype on every rank."
    if "object" in call:
        advice = "Give it a list of the same length on every rank."
    elif kind in ("all_gather", "gather"):
        advice += " To gather tensors of different lengths, use dist.all_gather_object."
    elif kind == "broadcast":
        advice += " If only the source knows the shape, use dist.broadcast_object_list."
    return (
        f"{call} was given {', '.join(first)} on rank {low}, and {', '.join(second)} on rank "
        f"{high}. {advice}"
    )
