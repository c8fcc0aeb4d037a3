"""Records what each cell does to the training state, for export."""

import contextlib
import pickle

from torch.optim import Optimizer

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs.lineage import Lineage
from ddp_notebook.engine.jobs.pause_changes import StateComparison
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.recovery.progress import versions
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.logs import contained
from ddp_notebook.records.effects import RankEffects, RunId
from ddp_notebook.records.jobs import Cell
from ddp_notebook.training import generators
from ddp_notebook.training.model_records import managed, optimized
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.steps.listener import StepListener


class EffectRecorder(StepListener):
    """A listener that notes which weights a cell trains, and what a cell in a pause changes."""

    def __init__(self, jobs: JobStack, variables: Variables, accelerator: Accelerator) -> None:
        self._jobs, self._variables, self._accelerator = jobs, variables, accelerator
        self._lineage = Lineage(variables)
        self._comparison: StateComparison | None = None
        self._run: RunId | None = None
        self._steps = self._statements = 0
        self._at_statement: object = None

    def begin(self, cell: Cell) -> None:
        job = self._jobs.current
        if job.in_pause:
            with _recording():
                self._comparison = StateComparison(self._variables, cell.code)
        elif not job.began_with_a_thread:  # whose steps belong to the cell that started it
            # Each attempt begins from the same state, so all are one run.
            self._run = RunId(cell.attempt.key if cell.attempt else job.number, cell.label)
            self._steps, self._statements, self._at_statement = 0, 0, None
            with _recording():
                self._lineage.sample_ends()

    def before_statement(self) -> None:
        if not self._jobs.current.in_pause:
            self._statements += 1
            self._at_statement = self._position() if self._steps else None

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._run and not self._jobs.current.steps.clock.steps(optimizer):
            with _recording():
                self._lineage.before_first_step(optimizer, optimized(optimizer))

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._run:
            self._steps += 1
            if self._jobs.current.steps.clock.steps(optimizer) == 1:
                with _recording():
                    self._lineage.mark(optimized(optimizer), self._run)

    def take(self, *, failed: bool) -> RankEffects | None:
        """The effects of the cell that has ended, if any. After a failure it reads no tensor."""
        with _recording():
            if not self._jobs.current.in_pause:
                return self._training(failed=failed)
            comparison, self._comparison = self._comparison, None
            if comparison:
                return RankEffects(changes=comparison.changes(read_values=not failed))
        return None

    def _training(self, *, failed: bool) -> RankEffects | None:
        run, self._run = self._run, None
        if run is None:
            return None
        tracker, by_hand = self._jobs.current.steps.progress, False
        for model, progress in list(tracker.progress.items()):
            if model in tracker.history.with_optimizer or versions(model) == progress.versions:
                continue
            now = managed(model)  # wrapping again writes them too, and changes nothing
            same = (int(Checksum(now.get(n))) == int(old) for n, old in progress.before.items())
            if failed or not all(same):
                self._lineage.mark(model.parameters, run)
                by_hand = True
        builds_on = self._lineage.end_run(read_values=not failed)
        held = self._lineage.held(read_values=not failed)
        if not (self._steps or by_hand):
            return RankEffects(held=held)
        whole = failed and self._at_statement and self._at_statement == self._position()
        return RankEffects(
            trained_as=frozenset([run]),
            builds_on=frozenset(builds_on - {run}),
            held=held,
            statements=self._statements - 1 if whole else None,
        )

    def _position(self) -> object:
        """A value that differs after any part of a training step, and after any random draw."""
        if self._accelerator.is_blocked():  # torch asks it with the GIL held, to read a generator
            return None
        with contextlib.suppress(Exception):  # the device may be lost
            steps = self._jobs.current.steps
            tensors = torch_nn.tensors_of(model.ddp for model in steps.progress.touched())
            return (
                self._steps,
                sum(counts.forwards for counts in steps.clock.models.values()),
                sum(torch_nn.write_count(each) for each in tensors if each is not None),
                pickle.dumps(generators.states(self._accelerator.device)),
            )
        return None


def _recording() -> contextlib.AbstractContextManager[None]:
    sequel = "Your code goes on, but an exported script may not notice what this cell has changed."
    return contained("record the cell's effects", sequel, ours=False)
