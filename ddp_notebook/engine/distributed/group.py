"""Forms the default process group, aborts it, and forms it again."""

import contextlib
import functools
import logging
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Its functions take the default group as a default argument. Imported later, they would hold it.
import torch.distributed.nn.functional

from ddp_notebook._compat import c10d, patches
from ddp_notebook.engine.distributed.aborts import CommunicatorAborts
from ddp_notebook.engine.distributed.claims import FileTable, StoreTable, Table
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.gloo_sockets import GlooSockets, relaxed_timers
from ddp_notebook.engine.distributed.rendezvous import Rendezvous
from ddp_notebook.engine.distributed.shapes import ShapeCheck
from ddp_notebook.engine.runtime import memory_totals
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.launch import Memory, RankSpec
from ddp_notebook.records.snapshots import LeftGroups, Subgroup

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 2.0


class Group:
    """This rank's process groups. Each new default group has a new store, so no old key is read."""

    def __init__(
        self,
        spec: RankSpec,
        accelerator: Accelerator,
        tracker: OperationTracker,
        rendezvous: Rendezvous,
        shapes: ShapeCheck,
    ) -> None:
        self._spec, self._tracker, self._rendezvous = spec, tracker, rendezvous
        self._timeout = timedelta(seconds=spec.collective_timeout)
        self._sockets, self._shapes = GlooSockets(), shapes
        self._one_host = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
        self._server: dist.TCPStore | None = None
        self._former: dict[Any, tuple[str, tuple[int, ...]]] = {}
        self._kept_alive: list[Any] = []
        self._communicators = CommunicatorAborts(accelerator, tracker)
        self._total: torch.Tensor | None = None
        self.accelerator, self.device = accelerator, accelerator.device
        self.on_device = rendezvous.on_device
        self.carrier = self.device if self.on_device else torch.device("cpu")  # for sent tensors
        # A subgroup would otherwise give up on a slow peer after 10 or 30 minutes.
        patches.default_timeout.wrap(lambda *_: self._timeout)

    def memory(self) -> Memory:
        resident = memory_totals.resident()
        if self.device.type == "cpu":
            return Memory(resident)
        total = torch.get_device_module(self.device).get_device_properties(self.device).total_memory
        return Memory(resident, torch.accelerator.memory_reserved(self.device.index), total)

    def host_store(self) -> int:
        """Host a store and return its port. Left to itself, torch listens on all interfaces."""
        host = self._spec.store_host
        listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        port: int = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, port: int, subgroups: Sequence[Subgroup] = (), count: int = 1) -> None:
        """Join the default group, make these subgroups again, and check an all-reduce."""
        spec = self._spec
        os.environ["MASTER_PORT"] = str(port)
        self._sockets.store_port = port
        self.accelerator.prepare()
        if self.on_device:
            self.accelerator.release_cache()
        self._rendezvous.begin()
        connect = functools.partial(self._connect_to_store, port)
        claims = Path(spec.folder, f"claims-{port}")
        self._shapes.use(self._table(claims, connect))
        client = connect()
        client.set_timeout(self._timeout)
        excepthook = sys.excepthook  # torch wraps it once more on each init
        with relaxed_timers() if spec.backend == "gloo" else contextlib.nullcontext():
            dist.init_process_group(
                spec.backend,
                store=dist.PrefixStore("notebook", client),
                rank=spec.rank,
                world_size=spec.world_size,
                timeout=self._timeout,
                # Makes NCCL connect now, so that its set-up errors come at the start.
                device_id=self.device if self.on_device else None,
            )
        sys.excepthook = excepthook
        if self.on_device:
            c10d.fill_rank_list(dist.group.WORLD)
        for subgroup in subgroups:
            timeout = timedelta(seconds=subgroup.timeout) if subgroup.timeout else None
            ranks = list(subgroup.ranks)
            order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
            with c10d.naming_next_group(subgroup.name):
                dist.new_group(ranks, timeout, subgroup.backend, **order)
        c10d.set_group_count(count)

        if self._total is None:  # kept, since the device may be full at the next recovery
            self._total = torch.empty(1, dtype=torch.float32, device=self.device)
        total = self._total.fill_(spec.rank + 1)
        dist.all_reduce(total)
        expected = spec.world_size * (spec.world_size + 1) / 2
        if total.item() != expected:
            raise ClusterError(f"A test all-reduce gave {total.item():g}, not {expected:g}.")
        claims.unlink(missing_ok=True)  # by now every rank has opened it
        _log.info("Joined the %s group on port %d", spec.backend, port)
        self.remember()

    def _connect_to_store(self, port: int) -> dist.Store:
        """If rank 0 has died, torch keeps trying for a minute, and has no socket to shut down."""
        host, seconds = self._spec.store_host, timedelta(seconds=30)
        connect = functools.partial(dist.TCPStore, host, port, timeout=seconds)
        client: dist.Store = self._rendezvous.call(connect, "store")
        return client

    def _table(self, path: Path, connect: Callable[[], dist.Store]) -> Table:
        if self._one_host:
            with contextlib.suppress(OSError):
                return FileTable(path)
        return StoreTable(*self._sockets.new_store_client(connect), self._tracker)

    def remember(self) -> None:
        """Note the default group, so that its users can be found even if a cell destroys it."""
        self._former.update(list(c10d.live_groups().items())[:1])

    def abort(self) -> None:
        """Abort every group, which unblocks whatever waits on one. Called on the side thread."""
        waits = list(self._tracker.waiting.values())
        on_store = any(op and op.kind in ("new_group", "store") for _, op in waits)
        self._sockets.shut_down(store=on_store)
        self._rendezvous.cancelled = True
        self._communicators.begin()

    def leave(self) -> LeftGroups:
        """Abort and destroy all groups. Returns what it takes to make them again."""
        groups = c10d.live_groups()
        subgroups = tuple(
            Subgroup(name, ranks, dist.get_backend(group), c10d.timeout_of(group))
            for group, (name, ranks) in groups.items()
            if group is not dist.group.WORLD
        )
        count = c10d.group_count()
        c10d.mute_log(True)
        self._sockets.shut_down(store=False)
        if not self.on_device and not self._drained():
            self._kept_alive += groups  # their destructors would wait for a thread that never wakes
        self._former.update(groups)
        self._communicators.begin()
        with contextlib.suppress(RuntimeError):  # a lost context is reported below
            self.accelerator.synchronize()
        error = self.accelerator.error(patience=math.inf)
        self._kept_alive += self._communicators.finish(device_lost=bool(error))
        c10d.mute_log(False)
        return LeftGroups(subgroups, count, error, had_groups=bool(self._former))

    def successors(self) -> dict[Any, Any]:
        """The new group that stands for each former one, or None. It forgets the former groups."""
        current = {identity: group for group, identity in c10d.live_groups().items()}
        former, self._former = self._former, {}
        self.remember()
        return {old: new for old, key in former.items() if (new := current.get(key)) is not old}

    def _drained(self) -> bool:
        """Wait for Gloo's threads to fail what was queued."""
        deadline = time.monotonic() + _DRAIN_SECONDS

        def soon(condition: Callable[[], bool]) -> bool:
            while not (met := condition()) and time.monotonic() < deadline:
                time.sleep(0.002)
            return met

        def pending() -> set[str]:
            operations = self._tracker.operations(places=False)
            return {op.comm.name for op in operations if not op.done and not op.route}

        if not c10d.has_hooked_recorders():
            return soon(lambda: not pending())
        # These never mark a failure as an end. But a barrier waits for what was queued before it,
        # up to the first that fails, and by the third barrier all that can fail has done so.
        busy = pending()
        groups = [group for group, (name, _) in c10d.live_groups().items() if name in busy]
        return all(soon(group.barrier().is_completed) for group in groups for _ in range(3))
