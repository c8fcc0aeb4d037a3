"""Wrappers round the calls that put collectives on a device's stream.

They note each call in `CallLog`. In a job that trains they also wait for its work, so that no
update of the weights is queued behind a collective that may never end. Such an update could be
undone only from a copy, and any later call of the user's may hold the driver's lock, which the copy
needs. `DDP_NOTEBOOK_RUN_AHEAD=1` turns those waits off. Under `--nccl-errors block` all jobs wait.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ddp_notebook._compat import c10d, patches
from ddp_notebook.engine.distributed.call_log import BACKWARD, Call
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.records.snapshots import Comm
from ddp_notebook.training.model_records import DDPRecord, Model, sharded
from ddp_notebook.training.steps.listener import StepListener

RUN_AHEAD_VARIABLE = "DDP_NOTEBOOK_RUN_AHEAD"
_POLL_SECONDS = 0.0002
_MARGIN_SECONDS = 0.05


def _setting(name: str) -> str:
    """The value of an NCCL variable. torch also reads the older names, which lack the prefix."""
    return (os.environ.get(f"TORCH_{name}") or os.environ.get(name, "")).lower()


def _runs_ahead() -> bool:
    return os.environ.get(RUN_AHEAD_VARIABLE) == "1"


def nccl_aborts_by_itself() -> bool:
    """Whether torch's watchdog aborts a communicator on an error or a timeout."""
    return _setting("NCCL_ASYNC_ERROR_HANDLING") in ("1", "2")


@dataclass(eq=False)
class StreamedCalls(StepListener):
    """The wrappers of torch's calls that queue collectives. The constructor installs them.

    `guard` raises once the job is aborted. `before` is called before each collective that the
    cell's own thread makes. `job` gives the running job's number.
    """

    _tracker: OperationTracker
    _accelerator: Accelerator
    _guard: Callable[[], None]
    _before: Callable[[], None]
    _job: Callable[[], int]

    def __post_init__(self) -> None:
        self._blocks = _setting("NCCL_BLOCKING_WAIT") in ("1", "y", "yes", "t", "true")
        self._training: tuple[int, torch.Stream] | None = None  # the last job that has, and where
        self._sharded_forward = False  # an FSDP2 model has run since the last awaited backward
        self._backwards: set[Call] = set()  # in progress
        patches.collectives.wrap(self._collective)
        patches.batch_start.wrap(self._start_batch)
        patches.batch_end.wrap(self._end_batch)
        patches.buffer_broadcast.wrap(self._broadcast_buffers)
        patches.bucket_rebuild.wrap(self._rebuild_buckets)
        patches.work_future.wrap(self._future)
        patches.work_wait.wrap(self._blocking_work_wait if self._blocks else self._work_wait)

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
        with self._alone(call, (args, kwargs)):
            work = self._enter(call, lambda: original(group, *args, **kwargs))
            if work is not None and getattr(options, "asyncOp", True):
                self._tracker.calls.note_asynchronous(call, work, group)
            elif self._blocks:
                self._await_stream(group)
            elif self._trains_here():
                self._finish(call)
        return work

    def _broadcast_buffers(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        """It writes into the model, so it is waited for even in a job that only evaluates."""
        self._collective(original, group, *args, **kwargs)
        if c10d.is_streamed(group) and not (self._blocks or _runs_ahead() or self._trains_here()):
            self._finish(None)

    def _rebuild_buckets(self, original: Any, reducer: Any) -> bool:
        """DDP broadcasts the new order and reads it at once, which may hold the driver's lock."""
        call = self._tracker.calls.unlogged()
        with self._alone(call):
            rebuilt: bool = original(reducer)
        if rebuilt:
            call.after = self._tracker.issued()
            self._tracker.calls.note_finished(call)
        return rebuilt

    def _work_wait(self, original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._tracker.calls.call_of(work)
        result = original(work, *args, **kwargs)
        if call and not call.only_sends and self._trains_here():
            self._finish(call)
        return result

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
        elif not call.only_sends and self._trains_here():
            self._finish(call)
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
        if torch.is_grad_enabled():
            self._sharded_forward |= not isinstance(model, DDPRecord)
            if not self._backwards:  # FSDP2 may run a forward again within one
                self._training = self._job(), self._accelerator.note_stream()

    def around_backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        calls = self._tracker.calls
        call = calls.begin(BACKWARD)
        if not self._backwards:
            self._training = self._job(), call.stream
        # An operation on DTensors holds the GIL. If its launch found the queue full behind a stuck
        # collective, no thread could abort that, so under FSDP2 a rank never runs ahead.
        must_wait = self._sharded_forward and self._may_wait()
        # Under FSDP2, a backward may compute buffers from an all-gather's garbage.
        with contextlib.nullcontext() if sharded else self._alone(call):
            self._backwards.add(call)
            try:
                with calls.during(call):
                    result = backward(*args, **kwargs)
            finally:
                self._backwards.discard(call)
            if self._blocks and dist.is_initialized():
                self._await_stream(dist.group.WORLD)
            elif must_wait or (call.after != call.before and not _runs_ahead()):
                self._finish(call)
        self._sharded_forward &= not must_wait
        return result

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Wait for the collectives that no wrapper has: native ones, and those of other streams."""
        if not (_runs_ahead() or self._tracker.calls.have_finished(self._tracker.issued())):
            self._finish(None)

    def _trains_here(self) -> bool:
        """Whether the job trains on the caller's stream. Others overlap with it, as FSDP2's do."""
        if _runs_ahead() or self._training is None:
            return False
        return self._training == (self._job(), self._accelerator.current_stream())

    def _may_wait(self) -> bool:
        """Autograd's thread may not, since its collectives are to overlap with the backward."""
        in_hook = self._backwards and threading.current_thread() is not threading.main_thread()
        return not (in_hook or self._accelerator.is_capturing())

    def _alone(self, call: Call, operands: Any = ()) -> contextlib.AbstractContextManager[None]:
        if threading.current_thread() is threading.main_thread() and not self._backwards:
            return self._tracker.calls.awaited(call, operands)
        return contextlib.nullcontext()

    def _finish(self, call: Call | None) -> None:
        """Wait for the caller's stream, and so for `call`, with no lock held."""
        if self._may_wait():
            with self._tracker.waiting_for(None):
                self._accelerator.note_stream().synchronize()
            self._guard()
            if call:
                self._tracker.calls.note_finished(call)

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
