"""Takes snapshots, on the side thread, of what the other threads are doing."""

import contextlib
import inspect
import math
import re
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType

from ddp_notebook._compat import torch_frames
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.ipython import console, loop_exits
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.device import ANSWER_SECONDS, Accelerator
from ddp_notebook.engine.runtime.stacks import FrameInfo, stack_of, variables_of
from ddp_notebook.records.snapshots import Comm, Loops, Operation, Snapshot, Wait

# A call that lasts this long, and uses the CPU while its stream is busy, is taken for a wait.
_ONE_CALL_SECONDS = 0.5
_STUCK_SECONDS = 2.5
_ACTIVITIES = {
    "waiting for input": console.__file__,
    **torch_frames.ACTIVITIES,
    "importing": "<frozen importlib._bootstrap>",
}
_COMMUNICATING_NAME = re.compile(
    r"(all_(reduce|gather|to_all)|reduce_scatter|broadcast_object|(send|recv|gather|scatter)_object"
    r").*|(monitored_)?barrier|backward|broadcast|isend|irecv|dcp"
)
_PLAIN_NAMES = {"send", "recv", "reduce", "gather", "scatter"}  # count only beside `dist`


class Observer:
    """A reader of what the other threads do. In a healthy cell it reads counters and frames.

    It has an `accelerator` if collectives are queued on a stream, and so do not block. `probe` asks
    the main thread for a sign that it runs Python, and returns how many it has given.
    """

    def __init__(
        self, tracker: OperationTracker, accelerator: Accelerator | None, probe: Callable[[], int]
    ) -> None:
        self._tracker, self._accelerator, self._probe = tracker, accelerator, probe
        self._position: tuple[int, ...] = ()
        self._signs, self._in_call_since = -1, 0.0
        self._infrastructure = {each.ident for each in threading.enumerate()}  # never communicate
        self._issued: dict[Comm, int] = {}
        self._cpu_ns = 0  # the main thread's, at `_in_call_since`
        self._at_rest: tuple[dict[Comm, int], tuple[Operation, ...]] = ({}, ())

    def at_rest(self, *, broken: str, device_idle: bool) -> Snapshot:
        """The snapshot that ends a job. It reads the flight recorder only if there is news."""
        tracker = self._tracker
        issued, (before, operations) = tracker.issued(), self._at_rest
        pending = not all(operation.done for operation in operations)
        if issued != before or tracker.sent or tracker.received or pending:
            patience = math.inf if device_idle else ANSWER_SECONDS
            operations = tracker.operations(places=False, patience=patience)
            issued = tracker.issued()
        self._at_rest = issued, operations
        sent, received = dict(tracker.sent), dict(tracker.received)
        failed = bool(self._accelerator and tracker.errors())
        return Snapshot(issued, sent, received, operations, broken=broken, nccl_failed=failed)

    def snapshot(self, running: bool, broken: str, *, full: bool, thorough: bool) -> Snapshot:
        """Take a snapshot. `full` adds the stack, or once the job has ended, each operation's line.

        `thorough` reads the operations on a device even where no wait is seen.
        """
        tracker, device, main = self._tracker, self._accelerator, threading.main_thread().ident or 0
        # The waits first and the counters last: a count that is too high proves less, not more.
        waiting = dict(tracker.waiting)
        stack = stack_of(main) if running else []
        stalled = tracker.issued() == self._issued
        in_call = self._seconds_in_one_call(stack) if device and stalled and stack else 0
        held_up = bool(device and in_call > _ONE_CALL_SECONDS and device.is_busy())
        wait = self._wait(stack, waiting.get(main), held_up)
        # On a device, hooks run on a native thread of autograd's. That is the cell's own work.
        in_backward = bool(device and wait and wait.stage == "backward")
        helpers = [
            own
            for thread in threading.enumerate()
            if thread.ident not in self._infrastructure and thread.ident not in waiting
            if not (in_backward and isinstance(thread, threading._DummyThread))
            if _may_communicate(thread, own := stack_of(thread.ident or 0))
        ]
        detailed = full or not running or (stalled and bool(wait or (thorough and device)))
        operations = tracker.operations(places=full and not running) if detailed else ()
        self._issued = tracker.issued()
        pending = [operation for operation in operations if not operation.done]
        # A stream that is merely slow waits for no asynchronous operation.
        awaited = [op for op in pending if op.holds_from < math.inf]
        for_all = bool(wait and wait.whole_device)
        if not detailed or not (main in waiting or awaited or (pending and for_all)):
            wait = None

        first = (wait.operation or pending[0]) if wait and pending else None
        kinds = (wait.call or first.call or first.kind,) if wait and first else ()
        activity = "waiting for its GPU" if held_up else _activity(stack)
        place = tracebacks.users_place((step.code.co_filename, step.line) for step in stack)
        others = (each for thread, each in waiting.items() if thread != main)
        inside = any(torch_frames.is_distributed(step.code) for own in helpers for step in own)
        return Snapshot(
            issued=self._issued,
            sent=dict(tracker.sent),
            received=dict(tracker.received),
            operations=operations,
            wait=wait,
            background_waits=tuple(Wait((serial,), operation) for serial, operation in others),
            background_busy=bool(helpers),
            background_inside=inside,
            broken=broken,
            nccl_failed=bool(device and tracker.errors()),
            may_be_stuck=bool(device and not wait and (pending or in_call > _STUCK_SECONDS)),
            held_up=held_up,
            activity=" in ".join(["waiting", *kinds]) if wait else activity,
            place=place or (first.place if first else ""),
            stack=tracebacks.stack_text(stack) if full else "",
            loops=_loops(stack) if full and wait else Loops(),
        )

    def _seconds_in_one_call(self, stack: list[FrameInfo]) -> float:
        """How long the main thread has run no Python. A loop, too, is often seen at one place."""
        now, position = time.monotonic(), _position(stack)
        signs = self._probe() if position == self._position else -1
        if signs < 0 or signs != self._signs:
            self._in_call_since, self._cpu_ns = now, _main_thread_cpu_ns()
        self._position, self._signs = position, signs
        return now - self._in_call_since

    def _wait(
        self, stack: list[FrameInfo], registered: tuple[int, Operation | None] | None, held_up: bool
    ) -> Wait | None:
        """The main thread's wait, if it is at a place where it may be in one."""
        if not stack:
            return None
        codes = [step.code for step in stack]
        call, stage = torch_frames.c10d_call(codes), torch_frames.ddp_stage(codes)
        if registered:
            return Wait(registered[:1], registered[1], call, _root(stack), stage)

        cpu_ns = _main_thread_cpu_ns()
        # On a GPU the wait comes at the next synchronisation, wherever that is. It spins, unless
        # it is for the driver's lock.
        if device := self._accelerator:
            whole = torch_frames.synchronizes_device(codes[0])
            if whole or (held_up and (cpu_ns != self._cpu_ns or device.is_blocked())):
                return Wait(_position(stack), None, call, None, stage, whole)
        # These wait in C++. They compute too, so the token counts the thread's CPU time.
        if torch_frames.waits_natively(codes[0]):
            return Wait((*_position(stack), cpu_ns), None, call, None, stage)
        return None


def _position(stack: list[FrameInfo]) -> tuple[int, ...]:
    return len(stack), id(stack[0].code), stack[0].instruction


def _main_thread_cpu_ns() -> int:
    if sys.platform != "linux":
        return 0
    return time.clock_gettime_ns(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


def _root(stack: list[FrameInfo]) -> int | None:
    calls = [step for step in stack if torch_frames.is_c10d_call(step.code)]
    if len(calls) != 1 or calls[0].code.co_name not in torch_frames.ROOTED_CALLS:
        return None
    depth = next(depth for depth, step in enumerate(stack) if step is calls[0])
    arguments = variables_of(threading.main_thread().ident or 0, depth, calls[0].code)
    root = arguments.get("src", arguments.get("dst"))
    return root if isinstance(root, int) else None


def _loops(stack: list[FrameInfo]) -> Loops:
    main = threading.main_thread().ident or 0
    with contextlib.suppress(Exception):  # a hint is not worth a lost snapshot
        return loop_exits.loops_of(stack, lambda n: variables_of(main, n, stack[n].code))
    return Loops()


def _activity(stack: list[FrameInfo]) -> str:
    files = {step.code.co_filename for step in stack}
    return next((name for name, file in _ACTIVITIES.items() if file in files), "running")


def _may_communicate(thread: threading.Thread, stack: list[FrameInfo]) -> bool:
    """Whether a thread is in torch.distributed, or in code that names a collective."""
    timer = getattr(thread, "function", None) if isinstance(thread, threading.Timer) else None
    scopes = [(step.code, step.names) for step in stack]
    if inspect.isfunction(timer):
        scopes.append((timer.__code__, timer.__globals__))
    return any(
        torch_frames.is_distributed(code)
        or (tracebacks.is_users(code.co_filename) and _mentions_communication(code, names, 2))
        for code, names in scopes
    )


def _mentions_communication(code: CodeType, names: dict[str, object], depth: int) -> bool:
    used = set(code.co_names)
    if any(map(_COMMUNICATING_NAME.fullmatch, used)) or ("dist" in used and used & _PLAIN_NAMES):
        return True
    callees = filter(inspect.isfunction, (names.get(name) for name in code.co_names if depth))
    return any(_mentions_communication(f.__code__, f.__globals__, depth - 1) for f in callees)
