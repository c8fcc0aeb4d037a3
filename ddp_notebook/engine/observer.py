"""Taking snapshots, on the side thread, of what the other threads are doing."""

import inspect
import os
import re
import sys
import threading
import time
from dataclasses import replace
from types import CodeType

import torch
import torch.distributed as dist

from ddp_notebook.engine import console, tracebacks
from ddp_notebook.engine.ledger import Ledger
from ddp_notebook.engine.stacks import Step, stack_of, variables_of
from ddp_notebook.records.snapshots import Lane, Operation, Snapshot, Wait

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DISTRIBUTED = f"{_TORCH}distributed{os.sep}"
_C10D = f"{_DISTRIBUTED}distributed_c10d.py"
_DDP = os.path.join(_TORCH, "nn", "parallel", "distributed.py")
_DDP_STAGES = {"__init__": "constructor", "_sync_buffers": "buffers", "_pre_forward": "buckets"}
_ACTIVITIES = {
    "waiting for input": console.__file__,
    "compiling": os.path.join(_TORCH, "_dynamo", "convert_frame.py"),
    "compiling backward": os.path.join(_TORCH, "_inductor", "compile_fx.py"),
    "loading data": os.path.join(_TORCH, "utils", "data", "dataloader.py"),
    "importing": "<frozen importlib._bootstrap>",
}
_COMMUNICATING_NAME = re.compile(
    r"(all_(reduce|gather|to_all)|reduce_scatter|broadcast_object|(send|recv|gather|scatter)_object"
    r").*|(monitored_)?barrier|backward|broadcast|isend|irecv|dcp"
)
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_PLAIN_NAMES = {"send", "recv", "reduce", "gather", "scatter"}  # count only beside `dist`


class Observer:
    """While a cell makes progress this reads only counters and frames."""

    def __init__(self, ledger: Ledger, *, on_device: bool) -> None:
        self._ledger = ledger
        self._on_device = on_device  # collectives are queued on a stream, and do not block
        self._infrastructure: set[int | None] = set()
        self._issued: dict[Lane, int] = {}
        self._cpu_ns = 0
        self._at_rest: tuple[dict[Lane, int], tuple[Operation, ...]] = ({}, ())

    def ignore_present_threads(self) -> None:
        """The engine's own threads never communicate."""
        self._infrastructure = {thread.ident for thread in threading.enumerate()}

    def at_rest(self, *, broken: bool) -> Snapshot:
        """The snapshot that ends a job. It reads the recorder only if there is news."""
        ledger = self._ledger
        issued, (before, operations) = ledger.issued(), self._at_rest
        if (
            issued != before
            or ledger.sent
            or ledger.received
            or not all(o.done for o in operations)
        ):
            operations = ledger.operations(places=False)
            issued = ledger.issued()
        self._at_rest = issued, operations
        return Snapshot(issued, dict(ledger.sent), dict(ledger.received), operations, broken=broken)

    def snapshot(self, *, running: bool, broken: bool, full: bool) -> Snapshot:
        """`full` adds the stack, or once the job has ended, each operation's line."""
        ledger, main = self._ledger, threading.main_thread().ident or 0
        # The waits first and the counters last: a count that is too high proves less, not more.
        waiting = dict(ledger.waiting)
        stack = stack_of(main) if running else []
        wait = self._wait(stack, waiting.get(main))
        helpers = [
            own
            for thread in threading.enumerate()
            if thread.ident not in self._infrastructure and thread.ident not in waiting
            if _may_communicate(thread, own := stack_of(thread.ident or 0))
        ]
        stalled = ledger.issued() == self._issued
        detailed = full or not running or (wait is not None and stalled)
        operations = ledger.operations(places=full and not running) if detailed else ()
        self._issued = ledger.issued()
        pending = [operation for operation in operations if not operation.done]
        if not detailed or (main not in waiting and not pending):
            wait = None
        elif wait and self._on_device and main not in waiting and all(op.route for op in pending):
            wait = replace(wait, operation=pending[0])  # the stream is held up by a transfer

        kinds = (wait.call or (wait.operation or pending[0]).kind,) if wait and pending else ()
        return Snapshot(
            issued=self._issued,
            sent=dict(ledger.sent),
            received=dict(ledger.received),
            operations=operations,
            wait=wait,
            background_waits=tuple(
                Wait((serial,), operation)
                for thread, (serial, operation) in waiting.items()
                if thread != main
            ),
            background_busy=bool(helpers),
            background_inside=any(_is_distributed(step.code) for own in helpers for step in own),
            broken=broken,
            activity=" in ".join(["waiting", *kinds]) if wait else _activity(stack),
            place=tracebacks.users_place((step.code.co_filename, step.line) for step in stack),
            stack=tracebacks.stack_text(stack) if full else "",
        )

    def _wait(
        self, stack: list[Step], registered: tuple[int, Operation | None] | None
    ) -> Wait | None:
        """The main thread's wait, if it is at a place where it may be in one."""
        if not stack:
            return None
        calls = [f for f in stack if f.code.co_filename == _C10D and f.code.co_name in vars(dist)]
        call = calls[-1].code.co_name if calls else ""
        stage = _stage(stack)
        if registered:
            return Wait(registered[:1], registered[1], call, _root(stack, calls), stage)

        top, cpu_ns = stack[0], _main_thread_cpu_ns()
        spinning, self._cpu_ns = cpu_ns != self._cpu_ns, cpu_ns
        position = (len(stack), id(top.code), top.instruction)
        # On a GPU the wait comes at the next synchronisation, wherever that is, and it spins.
        if self._on_device and spinning:
            return Wait(position, None, call, None, stage)
        # These wait in C++. They compute too, so the token counts the thread's CPU time.
        return Wait((*position, cpu_ns), None, call, None, stage) if _waits_natively(top) else None


def _waits_natively(top: Step) -> bool:
    # A functional collective's wait is an operator, and so shows as _ops.py.
    places = (_DDP, _DISTRIBUTED, f"{_TORCH}_ops.py")
    return top.code.co_name == "_engine_run_backward" or top.code.co_filename.startswith(places)


def _main_thread_cpu_ns() -> int:
    if sys.platform != "linux":
        return 0
    return time.clock_gettime_ns(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


def _stage(stack: list[Step]) -> str:
    for code in (step.code for step in stack):
        if code.co_name == "_engine_run_backward":
            return "backward"
        if code.co_filename == _DDP and code.co_name in _DDP_STAGES:
            return _DDP_STAGES[code.co_name]
    return ""


def _root(stack: list[Step], calls: list[Step]) -> int | None:
    if len(calls) != 1 or calls[0].code.co_name not in _ROOTED:
        return None
    depth = next(depth for depth, step in enumerate(stack) if step is calls[0])
    arguments = variables_of(threading.main_thread().ident or 0, depth, calls[0].code)
    root = arguments.get("src", arguments.get("dst"))
    return root if isinstance(root, int) else None


def _activity(stack: list[Step]) -> str:
    files = {step.code.co_filename for step in stack}
    return next((name for name, file in _ACTIVITIES.items() if file in files), "running")


def _may_communicate(thread: threading.Thread, stack: list[Step]) -> bool:
    """Whether a thread is in torch.distributed, or in code that names a collective."""
    timer = getattr(thread, "function", None) if isinstance(thread, threading.Timer) else None
    scopes = [(step.code, step.names) for step in stack]
    if inspect.isfunction(timer):
        scopes.append((timer.__code__, timer.__globals__))
    return any(
        _is_distributed(code)
        or (tracebacks.is_users(code.co_filename) and _mentions_communication(code, names, 2))
        for code, names in scopes
    )


def _is_distributed(code: CodeType) -> bool:
    return code.co_filename.startswith(_DISTRIBUTED)


def _mentions_communication(code: CodeType, names: dict[str, object], depth: int) -> bool:
    used = set(code.co_names)
    if any(map(_COMMUNICATING_NAME.fullmatch, used)) or ("dist" in used and used & _PLAIN_NAMES):
        return True
    callees = (names.get(name) for name in code.co_names if depth)
    return any(
        _mentions_communication(callee.__code__, callee.__globals__, depth - 1)
        for callee in callees
        if inspect.isfunction(callee)
    )
