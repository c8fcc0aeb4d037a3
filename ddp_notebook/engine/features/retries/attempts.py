"""A rank's end of `--retries`: begins every attempt of a cell from the state that the first had."""

import ast
import contextlib
import shutil
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ddp_notebook._compat import c10d, torch_ddp, torch_nn
from ddp_notebook.engine.features.retries.blobs import Blobs
from ddp_notebook.engine.features.retries.heap import Heap
from ddp_notebook.engine.features.retries.start_file import Loaded, StartFile
from ddp_notebook.engine.features.transfer import torch_settings
from ddp_notebook.engine.ipython.missing_names import needed_names
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery.sharded_models import ShardedModels
from ddp_notebook.logs import observing
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.launch import RankSpec
from ddp_notebook.records.retries import Attempt, Progress, Readiness
from ddp_notebook.training import generators, metrics, model_records, user_code
from ddp_notebook.training.log_steps import Carried
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.modules import ModuleHandler, live_models
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.views.words import listed


class _ProcessState(NamedTuple):
    """What changes a cell's results, and is in no variable."""

    generators: generators.States
    settings: dict[str, Any]
    threads: int
    grad_enabled: bool
    logged: Carried


class _Start(NamedTuple):
    """What a rank began a cell with."""

    key: int
    heap: Heap
    process: _ProcessState
    layouts: dict[DDPRecord, list[list[int]] | None]  # of the models' buckets
    needed: set[str]  # the names that the cell reads before it assigns them


@dataclass(eq=False, kw_only=True)
class Attempts:
    """The keeper of the state that a cell with retries began with. Call it on the main thread.

    A rank that lives puts that state back in place. A new process reads it from the file that its
    own predecessor wrote, so no rank ever gets another's data.
    """

    spec: RankSpec
    variables: Variables
    registry: ObjectRegistry
    sharded: ShardedModels
    transform: Callable[[str], str]  # makes Python of a cell's text
    check: Callable[[], None]  # raises if the job has been told to stop

    def __post_init__(self) -> None:
        self._device = torch.device(self.spec.device)
        self._start: _Start | None = None
        self._loaded: Loaded | None = None
        self._progress: Progress | None = None

    def begin(self, cell: Cell, clock: StepClock) -> None:
        """Keep the state before a cell's first attempt, and put it back before a later one."""
        attempt, self._progress = cell.attempt, None
        if self._start and not (attempt and attempt.key == self._start.key):
            self.forget(self._start.key)
        loaded, self._loaded = self._loaded, None
        if attempt is None:
            return
        self.sharded.reshard()
        metrics.recorder.reset(attempt.next_steps, clock, models=attempt.run_models)
        if self._start:
            self._go_back(self._start, attempt)
        elif loaded:
            self._take_over(attempt.key, loaded)
        else:
            self._keep(cell, attempt)

    @contextlib.contextmanager
    def noting_progress(self, cell: Cell, clock: StepClock) -> Iterator[None]:
        """If the block raises, note how far its loop had come."""
        try:
            yield
        except BaseException as error:
            if cell.attempt:
                with observing("a failed attempt's step"):
                    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
                    steps = map(user_code.step_number, reversed(frames))
                    self._progress = Progress(next(filter(None, steps), None), clock.most_steps)
            raise

    def prepare(self, key: int, new: Collection[int]) -> Readiness:
        """Say whether the cell can begin again. A `new` rank loads its state, and assigns none."""
        metrics.recorder.discard()  # they would be taken for the next attempt's
        self._loaded = None
        if self.spec.rank in new:
            return self._load(key)
        progress = self._progress
        if progress and progress.step is None:
            progress = replace(progress, weights=_weights_checksum())
        if not (self._start and self._start.key == key):  # then the cell has not begun here
            return Readiness(progress)
        heap = self._start.heap
        if not all(map(Blobs(self._folder(key)).has, heap.blobs)):
            return Readiness(progress, f"files have been removed from {self._folder(key)}")
        used = sorted(heap.opaque & self._start.needed)
        return Readiness(progress, _stuck(heap, self._start.needed), tuple(used))

    def forget(self, key: int) -> None:
        self._start = self._loaded = None
        shutil.rmtree(self._folder(key), ignore_errors=True)

    def _keep(self, cell: Cell, attempt: Attempt) -> None:
        # On three ranks the buckets decide how sums round, so a new reducer must get the same.
        for record, ddp in live_models().items():
            if _is_within(ddp, attempt) and ModuleHandler(ddp).buckets_matter:
                torch_ddp.rebuild_buckets(ddp)
                record.layout = record.rebuilt_layout() or record.layout
        process = _ProcessState(
            generators.states(self._device),
            torch_settings.read(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            metrics.recorder.carried(self._optimizers()),
        )
        blobs, needed = Blobs(self._folder(attempt.key), self.check), self._needed(cell)
        heap = Heap(self.variables.own(), self.variables.namespace, blobs, needed)
        contents = self._file(attempt.key).write(heap, blobs, needed, process)
        self._hold(attempt.key, heap, process, needed)
        if problem := _stuck(heap, needed):
            print(f"This cell cannot be retried: {problem}.", file=sys.stderr)
        elif problem := _not_in_file(contents.refused, needed):
            print(f"This cell cannot be retried if this rank dies: {problem}.", file=sys.stderr)

    def _hold(self, key: int, heap: Heap, process: _ProcessState, needed: set[str]) -> None:
        heap.let_go()
        layouts = {record: record.layout for record in live_models()}
        self._start = _Start(key, heap, process, layouts, needed)

    def _go_back(self, start: _Start, attempt: Attempt) -> None:
        for record, ddp in live_models().items():
            if record not in start.layouts:  # the attempt has made it, and the next makes another
                torch_ddp.detach_reducer(ddp)
                record.replaced = True
        for name in self.variables.own().keys() - start.heap.variables.keys():
            del self.variables.namespace[name]
        self.variables.namespace.update(start.heap.variables)
        wrappers = {record: record.reference() for record in start.layouts}
        renewed = [r for r, ddp in wrappers.items() if ddp is not None and _is_within(ddp, attempt)]
        for record in renewed:  # first, since a reducer cannot lose a hook that the attempt gave it
            record.release_reducer()
        start.heap.put_back(Blobs(self._folder(start.key)))
        for record in renewed:
            record.replaced, record.layout = False, start.layouts[record]
            record.build_reducer()
        self._set(start.process)

    def _load(self, key: int) -> Readiness:
        file = self._file(key)
        if not file.path.exists():
            return Readiness(problem="the variables that the cell began with are not on its host")
        contents = file.read()
        if problem := _not_in_file(contents.refused, contents.needed):
            return Readiness(problem=problem)
        try:
            self._loaded = file.load(contents, Blobs(self._folder(key)))
        except Exception as error:  # unpickling runs the user's code
            name = getattr(error, "name", None) or "the variables"
            return Readiness(problem=f"{name} could not be loaded ({error})")
        parts = (f"a part of {name}" for name in contents.partial)
        return Readiness(lacking=(*contents.refused, *parts))

    def _take_over(self, key: int, loaded: Loaded) -> None:
        process = self._file(key).assign(loaded)
        self._set(process)
        blobs, needed = Blobs(self._folder(key)), loaded.contents.needed
        heap = Heap(self.variables.own(), self.variables.namespace, blobs, needed)
        self._hold(key, heap, process, needed)

    def _set(self, process: _ProcessState) -> None:
        if "numpy" in process.generators:
            import_module("numpy")
        generators.set_states(process.generators, self._device)
        torch_settings.write(process.settings)
        if torch.get_num_threads() != process.threads:
            torch.set_num_threads(process.threads)
        torch.set_grad_enabled(process.grad_enabled)
        metrics.recorder.carry(process.logged, self._optimizers())

    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """By their keys, which a new rank's copies have too."""
        made = self.registry.with_keys()
        found = (each for each in made if issubclass(type(each), torch.optim.Optimizer))
        return {key: each for each in found if (key := self.registry.key(each))}

    def _needed(self, cell: Cell) -> set[str]:
        try:
            source = self.transform(cell.code)
            code = compile(source, cell.filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        except (SyntaxError, ValueError):  # the cell will raise it
            return set()
        return set(needed_names(code, self.variables.namespace))

    def _folder(self, key: int) -> Path:
        return Path(self.spec.folder, f"retries-{key}")

    def _file(self, key: int) -> StartFile:
        path, namespace = self._folder(key) / f"rank-{self.spec.rank}", self.variables.namespace
        return StartFile(path, self.spec.rank, self._device, namespace, self.registry)


def _is_within(ddp: Any, attempt: Attempt) -> bool:
    """Whether all of a model's ranks begin the attempt, as they must to change its reducer."""
    return attempt.together.issuperset(c10d.members(ddp.process_group))


def _stuck(heap: Heap, needed: set[str]) -> str:
    """Why a living rank cannot begin the cell again, or nothing."""
    if not (names := [name for name in heap.stuck if name in needed]):
        return ""
    what = heap.stuck[names[0]]
    return f"the cell uses {listed(names)}, and {what} cannot be put back. Make that in the cell"


def _not_in_file(refused: Mapping[str, str], needed: set[str]) -> str:
    """Why a new rank cannot begin the cell, or nothing."""
    if not (names := [name for name in refused if name in needed]):
        return ""
    return (
        f"the cell uses {listed(names)}, which a new process cannot get ({refused[names[0]]}). "
        "Make that in the cell"
    )


def _weights_checksum() -> int | None:
    models = [*live_models().values(), *model_records.sharded]
    return (
        int(Checksum([list(torch_nn.parameters_in(each)) for each in models])) if models else None
    )
