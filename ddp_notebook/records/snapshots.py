"""Snapshots: where a rank is, and which operations it has issued."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ddp_notebook.records.usage import Pace

CONTEXT_LOST = "a GPU's context was lost"  # as a snapshot's `broken`
HELD = "held"  # as `asked`, for a collective that is not issued since a peer issues another


class ShapeMismatchError(RuntimeError):
    """The error of a rank whose tensors for a collective do not match those of a peer."""


class Comm(NamedTuple):
    """A communicator, on which all members must issue operations in the same order."""

    name: str
    members: tuple[int, ...]


class Route(NamedTuple):
    """The sends from one rank to another with one tag, which are received in order."""

    comm: Comm
    source: int | None  # None for a receive from anyone
    target: int
    tag: int


@dataclass(frozen=True)
class Operation:
    """The `number`th operation, from 1, that a rank issued on a communicator or a route."""

    kind: str  # as Python spells it
    comm: Comm
    number: int
    route: Route | None = None
    payload: str = ""  # dtype and shape
    elements: str = ""  # dtype and count, for kinds where every rank must give the same
    done: bool = False
    background: bool = False  # issued by a thread other than the cell's
    place: str = ""
    # The rest is known only for an operation that runs on a device's stream.
    issued_at: int = 0  # in nanoseconds; the same for the transfers of one batch
    holds_from: float = 0  # when the stream began to wait for it, which may be never
    error: str = ""  # what NCCL has reported for its group, if it is not done
    call: str = ""  # these three are as in `Wait`
    root: int | None = None
    stage: str = ""
    asked: str = ""  # the kind that Python asked for, or "backward", if every rank's must agree
    # The driver was blocked. It may be done, and of what it is, only `asked` and `root` are sure.
    unread: bool = False


@dataclass(frozen=True)
class Wait:
    """A thread that is stopped until an operation completes."""

    token: tuple[int, ...]  # the same for as long as it has not moved
    operation: Operation | None = None  # if None, any of the rank's pending collectives
    call: str = ""  # the function of torch.distributed that it is in
    root: int | None = None  # that call's src or dst
    stage: str = ""  # the part of DDP that it is in
    whole_device: bool = False  # it waits for every stream, and so for asynchronous operations too


@dataclass(frozen=True)
class Loops:
    """A guess about the user's loops that a thread waits in."""

    exits: tuple[str, ...] = ()  # the places of conditions that end one on the rank's own value
    even: bool = False  # but for those, every rank makes as many passes
    by_rank: bool = False  # the thread is under a condition on the rank's number


@dataclass(frozen=True)
class Snapshot:
    """A record of one rank's communication and activity at one moment."""

    issued: dict[Comm, int] = field(default_factory=dict)
    sent: dict[Route, int] = field(default_factory=dict)
    received: dict[Route, int] = field(default_factory=dict)
    operations: tuple[Operation, ...] = ()  # the pending and the latest, unless it is progressing
    wait: Wait | None = None  # the main thread's
    background_waits: tuple[Wait, ...] = ()
    background_busy: bool = False  # another thread is running, and may communicate
    background_inside: bool = False  # and it is in torch.distributed, as async_save is
    thread_trains: bool = False  # a thread of the user's trains, or has done so during the job
    broken: str = ""  # why its group must be formed again, if it must
    nccl_failed: bool = False  # NCCL has reported an error or a timeout
    # With no wait known, it may yet be blocked: inside one native call, or with work pending.
    may_be_stuck: bool = field(default=False, compare=False)
    held_up: bool = field(default=False, compare=False)  # in one call, and its stream is busy
    activity: str = field(default="", compare=False)
    place: str = field(default="", compare=False)
    stack: str = field(default="", compare=False)
    loops: Loops = field(default=Loops(), compare=False)
    pace: Pace | None = field(default=None, compare=False)
    resident: int = field(default=0, compare=False)  # bytes of RAM


@dataclass(frozen=True)
class Subgroup:
    """The arguments with which a process group can be made again."""

    name: str
    ranks: tuple[int, ...]
    backend: str
    timeout: float | None


@dataclass(frozen=True)
class LeftGroups:
    """A rank's report once it has destroyed its groups."""

    subgroups: tuple[Subgroup, ...]
    group_count: int  # the counter that names new groups
    device_error: str = ""  # its device's context is lost, so it cannot join again
    undid_steps: bool = False  # which it had queued behind an aborted collective
    unsaved: tuple[str, ...] = ()  # variables with state that could not be put back
    unprotected: bool = False  # work ran on that collective's garbage, and was not undone
    had_groups: bool = False  # as a rank that has only just started has not
    layouts: dict[str, list[list[int]]] = field(default_factory=dict)  # buckets to keep, by model
