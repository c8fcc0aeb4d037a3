"""The public Python API for running ranks: `start`, `current` and `Cluster`."""

import atexit
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ddp_notebook.cluster import calling, mapping, push_pull, starting
from ddp_notebook.cluster.controls import new_slot
from ddp_notebook.cluster.keeping import kept
from ddp_notebook.cluster.keeping.ended import refuse_if_ended
from ddp_notebook.cluster.keyboard import held_interrupts
from ddp_notebook.cluster.memory_report import with_notebook
from ddp_notebook.cluster.session import Session
from ddp_notebook.config import settings as config
from ddp_notebook.config.planning import Plan
from ddp_notebook.config.settings import HostList, Numbers, checked, chosen_ranks
from ddp_notebook.protocol import calls
from ddp_notebook.records.errors import NOT_RUNNING, ArgumentError, ClusterError, interruption
from ddp_notebook.records.jobs import Cell, Completions
from ddp_notebook.records.launch import DEVICE_VARIABLE, Settings
from ddp_notebook.reports.memory import MemoryReport
from ddp_notebook.reports.metrics import Metrics
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.profile import Profile
from ddp_notebook.reports.splits import Splits
from ddp_notebook.reports.status import Status
from ddp_notebook.views.frontend import prompt_number
from ddp_notebook.views.output.areas import RunningArea
from ddp_notebook.views.output.presenters import presenter_for

_current: "Cluster | None" = None
_starting = threading.RLock()


def start(
    n: int | None = None,
    *,
    gpus: Numbers | None = None,
    device: str | None = None,
    backend: str | None = None,
    nccl_errors: str | None = None,
    collective_timeout: float | None = None,
    env: Mapping[str, object] | None = None,
    hosts: HostList | None = None,
    launcher: str | None = None,
    launcher_options: Mapping[str, object] | None = None,
    python: str | os.PathLike[str] | None = None,
    keep: str | float | None = None,
    name: str | None = None,
) -> "Cluster":
    """Start the ranks, and return once a checked all-reduce has passed.

    If ranks that fit these settings are running already, they are kept.

    Args:
        n: How many ranks. The default is one for each visible GPU, or else two on the CPU.
        gpus: Positions within the visible GPUs, as [0, 2] or "0,2".
        device: "cpu", "cuda", "xpu" and so on. The default is the accelerator that is present.
        backend: The process group's backend. The default is torch's for the device.
        nccl_errors: After an NCCL error, "recover" (the default), "crash" or "block".
        collective_timeout: The groups' timeout in seconds. The default is a week under "recover".
        env: Environment variables for the ranks.
        hosts: Other machines to run on, as "a:2,b:2" or {"a": 2, "b": 2}. Numbers are optional.
        launcher: "ssh" (the default with `hosts`), "slurm" or "mpi".
        launcher_options: Options for ssh, sbatch or mpiexec, as {"partition": "gpu"}.
        python: The interpreter on the hosts. The default is the notebook's path.
        keep: Let the ranks outlive this process, until they have been idle for so long: "90s",
            "30m", "12h" or a number of seconds. `attach` joins them.
        name: The name of kept ranks. The default is run1, run2 and so on.

    Raises:
        ValueError: A setting is bad, or the running ranks have another. Nothing is changed.
        RuntimeError: The ranks could not start.

    Example:
        >>> with start(2, device="cpu") as cluster:
        ...     cluster.run("print(rank)")
    """
    settings = checked(**locals())
    with _starting:
        if running := _running():
            running.plan.require_fit(settings)
        return running or Cluster(settings)


def attach(name: str | None = None, *, force: bool = False) -> "Cluster":
    """Join ranks that `start(keep=...)` has left running. Their cell goes on in the background.

    Args:
        name: Their name. It may be left out if only one set is kept.
        force: Take them from another process that is attached.

    Raises:
        ValueError: The name is unknown, or is needed.
        RuntimeError: None are kept, another process has them, or other ranks are running here.
            Or they have ended, and then what they have left is shown first.

    Example:
        >>> attach().wait()
    """
    refuse_if_ended(record := kept.find(name))
    if (running := _running()) and record.is_ours:
        print(f"Already attached to {record.name}.")
    elif running:
        raise ClusterError(
            f"Other ranks are running in this kernel. End them with %ddp stop, which loses their "
            f"variables, and then run: %ddp attach {record.name}"
        )
    return running or Cluster(_Attachment(record, force))


def current() -> "Cluster":
    """The running cluster, as in `current().pull("x")`. Raises RuntimeError if there is none."""
    if running := _running():
        return running
    if DEVICE_VARIABLE in os.environ:
        raise ClusterError("current() is for the notebook, and this is a rank. Use a %%local cell.")
    why = _current._last.closed if _current else ""  # noqa: SLF001
    raise ClusterError(why or "\n".join([NOT_RUNNING, *kept.others_note()]))


def _running() -> "Cluster | None":
    """The current cluster, unless another process has taken its ranks."""
    return None if _current is None or _current._last.closed else _current  # noqa: SLF001


class _Attachment(NamedTuple):
    record: kept.ClusterFolder
    force: bool


def forget_taken_ranks() -> None:
    """If another process has taken the current ranks, raise once to say so."""
    global _current
    if _current and not _running():
        taken, _current = _current, None
        raise ClusterError(taken._last.closed)  # noqa: SLF001


class Cluster:
    """Running ranks. Get one from `start`, `attach` or `current`.

    Leaving its `with` block stops them, unless they are kept. Those are left running.

    Ranks are given as a number, a list, or text such as "0,2-3"; None means all. Every method
    raises ValueError for a bad argument, and RuntimeError if the ranks are stopped or cannot do it
    now. One that needs the ranks raises `RankError` if a rank has died since the last call.
    While a cell runs in the background, such a call waits for it, and raises its error once.
    Calls from several threads take turns.

    Example:
        >>> cluster = start(2)
        >>> cluster.run("total = 10 + rank")
        >>> cluster.gather("total")
        [10, 11]
    """

    _last: Session

    def __init__(self, settings: Settings | _Attachment) -> None:
        self._owner = os.getpid()
        self._labels: Counter[str] = Counter()
        self._labelling = threading.Lock()
        self._map: mapping.Map | None = None
        self._start(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        global _current
        if not self.plan.settings.keep:
            self.stop()
        elif _current is self and os.getpid() == self._owner:
            starting.detach(
                self._last, "The kept ranks were left running. Join them with attach()."
            )
            _current = None

    def __repr__(self) -> str:
        return f"<Cluster: {self.plan.headline if _running() is self else 'stopped'}>"

    @property
    def world_size(self) -> int:
        """The number of ranks, as in `range(cluster.world_size)`."""
        return len(self.plan.placement.devices)

    @property
    def plan(self) -> Plan:
        """What the last start decided: devices, backend and environment, as in `plan.headline`.

        Each start makes a new `Plan` object.
        """
        return self._last.plan

    def run(
        self,
        code: str,
        *,
        ranks: Numbers | None = None,
        timeout: float | None = None,
        rank0_first: bool = False,
        profile: bool = False,
        first_line: int = 1,
        background: bool = False,
        now: bool = False,
        finite: bool = False,
        retries: int = 0,
    ) -> list[RankOutput]:
        """Run IPython code on the ranks, show their output live, and return it in rank order.

        Args:
            code: The cell's text.
            ranks: The ranks to run it on. The default is all.
            timeout: The seconds after which it is stopped.
            rank0_first: Run it on the first of the ranks, and if that succeeds, on the rest.
            profile: Time its training steps, for `Cluster.profile`.
            first_line: The line number that tracebacks show for the first line of `code`.
            background: Return an empty list at once. `wait` gives the result.
            now: Run it between two optimizer steps of the cell in the background, if there is one.
            finite: Stop before an optimizer applies a gradient that is not finite.
            retries: How often to run it again after a rank's death or a transient error.

        Raises:
            RankError: A rank raised, died or could never finish, or the timeout passed.

        Example:
            >>> cluster.run("rank + 1")[1].text
            '2\\n'
        """
        session, chosen = self._session, chosen_ranks(ranks, self.world_size)
        if not isinstance(code, str):
            raise ArgumentError(f"run takes code as text, not {code!r:.60}.")
        config.refuse_with_now(now, background=background, profile=profile, retries=retries)
        first_line = config.integer(first_line, "first_line")
        timeout = config.seconds(timeout, "--timeout")
        cell = Cell(code, self._label(), first_line, finite, config.retry_count(retries))
        order = calls.Order(cell, "", chosen, timeout, rank0_first, profile, background)
        return session.run(order, now=now)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function on every rank, supervised like a cell, and return rank 0's value.

        What `log` is given is a run on the chart, named after the call, unless it names another.

        Args:
            function: It takes copies of the notebook's variables that it uses along. For names
                that the notebook lacks, such as `device`, it gets the rank's.
            args: Its arguments, which each rank gets a copy of.
            kwargs: Its keyword arguments.

        Raises:
            Exception: What every rank has raised, if that is of one class. Its cause is the
                `RankError`.
            RankError: Any other failure on the ranks.

        Example:
            >>> loss = cluster.call(fit, lr=1e-3)
        """
        __tracebackhide__ = True
        calling.require_function(function, "call")
        with (session := self._session).turn(now=False):
            return calling.call(session, self._label(), function, args, kwargs)

    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Run a function on each item, on the next free rank. Returns the results in order.

        There `wrap`, `loader`, `mean` and `torch.distributed` see a world of one, and what `log`
        is given is a run on the chart. An item that raises, or kills its rank, costs only itself.

        Args:
            function: As for `call`. It is given one item, and fresh copies of the variables.
            items: Each is copied to one rank.
            return_exceptions: Put a failed item's exception in its place, and raise nothing.

        Raises:
            RankError: Some items failed, and all others have run. Its `results` is the list that
                `return_exceptions` would give. So is a KeyboardInterrupt's.

        Example:
            >>> losses = cluster.map(fit, [1e-4, 1e-3, 1e-2])
        """
        calling.require_function(function, "map")
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise ArgumentError(f"map takes a list of items, not {items!r:.60}.")
        session, listed = self._session, list(items)
        with session.turn(now=False):
            self._map = mapping.Map(session, function, listed)
            return self._map.run(self._label, return_exceptions=return_exceptions)

    @property
    def results(self) -> list[Any]:
        """The last `map`'s results, even if it failed or was interrupted: `cluster.results[0]`.

        An exception stands in the place of each missing one.
        """
        return self._map.results if self._map else []

    def wait(self, timeout: float | None = None) -> list[RankOutput]:
        """Show the running or the last cell from its start, and end as its `run` would have.

        An Interrupt leaves the cell running. So does the TimeoutError after `timeout` seconds.

        Example:
            >>> cluster.run("train()", background=True)
            >>> cluster.wait()
        """
        outputs = self._session.call(calls.wait(config.seconds(timeout, "timeout"), True))
        return [RankOutput(*each) for each in outputs]

    def interrupt(self) -> None:
        """Stop the cell in the background as Interrupt would: `cluster.interrupt()`."""
        print(self._session.call(calls.interrupt()))

    def wrap(self, *names: str) -> None:
        """Replace the modules with these `names` by `wrap` of them, as in `cluster.wrap("net")`."""
        self._session.call_after_changes(calls.wrap(config.variable_names(names)))

    def push(
        self, values: Mapping[str, Any], /, *, ranks: Numbers | None = None, now: bool = False
    ) -> None:
        """Assign copies of `values`, by name, on these `ranks`, as in `cluster.push({"lr": 0.1})`.

        If a value cannot be pickled or loaded, it raises ValueError and assigns nothing anywhere.
        `now` is as for `run`.
        """
        session, chosen = self._session, chosen_ranks(ranks, self.world_size)
        with session.turn(now=now):
            push_pull.push(session, values, chosen)

    def pull(self, name: str, *, rank: int = 0, now: bool = False) -> Any:
        """A copy of one `rank`'s variable `name`, as in `cluster.pull("model")`.

        `name` may be a path of attributes and keys, such as "trainer.state.log_history[-1]".
        It is whole, on the CPU, and has no DDP, FSDP or compile wrappers. It raises ValueError if
        the variable does not exist or cannot be pickled. `now` is as for `run`.
        """
        return self.pull_many([name], rank=rank, now=now)[name]

    def pull_many(
        self, names: Sequence[str], *, rank: int = 0, now: bool = False
    ) -> dict[str, Any]:
        """As `pull`, for several `names` of one `rank`: `cluster.pull_many(["model", "opt"])`.

        It returns a dict by name. Objects that the variables share stay shared in the copies.
        `now` is as for `run`.
        """
        session, [rank] = self._session, chosen_ranks([rank], self.world_size, "--rank")
        checked_names = config.variable_names(names)
        with session.turn(now=now):
            return push_pull.pull(session, checked_names, rank)

    def gather(self, name: str, *, now: bool = False) -> list[Any]:
        """What `pull` gives for `name`, from every rank in turn, as in `cluster.gather("loss")`.

        With `now`, all are from between the same two steps.
        """
        with self._session.turn(now=now):
            return [self.pull(name, rank=rank) for rank in range(self.world_size)]

    def sync(self, *names: str, source: int | None = None) -> None:
        """Copy variables from one rank to all the others, as in `cluster.sync("ema", source=1)`.

        Args:
            names: The variables. By default, every DDP model with its optimizers, schedulers and
                scalers; a rank that replaced a dead one then also gets all that can be copied.
            source: The rank to copy from, by default 0. After a rank was replaced it is required.
        """
        session, variables = self._session, config.variable_names(names)
        if source is not None:
            [source] = chosen_ranks([source], self.world_size, "--from")
        print("\n".join(session.call_after_changes(calls.sync(variables, source), advised=True)))

    def splits(self, name: str | None = None) -> Splits:
        """What DDPOptimizer and the reducer did to a model, as in `cluster.splits("model")`.

        With no `name`, it is the model that was compiled last, of those that variables hold.
        """
        config.variable_names([] if name is None else [name])
        return Splits(self._session.call(calls.splits(name)))

    def profile(self) -> Profile:
        """Where the last profiled cell's steps spent their time: `cluster.profile().plot()`."""
        if (measured := self._last.profile()) is None:
            raise ClusterError(
                "There is no profile: no cell has been profiled, or the last one measured no step. "
                "Run a training loop under %%ddp --profile."
            )
        return Profile(measured)

    def metrics(self, run: str | None = None) -> Metrics:
        """The values given to `log`, even after `stop`, as in `cluster.metrics().plot()`.

        Those are all the named runs' and the last cell's, or only one `run`'s.
        """
        return Metrics(self._last.metrics(), run)

    def memory(self) -> MemoryReport:
        """What holds each rank's memory, as in `cluster.memory().to_dict()["ranks"]`."""
        uses = self._session.call(calls.memory())
        silent = [rank for rank in range(self.world_size) if rank not in uses]
        same_machine = not self.plan.settings.launcher
        return MemoryReport(with_notebook(uses, same_machine=same_machine), silent)

    def status(self) -> Status:
        """The ranks, their memory and backend, and the last cell's outcome: `cluster.status()`."""
        return self._session.status()

    def logs(self, rank: int | None = None) -> str:
        """The output of one `rank` or of all, then ddp_notebook's log: `print(cluster.logs(1))`."""
        ranks = chosen_ranks(rank, self.world_size, "--rank")
        return self._session.call(calls.logs(ranks, rank is not None))

    def debug(self, rank: int | None = None) -> None:
        """Open pdb on the last error of `rank`, or of the first that raised: `cluster.debug()`."""
        if rank is not None:
            [rank] = chosen_ranks([rank], self.world_size, "--rank")
        self._session.call_after_changes(calls.debug(rank), advised=True)

    def complete(self, code: str, cursor: int, *, rank: int = 0) -> Completions | None:
        """Tab's offers at `code[cursor]`, or None on a busy `rank`: `cluster.complete("x.", 2)`."""
        return self._session.call_if_quick(calls.complete(rank, code, cursor))

    def names(self) -> list[str]:
        """Rank 0's variable names, or [] if it is busy, as in `"model" in cluster.names()`."""
        return self._session.call_if_quick(calls.names()) or []

    def restart(
        self, n: int | None = None, *, ranks: Numbers | None = None, **settings: Any
    ) -> None:
        """Start afresh, as in `cluster.restart(4)`. The ranks' variables are lost.

        Args:
            n: As for `start`, like the other `settings`. Those left out keep their values.
            ranks: Replace only these, and leave the others their variables. It takes no settings.
        """
        asked = checked(n=n, **settings)
        if ranks is None:
            self._start(config.merged(self.plan.settings, asked))
        elif asked != Settings():
            raise ArgumentError("--ranks keeps the settings. Leave it out to change them.")
        else:
            chosen = chosen_ranks(ranks, self.world_size)
            print("\n".join(self._session.call(calls.replace(chosen))))

    def stop(self) -> None:
        """End the ranks, as in `current().stop()`. Their variables are lost."""
        global _current
        if _current is self and os.getpid() == self._owner:
            with held_interrupts():
                starting.stop(self._last)
                _current = None
                atexit.unregister(self.stop)

    @property
    def _session(self) -> Session:
        if _current is not self and not self.plan.settings.keep:
            raise ClusterError("These ranks were stopped. Start new ones with %ddp start.")
        if why := self._last.closed:
            raise ClusterError(why)
        return self._last

    def _start(self, asked: Settings | _Attachment) -> None:
        global _current
        if (running := _running()) not in (None, self):
            raise ClusterError("Other ranks are running. Stop them first, with %ddp stop.")
        others = self.world_size if running else 0
        noun = "start" if isinstance(asked, Settings) else "attach"
        # An Interrupt only ends waits. Raised anywhere, it could leak a process just started.
        with held_interrupts() as interrupts:
            try:
                if isinstance(asked, Settings):
                    session = starting.start(asked, interrupts, others, self.stop)
                else:
                    session = starting.attach(asked.record, force=asked.force)
            except KeyboardInterrupt:
                stay = " The running ranks were kept." if _running() else ""
                raise interruption(f"The {noun} was interrupted.{stay}") from None
            _current, self._last = self, session
            if not session.plan.settings.keep:
                atexit.register(self.stop)
            first = f"{'Started' if noun == 'start' else 'Attached to'} {self.plan.headline}."
            lines = [first, *self.plan.notes, *session.keeping_notes(has_attached=noun == "attach")]
            presenter_for({}, RunningArea()).finish("\n".join(lines))
            if noun == "attach":
                session.client.begin(calls.take_up(), shows_later=True).result(interruptible=False)
                session.controls.offer_stop(new_slot())
            if interrupts.count:
                raise interruption("The ranks had already started.")

    def _label(self) -> str:
        """What tracebacks call the next cell: the prompt it was run from, if there is one."""
        prompt = prompt_number()
        label = "run" if prompt is None else f"In[{prompt}]"
        with self._labelling:
            self._labels = Counter({label: (number := self._labels[label] + 1)})
        return label if prompt and number == 1 else f"{label} #{number}"
