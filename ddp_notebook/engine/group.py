"""Forming the default process group."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.launch import RankSpec

_HOST = "127.0.0.1"


class Group:
    """This rank's membership. Each generation has a new store, so no old address is read."""

    def __init__(self, spec: RankSpec) -> None:
        self._spec = spec
        self._timeout = timedelta(seconds=spec.collective_timeout)
        self._server: dist.TCPStore | None = None
        self.device = torch.device(spec.device)

    def use_device(self) -> None:
        """Make the rank's device current. Each thread must do this for itself."""
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)

    def host_store(self) -> int:
        """Host a store and return its port. Left to itself, torch listens on all interfaces."""
        listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
        port: int = listener.getsockname()[1]
        self._server = dist.TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, port: int) -> None:
        """Join the group, and check that it adds up."""
        spec = self._spec
        os.environ["MASTER_PORT"] = str(port)
        self.use_device()
        dist.init_process_group(
            spec.backend,
            store=dist.PrefixStore("notebook", dist.TCPStore(_HOST, port, timeout=self._timeout)),
            rank=spec.rank,
            world_size=spec.world_size,
            timeout=self._timeout,
            # Makes NCCL connect now, so that its set-up errors come at the start.
            device_id=self.device if self.device.type != "cpu" and spec.backend != "gloo" else None,
        )
        total = torch.tensor([spec.rank + 1.0], device=self.device)
        dist.all_reduce(total)
        expected = spec.world_size * (spec.world_size + 1) / 2
        if total.item() != expected:
            raise ClusterError(f"A test all-reduce gave {total.item():g}, not {expected:g}.")
