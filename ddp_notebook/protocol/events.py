"""The messages on a link: the kernel's calls, and all that the coordinator sends back."""

from dataclasses import dataclass, field
from typing import Any

from ddp_notebook.records.effects import RankEffects
from ddp_notebook.records.functions import Free
from ddp_notebook.records.jobs import CatchUp
from ddp_notebook.records.messages import WidgetMessage
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.records.series import Series
from ddp_notebook.records.verdicts import Verdict


@dataclass(frozen=True)
class Call:
    """One of `protocol.calls`, with what the coordinator must know of the kernel to answer it."""

    id: int
    name: str
    args: tuple[Any, ...]
    is_notebook: bool = False  # its front end can update a display
    rows: int = 0  # of the terminal, if the output goes to one
    in_pause: bool = False  # the kernel has paused the cell in the background for it
    changes: CatchUp | None = None  # in the notebook, since it last told of any
    is_headless: bool = False  # its front end is a runner, such as papermill


@dataclass(frozen=True)
class CellState:
    """How a cell stands, as the journal records it."""

    token: str  # which the kernel has given it
    ending: str
    effects: RankEffects | None
    epochs: dict[str, tuple[int | None, int | None]]


@dataclass(frozen=True)
class Standing:
    """What the kernel knows of the ranks without asking. A result brings it when it has changed."""

    must_wait: bool = False  # a cell runs, or its error has yet to be raised
    replaced: frozenset[int] = frozenset()
    unsynced: frozenset[int] = frozenset()
    cells: tuple[CellState, ...] = ()  # the last one, and the last one in a pause of that


@dataclass(frozen=True)
class Raised:
    """An error. `kind` is "argument", "cluster", "rank", "interrupt" or "timeout"."""

    kind: str
    text: str = ""
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Result:
    """The end of a call."""

    call: int
    value: Any = None
    error: Raised | None = None
    standing: Standing | None = None


@dataclass(frozen=True)
class RankIsFree:
    """A rank's notice in the map that this call runs. `calls.give_item` answers it."""

    call: int
    rank: int
    notice: Free


@dataclass(frozen=True)
class Show:
    """A display for the cell that made a call, or an update of one."""

    call: int
    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Write:
    """Text for the cell that made a call. Call 0 is whichever cell is running."""

    call: int
    text: str
    stderr: bool = False


@dataclass(frozen=True)
class ShowError:
    """The error of a cell in the background, for the cell that made a call."""

    call: int
    error: Raised


@dataclass(frozen=True)
class AskUser:
    """A question for the input box of a call's cell. Its answer is a `messages.Answer`."""

    call: int
    question: int
    prompt: str
    secret: bool


@dataclass(frozen=True)
class AskNames:
    """A question whose answer is the names of the notebook's variables."""

    question: int


@dataclass(frozen=True)
class Launch:
    """An order to start an agent over SSH. Its answer says how `ssh` has ended."""

    question: int
    host: str
    boot: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class EndLaunch:
    """An order to end the `ssh` of a `Launch`."""

    question: int


@dataclass(frozen=True)
class Widget:
    """A message from a widget on a rank."""

    rank: int
    message: WidgetMessage


@dataclass(frozen=True)
class Closed:
    """The last message to a kernel, with what it can still show afterwards."""

    why: str
    metrics: list[Series] = field(default_factory=list)
    profile: Overlap | None = None
    standing: Standing | None = None
