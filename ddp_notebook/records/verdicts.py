"""What went wrong in a job, and what was done about it."""

from dataclasses import dataclass, field

from ddp_notebook.records.jobs import Failure
from ddp_notebook.records.snapshots import Operation, Snapshot, Wait
from ddp_notebook.records.usage import MemoryUse


@dataclass(frozen=True)
class Blockage:
    """An operation that cannot complete."""

    rank: int
    operation: Operation
    absent: tuple[int, ...]  # never issued it
    clashing: tuple[int, ...] = ()  # issued something else in its place
    wait: Wait | None = None  # None if the rank did not wait for it


@dataclass(frozen=True)
class Unsynced:
    """Ranks that have replaced dead ones, and were not sent these variables of the source's."""

    ranks: frozenset[int]
    names: frozenset[str]
    source: int | None  # None if a sync has tried, and could not copy them


@dataclass
class Evidence:
    """Everything that the notebook observed during one job."""

    ranks: list[int]
    chosen: list[int]
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)  # of their own accord
    failures: dict[int, Failure] = field(default_factory=dict)  # of their own accord
    consequences: dict[int, Failure] = field(default_factory=dict)
    deaths: dict[int, int | None] = field(default_factory=dict)  # exit codes
    blockages: list[Blockage] = field(default_factory=list)
    unstopped: list[int] = field(default_factory=list)  # still in the job when we gave up
    interrupted: bool = False
    timeout: float | None = None  # the limit, if it passed
    output: dict[int, str] = field(default_factory=dict)
    out_of_turn: set[int] = field(default_factory=set)  # under --rank0-first
    is_cell: bool = False  # and not one of our own jobs, or the time between two
    alone: bool = False  # its ranks do not need each other, as in a map
    trained: set[int] = field(default_factory=set)  # the ranks that trained in the job
    failed_backwards: dict[int, str] = field(default_factory=dict)  # as in `Outcome`
    unsynced: Unsynced | None = None
    resident: dict[int, int] = field(default_factory=dict)  # each rank's RAM when last polled
    memory: dict[int, MemoryUse] = field(default_factory=dict)  # of survivors of a SIGKILL
    steered_at: int | None = None  # the step after which it was last paused

    @property
    def troubled(self) -> bool:
        stopped = self.interrupted or self.timeout is not None
        return bool(stopped or self.deaths or self.failures or self.blockages)

    def absence(self, rank: int) -> str:
        """Why a rank was not chosen."""
        if not self.is_cell:
            return "idle"
        if rank not in self.out_of_turn:
            return "left out by --ranks"
        return "held back by --rank0-first" if rank else "has had its turn under --rank0-first"


@dataclass(frozen=True)
class RankVerdict:
    """One rank's part in a failure."""

    rank: int
    state: str  # raised, died, waiting, absent, running, stopped, finished, left out or idle
    summary: str
    detail: str  # its traceback or its stack
    consequence: str  # the error with which it was freed
    output: str
    operations: tuple[Operation, ...]
    unfolded: str = ""  # its whole traceback, if `detail` leaves frames out
    message: str = ""  # of the error that it raised


@dataclass(frozen=True)
class Verdict:
    """The report on a failed job."""

    kind: str  # RankError's kinds, or "interrupted"
    culprits: tuple[int, ...]
    headline: str
    ranks: tuple[RankVerdict, ...]
    hints: tuple[str, ...] = ()
    repairs: tuple[str, ...] = ()


@dataclass(frozen=True)
class CellEnding:
    """How a cell ended, for a page that did not see it."""

    label: str
    outcome: str  # "running", "finished", or a verdict's kind
    report: str  # what was shown: the verdict, or notes on the replicas
