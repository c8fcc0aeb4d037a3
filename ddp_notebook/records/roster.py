"""What a coordinator keeps on disk, so that another can take over its ranks if it is killed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook.records.effects import RankEffects
from ddp_notebook.records.jobs import CatchUp, Cell, Epoch
from ddp_notebook.records.launch import Machine
from ddp_notebook.records.messages import Loaded
from ddp_notebook.records.verdicts import Verdict


@dataclass(frozen=True)
class HostEntry:
    """One host's agent."""

    identity: str
    machine: Machine
    loaded: Loaded | None
    name: str  # that it was launched by, if any
    remote: bool
    lost: bool


@dataclass(frozen=True)
class WorkerEntry:
    """One rank, or the controller."""

    name: str
    rank: int
    host: str  # its agent's identity
    pid: int | None


@dataclass(frozen=True)
class Roster:
    """The processes of a cluster, and how they connect."""

    plan: Any = field(repr=False)
    folder: str
    ip: str | None
    endpoint: tuple[str, ...] | None = field(repr=False)
    controller: dict[str, Any] = field(repr=False)  # how engines and clients reach it
    cwd: str | None
    path: tuple[str, ...]
    changes: CatchUp = field(repr=False)  # in the notebook since the start
    hosts: tuple[HostEntry, ...]
    nodes: tuple[str, ...]  # the identities of the hosts that have ranks, in rank order
    workers: tuple[WorkerEntry, ...]
    replaced: tuple[frozenset[int], ...]  # the ranks that ever were, are incomplete, and are empty


@dataclass(frozen=True)
class RetriesLeft:
    """How often a cell may still run again, and what was known of the ranks as it began."""

    key: int
    count: int
    epochs: dict[int, dict[str, Epoch]]
    replacements: tuple[set[int], set[int], set[int]]


@dataclass(frozen=True)
class OpenCell:
    """The cell that is running."""

    job: int
    cell: Cell
    token: str
    ranks: Sequence[int]
    turns: list[Sequence[int]]  # the first is under way
    timeout: float | None
    retries: RetriesLeft | None


@dataclass(frozen=True)
class EndedCell:
    """The last cell, once it has ended and the ranks have been repaired."""

    label: str
    token: str
    ranks: Sequence[int]
    verdict: Verdict | None
    interrupted: bool
    error_is_owed: bool
    failed: Sequence[int]  # the ranks on which it raised, root causes first
    effects: RankEffects | None
    moved: dict[str, tuple[int | None, int | None]]
