"""Aborts the communicators of the groups that run on a device."""

import contextlib
import functools
import threading
import time
from concurrent import futures
from typing import Any

from ddp_notebook._compat import c10d, patches
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.stream_hooks import nccl_aborts_by_itself
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.engine.runtime.device_thread import DeviceThread

_LEAVE_SECONDS = 3.0  # for the threads that are inside NCCL
_ABORT_SECONDS = 10.0  # once the device is idle


class CommunicatorAborts:
    """The aborts of all groups at the same time, since one may wait for another.

    An abort frees its communicator, and so would crash a thread that is inside NCCL. Each is
    revoked first, which lets those threads out, and which needs no CUDA call to take effect.
    """

    def __init__(self, accelerator: Accelerator, tracker: OperationTracker) -> None:
        self._accelerator, self._tracker = accelerator, tracker
        # Putting a thread on the device is a CUDA call, so each group gets one beforehand. On any
        # other thread, NCCL would open a context on device 0.
        self._spare: list[DeviceThread] = []
        self._running: dict[Any, tuple[DeviceThread, futures.Future[None]]] = {}  # by group
        self._lock = threading.Lock()
        if accelerator.device.type != "cpu":
            patches.new_group.wrap(self._make_group)
            patches.split_group.wrap(self._make_group)

    def begin(self) -> None:
        """Begin to abort each group, only once: the newer backend cannot run two aborts."""
        with self._lock:
            groups = (group for group in c10d.live_groups() if c10d.backend_of(group) != "gloo")
            threads = {group: self._take_thread() for group in groups if group not in self._running}
            # All are looked up first, since an abort holds the locks that this needs.
            found = {group: self._find(group, thread) for group, thread in threads.items()}
            for group, thread in threads.items():
                abort = functools.partial(self._abort, group, found[group])
                self._running[group] = thread, thread.submit(abort)

    def finish(self, *, device_lost: bool) -> list[Any]:
        """Wait for the aborts, and drop every group. Returns those that must never be freed."""
        # An abort does not return while a CUDA graph holds one of the group's kernels.
        futures.wait([abort for _, abort in list(self._running.values())], _ABORT_SECONDS)
        with self._lock:
            ended = {g: thread for g, (thread, abort) in self._running.items() if abort.done()}
            stuck = [group for group in self._running if device_lost or group not in ended]
            c10d.discard_groups(untouched=stuck)
            self._spare += ended.values()
            self._running = {}
        return stuck

    def _make_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        while len(self._spare) <= len(c10d.live_groups()):
            self._spare.append(self._new_thread())
        return original(*args, **kwargs)

    def _new_thread(self) -> DeviceThread:
        return DeviceThread(self._accelerator.bound(lambda: None))

    def _take_thread(self) -> DeviceThread:
        return self._spare.pop() if self._spare else self._new_thread()

    def _find(self, group: Any, thread: DeviceThread) -> int:
        """A group's communicator, or 0 if torch may be holding its locks."""
        waits = list(self._tracker.waiting.values())
        locked = nccl_aborts_by_itself() or any(op and op.kind == "split_group" for _, op in waits)
        if locked and c10d.backend_of(group) != "nccl2":
            return 0
        return thread.submit(lambda: c10d.communicator_of(group)).result()

    def _abort(self, group: Any, communicator: int) -> None:
        if c10d.revoke(communicator):
            deadline = time.monotonic() + _LEAVE_SECONDS
            while self._tracker.calls.in_progress() and time.monotonic() < deadline:
                time.sleep(0.002)
        with contextlib.suppress(RuntimeError):  # as on a device whose context is lost
            group.abort()
