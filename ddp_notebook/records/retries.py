"""The attempts of a cell that is run again after a fault."""

from dataclasses import dataclass, field

from ddp_notebook.records.series import StepNumber

LIMIT_VARIABLE = "DDP_NOTEBOOK_RETRY_GIB"  # the most that a rank may write as such a cell begins


@dataclass(frozen=True)
class Attempt:
    """What the ranks are told of a cell that has retries."""

    key: int  # the same for all attempts of one cell
    together: frozenset[int]  # the ranks that begin it at once, and so may issue collectives
    next_steps: dict[str, dict[str, int]] = field(default_factory=dict)  # as the cell began
    run_models: dict[str, frozenset[str]] = field(default_factory=dict)  # likewise


@dataclass(frozen=True)
class RaisedError:
    """One exception of a chain, as the policy reads it."""

    types: tuple[str, ...]  # the names of its class and of its bases
    message: str


@dataclass(frozen=True)
class Progress:
    """How far an attempt had come on one rank."""

    step: StepNumber | None  # the `step` variable of the user's loop, if it has one
    updates: int  # the optimizer steps of this attempt
    weights: int | None = None  # without a `step`, a checksum of the models' parameters


@dataclass(frozen=True)
class Readiness:
    """A rank's answer to whether it can begin the cell again."""

    progress: Progress | None = None  # None on a new rank
    problem: str = ""  # why it cannot
    lacking: tuple[str, ...] = ()  # what it will not have as the cell began with it
