"""Tells the agent whether a kept rank is idle, while no notebook is attached."""

import contextlib
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddp_notebook.records.launch import RankSpec, idle_file
from ddp_notebook.records.snapshots import Snapshot

_LOOK_SECONDS = 0.5
_SHARED_SECONDS = 5.0  # for which another host's work counts as this one's
_COUNTER = "ddp_notebook/work"


class IdleWatcher:
    """A watcher that keeps the rank's `idle_file` in place while the rank does no work.

    `snapshot` gives None unless a job or a thread is training.
    A rank that is blocked, as it is after a peer's fault, is idle too. Over several hosts a counter
    on the group's store tells whether any rank works, so that no host ends before the others.
    """

    def __init__(
        self, spec: RankSpec, attended: Callable[[], bool], snapshot: Callable[[], Snapshot | None]
    ) -> None:
        self._attended, self._snapshot, self._host = attended, snapshot, spec.store_host
        self._file = idle_file(spec.folder, spec.name)
        self._last: Snapshot | None = None
        self._one_host = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
        self._store: Any = None
        self._store_failed, self._count, self._counted_at = False, 0, 0.0

    def watch(self) -> None:
        """Run for good, on a thread of its own."""
        while True:
            time.sleep(_LOOK_SECONDS)
            if attended := self._attended():  # the notebook may form the group on another store
                self._store, self._store_failed = None, False
            with contextlib.suppress(OSError):
                if attended or self._any_host_works(self._works()):
                    self._file.unlink(missing_ok=True)
                else:
                    self._file.touch()

    def _works(self) -> bool:
        before, self._last = self._last, Snapshot(activity="waiting for input")
        with contextlib.suppress(Exception):  # as when its device is lost
            self._last = self._snapshot()
        if (now := self._last) is None:
            return False
        waits = now.wait or now.background_waits or now.activity == "waiting for input"
        return not (waits and now == before)

    def _any_host_works(self, works: bool) -> bool:
        if not (self._one_host or self._store_failed):
            try:
                port, patience = int(os.environ["MASTER_PORT"]), timedelta(seconds=5)
                self._store = self._store or dist.TCPStore(self._host, port, timeout=patience)
                if (count := self._store.add(_COUNTER, int(works))) != self._count:
                    self._count, self._counted_at = count, time.monotonic()
            except RuntimeError:  # rank 0, which hosts the store, has died
                self._store_failed = True
        return works or time.monotonic() - self._counted_at < _SHARED_SECONDS
