"""Makes groups in a way that an abort can end.

An NCCL communicator that is being made cannot be aborted, and `ncclCommSplit` needs every rank and
holds locks, or the GIL, while it waits. So the members first meet on the store. A subgroup then
gets a communicator of its own, as it does when no device is bound, and connects on another thread.
"""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch.distributed as dist

from ddp_notebook._compat import c10d, patches
from ddp_notebook.engine.runtime.device import Accelerator

_POLL_SECONDS = 0.005


def call_on_new_thread(call: Callable[[], Any], check: Callable[[], None], name: str) -> Any:
    """Make a call on a new thread, and return its result.

    `check` runs ten times a second meanwhile. If it raises, the thread is left behind.
    """
    result: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name=f"ddp_notebook-{name}", daemon=True).start()
    while not futures.wait([result], timeout=0.1).done:
        check()
    return result.result()


class Rendezvous:
    """The waits for peers while a group is made. They raise while `cancelled` is set.

    It wraps torch's making of groups if collectives run on the device's stream.
    """

    def __init__(self, accelerator: Accelerator, *, on_device: bool) -> None:
        self._accelerator, self.on_device = accelerator, on_device
        self._meetings: Counter[str] = Counter()
        self.cancelled = False
        if on_device:
            patches.split_source.wrap(lambda *_, **__: None)
            patches.new_group.wrap(self._new_group)
            patches.split_group.wrap(self._split_group)
            patches.connecting.wrap(self._connect)

    def begin(self) -> None:
        self.cancelled = False
        self._meetings.clear()

    def call(self, connect: Callable[[], Any], name: str) -> Any:
        """Make a call that blocks until peers answer, on a thread of this name."""
        return call_on_new_thread(connect, self._check, name)

    def _new_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        size, own_rank, ranks, backend, store, name = c10d.new_group_arguments(args, kwargs)
        if own_rank is not None and backend not in ("gloo", "fake"):
            self._meet(store, f"new {name} {ranks}", size)
        return original(*args, **kwargs)

    def _split_group(self, original: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
        if c10d.is_streamed(parent):
            self._meet(parent.get_group_store(), f"split {parent.group_name}", parent.size())
        return original(parent, *args, **kwargs)

    def _connect(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Connect on another thread, since a peer may still die after the rendezvous."""
        connect = self._accelerator.bound(functools.partial(original, *args, **kwargs))
        self.call(connect, "connect")

    def _meet(self, store: Any, name: str, size: int) -> None:
        self._meetings[name] += 1
        key = f"ddp_notebook/{name}/{self._meetings[name]}"
        arrived = store.add(key, 1)
        while arrived < size:
            self._check()
            time.sleep(_POLL_SECONDS)
            arrived = store.add(key, 0)

    def _check(self) -> None:
        if self.cancelled:
            raise dist.DistBackendError("Making the group was given up, since a rank never came.")
