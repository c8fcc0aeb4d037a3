"""A cell, and how it ended on one rank."""

import re
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from ddp_notebook.records.effects import RankEffects
from ddp_notebook.records.replicas import Replica, Samples
from ddp_notebook.records.retries import Attempt, RaisedError
from ddp_notebook.records.series import StepNumber
from ddp_notebook.records.snapshots import Snapshot
from ddp_notebook.records.usage import MemoryUse

T = TypeVar("T")
Sources = dict[str, dict[str, bytes]]  # by top-level module, then by path from its parent folder
NextSteps = dict[str, dict[str, int]]  # by named run, then by metric
CELL_FILE = re.compile(r"<Cell (.+?)>")


@dataclass(frozen=True)
class Cell:
    """Code for the ranks."""

    code: str
    label: str  # "In[3]"
    first_line: int = 1  # 2 under a %%ddp line
    finite: bool = False  # stop before a non-finite gradient is applied
    retries: int = 0
    attempt: Attempt | None = None  # the coordinator sets it, if there are retries
    function: Literal["", "call", "map"] = ""  # how to run the pushed function, in place of code
    run: str = ""  # of a call's logged values that name none

    @property
    def filename(self) -> str:
        return f"<Cell {self.label}>"


@dataclass(frozen=True)
class Completions:
    """What may take the place of the text that was `typed` before the cursor."""

    typed: str
    kinds: dict[str, str]  # by completion


@dataclass(frozen=True)
class Epoch:
    """The epoch that a loader will use next."""

    explicit: bool  # set by the user, and not used yet
    number: int
    after_peek: bool = False  # a script, in which no cell ends, would stay in the peek's epoch


@dataclass(frozen=True)
class Autoreload:
    """Which edited modules IPython's `%autoreload` reloads."""

    everything: bool = False
    chosen: frozenset[str] = frozenset()
    skipped: frozenset[str] = frozenset()
    adds_names: bool = False  # a module's new names become variables
    reloaded: dict[str, float] = field(default_factory=dict)  # so far, with their files' times

    def covers(self, module: str, edited_ns: int) -> bool:
        same_edit = abs(self.reloaded.get(module, 0) - edited_ns / 1e9) < 1e-6
        return module not in self.skipped and (
            self.everything or module in self.chosen or same_edit
        )


@dataclass(frozen=True)
class CatchUp:
    """What has changed in the notebook since a rank's last job."""

    cwd: str | None = None
    path: tuple[str, ...] = ()  # new entries of sys.path
    epochs: dict[str, Epoch] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict, repr=False)  # None removes one
    sources: Sources = field(default_factory=dict, repr=False)
    autoreload: Autoreload | None = None  # None leaves the modules unchecked
    next_steps: NextSteps = field(default_factory=dict)
    after_fault: bool = False  # some rank has stopped early since
    job: str = ""  # a name that is the same on all ranks, and that no earlier job had
    run_models: dict[str, frozenset[str]] = field(default_factory=dict)  # keys, by named run


@dataclass(frozen=True)
class NonFinite:
    """What a rank found when `--finite` stopped it."""

    step: StepNumber
    counted_by: Literal["log", "variable", "optimizer"]  # the last counts in the cell, from 1
    where: str  # "" if its own loss and gradients were finite
    after_backward: bool = False  # no rank's own were bad, and the gradients were changed later
    spoiled: str = ""  # the weight or state that was bad before the step, which is then no cause
    by_an_update: bool = False  # in this cell. Otherwise the cell found it so.


@dataclass(frozen=True)
class Failure:
    """An exception on a rank, as plain data."""

    type: str
    message: str
    traceback: str
    place: str  # the innermost line of a cell
    unfolded: str = ""  # Python's own traceback, if `traceback` leaves out libraries' frames
    from_compiler: str = ""  # the compiler's own message, if `message` is that of its cause
    missing: tuple[str, ...] = ()  # after a NameError, all the names that the cell lacks
    refused: bool = False  # a mistake in what we were asked to do
    transport: bool = False  # it came from the backend's connections
    parameters: tuple[str, ...] = ()  # names for the indices in DDP's messages
    changes: tuple[tuple[str, str], ...] = ()  # to that model's parameters since it was wrapped
    hidden_attribute: str = ""  # what was looked for on a wrapper, and is on its module
    nonfinite: NonFinite | None = None
    memory: MemoryUse | None = None  # if it ran out
    chain: tuple[RaisedError, ...] = ()  # itself, and then the errors that led to it
    backward_error: str = ""  # the class of what ended that model's last backward


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """The end of a job on one rank."""

    snapshot: Snapshot
    value: T | None = None
    failure: Failure | None = None
    stopped: bool = False  # the failure is one that we caused
    epochs: dict[str, Epoch] = field(default_factory=dict)
    replicas: dict[str, Replica] = field(default_factory=dict)  # those that it trained
    # The DDP models that it compiled, oldest first, each by its variable's name if it has one.
    compiled: tuple[str | None, ...] = ()
    trained: bool = False  # some DDP model ran a forward with gradients, or an optimizer stepped
    stepped: bool = False  # an optimizer did, even one that is gone by now
    effects: RankEffects | None = None  # of a cell
    unreduced: tuple[str, ...] = ()  # parameters that a half-done backward is still waiting for
    samples: Samples = field(default_factory=Samples)
    notes: tuple[str, ...] = ()  # for the user, from catching up
    backward_error: str = ""  # the class of a caught error that left `unreduced` so
    failed_backward: str = ""  # the class of the last error that ended any backward of the job
