"""Stops an operation whose tensors do not match a peer's, before any data is sent.

Gloo would end the process, and NCCL would hang or give garbage. The first rank to reach an
operation claims it and goes on. Each later rank goes on only if it agrees with that claim.

Where both made the same call with other shapes, the later rank raises. Where different calls have
met, it holds its own back. That is an ordinary deadlock, whose report shows both sides.

Gloo pairs only collectives of one kind. NCCL pairs them by their order alone, so there a barrier
or a broadcast could be taken for a peer's gradients.
"""

import functools
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ddp_notebook._compat import c10d, patches, torch_frames
from ddp_notebook.engine.distributed import operands
from ddp_notebook.engine.distributed.claims import BACKWARD, HOOKED, Claim, Claims, Shapes, Table
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.records.snapshots import Comm, Operation, ShapeMismatchError

T = TypeVar("T")
_GLOO_RUNS_AS = {"reduce_scatter": "all_reduce", BACKWARD: "all_reduce"}
_ANY_KIND, _FAILED = "any kind", "failed backward"  # names of sequences
_LONGEST_POLL_SECONDS = 0.02


@dataclass(eq=False)
class _GroupState:
    comm: Comm
    prefix: str
    on_gloo: bool
    streamed: bool
    mixed: bool  # it has another backend for tensors on the CPU, which its numbers leave out
    # The number of the last collective that was checked, by whether it was for that other backend.
    checked: Counter[bool] = field(default_factory=Counter)
    failed_backward: int | None = None  # the number at which one began, until the next collective

    def pairs_by_order(self, number: int) -> bool:
        return self.streamed and number > 1  # it stays at 1 on a backend that does not count

    def sequence(self, kind: str) -> str:
        return f"{self.prefix}/{_GLOO_RUNS_AS.get(kind, kind)}"


class ShapeCheck:
    """The wrapper of the collectives and transfers that Python issues.

    `guard` raises once the job is aborted.
    """

    def __init__(self, rank: int, tracker: OperationTracker, guard: Callable[[], None]) -> None:
        self._rank, self._tracker, self._guard, self._pid = rank, tracker, guard, os.getpid()
        self.claims = Claims(None)
        self._groups = weakref.WeakKeyDictionary[Any, _GroupState]()
        # By thread, each group that its backward has used. A claim there may yet be withdrawn.
        self.backwards: dict[int, dict[Any, Claim | None]] = {}
        self.hooked = weakref.WeakSet[Any]()  # the groups in which DDP reduces through Python

    def install(self, device_type: str) -> None:
        """Wrap the collectives. Call it after the other wrappers, so that this one runs first."""
        patches.collectives.wrap(self._collective)
        self._tracker.around_transfer = self._transfer
        patches.buffer_broadcast.wrap(self._buffer_broadcast)
        patches.model_verification.wrap(self._model_verification)
        self._kernels = c10d.wrap_functional_collectives(device_type, self._functional)

    def caller(self) -> int:
        """The calling thread. On a device, autograd's thread acts for the one in `backward`."""
        if isinstance(threading.current_thread(), threading._DummyThread):
            threads = list(self.backwards)
            if len(threads) == 1 and torch_frames.autograd_is_calling():
                return threads[0]
        return threading.get_ident()

    def use(self, table: Table) -> None:
        """Take a new default group's table."""
        self.claims.close()
        self.claims = Claims(table)
        self._groups.clear()

    def claim_backward(self, group: Any, models: Shapes, *, certain: bool = False) -> bool:
        """Claim a group's next collective for DDP. Returns False if a peer issues another.

        If it is `certain` that DDP will issue one, this is held back instead.
        """
        state, number = self._state_of(group), self._tracker.next_number(group)
        if state is None or number is None or not (state.on_gloo or state.pairs_by_order(number)):
            return True
        sequence = state.sequence(BACKWARD if state.on_gloo else _ANY_KIND)
        own = Claim(sequence, number, [self._rank], BACKWARD, models)
        first = self.claims.make(own)
        if first and certain:
            self._hold(state, "all_reduce", own, "")
        if (groups := self.backwards.get(self.caller())) is not None:
            groups[group] = own
        return first is None

    def compare_with_failed_peers(self, backward: Callable[[], T]) -> T:
        """Run a backward, and hold this rank back after it if a peer has left its own half done.

        A peer that catches a backward's error may call a collective in place of its last buckets.
        On NCCL this rank's gradients are then garbage.
        """
        begun = self._next_numbers()
        for state in begun:
            state.failed_backward = None  # this may be its second try
        try:
            result = backward()
        except BaseException:
            for state, number in begun.items():
                state.failed_backward = number
            raise
        for state, number in self._next_numbers().items():
            if number > begun.get(state, number):
                found = self.claims.find(state.sequence(_FAILED), begun[state])
                if found and found.shapes[0][1][0] < number:
                    self._hold_while(lambda: True, state, "all_reduce", "")
        return result

    def _next_numbers(self) -> dict[_GroupState, int]:
        groups = [(group, state) for group, state in list(self._groups.items()) if state.streamed]
        return {state: n for group, state in groups if (n := self._tracker.next_number(group))}

    def end_backward(self, groups: dict[Any, Claim | None]) -> bool:
        """Withdraw the claims that DDP has not used. Returns whether it has used any."""
        used = False
        for group, claim in groups.items():
            if claim and self._tracker.next_number(group) in (claim.number, None):
                self.claims.withdraw(claim)
            elif claim:
                used = True
        return used

    def _collective(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        issue = functools.partial(original, group, *args, **kwargs)
        if os.getpid() != self._pid or (state := self._state_of(group)) is None:
            return issue()
        call = torch_frames.users_collective(sys._getframe(2))
        can_hold = state.on_gloo or state.streamed
        if call is None and not (can_hold and self._begins_a_series(group)):
            return issue()
        try:
            kind, tensors = c10d.collective_tensors(original.__name__, args, group.size())
            parts = dict(operands.parts(kind, tensors, state.comm.members, self._rank))
            on_cpu_backend = state.mixed and c10d.is_for_the_cpu((args, kwargs))
        except (AttributeError, LookupError, TypeError, ValueError):  # torch is the judge of those
            return issue()
        return self._checked(issue, group, kind, parts, call, on_cpu_backend=on_cpu_backend)

    def _functional(self, issue: Any, group: Any, kind: str, inputs: Any) -> Any:
        """Check a functional collective, as DTensors and compiled code issue."""
        state = self._state_of(group) if os.getpid() == self._pid else None
        if state and (state.on_gloo or state.streamed) and self._begins_a_series(group):
            shapes = operands.functional_part(kind, inputs, group.size())
            return self._checked(issue, group, kind, {kind: shapes}, None)
        return issue()

    def _begins_a_series(self, group: Any) -> bool:
        """Whether to check a collective that is not the user's. In backward, only the first is."""
        if (groups := self.backwards.get(self.caller())) is None:
            # A hook's callback on Gloo's thread races with the backward for its number.
            return not isinstance(threading.current_thread(), threading._DummyThread)
        is_first = group not in groups
        self.end_backward({group: groups.get(group)})  # this takes the number, and not DDP
        groups[group] = None
        return is_first

    def _buffer_broadcast(
        self, original: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        issue = functools.partial(original, group, tensors, *args, **kwargs)
        count = sum(map(torch.Tensor.numel, tensors))
        shapes = [("buffers", (count,))] if count else []
        return self.native_call(issue, group, "broadcast", shapes, tensors)

    def _model_verification(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        issue = functools.partial(original, group, *args, **kwargs)
        return self.native_call(issue, group, "all_gather", [("int64", (1,))], args)  # of a count

    def native_call(
        self, issue: Any, group: Any, kind: str, shapes: Shapes, tensors: Any = None
    ) -> Any:
        """Make one of DDP's native calls, given the first collective that it issues.

        `tensors` tell which half of a mixed group it uses. Without them it is not checked there.
        """
        state = self._state_of(group) if shapes else None
        if state and state.mixed and (tensors is None or c10d.is_for_the_cpu(tensors)):
            state = None
        if state and (state.on_gloo or state.streamed):
            issue = functools.partial(self._checked, issue, group, kind, {kind: shapes}, None)
        if c10d.is_streamed(group):
            return issue()
        with self._tracker.waiting_for(None):
            return issue()

    def _checked(
        self,
        issue: Any,
        group: Any,
        kind: str,
        parts: dict[str, Shapes],
        call: str | None,
        *,
        on_cpu_backend: bool = False,
    ) -> Any:
        """Issue a collective, if it agrees with the peers'. Only the user's has a `call`.

        One `on_cpu_backend` goes to the half of a mixed group that has no numbers.
        """
        state, number = self._state_of(group), self._tracker.next_number(group)
        # The number stands still on a backend that does not count.
        if state is None or number is None or number <= state.checked[on_cpu_backend]:
            return issue()
        if by_order := state.pairs_by_order(number) and not on_cpu_backend:
            parts = {_ANY_KIND: parts.pop(kind, ()), **parts}
            self._report_failed_backward(state, number)
        elif state.streamed and call is None:
            return issue()
        claims, during = [], ""
        if self.caller() in self.backwards:
            during = HOOKED if group in self.hooked else BACKWARD
        try:
            for name, shapes in parts.items():
                sequence = state.sequence(name)
                own = Claim(sequence, number, [self._rank], kind, shapes, call is not None, during)
                claims.append(own)
                first = self.claims.make(own)
                if (state.on_gloo or by_order) and operands.is_another_call(own, first):
                    first = self._hold(state, kind, own, ", ".join(operands.texts(shapes)))
                if first and first.kind == kind and not operands.all_agree(shapes, first.shapes):
                    self._guard()
                    given = {self._rank: shapes, first.ranks[0]: first.shapes}
                    raise ShapeMismatchError(operands.mismatch_text(call or kind, kind, given))
            work = issue()
        except BaseException:
            for own in claims:
                self.claims.withdraw(own)
            raise
        state.checked[on_cpu_backend] = number
        return work

    def _report_failed_backward(self, state: _GroupState, number: int) -> None:
        """If this collective follows a backward that raised, tell the peers where that stopped."""
        if (begun := state.failed_backward) is not None:
            state.failed_backward = None
            went_on = [("next collective", (number,))]
            self.claims.make(Claim(state.sequence(_FAILED), begun, [self._rank], _FAILED, went_on))

    def _hold(self, state: _GroupState, kind: str, own: Claim, payload: str) -> Claim | None:
        """Wait for as long as a peer claims another call. Returns the claim that then stands."""
        claims, first = self.claims, None

        def clashes() -> bool:
            nonlocal first
            return operands.is_another_call(own, first := claims.make(own))

        self._hold_while(clashes, state, kind, payload)
        if claims is not self.claims:  # a thread that has outlived its job
            raise RuntimeError(f"This {kind} was called on a group that has since been replaced.")
        return first

    def _hold_while(
        self, condition: Callable[[], bool], state: _GroupState, kind: str, payload: str
    ) -> None:
        seconds = 0.0002
        with self._tracker.holding(kind, state.comm, payload, self.caller(), state.streamed):
            while condition():
                time.sleep(seconds := min(1.5 * seconds, _LONGEST_POLL_SECONDS))
                self._guard()

    def _transfer(self, transfer: Operation, group: Any, tensors: Any, issue: Any) -> Any:
        """Issue a send, or a receive from a known rank, if the peer's tensor is as large."""
        # A peer that is held back by this backward's claim might be the one that has to send.
        self.end_backward(self.backwards.get(self.caller(), {}))
        state, route = self._state_of(group), transfer.route
        if not (state and route and operands.are_plain(tensors)) or os.getpid() != self._pid:
            return issue()
        sequence = f"{state.prefix}/{route.source} to {route.target}/{route.tag}"
        own = Claim(
            sequence, transfer.number, [self._rank], transfer.kind, operands.shapes_of(tensors)
        )
        first = self.claims.make(own)
        try:
            if first and operands.elements(first.shapes) != operands.elements(own.shapes):
                self._guard()
                raise ShapeMismatchError(operands.transfer_text(own, first))
            return issue()
        except BaseException:
            self.claims.withdraw(own)
            raise

    def _state_of(self, group: Any) -> _GroupState | None:
        state = self._groups.get(group)
        known = c10d.live_groups().get(group) if state is None and group.size() > 1 else None
        if known and not c10d.is_alone(known[0]):
            comm = Comm(*known)
            prefix = f"{comm.name}/{hash(comm.members)}/{self._tracker.times_made(comm)}"
            on_gloo, streamed = c10d.backend_of(group) == "gloo", c10d.is_streamed(group)
            state = _GroupState(comm, prefix, on_gloo, streamed, streamed and c10d.takes_cpu(group))
            self._groups[group] = state
        return state
