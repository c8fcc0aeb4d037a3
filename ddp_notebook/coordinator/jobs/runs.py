"""One call of `Runner.run`, with all that it takes to go on with it, or to show it again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from ddp_notebook.coordinator.jobs.retries import RetryHistory
from ddp_notebook.coordinator.jobs.supervisor import Supervisor
from ddp_notebook.coordinator.output.transcript import Transcript
from ddp_notebook.protocol.events import CellState
from ddp_notebook.records.effects import RankEffects
from ddp_notebook.records.errors import ArgumentError, interruption
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.requests import JobRequest, T
from ddp_notebook.records.roster import EndedCell
from ddp_notebook.records.verdicts import Verdict
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.output.areas import Bundle, OutputArea
from ddp_notebook.views.verdict.text import verdict_text


@dataclass(eq=False)
class Run(Generic[T]):
    """Work for some ranks. It is one job, or under `--rank0-first` one for each turn."""

    work: JobRequest[T]
    ranks: Sequence[int]
    timeout: float | None
    turns: list[Sequence[int]]  # that have not begun
    transcript: Transcript
    supervisor: Supervisor | None = None  # of the turn that is under way
    outcomes: dict[int, Outcome[T]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # from the recovery
    warnings: list[str] = field(default_factory=list)
    reports: list[Bundle] = field(default_factory=list)  # to show after the output
    verdict: Verdict | None = None
    retries: RetryHistory | None = None  # if its cell has any
    refusal: str = ""
    interrupted: bool = False
    ended: bool = False
    error_is_owed: bool = False  # it failed in the background, and nothing has raised that yet
    effects: RankEffects | None = None  # of a cell that has ended
    token: str = ""  # the kernel's name for a cell's run
    moved: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)  # loaders' epochs

    @property
    def label(self) -> str:
        """The name of a cell's run, such as "In[3]"."""
        return str(self.work.args[0].label)

    @property
    def function(self) -> str:
        """For a function in place of a cell's code, "call" or "map". Otherwise nothing."""
        return str(self.work.args[0].function) if self.work.where == "cell" else ""

    @property
    def ending(self) -> str:
        """One of "running", "finished", "interrupted" and "raised"."""
        if not self.ended or self.interrupted:
            return "interrupted" if self.ended else "running"
        return "raised" if self.verdict or self.refusal else "finished"

    @property
    def state(self) -> CellState:
        """What the kernel's journal records of a cell."""
        moved = dict(self.moved) if self.ended else {}
        return CellState(self.token, self.ending, self.effects, moved)

    def as_ended(self, failed: Sequence[int]) -> EndedCell:
        ending = self.verdict, self.interrupted, self.error_is_owed, failed
        return EndedCell(self.label, self.token, self.ranks, *ending, self.effects, self.moved)

    @property
    def error(self) -> BaseException | None:
        """What its caller is to raise, once it has ended."""
        if self.refusal:
            return ArgumentError(self.refusal)
        return error_of(self.verdict, interrupted=self.interrupted)

    def add_divergences(self) -> None:
        """Put what the samples taken during training have shown into the notes. Call it once."""
        replicas = self.transcript.replicas
        self.notes = replicas.with_notes(self.notes)
        if verdict := self.verdict:
            self.verdict = replace(verdict, repairs=tuple(replicas.with_notes(verdict.repairs)))

    def show_ending(self, area: OutputArea) -> None:
        """Show all that comes between the ranks' output and the error."""
        for warning in dict.fromkeys(self.warnings):
            area.warn(warning)
        if self.notes and not (self.refusal or self.verdict):
            area.warn("\n".join(self.notes))
        for report in self.reports:
            area.show(report)


def error_of(verdict: Verdict | None, *, interrupted: bool) -> BaseException | None:
    if interrupted:
        return interruption(verdict_text(verdict) if verdict else "the cell had already ended")
    return RankError(verdict) if verdict else None


AnyRun = Run[Any]
