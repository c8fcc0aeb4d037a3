"""What was asked for, what the machine has, and what each process is told."""

from dataclasses import dataclass, field

DEVICE_VARIABLE = "DDP_NOTEBOOK_DEVICE"  # tells training code which device its rank was given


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


@dataclass(frozen=True)
class Hardware:
    """What torch finds on a machine."""

    accelerator: str | None  # the type that is present, not the one torch was built for
    count: int
    built_for: str | None
    default_backends: dict[str, str]  # torch's device-to-backend map
    backends: tuple[str, ...]  # those that this build can run


@dataclass(frozen=True)
class Placement:
    """Where the ranks run, and how they talk."""

    devices: tuple[str, ...]  # by rank, as the rank itself names it
    backend: str
    reason: str
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Address:
    """The notebook's side channel. Over TCP, its public key is the secret that admits a process."""

    url: str
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class RankSpec:
    """What a rank needs before it can talk."""

    name: str  # unique to this process: a replacement gets another
    rank: int
    local_rank: int
    world_size: int
    device: str
    backend: str
    collective_timeout: float
    address: Address


@dataclass(frozen=True)
class Charge:
    """What a warden runs."""

    name: str
    argv: tuple[str, ...]
    stdin: bytes = field(repr=False)
    address: Address
    notebook_pid: int
    scratch: str | None = None  # a folder to remove if the notebook dies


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
