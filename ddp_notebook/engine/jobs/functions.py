"""Runs the notebook's function on this rank: once for `Cluster.call`, or on `map`'s items."""

import contextlib
import functools
import gc
import queue
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.engine.features.map_guard import MapGuard
from ddp_notebook.engine.features.memory.garbage import Collector
from ddp_notebook.engine.features.memory.meter import Meter
from ddp_notebook.engine.features.transfer.exchange import Substitution
from ddp_notebook.engine.features.transfer.held_values import HeldValues
from ddp_notebook.engine.ipython.reloading import Reloader
from ddp_notebook.engine.ipython.shell import RankShell
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs import failures
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.engine.runtime.interrupts import Interrupts
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.functions import (
    ARGUMENTS,
    FUNCTION,
    ITEM,
    MODULES,
    RESULT,
    UNSENT_RESULT,
    ErrorCopies,
    Free,
    Item,
)
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.transfers import Holdings
from ddp_notebook.serialization import errors
from ddp_notebook.serialization.packing import parcel_of
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.unpacking import Arrival
from ddp_notebook.training import metrics

_POLL_SECONDS = 0.05


@dataclass(eq=False, kw_only=True)
class FunctionRunner:
    """The runner of the function that the last push has brought."""

    shell: RankShell
    variables: Variables
    reloader: Reloader
    held: HeldValues
    jobs: JobStack
    interrupts: Interrupts
    accelerator: Accelerator
    meter: Meter
    collector: Collector
    _items: queue.SimpleQueue[Item | None] = field(default_factory=queue.SimpleQueue)

    async def call(self, cell: Cell) -> None:
        """Call the function. Its result is held for a pull."""
        values = self.held.take()
        metrics.recorder.default_run = cell.run or None
        args, kwargs = values[ARGUMENTS]
        work = functools.partial(values[FUNCTION], *args, **kwargs)
        self.reloader.require_current(values[MODULES])
        with _settings_applied(values[MODULES]):
            self.held.put({RESULT: await self.shell.run_function(work)})

    def last_error(self, theirs: Holdings) -> ErrorCopies | None:
        return _copies_of(self.jobs.last_error, theirs)

    def forget(self, keep_result: bool) -> None:
        held = self.held.take()
        if keep_result and RESULT in held:
            self.shell.user_ns[UNSENT_RESULT] = held[RESULT]
        self.collector.note_job()  # the result may have been a model

    async def map(self, _: Cell) -> None:
        """Run items until the notebook gives none."""
        self._items, guard, last = queue.SimpleQueue(), MapGuard(self.variables), Free()
        self.reloader.require_current(self.held.by_name[MODULES])
        original = self.held.take_unopened()
        self.jobs.go_alone(guard)
        with guard.during_map(self.shell.given):
            while item := self._next_item(last):
                last = await self._run_item(original, item, guard)
                self._free_models(failed=bool(last.failure))

    def give(self, item: Item | None) -> None:
        """Take the next item, or the order to end, on the side thread."""
        self._items.put(item)

    def _next_item(self, last: Free) -> Item | None:
        lost = last.failure and self.accelerator.error()
        nanny.send(replace(last, is_last=True) if lost else last)
        if lost:  # every later item would fail too
            raise RuntimeError(lost)
        while True:
            self.interrupts.check()
            with contextlib.suppress(queue.Empty):
                return self._items.get(timeout=_POLL_SECONDS)

    async def _run_item(self, original: Arrival, item: Item, guard: MapGuard) -> Free:
        """The function is loaded afresh, so that no item sees what another did to its variables."""
        job, recorder = self.jobs.current, metrics.recorder
        recorder.reset(clock=job.steps.clock, item=item.label)
        try:
            values = self.held.opened(original.copy())
            with guard.during_item(), _settings_applied(values[MODULES]):
                work = functools.partial(values[FUNCTION], self._opened(item))
                result = await self.shell.run_function(work)
            if self.interrupts.has_raised(job.number):  # the function has caught it
                raise KeyboardInterrupt
            recorder.flush()
            return Free(self._packed(result, item.theirs))
        except BaseException as error:
            if self.interrupts.has_raised(job.number):
                raise
            with contextlib.suppress(RuntimeError):  # the device may be lost
                recorder.flush()
            ended = Free(None, failures.describe(error, self.meter), _copies_of(error, item.theirs))
            failures.clear_frames(error)
            return ended

    def _opened(self, item: Item) -> Any:
        try:
            return self.held.opened(Arrival.of(item.value))[ITEM]
        except SerializationError as error:
            raise ArgumentError(f"The item could not be loaded on this rank ({error}).") from None

    def _packed(self, result: Any, theirs: Holdings) -> Any:
        try:
            return parcel_of({RESULT: result}, theirs, Substitution())
        except SerializationError as error:
            self.shell.user_ns[UNSENT_RESULT] = result
            raise ArgumentError(
                f"The result cannot be pickled ({error}). Return only the part that you need. "
                f"This rank has its last such result in the variable {UNSENT_RESULT}."
            ) from None

    def _free_models(self, *, failed: bool) -> None:
        """An item's model may be in a cycle, and would then take the next one's memory."""
        clock = self.jobs.current.steps.clock
        if failed or clock.models or clock.optimizers:
            gc.collect()


@contextlib.contextmanager
def _settings_applied(settings: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Within the block, the user's modules have what the notebook has set in them."""
    with contextlib.ExitStack() as stack:
        for name, values in settings.items():
            if values:
                module = import_module(name)
                stack.enter_context(attributes_kept(module, *values.keys() & vars(module).keys()))
                vars(module).update(values)
        yield


def _copies_of(error: BaseException | None, theirs: Holdings) -> ErrorCopies | None:
    return errors.copies_of(error, theirs, Substitution()) if isinstance(error, Exception) else None
