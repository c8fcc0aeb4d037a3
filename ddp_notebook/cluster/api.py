"""`Cluster`, `start` and `current`."""

import atexit
import os
import socket
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Self

from ddp_notebook.cluster import launch
from ddp_notebook.cluster.fleet import Fleet
from ddp_notebook.cluster.keyboard import held_interrupts, interruption
from ddp_notebook.cluster.mirror import Mirror
from ddp_notebook.cluster.settings import Numbers, checked, chosen_ranks
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.launch import RankStatus, Settings
from ddp_notebook.reports.errors import RankError
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.splits import Splits
from ddp_notebook.reports.status import Status
from ddp_notebook.views.live import presenter_for, prompt_number
from ddp_notebook.views.words import ending, ranks_text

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
) -> "Cluster":
    """Start the ranks, and return once a checked all-reduce has passed.

    The default is one rank for each visible GPU, or else two on the CPU. If ranks that fit these
    settings are running already, they are kept.
    """
    settings = checked(n, gpus, device, backend, nccl_errors, collective_timeout, env)
    if cluster := running():
        cluster._require_fit(settings)
        return cluster
    return Cluster(settings)


def running() -> "Cluster | None":
    """The running cluster, if there is one."""
    return _current


def current() -> "Cluster":
    """The running cluster."""
    if _current is None:
        raise ClusterError("No ranks are running. Start them with %ddp start, or run a %%ddp cell.")
    return _current


class Cluster:
    """Running ranks. Get one from `start`. As a context manager, it stops them on exit."""

    def __init__(self, settings: Settings) -> None:
        self._owner = os.getpid()
        self._labels: Counter[str] = Counter()
        self._fleet: Fleet | None = None
        self._start(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Cluster: {self.status()._headline() if self._fleet else 'stopped'}>"

    def run(
        self, code: str, *, ranks: Numbers | None = None, timeout: float | None = None
    ) -> list[RankOutput]:
        """Run IPython code on the ranks, show their output live, and return it in rank order."""
        return self._run(code, 1, ranks, timeout)

    def splits(self, name: str | None = None) -> Splits:
        """What DDPOptimizer and the reducer did to a model: by default, the one compiled last."""
        return Splits(self._live.call(self._live.ranks, "splits", name=name))

    def status(self) -> Status:
        """The ranks, their devices and their backend."""
        fleet, placement = self._live, self._plan.placement
        rows = [
            RankStatus(
                rank,
                socket.gethostname(),
                member.pid,
                placement.devices[rank],
                ending(member.exit_code) if member.dead else "idle",
            )
            for rank in fleet.ranks
            for member in [fleet.members[rank]]
        ]
        return Status(rows, placement.backend, placement.reason, self._plan.notes)

    def restart(self, n: int | None = None, **settings: Any) -> None:
        """Start afresh, with `start`'s keywords. Those left out keep their values."""
        self._start(_merged(self._plan.settings, checked(n, **settings)))

    def stop(self) -> None:
        """End the ranks. Their variables are lost."""
        global _current
        if self._fleet and os.getpid() == self._owner:
            with held_interrupts():
                self._fleet.close()
                self._fleet = _current = None
                atexit.unregister(self.stop)

    @property
    def _live(self) -> Fleet:
        if self._fleet is None:
            raise ClusterError("These ranks were stopped. Start new ones with %ddp start.")
        return self._fleet

    def _start(self, settings: Settings) -> None:
        global _current
        if _current not in (None, self):
            raise ClusterError("Other ranks are running. Stop them first, with %ddp stop.")
        presenter = presenter_for({})
        try:
            self._launch(
                settings, lambda stage: presenter.refresh(f"Starting the ranks: {stage} …")
            )
        except KeyboardInterrupt:
            raise interruption("The start was interrupted.") from None
        else:
            _current = self
            atexit.register(self.stop)
            presenter.finish(
                "\n".join([f"Started {self.status()._headline()}.", *self._plan.notes])
            )
        finally:
            presenter.finish()

    def _launch(self, settings: Settings, progress: launch.Progress) -> None:
        progress("looking at the hardware")
        # Planned first, so that settings which do not fit leave the running ranks alone.
        plan = launch.plan(settings, len(self._fleet.ranks) if self._fleet else 0)
        self.stop()
        self._plan, self._mirror = plan, Mirror()
        self._mirror.started(range(len(plan.placement.devices)))
        try:
            self._fleet = Fleet()
            launch.launch(plan, self._fleet, progress)
        except BaseException:
            self.stop()
            raise

    def _require_fit(self, asked: Settings) -> None:
        placement, given = self._plan.placement, self._plan.settings
        actual = replace(
            given,
            n=len(placement.devices),
            device=placement.devices[0].partition(":")[0],
            backend=placement.backend,
        )
        for field in fields(Settings):
            value = getattr(asked, field.name)
            if value and value != getattr(actual, field.name):
                raise ArgumentError(
                    f"Ranks are running with {field.name}={getattr(actual, field.name)!r}, not "
                    f"{value!r}. To change that use %ddp restart with the same flags; "
                    "the ranks' variables will be lost."
                )

    def _run(
        self, code: str, first_line: int, ranks: Numbers | None, timeout: float | None
    ) -> list[RankOutput]:
        fleet = self._live
        chosen = chosen_ranks(ranks, len(fleet.ranks))
        cell, job = Cell(code, self._label(), first_line), fleet.new_id()
        with held_interrupts(fleet.wake) as presses:
            fleet.transcripts.begin(chosen)
            futures = {
                r: fleet.submit(r, "run", job=job, preamble=self._mirror.preamble(r), cell=cell)
                for r in chosen
            }
            sent = 0
            while not fleet.wait(
                lambda: all(f.done() or fleet.members[r].dead for r, f in futures.items()), 0.05
            ):
                fleet.transcripts.refresh()
                if presses.count > sent:
                    sent = presses.count
                    for rank in chosen:
                        fleet.ask(rank, "interrupt", job=job, times=sent)
            outputs = fleet.transcripts.end()
        outcomes = fleet.collect(futures)
        self._mirror.reconcile({r: outcome.epochs for r, outcome in outcomes.items()})
        if presses.count:
            raise interruption("The ranks were stopped.")
        errors: dict[str, list[int]] = {}
        for rank, outcome in outcomes.items():
            if outcome.failure:
                errors.setdefault(outcome.failure.traceback, []).append(rank)
        if errors:
            text = "\n\n".join(f"On {ranks_text(r)}:\n{trace}" for trace, r in errors.items())
            raise RankError("raised", sorted(r for rs in errors.values() for r in rs), text)
        return outputs

    def _label(self) -> str:
        """What tracebacks call the next cell: the prompt it was run from, if there is one."""
        prompt = prompt_number()
        label = "run" if prompt is None else f"In[{prompt}]"
        self._labels = Counter({label: self._labels[label] + 1})
        return label if prompt and self._labels[label] == 1 else f"{label} #{self._labels[label]}"


def _merged(old: Settings, new: Settings) -> Settings:
    """`new`, with what it leaves out taken from `old` unless the two would contradict."""
    if new.gpus or new.device:
        old = replace(old, gpus=None, device=None, backend=None, n=None if new.gpus else old.n)
    given = {f.name: value for f in fields(Settings) if (value := getattr(new, f.name))}
    return replace(old, **{**given, "env": {**old.env, **new.env}})
