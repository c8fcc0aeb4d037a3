"""Runs the notebook's jobs on this rank, with the features that follow a cell."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ddp_notebook.engine.features.finite.guard import FiniteGuard
from ddp_notebook.engine.features.profiling import Profiler
from ddp_notebook.engine.features.retries.attempts import Attempts
from ddp_notebook.engine.ipython.shell import RankShell
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs.effects import EffectRecorder
from ddp_notebook.engine.jobs.functions import FunctionRunner
from ddp_notebook.engine.jobs.pause_settings import SettingKeeper
from ddp_notebook.engine.jobs.runner import JobRunner
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.recovery.counters import Counters
from ddp_notebook.logs import contained
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.jobs import CatchUp, Cell, Outcome
from ddp_notebook.records.profiles import RankProfile
from ddp_notebook.records.requests import JobRequest, Request


@dataclass(eq=False, kw_only=True)
class CellRunner:
    """The handler of job requests. It keeps the last cell's outcome and profile until asked."""

    handle: Callable[[Request[Any, Any]], Any]  # calls the handler of a job's work
    shell: RankShell
    variables: Variables
    device: torch.device
    jobs: JobStack
    runner: JobRunner
    functions: FunctionRunner
    effects: EffectRecorder
    attempts: Attempts
    counters: Counters
    finite: FiniteGuard
    settings: SettingKeeper
    _last_cell: dict[int, Outcome[Any]] = field(default_factory=dict)  # by its job's number
    _profilers: dict[str, Profiler] = field(default_factory=dict)  # by an ended cell's label

    async def run_job(self, job: int, changes: CatchUp, work: JobRequest[Any]) -> Outcome[Any]:
        call = functools.partial(self.handle, work)
        outcome = await self.runner.run(job, changes, call, keep_last_error=work.where == "utility")
        outcome = replace(outcome, effects=self.effects.take(failed=bool(outcome.failure)))
        if work.where == "cell" and not self.jobs.current.in_pause:
            self._last_cell = {job: outcome}
        return outcome

    async def outcome_of(self, job: int) -> Outcome[Any]:
        def refuse_unknown() -> None:
            if job >= 0:
                raise ClusterError("this process has not run the cell. Run it again.")

        if job in self._last_cell:
            return self._last_cell[job]
        return await self.runner.run(job, CatchUp(), refuse_unknown, keep_last_error=True)

    async def run_cell(self, cell: Cell) -> None:
        job = self.jobs.current
        clock = job.steps.clock
        if not job.in_pause:
            self.attempts.begin(cell, clock)
        self.effects.begin(cell)
        with (
            self.attempts.noting_progress(cell, clock),
            self.finite.during(cell.finite, clock),
            self.settings.during(self.jobs.outermost.extra)
            if job.in_pause
            else self.counters.during(job.number, cell.code, clock),
        ):
            work = {"call": self.functions.call, "map": self.functions.map}.get(cell.function)
            await (work(cell) if work else self.shell.run_user_cell(cell))

    async def profile_cell(self, cell: Cell) -> None:
        self._profilers.clear()
        profiler = Profiler(self.variables, self.device, self.jobs.current.steps.clock)
        self.jobs.listen(profiler)
        try:
            with profiler.following():
                await self.run_cell(cell)
        finally:
            self._profilers[cell.label] = profiler

    def take_profile(self, label: str) -> RankProfile | None:
        with contained("read the profiler's events"):
            return self._profilers.pop(label).result() if label in self._profilers else None
        return None
