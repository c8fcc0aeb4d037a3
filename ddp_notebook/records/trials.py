"""What `check` and `tune` have found."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Difference:
    """A loss or a gradient that may not be what eager DDP, or one process, gave."""

    name: str
    error: float  # relative
    tolerance: float
    split: int | None = None

    @property
    def too_large(self) -> bool:
        return self.error > self.tolerance


@dataclass(frozen=True)
class Timing:
    """One way to wrap a model, and the seconds that a step took in each round."""

    label: str
    keywords: dict[str, Any]
    seconds: tuple[float, ...]


@dataclass(frozen=True)
class Alone:
    """The seconds that rank 0's step took in each round without its peers, or why it could not."""

    ranks: int  # that ran together
    seconds: tuple[float, ...] = ()
    obstacle: str = ""


@dataclass(frozen=True)
class Cause:
    """A reason why the ranks' gradients are not one process's."""

    kind: Literal[
        "sum",
        "scale",
        "unequal_rows",
        "unequal_tokens",
        "batch_norm",
        "negatives",
        "gather",
        "hook",
        "whole_batch",
    ]
    factor: float | None = None  # the ranks' gradients over one process's, if that is one number
    shares: tuple[float, ...] = ()  # of each rank in one process's mean
    names: tuple[str, ...] = ()  # of layers
    on_cpu: bool = False


@dataclass(frozen=True)
class OneProcess:
    """The ranks' gradients beside those of one process on their batches joined."""

    compared: tuple[Difference, ...] = ()
    causes: tuple[Cause, ...] = ()
    obstacle: str = ""  # why they could not be compared
    rows: tuple[int, ...] = ()  # that were used of each rank
    given_rows: tuple[int, ...] = ()
    same_batches: bool = False
    numbers: tuple[str, ...] = ()  # entries of the batch that one process got unchanged

    @property
    def ok(self) -> bool:
        return not (self.obstacle or self.causes)
