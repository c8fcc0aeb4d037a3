"""Every call that a kernel can make of its coordinator, declared as `records.requests` are.

Arguments are given by position. A "quick" call is answered before the next message is read. The
others run on threads of their own, and may show output and be interrupted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_notebook.config.planning import Plan
from ddp_notebook.records.checkup import Check, RankInfo
from ddp_notebook.records.functions import ErrorCopies, Item
from ddp_notebook.records.graphs import ModelSplits
from ddp_notebook.records.jobs import Cell, Completions
from ddp_notebook.records.launch import RankStatus, Settings
from ddp_notebook.records.messages import WidgetMessage
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.records.requests import request
from ddp_notebook.records.series import Series
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.records.verdicts import CellEnding

Output = tuple[int, str, list[dict[str, Any]]]  # a rank, its text and its displays


@dataclass(frozen=True)
class Order:
    """A cell, and how to run it. `Cluster.run` explains the options."""

    cell: Cell
    token: str  # names this run of it in `Standing.cells`
    ranks: Sequence[int]
    timeout: float | None = None
    rank0_first: bool = False
    profile: bool = False
    background: bool = False
    origin: str = ""  # the same for all that one run of a notebook's cell orders


@dataclass(frozen=True)
class Overview:
    """The part of `%ddp status` that only the coordinator knows."""

    ranks: list[RankStatus]
    last_cell: CellEnding | None
    notes: list[str]


@request("quick")
def interrupt_call(call: int) -> None:
    """Pass on the user's Interrupt."""


@request("quick")
def answer(question: int, value: Any) -> None:
    """Answer one of the coordinator's questions."""


@request("quick")
def widget(rank: int, message: WidgetMessage) -> None:
    """Give a rank's widget what the front end has sent it."""


@request("quick")
def store_journal(parts: dict[str, str | None]) -> None:
    """Keep these parts of the journal for the next kernel. None removes one."""


@request("quick")
def ping() -> None:
    """Answer, and so bring the standing up to date."""


@request("coordinator")
def plan(settings: Settings, freed: int, peers: Sequence[str] | None) -> None:
    """Start the agents and place the ranks. `freed` is the memory of those that they replace.

    `peers` are the hosts' addresses, if the coordinator is on the first of them.
    """


@request("coordinator")
def launch() -> Plan:
    """Start the planned ranks, and form their group."""


@request("coordinator")
def attach() -> tuple[Plan, dict[str, str]]:
    """The plan of the running ranks, and the parts of their journal."""


@request("coordinator")
def take_up() -> None:
    """Show the running cell under this call's cell from now on, or say how the last has ended."""


@request("coordinator")
def detach(why: str) -> str:
    """Leave kept ranks running. `why` comes back, and is what later calls are refused with."""


@request("coordinator")
def stop() -> bool:
    """End the ranks, and then the coordinator. False if some hosts did not answer."""


@request("coordinator")
def wait_for_turn(advised: bool) -> None:
    """Wait for the cell in the background. What its report has `advised` settles its error."""


@request("coordinator")
def pause() -> bool:
    """Pause the cell in the background until `resume`. False if there is none, or it has ended."""


@request("coordinator")
def resume() -> None:
    """Let the paused cell go on."""


@request("coordinator")
def run(order: Order, with_output: bool) -> list[Output]:
    """Run a cell."""


@request("coordinator")
def variables(names: Sequence[str]) -> dict[int, frozenset[str]]:
    """Which of these variables each rank has."""


@request("quick")
def give_item(rank: int, item: Item | None, progress: str) -> None:
    """Answer `RankIsFree` with the next item of a map, if there is one, and a status to show."""


@request("coordinator")
def common_error(ours: Holdings) -> ErrorCopies | None:
    """Rank 0's exception in the last cell, if every rank has raised one of that class."""


@request("quick")
def forget_call(keep_result: bool) -> None:
    """Have the ranks drop a function and its result, or with `keep_result` make that a variable."""


@request("coordinator")
def wait(timeout: float | None, with_output: bool) -> list[Output]:
    """Show the last cell from its start, and end as it does."""


@request("coordinator")
def interrupt() -> str:
    """Stop the cell in the background. Returns the report."""


@request("coordinator")
def wrap(names: Sequence[str]) -> None:
    """Replace these variables with what `wrap` makes of them."""


@request("coordinator")
def debug(rank: int | None) -> None:
    """Open pdb on the last cell's error."""


@request("coordinator")
def sync(names: Sequence[str], source: int | None) -> list[str]:
    """Copy variables from one rank to the others. Returns what to tell the user."""


@request("coordinator")
def replace(ranks: Sequence[int]) -> list[str]:
    """Kill these ranks and start others in their place. Returns what to tell the user."""


@request("coordinator")
def begin_push(ranks: Sequence[int]) -> Holdings:
    """Wait for a turn. Returns what all these ranks have already."""


@request("coordinator")
def expect(manifest: Manifest) -> None:
    """Have the ranks allocate the memory for the push."""


@request("coordinator")
def write(start: int, data: bytes | memoryview) -> None:
    """Send the ranks a chunk of the push."""


@request("coordinator")
def stage() -> None:
    """Have the ranks unpickle the push, without assigning it yet."""


@request("coordinator")
def end_push() -> None:
    """Have the ranks assign the push. An Interrupt no longer undoes it."""


@request("coordinator")
def begin_pull(names: list[str], rank: int, ours: Holdings) -> tuple[Manifest, bool]:
    """Have a rank pickle these variables. Also returns whether it is still running a cell."""


@request("coordinator")
def read(start: int, stop: int) -> bytes | memoryview:
    """A chunk of the pull."""


@request("coordinator")
def end_pull() -> None:
    """Have the rank free what it has pickled."""


@request("quick")
def drop_transfer() -> None:
    """Undo a push or a pull that has failed."""


@request("coordinator")
def overview() -> Overview:
    """The ranks, and how the last cell has ended."""


@request("coordinator")
def splits(name: str | None) -> dict[int, ModelSplits]:
    """What the compiler and the reducer did to a model, on each rank that has it."""


@request("coordinator")
def memory() -> dict[int, MemoryUse]:
    """What holds the memory of each rank that answers."""


@request("coordinator")
def metrics() -> list[Series]:
    """The logged values."""


@request("coordinator")
def profile() -> Overlap | None:
    """What the last profiled cell has measured."""


@request("coordinator")
def logs(ranks: Sequence[int], alone: bool) -> str:
    """What `%ddp logs` shows."""


@request("coordinator")
def names() -> list[str] | None:
    """Rank 0's variables, or None if it is busy."""


@request("coordinator")
def complete(rank: int, code: str, cursor: int) -> Completions | None:
    """What Tab would offer, or None on a busy rank."""


@request("coordinator")
def describe(rank: int, code: str, cursor: int, detail: int) -> dict[str, str] | None:
    """What Shift+Tab would show, or None on a busy rank."""


@request("coordinator")
def examine() -> tuple[dict[int, RankInfo], list[Check]]:
    """Run the doctor's checks and drills."""
