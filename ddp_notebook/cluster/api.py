"""The public Python API for running ranks: `start`, `current` and `Cluster`."""

import atexit
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ddp_notebook.cluster.config import settings as config
from ddp_notebook.cluster.config.planning import Plan
from ddp_notebook.cluster.config.settings import HostList, Numbers, checked, chosen_ranks
from ddp_notebook.cluster.rpc.keyboard import held_interrupts, interruption
from ddp_notebook.cluster.rpc.waiting import GaveUp, WaitLimit
from ddp_notebook.cluster.session import Session
from ddp_notebook.cluster.transfer import push_pull, syncing
from ddp_notebook.diagnosis.overlap import overlap
from ddp_notebook.records import requests
from ddp_notebook.records.errors import NOT_RUNNING, ArgumentError, ClusterError
from ddp_notebook.records.jobs import Cell, Completions
from ddp_notebook.records.launch import DEVICE_VARIABLE, Settings
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.reports.metrics import Metrics
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.profile import Profile
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.reports.splits import Splits
from ddp_notebook.reports.status import Status
from ddp_notebook.views.frontend import prompt_number, show
from ddp_notebook.views.output.presenters import presenter_for
from ddp_notebook.views.words import ranks_text

_NO_STEPS = (
    "No step was profiled. The cell must run a DDP or FSDP2 model's forward and backward, with no "
    "other profiler on. A model's first step, and those that compile, are left out: run a few more."
)

_READ_SECONDS = 120.0  # for a rank to read its profiler's events

_current: "Cluster | None" = None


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

    Raises:
        ValueError: A setting is bad, or the running ranks have another. Nothing is changed.
        RuntimeError: The ranks could not start.

    Example:
        >>> with start(2, device="cpu") as cluster:
        ...     cluster.run("print(rank)")
    """
    settings = checked(**locals())
    if _current:
        _current.plan.require_fit(settings)
    return _current or Cluster(settings)


def current() -> "Cluster":
    """The running cluster, as in `current().pull("x")`. Raises RuntimeError if there is none."""
    if _current is None and DEVICE_VARIABLE in os.environ:
        raise ClusterError("current() is for the notebook, and this is a rank. Use a %%local cell.")
    if _current is None:
        raise ClusterError(NOT_RUNNING)
    return _current


def current_session() -> Session:
    """The running cluster's session, for what the magics need and the public API lacks."""
    return current()._session  # noqa: SLF001


class Cluster:
    """Running ranks. Get one from `start` or `current`. Leaving its `with` block stops them.

    Ranks are given as a number, a list, or text such as "0,2-3"; None means all. Every method
    raises ValueError for a bad argument, and RuntimeError if the ranks are stopped or cannot do it
    now. One that needs the ranks raises `RankError` if a rank has died since the last call.

    Example:
        >>> cluster = start(2)
        >>> cluster.run("total = 10 + rank")
        >>> cluster.gather("total")
        [10, 11]
    """

    def __init__(self, settings: Settings) -> None:
        self._owner = os.getpid()
        self._labels: Counter[str] = Counter()
        self._profile: Profile | None = None
        self._start(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Cluster: {self.plan.headline if _current is self else 'stopped'}>"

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
    ) -> list[RankOutput]:
        """Run IPython code on the ranks, show their output live, and return it in rank order.

        Args:
            code: The cell's text.
            ranks: The ranks to run it on. The default is all.
            timeout: The seconds after which it is stopped.
            rank0_first: Run it on the first of the ranks, and if that succeeds, on the rest.
            profile: Time its training steps, for `Cluster.profile`.
            first_line: The line number that tracebacks show for the first line of `code`.

        Raises:
            RankError: A rank raised, died or could never finish, or the timeout passed.

        Example:
            >>> cluster.run("rank + 1")[1].text
            '2\\n'
        """
        runner, chosen = self._session.runner, chosen_ranks(ranks, self.world_size)
        if not isinstance(code, str):
            raise ArgumentError(f"run takes code as text, not {code!r:.60}.")
        first_line = config.integer(first_line, "first_line")
        cell, timeout = Cell(code, self._label(), first_line), config.seconds(timeout, "--timeout")
        work = requests.profile_cell(cell) if profile else requests.run_cell(cell)
        measured = None
        if profile:
            self._profile = None
        try:
            outcomes, outputs = runner.run(work, chosen, timeout, rank0_first=rank0_first)
        except (RankError, KeyboardInterrupt):
            if profile:
                self._show_profile(cell, chosen)
            raise
        if profile and not (measured := self._show_profile(cell, chosen)):
            print(_NO_STEPS, file=sys.stderr)
        model = measured.model if measured and not measured.sharded else None
        if model or any(outcome.compiled for outcome in outcomes.values()):
            with contextlib.suppress(ArgumentError, ClusterError):  # the cell itself has succeeded
                self._splits(model, unnamed_too=True)._show_closed()  # noqa: SLF001
        return outputs

    def wrap(self, *names: str) -> None:
        """Replace the modules with these `names` by `wrap` of them, as in `cluster.wrap("net")`."""
        self._session.runner.run(
            requests.wrap(config.variable_names(names)), self._session.rpc.ranks
        )

    def push(self, values: Mapping[str, Any], /, *, ranks: Numbers | None = None) -> None:
        """Assign copies of `values`, by name, on these `ranks`, as in `cluster.push({"lr": 0.1})`.

        If a value cannot be pickled or loaded, it raises ValueError and assigns nothing anywhere.
        """
        self._session.push(values, chosen_ranks(ranks, self.world_size))

    def pull(self, name: str, *, rank: int = 0) -> Any:
        """A copy of one `rank`'s variable `name`, as in `cluster.pull("model")`.

        It is whole, on the CPU, and has no DDP, FSDP or compile wrappers. It raises ValueError if
        the variable does not exist or cannot be pickled.
        """
        return self.pull_many([name], rank=rank)[name]

    def pull_many(self, names: Sequence[str], *, rank: int = 0) -> dict[str, Any]:
        """As `pull`, for several `names` of one `rank`: `cluster.pull_many(["model", "opt"])`.

        It returns a dict by name. Objects that the variables share stay shared in the copies.
        """
        session, [rank] = self._session, chosen_ranks([rank], self.world_size, "--rank")
        names = config.variable_names(names)
        # When no cell can run, the survivors' work can still be saved.
        rescue = session.runner.unfinished and rank in session.rpc.living
        rpc = session.rpc if rescue else session.ready()
        try:
            return push_pull.pull(rpc, names, rank, None if rescue else session.runner.run)
        except BaseException:
            session.follower.note_fault()  # only some ranks may have resharded
            raise

    def gather(self, name: str) -> list[Any]:
        """What `pull` gives for `name`, from every rank in turn, as in `cluster.gather("loss")`."""
        return [self.pull(name, rank=rank) for rank in range(self.world_size)]

    def sync(self, *names: str, source: int | None = None) -> None:
        """Copy variables from one rank to all the others, as in `cluster.sync("ema", source=1)`.

        Args:
            names: The variables. By default, every DDP model with its optimizers, schedulers and
                scalers; a rank that replaced a dead one then also gets all that can be copied.
            source: The rank to copy from, by default 0. After a rank was replaced it is required.
        """
        rpc, runner = self._session.ready(), self._session.runner
        fresh = runner.replacements.empty
        if source is None and fresh and (survivors := set(rpc.ranks) - fresh):
            raise ArgumentError(
                f"Say whose values to take, since {ranks_text(fresh)} started afresh: "
                f"add --from {min(survivors)}."
            )
        [source] = chosen_ranks([source or 0], self.world_size, "--from")
        print("\n".join(syncing.sync(rpc, runner, config.variable_names(names), source)))

    def splits(self, name: str | None = None) -> Splits:
        """What DDPOptimizer and the reducer did to a model, as in `cluster.splits("model")`.

        With no `name`, it is the model that was compiled last, of those that variables hold.
        """
        config.variable_names([] if name is None else [name])
        return self._splits(name, unnamed_too=False)

    def profile(self) -> Profile:
        """Where the last profiled cell's steps spent their time: `cluster.profile().plot()`."""
        if self._profile is None:
            raise ClusterError(
                "There is no profile: no cell has been profiled, or the last one measured no step. "
                "Run a training loop under %%ddp --profile."
            )
        return self._profile

    def metrics(self, run: str | None = None) -> Metrics:
        """The values given to `log`, even after `stop`, as in `cluster.metrics().plot()`.

        Those are all the named runs' and the last cell's, or only one `run`'s.
        """
        return Metrics(self._last.rpc.transcripts.metrics(), run)

    def status(self) -> Status:
        """The ranks, their memory and backend, and the last cell's outcome: `cluster.status()`."""
        return self._session.status()

    def logs(self, rank: int | None = None) -> str:
        """The output of one `rank` or of all, then ddp_notebook's log: `print(cluster.logs(1))`."""
        ranks = chosen_ranks(rank, self.world_size, "--rank")
        return self._session.rpc.logs.excerpt(ranks, alone=rank is not None)

    def debug(self, rank: int | None = None) -> None:
        """Open pdb on the last error of `rank`, or of the first that raised: `cluster.debug()`."""
        runner = self._session.runner
        if rank is None and not runner.failed:
            raise ArgumentError(
                "The last %%ddp cell raised no error on any rank. An error's frames are kept until "
                "the next one runs, so run the failing cell again, and then %ddp debug."
            )
        chosen = [runner.failed[0] if rank is None else rank]
        runner.run(requests.debug(), chosen_ranks(chosen, self.world_size, "--rank"))

    def complete(self, code: str, cursor: int, *, rank: int = 0) -> Completions | None:
        """Tab's offers at `code[cursor]`, or None on a busy `rank`: `cluster.complete("x.", 2)`."""
        return self._session.call_if_free(rank, requests.complete(code, cursor))

    def names(self) -> list[str]:
        """Rank 0's variable names, or [] if it is busy, as in `"model" in cluster.names()`."""
        return self._session.call_if_free(0, requests.names()) or []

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
            print("\n".join(self._session.runner.replace(chosen_ranks(ranks, self.world_size))))

    def stop(self) -> None:
        """End the ranks, as in `current().stop()`. Their variables are lost."""
        global _current
        if _current is self and os.getpid() == self._owner:
            with held_interrupts():
                self._last.workers.close()
                _current = None
                atexit.unregister(self.stop)

    @property
    def _session(self) -> Session:
        if _current is not self:
            raise ClusterError("These ranks were stopped. Start new ones with %ddp start.")
        return self._last

    def _splits(self, name: str | None, *, unnamed_too: bool) -> Splits:
        rpc = self._session.ready()
        calls = rpc.call_main(rpc.ranks, requests.splits(name, unnamed_too))
        # A replacement rank, or one outside the model's group, does not have it.
        return Splits(calls.results_within(None) or calls.results())

    def _show_profile(self, cell: Cell, ranks: Sequence[int]) -> Overlap | None:
        """Keep and show the steps that a cell measured. Returns them, if there are any."""
        rpc = self._last.rpc
        free = [rank for rank in ranks if rank in rpc.living and not rpc.workers[rank].busy]
        taken = rpc.call_side(free, requests.take_profile(cell.label)).results_within(_READ_SECONDS)
        if found := overlap({rank: each for rank, each in taken.items() if each}):
            self._profile = Profile(found)
            show(self._profile)
        return found

    def _start(self, settings: Settings) -> None:
        global _current
        if _current not in (None, self):
            raise ClusterError("Other ranks are running. Stop them first, with %ddp stop.")
        presenter, others = presenter_for({}), self.world_size if _current else 0

        def progress(stage: str) -> None:
            presenter.refresh(f"Starting the ranks: {stage} …")

        # An Interrupt only ends waits. Raised anywhere, it could leak a process just started.
        with held_interrupts() as interrupts:
            try:
                limit = WaitLimit(interrupts, grace=0)
                self._last = Session(settings, limit, progress, others, self.stop)
            except (KeyboardInterrupt, GaveUp):
                kept = " The running ranks were kept." if _current else ""
                raise interruption(f"The start was interrupted.{kept}") from None
            else:
                _current = self
                atexit.register(self.stop)
                presenter.finish("\n".join([f"Started {self.plan.headline}.", *self.plan.notes]))
            finally:
                presenter.finish()
        if interrupts.count:
            raise interruption("The ranks had already started.")

    def _label(self) -> str:
        """What tracebacks call the next cell: the prompt it was run from, if there is one."""
        prompt = prompt_number()
        label = "run" if prompt is None else f"In[{prompt}]"
        self._labels = Counter({label: self._labels[label] + 1})
        return label if prompt and self._labels[label] == 1 else f"{label} #{self._labels[label]}"
