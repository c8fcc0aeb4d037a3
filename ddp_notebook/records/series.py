"""The values that `log` has been given."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

EventKind = Literal["save", "load", "fault", "retry", "now"]


class StepNumber(NamedTuple):
    """A step of training, as the user counts it."""

    step: int
    epoch: int | None = None

    def __str__(self) -> str:
        return f"step {self.step:,}" + ("" if self.epoch is None else f" (epoch {self.epoch})")

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch or 0, self.step


@dataclass(frozen=True)
class Event:
    """Something that the chart marks. The store gives it its step, on each metric's own axis."""

    kind: EventKind
    text: str
    step: int = 0


@dataclass(frozen=True)
class Scalars:
    """A batch of one rank's logged values: for each name, the steps and the values."""

    series: dict[str, tuple[list[int], list[float]]]
    run: str | None = None
    # For each name that has one, its first value that is not finite.
    nonfinite: dict[str, tuple[StepNumber, float]] = field(default_factory=dict)
    is_items: bool = False  # its run is a map's item or a call, which no cell goes on with
    models: frozenset[str] = frozenset()  # the keys of the models that its job has trained in it
    is_new_model: bool = False  # earlier cells have trained other models in its run
    event: Event | None = None  # a batch that has one has no values


@dataclass(frozen=True)
class Series:
    """One metric over all ranks. In a long run each point is a mean, placed at its last step."""

    name: str
    steps: list[int]
    by_rank: dict[int, list[float | None]]  # None where a rank logged nothing
    mean: list[float]
    low: list[float]
    high: list[float]
    steps_per_point: int
    run: str | None = None
    colour: int = 0  # its run's number, in the order they began
    retries: tuple[int, ...] = ()  # the last step that was logged before each retry of its cell
    events: tuple[Event, ...] = ()  # apart from the retries
    cell: str = ""  # with no run, the cell that logged it
    is_items: bool = False  # these two are as in `Scalars`
    models: frozenset[str] = frozenset()
