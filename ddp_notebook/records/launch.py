"""What was asked for, what the machines have, and what each process is told."""

import hashlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DEVICE_VARIABLE = "DDP_NOTEBOOK_DEVICE"  # tells training code which device its rank was given
BOOT_VARIABLE = "DDP_NOTEBOOK_BOOT"  # tells an agent, under MPI or Slurm, whom to connect to
HOST_LOST = -1000  # stands for the exit code of a rank whose host no longer answers


def backend_refusal(backend: str) -> str:
    """Why the ranks must not use a backend such as "cpu:gloo,cuda:nccl", or "" if they may."""
    if "nccl-lazy" not in (part.rpartition(":")[2].strip() for part in backend.lower().split(",")):
        return ""
    return (
        "a rank that is blocked in a send or a receive on nccl-lazy cannot be freed after a "
        "failure, and would lose its variables. Use nccl."
    )


def software() -> str:
    """Python's version and a digest of the records. Hosts exchange pickles, so both must match."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("records/*.py")))
    digest = hashlib.sha256(b"".join(sources)).hexdigest()[:8]
    return f"Python {sys.version_info.major}.{sys.version_info.minor} and ddp_notebook {digest}"


@dataclass(frozen=True)
class Settings:
    """The keywords of `start`. None means "decide from the hardware"."""

    n: int | None = None
    gpus: tuple[int, ...] | None = None
    device: str | None = None
    backend: str | None = None
    nccl_errors: str | None = None
    collective_timeout: float | None = None
    env: dict[str, str] = field(default_factory=dict)
    hosts: tuple[tuple[str, int | None], ...] | None = None  # each with its number of ranks
    launcher: str | None = None
    launcher_options: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    keep: float | None = None  # seconds
    name: str | None = None


@dataclass(frozen=True)
class Hardware:
    """What torch finds on a machine."""

    accelerator: str | None  # the type that is present, not the one torch was built for
    count: int
    built_for: str | None
    default_backends: dict[str, str]  # torch's device-to-backend map
    backends: tuple[str, ...]  # those that this build can run
    torch: str = ""
    forkable: bool = False  # a rank may be forked from a process that has imported torch


@dataclass(frozen=True)
class Limits:
    """What a host allows, which in a container may be little. The defaults are no limits."""

    visible_cores: int = 0  # more than `Machine.cores` under a quota
    free_memory: int = sys.maxsize
    shared_memory: int | None = None  # the free bytes of /dev/shm, where there is one
    home_writable: bool = True
    subreaper: bool = True  # false only where Linux refuses it


@dataclass(frozen=True)
class Machine:
    """An agent's first message, which describes its host."""

    index: int  # among those that one launch has started
    peers: int  # how many that is
    name: str
    software: str  # the versions of Python and of this package, which must be the notebook's
    cores: int
    folder: str  # for scratch files
    ip: str  # from which it reaches the coordinator
    interface: str  # which has that address
    environ: dict[str, str] = field(repr=False)
    limits: Limits = Limits()
    pid: int = 0  # the agent's


@dataclass(frozen=True)
class Placement:
    """Each rank's device, and the backend with the reason for it."""

    devices: tuple[str, ...]  # by rank, as the rank itself names it
    backend: str
    reason: str
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Address:
    """The coordinator's side channel. Over TCP, its public key is the secret for joining."""

    url: str
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class RankSpec:
    """A rank's start-up arguments."""

    name: str  # unique to this process: a replacement gets another
    rank: int
    local_rank: int
    world_size: int
    device: str
    backend: str
    collective_timeout: float
    address: Address
    store_host: str
    folder: str  # its host's, for scratch files


@dataclass(frozen=True)
class ProcessSpec:
    """What a nanny runs: `module.main(argument)`."""

    name: str
    module: str
    argument: Any = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    path: tuple[str, ...]  # entries that `sys.path` must have
    fresh: bool  # in a new interpreter, and not in a fork of the agent


@dataclass(frozen=True)
class Memory:
    """A rank's memory, in bytes."""

    resident: int
    device_reserved: int | None = None  # by torch's allocator
    device_total: int | None = None


@dataclass(frozen=True)
class RankStatus:
    """One row of `%ddp status`."""

    rank: int
    host: str
    pid: int | None
    device: str
    state: str
    memory: Memory | None  # None if it did not answer
