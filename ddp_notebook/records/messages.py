"""The messages between the coordinator, agents, nannies and ranks, apart from requests."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ddp_notebook.records.launch import Hardware
from ddp_notebook.records.snapshots import Snapshot

T = TypeVar("T")

NANNY_FD = "DDP_NOTEBOOK_NANNY_FD"
CRASH_FD = "DDP_NOTEBOOK_CRASH_FD"  # a file for faulthandler

# What a rank says to its nanny itself. All else is a pickle, to be passed on.
HOLD_SOCKET = b"hold"  # followed by one descriptor
DROP_SOCKETS = b"drop"

# A rank's stdout and stderr share one pipe, which keeps their order. These two control
# characters bracket what Python writes to stderr.
STDERR_BEGIN = "\x0e"
STDERR_END = "\x0f"


@dataclass(frozen=True)
class Load:
    """A message that asks an agent to import torch with these variables, and to find hardware."""

    env: dict[str, str] = field(repr=False)
    cwd: str | None
    path: tuple[str, ...]


@dataclass(frozen=True)
class Loaded:
    """What an agent has found, or why it could not look."""

    hardware: Hardware | None
    error: str = ""


@dataclass(frozen=True)
class Heartbeat:
    """A sign of life. An agent on another host adds the new lines of that host's log."""

    log: str = ""
    gone: frozenset[str] = frozenset()  # the names of all its nannies that have ended


@dataclass(frozen=True)
class Keep:
    """A message that tells an agent to outlive its launch, and its coordinator for so long."""

    seconds: float


@dataclass(frozen=True)
class StopNanny:
    """A message that asks an agent to end one nanny."""

    name: str


@dataclass(frozen=True)
class NannyExited:
    """A notice that a nanny has ended."""

    name: str


@dataclass(frozen=True)
class Quit:
    """A message that ends an agent and all that it has started. The agent sends it back."""


@dataclass(frozen=True)
class Hello:
    """A notice that a process has connected. For a nanny, `pid` is that of the process it runs."""

    pid: int


@dataclass(frozen=True)
class Exited:
    """A notice that a nanny's process has ended. A negative code is a signal."""

    code: int


@dataclass(frozen=True)
class Reply(Generic[T]):
    """A handler's value, or the text of its error."""

    id: int
    value: T | None = None
    error: str | None = None
    refused: bool = False  # the error is a mistake in the request


@dataclass(frozen=True)
class Text:
    """A piece of a rank's stdout or stderr, as it was written."""

    text: str


@dataclass(frozen=True)
class Display:
    """A rich display, or an update of an earlier one."""

    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
    """A notice that a rank has called `clear_output`."""

    wait: bool


@dataclass(frozen=True)
class Paused:
    """A notice that a rank has paused between two optimizer steps, as `pause_at` has asked."""

    token: int
    step: int  # counted from the job's start
    snapshot: Snapshot


@dataclass(frozen=True)
class ReplicaSample:
    """Checksums of a rank's copy of a DDP model, and the settings of its last optimizer step."""

    key: str  # the same on all ranks
    name: str
    members: tuple[int, ...]
    moment: Hashable = None  # samples of one moment must be equal on all members
    step: int = 0  # counted from the job's start
    sums: dict[str, int] = field(default_factory=dict)  # by parameter
    # By a parameter of the optimizer's group, and the setting's name.
    settings: dict[tuple[str, str], Any] = field(default_factory=dict)
    without_ddp: bool = False  # there is no DDP model, and `key` is the framework that trains


@dataclass(frozen=True)
class Prompt:
    """A notice that a rank waits in `input()`."""

    id: int
    text: str
    secret: bool


@dataclass(frozen=True)
class Answer:
    """What the user typed, or why there is no answer. With no id, it is for any prompt."""

    id: int | None
    text: str = field(default="", repr=False)
    refusal: str = ""


@dataclass(frozen=True)
class WidgetMessage:
    """A message of Jupyter's widget protocol, to or from a widget on a rank."""

    kind: str  # comm_open, comm_msg or comm_close
    id: str
    data: dict[str, Any]
    buffers: tuple[bytes, ...]


Output = Text | Display | Clear
