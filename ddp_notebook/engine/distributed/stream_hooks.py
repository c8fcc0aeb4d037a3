"""Wrappers round the calls that put collectives on a device's stream.

They note each call in `CallLog`. Under `--nccl-errors block` they also wait for the work.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import c10d, patches, torch_ddp
from ddp_notebook.engine.distributed.call_log import BACKWARD, Call
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.records.snapshots import Comm
from ddp_notebook.training.model_records import DDPRecord, Model, sharded
from ddp_notebook.training.steps.listener import StepListener

_POLL_SECONDS = 0.0002
_MARGIN_SECONDS = 0.05


def _setting(name: str) -> str:
    """The value of an NCCL variable. torch also reads the older names, which lack the prefix."""
    return (os.environ.get(f"TORCH_{name}") or os.environ.get(name, "")).lower()


def nccl_aborts_by_itself() -> bool:
    """Whether torch's watchdog aborts a communicator on an error or a timeout."""
    return _setting("NCCL_ASYNC_ERROR_HANDLING") in ("1", "2")


@dataclass(eq=False)
class StreamedCalls(StepListener):
    """The wrappers of torch's calls that queue collectives. The constructor installs them.

    `guard` raises once the job is aborted. `before` is called before each collective that the
    cell's own thread makes.
    """

    _tracker: OperationTracker
    _accelerator: Accelerator
    _guard: Callable[[], None]
    _before: Callable[[], None]

    def __post_init__(self) -> None:
        self._blocks = _setting("NCCL_BLOCKING_WAIT") in ("1", "y", "yes", "t", "true")
        self._awaits_backward = False
        self._reducers = weakref.WeakKeyDictionary[DDPRecord, int]()  # ids, as last trained with
        patches.collectives.wrap(self._collective)
        patches.batch_start.wrap(self._start_batch)
        patches.batch_end.wrap(self._end_batch)
        patches.buffer_broadcast.wrap(self._collective)
        patches.work_future.wrap(self._future)
        if self._blocks:
            patches.work_wait.wrap(self._blocking_work_wait)

    def _collective(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if not c10d.is_streamed(group) or threading.get_ident() in self._tracker.batches:
            return original(group, *args, **kwargs)
        if threading.current_thread() is threading.main_thread():
            self._before()
        call = self._tracker.calls.begin()
        call.kind = c10d.collective_kind(original.__name__)
        options = kwargs.get("opts", args[-1] if args else None)
        name, members = c10d.live_groups().get(group, ("", ()))
        call.comm = Comm(name, members)
        if 0 <= (root := getattr(options, "rootRank", -1)) < len(members):
            call.root = members[root]
        work = self._enter(call, lambda: original(group, *args, **kwargs))
        if work is not None and getattr(options, "asyncOp", True):
            self._tracker.calls.note_asynchronous(call, work, group)
        elif self._blocks:
            self._await_stream(group)
        return work

    def _future(self, original: Any, work: Any) -> Any:
        """Note the future, on which a caller may wait unseen, as DDP does for a hook's."""
        self._tracker.calls.note_future(work)
        return original(work)

    def _start_batch(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        if c10d.is_streamed(group):
            self._tracker.batches[threading.get_ident()] = self._tracker.calls.begin()

    def _end_batch(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := self._tracker.batches.pop(threading.get_ident(), None)) is None:
            return original(group, *args, **kwargs)
        work = self._enter(call, lambda: original(group, *args, **kwargs))
        if work is not None:
            self._tracker.calls.note_asynchronous(call, work, group)
        return work

    def _enter(self, call: Call, issue: Callable[[], Any]) -> Any:
        """Issue a call as a possible wait: NCCL's first use blocks until the peers connect too."""
        with self._tracker.calls.during(call), self._tracker.waiting_for(None):
            self._guard()  # its communicator may be freed at any moment
            work = issue()
        self._guard()
        return work

    def on_forward(self, model: Model) -> None:
        if isinstance(model, DDPRecord):
            self._tracker.raise_errors()
            ddp = model.ddp
            if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
                is_first = self._reducers.get(model) != id(ddp.reducer)
                self._awaits_backward |= is_first or torch_ddp.hook_module(ddp) is not None
                self._reducers[model] = id(ddp.reducer)
        elif torch.is_grad_enabled():
            self._awaits_backward = True

    def around_backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        calls = self._tracker.calls
        waits = self._awaits_backward and threading.current_thread() is threading.main_thread()
        call = calls.begin(BACKWARD)
        # Under FSDP2, a backward may compute buffers from an all-gather's garbage.
        with calls.awaited(call) if waits and not sharded else contextlib.nullcontext():
            with calls.during(call):
                result = backward(*args, **kwargs)
            if self._blocks and dist.is_initialized():
                self._await_stream(dist.group.WORLD)
            elif waits:
                self._await_gradients()
        self._awaits_backward &= not waits
        return result

    def _await_gradients(self) -> None:
        """Wait for a step's collectives, before its gradients are clipped or its optimizer runs.

        Under FSDP2 every step does: an operation on DTensors holds the GIL, so if its launch found
        the queue full behind a stuck collective, no thread could abort that. Under DDP the first
        does: what follows it loads kernels and rebuilds the buckets, with the driver's lock held,
        so no thread could save the weights. With a communication hook every step does: each of its
        callbacks takes another stream, so no hardware queue might be left to save them on.
        """
        if not self._accelerator.is_capturing():
            with self._tracker.waiting_for(None):
                self._accelerator.note_stream().synchronize()
            self._guard()

    def _blocking_work_wait(self, original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        # On a timeout torch's own wait would abort at once, before any rank had saved its weights.
        call = self._tracker.calls.call_of(work)

        def is_done() -> bool:  # torch has no way to ask that releases the GIL
            return not self._accelerator.is_blocked() and work.is_completed()

        if call and not args and not kwargs:
            self._tracker.calls.note_wait(work)
            self._await(is_done, call.began, call.timeout)
        return original(work, *args, **kwargs)

    def _await_stream(self, group: Any) -> None:
        """Wait for the stream. torch blocks only in `Work.wait`, which most calls never reach."""
        progress, mark = self._accelerator.progress, self._accelerator.mark()

        def is_done() -> bool:
            progress.update()
            return mark is None or progress.has_passed(mark)

        self._await(is_done, time.time_ns(), c10d.timeout_of(group))

    def _await(self, is_done: Callable[[], bool], since: int, seconds: float | None) -> None:
        # A little early, since the newer backend's `is_completed` ends the work at its timeout.
        deadline = since + ((seconds or math.inf) - _MARGIN_SECONDS) * 1e9
        with self._tracker.waiting_for(None):
            while not is_done():
                self._guard()
                time.sleep(_POLL_SECONDS)
                if time.time_ns() > deadline:
                    self._tracker.failed = True
                    raise dist.DistBackendError(
                        f"A collective has not finished after {seconds:g} s, the timeout of its "
                        "group. To wait longer, start with --collective-timeout SECONDS."
                    )
        self._guard()
