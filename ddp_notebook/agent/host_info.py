"""Describes the agent's machine to the notebook."""

import contextlib
import os
import shutil
import socket

import psutil

from ddp_notebook import limits
from ddp_notebook.agent import processes
from ddp_notebook.records.launch import Address, Limits, Machine, software

# Where Slurm, Open MPI and MPICH put a task's number and the number of tasks.
_TASK_VARIABLES = {
    "slurm": [("SLURM_PROCID", "SLURM_NTASKS")],
    "mpi": [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")],
}


def describe(launcher: str, address: Address, folder: str) -> Machine:
    tasks = (names for names in _TASK_VARIABLES.get(launcher, ()) if names[0] in os.environ)
    index, peers = next((tuple(int(os.environ[name]) for name in names) for names in tasks), (0, 1))
    ip = _source_ip(address)
    owners = (n for n, own in psutil.net_if_addrs().items() if any(a.address == ip for a in own))
    return Machine(
        index=index,
        peers=peers,
        name=(launcher == "slurm" and os.environ.get("SLURMD_NODENAME")) or socket.gethostname(),
        software=software(),
        cores=limits.cores(),
        folder=folder,
        ip=ip,
        interface=next(owners, ""),
        environ=dict(os.environ),
        limits=_limits(),
        pid=os.getpid(),
    )


def _source_ip(address: Address) -> str:
    if not address.url.startswith("tcp://"):
        return "127.0.0.1"
    host, _, port = address.url.removeprefix("tcp://").rpartition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # this only looks the route up
        probe.connect((host, int(port)))
        return str(probe.getsockname()[0])


def _limits() -> Limits:
    shared = None
    with contextlib.suppress(OSError):
        shared = shutil.disk_usage("/dev/shm").free
    return Limits(
        visible_cores=limits.visible_cores(),
        free_memory=limits.free_memory(),
        shared_memory=shared,
        home_writable=os.access(os.path.expanduser("~"), os.W_OK),
        subreaper=processes.may_adopt_orphans(),
    )
