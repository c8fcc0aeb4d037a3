"""Every request that the coordinator can make of a rank, declared as a function with no body.

Calling a declaration makes a `Request`, which `RpcClient` sends. On the rank, `handled_by` ties it
to its handler. mypy checks both against the declared signature.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from ddp_notebook.records.checkup import Check, RankInfo
from ddp_notebook.records.functions import ErrorCopies, Item
from ddp_notebook.records.graphs import ModelSplits
from ddp_notebook.records.jobs import CatchUp, Cell, Completions, Outcome
from ddp_notebook.records.launch import Memory
from ddp_notebook.records.messages import Answer, Prompt, WidgetMessage
from ddp_notebook.records.profiles import RankProfile
from ddp_notebook.records.replicas import (
    Delivery,
    ErrorLocal,
    HeldIterator,
    NotSent,
    Numbers,
    StateSummary,
    Variable,
    WholeNumbers,
)
from ddp_notebook.records.retries import Readiness
from ddp_notebook.records.snapshots import LeftGroups, Snapshot, Subgroup
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.records.usage import MemoryUse

# Where a request runs. A job runs on the main thread under supervision, so it may use collectives.
# A "cell" is a job of the user's code. A "utility" is one that keeps the last error for %ddp debug.
# The last two are the coordinator's, for `protocol.calls`.
Place = Literal["main", "side", "either", "nanny", "cell", "job", "utility", "quick", "coordinator"]
Where = TypeVar("Where", bound=Place, covariant=True)
W = TypeVar("W", bound=Place)
T = TypeVar("T")
P = ParamSpec("P")
Connections = Collection[tuple[Any, Any]]


@dataclass(frozen=True)
class Request(Generic[Where, T]):
    """A call whose result is a `T`."""

    name: str
    where: Where
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    id: int = -1  # given when it is sent


MainRequest = Request[Literal["main", "either"], T]
SideRequest = Request[Literal["side", "either"], T]
NannyRequest = Request[Literal["nanny"], T]
JobRequest = Request[Literal["cell", "job", "utility"], T]


@dataclass(frozen=True)
class Method(Generic[Where, P, T]):
    """A declared request, as `@request` makes it. Calling it gives a `Request`."""

    name: str
    where: Where

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Request[Where, T]:
        return Request(self.name, self.where, args, kwargs)

    def handled_by(self, handler: Callable[P, T | Awaitable[T]]) -> tuple[str, Callable[..., Any]]:
        """An item for a process's dict of handlers."""
        return self.name, handler


def request(where: W) -> Callable[[Callable[P, T]], Method[W, P, T]]:
    return lambda declaration: Method(declaration.__name__, where)


@request("side")
def register(connection_info: dict[str, Any]) -> None:
    """Start the engine, and have it register with the controller that wrote this file."""


@request("main")
def ping() -> None:
    """Answer, to show that the controller reaches the rank."""


@request("main")
def missing_features() -> set[str]:
    """A sentence for each feature that is off with this rank's torch."""


@request("side")
def resend(request: MainRequest[Any]) -> None:
    """Queue a request for the main thread without the controller, which has died."""


@request("side")
def steps_done(job: int) -> int:
    """The steps that a job has made, as `pause_at` counts them."""


@request("side")
def pause_at(token: int, job: int, step: int, ranks: Sequence[int]) -> bool:
    """Have a job pause after this step, and send `Paused`. False if it is too late for that."""


@request("side")
def in_pause(request: MainRequest[Any]) -> None:
    """Queue a request for the main thread of a paused job."""


@request("side")
def resume() -> None:
    """End the pause once its requests are answered, or withdraw `pause_at`."""


@request("side")
def between_operations(request: MainRequest[T]) -> T:
    """Run a request that only reads on the main thread of a job, as soon as that is outside DDP."""


@request("main")
def run_job(job: int, changes: CatchUp, work: JobRequest[Any]) -> Outcome[Any]:
    """Apply the notebook's changes, run `work`, and say how it ended."""


@request("main")
def outcome_of(job: int) -> Outcome[Any]:
    """How a job has ended, for a coordinator that did not send it. Job -1 does nothing."""


@request("side")
def thread_trains() -> bool:
    """Whether a thread of the user's is training."""


@request("cell")
def run_cell(cell: Cell) -> None:
    """Run the user's code."""


@request("cell")
def profile_cell(cell: Cell) -> None:
    """Run the user's code, and time its training steps."""


@request("side")
def give_item(item: Item | None) -> None:
    """Give a map's rank its next item, or have it end the job."""


@request("main")
def last_error(theirs: Holdings) -> ErrorCopies | None:
    """The exception with which the last cell has ended here."""


@request("main")
def forget_call(keep_result: bool) -> None:
    """Drop a function and its result. `keep_result` puts that in a variable instead."""


@request("side")
def take_profile(label: str) -> RankProfile | None:
    """The steps that the cell with this label measured, however it ended."""


@request("job")
def wrap(names: Sequence[str]) -> None:
    """Replace these variables with what `wrap` makes of them."""


@request("utility")
def debug() -> None:
    """Open pdb on the last cell's error."""


@request("side")
def snapshot(full: bool, thorough: bool = False) -> Snapshot:
    """Where the rank is. `full` adds stacks; `thorough` always reads the device's operations."""


@request("side")
def interrupt(job: int, times: int) -> None:
    """Raise KeyboardInterrupt in a job. The first of its `times` waits for a safe moment."""


@request("side")
def open_prompt() -> Prompt | None:
    """The question of an `input()` that is waiting."""


@request("side")
def answer(answer: Answer) -> None:
    """Hand a waiting `input()` what the user has typed."""


@request("side")
def prepare_abort(job: int, waiter: bool, faulted: bool) -> bool:
    """Distrust collectives from now on, and save the last good step. Repeat it until True.

    A `waiter` ends its job when its wait returns. `faulted` is a death or an NCCL error anywhere.
    """


@request("side")
def abort(in_time: bool) -> None:
    """Abort every group. Unless `in_time`, a peer's abort may have sent garbage already."""


@request("nanny")
def send_signal(number: int) -> None:
    """Signal the rank's process."""


@request("nanny")
def flush_output() -> int | None:
    """Answer behind all that the rank has printed so far, with its exit code if it has ended."""


@request("nanny")
def list_sockets() -> Connections:
    """The addresses at both ends of each of the rank's Gloo connections."""


@request("nanny")
def finish_messages(of_the_dead: Connections) -> None:
    """Complete a dead rank's half-sent Gloo messages, except on connections to other dead ranks."""


@request("main")
def leave_groups() -> LeftGroups:
    """Destroy every process group, and undo the steps that ran on an aborted collective."""


@request("main")
def host_store() -> int:
    """Start a store for the next group, and return its port."""


@request("main")
def join_group(port: int, subgroups: Sequence[Subgroup] = (), count: int = 1) -> None:
    """Join the default group and these subgroups. `count` is the counter that names new groups."""


@request("main")
def rebind(layouts: dict[str, list[list[int]]]) -> list[str]:
    """Move models and variables to the new groups. Returns the variables that hold an old one."""


@request("main")
def groups_shared_with(ranks: Collection[int]) -> int:
    """How many of the rank's groups include one of these ranks."""


@request("main")
def abandon_step(models: Collection[str]) -> bool:
    """Clear an unfinished step's gradients. Returns whether a hook had to drop tensors too."""


@request("main")
def summarize(also: Collection[str] = ()) -> StateSummary:
    """The training objects, with checksums for DDP models, what serves them, and these keys."""


@request("main")
def held_iterators() -> dict[str, HeldIterator]:
    """The iterators over our loaders that the rank still holds, by key."""


@request("main")
def seek_iterators(
    targets: Mapping[str, int], earlier: Mapping[str, tuple[str, int]]
) -> dict[str, str]:
    """Move them, by key, to these counts of batches. Returns why any is not quite there.

    Those in `earlier` first go back to the pass with that key and that epoch.
    """


@request("main")
def number_history() -> WholeNumbers:
    """The untracked whole numbers in and under the variables, now and earlier in the last cell."""


@request("main")
def read_numbers(paths: Collection[str]) -> Numbers:
    """The whole numbers under the variables that these paths begin with."""


@request("main")
def write_numbers(numbers: Numbers) -> None:
    """Set these numbers inside dicts, lists and objects."""


@request("main")
def watch_numbers(sources: Mapping[str, int]) -> None:
    """Warn if a cell trains while these still differ. Each path has the rank to sync it from."""


@request("main")
def inventory() -> dict[str, Variable]:
    """Every variable, with what it is, what it holds and what it points into."""


@request("main")
def error_locals() -> dict[str, ErrorLocal]:
    """Where the last error's frames hold training objects that no variable leads to, by key."""


@request("main")
def keep_error_locals(variables: Collection[str]) -> None:
    """Define these global variables, if `error_locals` has proposed them."""


@request("main")
def renew_reducers() -> None:
    """Give every DDP model a new reducer, as a model that arrives by `sync` has."""


@request("main")
def prepare_sync(deliveries: Mapping[int, Delivery]) -> dict[int, NotSent]:
    """Pickle on the source alone, so that a value that cannot be sent keeps no peer waiting."""


@request("job")
def sync(source: int, deliveries: Mapping[int, Delivery]) -> dict[str, str]:
    """Send what was prepared. A target that cannot load an optional variable returns the reason."""


@request("utility")
def repair(source: int, deliveries: Mapping[int, Delivery]) -> dict[str, str]:
    """As `sync`, but the last error keeps its frames."""


@request("utility")
def prepare_retry(key: int, new: Collection[int]) -> Readiness:
    """Say whether a cell can begin again. The `new` ranks load the state that it began with."""


@request("main")
def forget_attempts(key: int) -> None:
    """Free the state that a cell with retries began with."""


@request("main")
def catch_up(changes: CatchUp) -> list[str]:
    """Apply the notebook's changes, without a job. Returns notes for the user."""


@request("main")
def holdings() -> Holdings:
    """The classes and variables that a push need not bring."""


@request("main")
def expect(manifest: Manifest) -> None:
    """Allocate the memory for a push."""


@request("side")
def write(start: int, data: PickleBuffer) -> None:
    """Take a chunk of a push."""


@request("main")
def stage() -> None:
    """Unpickle a push, without assigning it yet."""


@request("either")
def offer(names: list[str], theirs: Holdings) -> Manifest | None:
    """Pickle these variables for a pull, without wrappers. None asks for `gather_shards` first."""


@request("main")
def find_shards(names: list[str]) -> list[tuple[str, tuple[int, ...]]]:
    """Each sharded object in these variables, as a description and the ranks that have parts."""


@request("utility")
def gather_shards(target: int) -> None:
    """Put together what `find_shards` has found, for the target's next `offer`."""


@request("side")
def read(start: int, stop: int) -> PickleBuffer:
    """A chunk of a pull."""


@request("either")
def finish_transfer(keep: bool) -> None:
    """End a push or a pull. With `keep`, assign what was staged."""


@request("main")
def splits(name: str | None, unnamed_too: bool = False) -> ModelSplits:
    """What the compiler and the reducer did to a model.

    With no name it is the one compiled last: of those that variables hold, unless `unnamed_too`.
    """


@request("main")
def complete(code: str, cursor: int) -> Completions:
    """What Tab would offer at the cursor."""


@request("main")
def describe(code: str, cursor: int, detail: int) -> dict[str, str]:
    """What Shift+Tab would show at the cursor, by MIME type."""


@request("main")
def names() -> list[str]:
    """The user's variables that do not begin with an underscore."""


@request("main")
def widget(message: WidgetMessage) -> None:
    """Give a widget what the front end has sent it."""


@request("side")
def memory() -> Memory:
    """What the rank uses, on the host and on its device."""


@request("main")
def memory_use() -> MemoryUse:
    """What holds the rank's memory."""


@request("main")
def nonfinite_weights() -> list[str]:
    """For each model that the last job trained, the first parameter that has a NaN or an inf."""


@request("utility")
def examine() -> RankInfo:
    """Describe the rank's setup, and time all-reduces."""


@request("utility")
def fail_on_last_rank() -> None:
    """Raise on the last rank while the others wait for it, to try a recovery."""


@request("utility")
def gpu_drill(name: str) -> Check:
    """Try one of recovery's assumptions about the driver."""


@request("utility")
def fill_memory() -> None:
    """Run out of GPU memory, under a limit, and stay full until `free_memory`."""


@request("side")
def free_memory() -> None:
    """Undo `fill_memory`."""
