"""Aborts the communicators of the groups that run on a device."""

import contextlib
import threading
import time
from typing import Any

from ddp_notebook._compat import c10d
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
        self._threads: dict[Any, threading.Thread] = {}  # by group
        self._lock = threading.Lock()
        self._on_device: DeviceThread | None = None

    def prepare(self) -> None:
        """Start a thread to look up communicators. Putting one on the device is a CUDA call."""
        self._on_device = self._on_device or DeviceThread(self._accelerator.use)

    def begin(self) -> None:
        """Begin to abort each group, only once: the newer backend cannot run two aborts."""
        with self._lock:
            groups = (group for group in c10d.live_groups() if c10d.backend_of(group) != "gloo")
            # All are looked up first, since an abort holds the locks that this needs.
            new = {group: self._find(group) for group in groups if group not in self._threads}
            for group, communicator in new.items():
                thread = self._threads[group] = threading.Thread(
                    target=self._abort, args=(group, communicator), name="ddp_notebook-abort"
                )
                thread.daemon = True
                thread.start()

    def finish(self, *, device_lost: bool) -> list[Any]:
        """Wait for the aborts, and drop every group. Returns those that must never be freed."""
        # An abort does not return while a CUDA graph holds one of the group's kernels.
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in list(self._threads.values()):
            thread.join(max(0.0, deadline - time.monotonic()))
        with self._lock:
            stuck = [g for g, thread in self._threads.items() if device_lost or thread.is_alive()]
            c10d.discard_groups(untouched=stuck)
            self._threads = {}
        return stuck

    def _find(self, group: Any) -> int:
        """A group's communicator, or 0 if torch may be holding its locks."""
        waits = list(self._tracker.waiting.values())
        locked = nccl_aborts_by_itself() or any(op and op.kind == "split_group" for _, op in waits)
        if self._on_device is None or (locked and c10d.backend_of(group) != "nccl2"):
            return 0
        return self._on_device.call(lambda: c10d.communicator_of(group), float("inf"))

    def _abort(self, group: Any, communicator: int) -> None:
        if c10d.revoke(communicator):
            deadline = time.monotonic() + _LEAVE_SECONDS
            while self._tracker.calls.in_progress() and time.monotonic() < deadline:
                time.sleep(0.002)
        with contextlib.suppress(RuntimeError):  # as on a device whose context is lost
            self._accelerator.bound(group.abort)()
