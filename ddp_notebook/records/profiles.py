"""What `%%ddp --profile` has measured."""

from dataclasses import dataclass
from typing import NamedTuple


class Event(NamedTuple):
    """One of the profiler's events. Its times are in milliseconds."""

    name: str
    start: float
    end: float
    launched: float | None = None  # for a device's kernel, when the CPU queued it
    node: int = -1  # for a part of backward, autograd's number for its node


class GraphRun(NamedTuple):
    """One run of a compiled graph in a profiled forward."""

    nodes: range  # autograd's numbers for the nodes that it made
    splits: range  # the explorer's numbers for its splits
    frozen: int = 0  # so many of the first splits read no parameter that trains


@dataclass(frozen=True)
class Span:
    """Something that ran, in milliseconds on its rank's clock. On a GPU, when it ran there."""

    kind: str  # forward, backward, split, all_reduce, collective or optimizer
    start: float
    end: float
    number: int | None = None  # of the split or the bucket
    name: str = ""  # of one of FSDP's collectives, whose kind is all_reduce

    @property
    def length(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class StepTrace:
    """All that ran from the end of one optimizer step to the end of the next."""

    number: int  # within the cell
    start: float
    end: float
    spans: tuple[Span, ...]

    @property
    def length(self) -> float:
        return self.end - self.start

    def of(self, *kinds: str) -> list[Span]:
        return [span for span in self.spans if span.kind in kinds]


@dataclass(frozen=True)
class RankProfile:
    """One rank's steps."""

    model: str
    steps: tuple[StepTrace, ...]
    splits: tuple[tuple[str, ...], ...]  # each one's parameters
    buckets: tuple[tuple[str, ...], ...]
    later_steps: int = 0  # those after the profiler stopped, which only a clock timed
    later_step_ms: float = 0.0
    sharded: bool = False  # the model is FSDP's
    cupti_attached: bool = False  # it stays after the profiler stops, and may slow each launch
    misaligned: bool = False  # the explorer has that finding
    gradient_bytes: int | None = None
    may_mix_precision: bool = False  # it runs on an accelerator, and all in float32
    layout: str = ""  # equal for a profile and an explorer that have the same splits and buckets


@dataclass(frozen=True)
class Times:
    """Milliseconds in a step. Compute, waiting and outside add up to the step."""

    step_ms: float
    compute_ms: float
    hidden_comm_ms: float
    exposed_comm_ms: float
    collectives_ms: float  # in any collective, hidden or not
    waiting_ms: float  # in exposed all-reduces, and in other collectives
    outside_ms: float  # loading data, logging and so on


@dataclass(frozen=True)
class Stall:
    """Steps in which one rank's own work took far longer than usual."""

    rank: int
    positions: tuple[int, ...]  # among the measured steps
    extra_ms: float  # in such a step, on average
    outside: bool  # the time went mostly outside forward, backward and the optimizer


@dataclass(frozen=True)
class Overlap:
    """The summary of all ranks' steps. Its times are means."""

    model: str
    steps: dict[int, list[StepTrace]]  # by rank, those that all have
    typical: int  # the position of the step whose length is nearest to the mean
    most_exposed: int  # the rank with the most exposed communication
    by_rank: dict[int, Times]
    straggler: int | None
    stalls: tuple[Stall, ...]
    advice: str
    parameters: dict[str, tuple[str, ...]]  # of "bucket 0", "split 0" and so on
    later_steps: int
    later_step_ms: float
    sharded: bool = False
    cupti_attached: bool = False
    layout: str = ""

    @property
    def whole(self) -> Times:
        return self.by_rank[self.most_exposed]
