"""`log`: collects numbers for a chart. Another thread reads them off the device."""

import atexit
import contextlib
import math
import operator
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddp_notebook._compat.patching import graph_break
from ddp_notebook.records.series import Event, Scalars, StepNumber
from ddp_notebook.training import cuda_graphs, logged_values, user_code
from ddp_notebook.training.log_steps import Carried, Clock, Counts, LogSteps

_GATHER_SECONDS = 0.25
_PRINT_SECONDS = 1.0
_PRINTED_WHOLE = 10  # of more steps than this at a time, only the last is printed
_BACKLOG = 20_000
_NAMES = 64
_RUNS = 1000
_HELD_CALLS = 5000
_HELD_SECONDS = 30.0, 300.0  # in a job that has run no model with gradients, and in any


class _Entry(NamedTuple):
    run: str | None
    name: str
    step: int
    number: StepNumber  # the step as the user counts it, for the warning of a NaN
    value: Any  # a float, or a tensor that may not have been computed yet
    stream: Any


class _Call(NamedTuple):
    """One call of `log`."""

    step: int | None
    own: StepNumber | None  # the step as the user counts it
    values: dict[str, tuple[Any, Any]]


class _Held(NamedTuple):
    """A job's first calls for a run that an earlier job has trained, and when they began."""

    iterations: int
    time: float
    calls: list[_Call]


class _Trained:
    """The keys of the models that have been trained since a job first logged to a run."""

    def __init__(self, clock: Clock) -> None:
        self.keys = frozenset[str]()
        self._clock, self._seen = clock, weakref.WeakSet[torch.optim.Optimizer]()
        self._before = weakref.WeakKeyDictionary({o: clock.steps(o) for o in clock.stepped()})

    def update(self, keys_of: Callable[[torch.optim.Optimizer], frozenset[str]]) -> None:
        for each in self._clock.stepped():
            if each not in self._seen and self._clock.steps(each) != self._before.get(each):
                self.keys |= keys_of(each)
                self._seen.add(each)


class Recorder:
    """A buffer of logged values, which go to `sink` in batches. With none, rank 0 prints them.

    A named run begins again if a job trains none of the models that it had. Only a step of training
    shows that, so the run's first values are held until the next one has ended.
    """

    def __init__(self) -> None:
        self.sink: Callable[[Scalars], None] | None = None
        self.keys_of: Callable[[torch.optim.Optimizer], frozenset[str]] = lambda _: frozenset()
        self._steps = LogSteps({})
        self._paused_thread: int | None = None
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(lambda: None if self.sink else self.flush())

    def _start_afresh(self) -> None:
        self._adding, self._flushing = threading.Lock(), threading.Lock()
        self._gathering, self._drops = False, 0
        self.reset()

    def reset(
        self,
        runs: Mapping[str, Mapping[str, int]] | None = None,
        clock: Clock | None = None,
        *,
        models: Mapping[str, frozenset[str]] | None = None,
        item: str | None = None,
    ) -> None:
        """Drop what has not been sent, and count from 0, or from these `runs`' next steps.

        `models` has the keys of each run's models. For a map's `item`, that is the default run, and
        every run begins again.
        """
        with self._adding:
            self.default_run, self._is_item, self._clock = item, bool(item), clock
            self._undecided = {run: keys for run, keys in (models or {}).items() if keys}
            self._held: dict[str, _Held] = {}
            self._begun_again: set[str | None] = set()
            self._trained: dict[str, _Trained] = {}
            self._entries: list[_Entry] = []
            self.latest: dict[str, StepNumber] = {}  # by name
            earlier: Counts = {name: dict(steps) for name, steps in (runs or {}).items()}
            self._steps = self._steps.following(earlier, clock)
            self._drops += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, what this thread logs goes at the job's current step."""
        latest, self._paused_thread = dict(self.latest), threading.get_ident()
        try:
            yield
        finally:
            self.latest, self._paused_thread = latest, None

    def to_save(self, optimizers: Collection[torch.optim.Optimizer]) -> Counts:
        """For a checkpoint of these optimizers, the next step of each name."""
        with self._adding:
            return self._steps.to_save(optimizers)

    def resume(self, saved: Counts, optimizers: Collection[torch.optim.Optimizer]) -> None:
        """Go on from a checkpoint of these optimizers. A paused job keeps its own count."""
        with self._adding:
            if self._paused_thread is None:
                self._release_all()
                self._steps.resume(saved, optimizers)

    def mark(self, event: Event) -> None:
        """Have the chart mark a save or a load, after the values that are not held."""
        if self.sink:
            self.flush(undecided_too=False)
            self.sink(Scalars({}, event=event))

    def carried(self, optimizers: Mapping[str, torch.optim.Optimizer]) -> Carried:
        """What the job's steps take from earlier jobs, for `carry`."""
        with self._adding:
            return self._steps.carried(optimizers)

    def carry(self, carried: Carried, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        """After `reset`, have the job count as the one did that `carried` was called in."""
        with self._adding:
            self._steps.carry(carried, optimizers)

    def discard(self) -> list[Any]:
        """Drop what has not been sent, and go on counting. Returns what was dropped."""
        with self._adding:
            dropped: list[Any] = [*self._entries, *self._held.values()]
            self._entries, self._held = [], {}
            self._drops += 1
        return dropped

    def add(self, run: str | None, step: int | None, values: dict[str, tuple[Any, Any]]) -> None:
        own = user_code.step_number(sys._getframe(2)) if self.sink and step is None else None
        with self._adding:
            steps, in_pause = self._steps, self._paused_thread == threading.get_ident()
            run = run or self.default_run
            if self.sink and run and not steps.has(run) and len(steps.runs()) >= _RUNS:
                raise ValueError(
                    f"log keeps {_RUNS:,} runs, and {run!r} is one too many. Give all the steps "
                    "of a run the same name. For a value that is called run, write "
                    "log({'run': x})."
                )
            if len(steps.names(run, in_pause=in_pause) | values.keys()) > _NAMES:
                raise ValueError(
                    f"log keeps {_NAMES} names, and {list(values)[-1]!r} is one too many. "
                    "Use the same names at every step."
                )
            if run and not in_pause:
                self._note_models(run)
            if run and self._clock and run in self._undecided and not in_pause:
                first = _Held(self._clock.iterations, time.monotonic(), [])
                self._held.setdefault(run, first).calls.append(_Call(step, own, values))
                self.latest.update(dict.fromkeys(values, own) if own else {})
                self._release_due()
            else:
                self._count(run, _Call(step, own, values), in_pause=in_pause)
            if not self._gathering:
                threading.Thread(target=self._gather, name="ddp_notebook-log", daemon=True).start()
                self._gathering = True
        if len(self._entries) > _BACKLOG:
            self.flush()

    def flush(self, *, undecided_too: bool = True) -> None:
        """Send what has been logged. This waits for the device.

        Without `undecided_too`, values stay held if no step has shown yet whose they are.
        """
        with self._adding:
            self._release_all() if undecided_too else self._release_due()
        self._send()

    def _count(self, run: str | None, call: _Call, *, in_pause: bool) -> None:
        for given, (value, stream) in call.values.items():
            if in_pause:
                name, at = self._steps.in_pause(run, given, call.step)
            else:
                name, at = given, self._steps.advance(run, given, call.step)
            number = self.latest[name] = call.own or StepNumber(at)
            self._entries.append(_Entry(run, name, at, number, value, stream))

    def _note_models(self, run: str) -> None:
        with contextlib.suppress(RuntimeError):  # another thread has just stepped a new optimizer
            if run in self._trained:
                self._trained[run].update(self.keys_of)
            elif self._clock:
                self._trained[run] = _Trained(self._clock)

    def _models(self, run: str) -> frozenset[str]:
        return self._trained[run].keys if run in self._trained else frozenset()

    def _release(self, run: str) -> None:
        """Decide whether a run begins again, and count the calls that were held."""
        self._note_models(run)
        is_new = self._undecided.pop(run).isdisjoint(self._models(run)) and bool(self._models(run))
        if is_new and self._steps.begin_again(run):
            self._begun_again.add(run)
        for call in self._held.pop(run).calls:
            self._count(run, call, in_pause=False)

    def _release_all(self) -> None:
        for run in list(self._held):
            self._release(run)

    def _release_due(self) -> None:
        """A job that has made no step for long may never make one."""
        for run, held in list(self._held.items()):
            assert self._clock
            is_idle = time.monotonic() - held.time > _HELD_SECONDS[bool(self._clock.models)]
            if (
                self._clock.iterations != held.iterations
                or is_idle
                or len(held.calls) > _HELD_CALLS
            ):
                self._release(run)

    def _send(self) -> None:
        with self._flushing, cuda_graphs.reading() as allowed:
            if not allowed:
                return
            with self._adding:
                entries, self._entries, drops = self._entries, [], self._drops
            values = logged_values.read((each.value, each.stream) for each in entries)
            if drops != self._drops:  # it was reset meanwhile
                return
            runs: dict[str | None, Scalars] = {}
            for entry, value in zip(entries, values, strict=True):
                if (scalars := runs.get(entry.run)) is None:
                    scalars = runs[entry.run] = self._empty_batch(entry.run)
                if not math.isfinite(value):
                    scalars.nonfinite.setdefault(entry.name, (entry.number, value))
                steps, numbers = scalars.series.setdefault(entry.name, ([], []))
                steps.append(entry.step)
                numbers.append(value)
            for scalars in runs.values():
                (self.sink or _print)(scalars)

    def _empty_batch(self, run: str | None) -> Scalars:
        if run is None:
            return Scalars({})
        is_new = self._is_item or run in self._begun_again
        return Scalars({}, run, {}, run == self.default_run, self._models(run), is_new)

    def _gather(self) -> None:
        while True:
            time.sleep(_GATHER_SECONDS if self.sink else _PRINT_SECONDS)
            with self._adding:
                self._release_due()
                if not (self._entries or self._held):
                    self._gathering = False
                    return
            with contextlib.suppress(RuntimeError):  # a device's error is for the cell to report
                self._send()


recorder = Recorder()


@graph_break
def log(
    mapping: Mapping[str, Any] | None = None,
    /,
    *,
    step: int | None = None,
    run: Any = None,
    **scalars: Any,
) -> None:
    """Chart values under the running cell, without waiting for the device. Elsewhere, print them.

    Args:
        mapping: More values, for names such as "val/loss".
        step: The position on the x axis. By default each name counts its own calls, and goes on
            from a checkpoint that `load` has resumed.
        run: A string or a number that names a line on the chart. Later cells go on with it. If
            one trains a new model it begins again, and the earlier line gets another name.
        scalars: Numbers or one-element tensors, by name.

    Raises:
        TypeError: A value is not one real number, `step` is not whole, or `run` is no name.
        ValueError: The cell or the run has logged more than 64 names.

    Example:
        >>> log({"val/loss": loss}, run="lr=0.1")
    """
    if mapping is not None:
        if not (isinstance(mapping, Mapping) and all(isinstance(key, str) for key in mapping)):
            raise TypeError(
                f"log: {mapping!r:.60} is not a mapping from names to numbers. Name each value, "
                "as in log(loss=loss) or log({'val/loss': loss})."
            )
        scalars = {**mapping, **scalars}
    if isinstance(run, Real):
        run = str(run)
    elif not isinstance(run, str | None):
        raise TypeError(
            f"log: run={run!r:.60} is not a name. Give a string, as in run='lr=0.1'. For a value "
            "that is called run, write log({'run': x})."
        )
    try:
        step = None if step is None else operator.index(step)
    except TypeError:
        raise TypeError(f"log: step={step!r:.60} is not a whole number.") from None
    values = {name: logged_values.kept(name, value) for name, value in scalars.items()}
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    if recorder.sink or rank == 0:
        recorder.add(run or None, step, values)


def _print(scalars: Scalars) -> None:
    rows: dict[int, list[str]] = {}
    for name, (steps, values) in scalars.series.items():
        kept = slice(-1 if len(steps) > _PRINTED_WHOLE else 0, None)
        for step, value in zip(steps[kept], values[kept], strict=True):
            rows.setdefault(step, []).append(f"{name} {value:.6g}")
    start = f"{scalars.run}, step" if scalars.run else "step"
    sys.stdout.write("".join(f"{start} {step}: {', '.join(row)}\n" for step, row in rows.items()))
    sys.stdout.flush()
