"""Chooses the step of a value that `log` is given without one, also in a pause or after `load`."""

import weakref
from collections.abc import Collection, Mapping, Sized
from typing import NamedTuple, Protocol

from torch.optim import Optimizer

Counts = Mapping[str | None, Mapping[str, int]]  # by run and by name, the next step
_IN_PAUSE = " (--now)"


class Clock(Protocol):
    """What a job has counted of its training."""

    iterations: int

    @property
    def models(self) -> Sized: ...

    def stepped(self) -> list[Optimizer]: ...

    def steps(self, optimizer: Optimizer) -> int: ...


class _Last(NamedTuple):
    """The last value of a name."""

    step: int
    iterations: int
    keeps_pace: bool  # its step has risen by one for each iteration since the value before


class Carried(NamedTuple):
    """What a job's steps take from earlier jobs, as plain data. Optimizers are given by keys."""

    resumed: Counts
    loaded: list[str]
    ended: dict[str, Counts]


class LogSteps:
    """One job's positions on the chart. `earlier` has those at which the named runs go on.

    Outside the ranks there is one for the process, with no `clock`.
    """

    def __init__(self, earlier: Counts, clock: Clock | None = None) -> None:
        self._earlier, self._clock = earlier, clock
        self._logged: dict[str | None, dict[str, _Last]] = {}
        self._in_pauses: dict[str | None, set[str]] = {}
        self._resumed: Counts = {}
        self._loaded = weakref.WeakSet[Optimizer]()
        # Where the last job that stepped each optimizer ended, for a `save` in a later job.
        self._ended = weakref.WeakKeyDictionary[Optimizer, Counts]()

    def following(self, earlier: Counts, clock: Clock | None) -> "LogSteps":
        """Those of the next job."""
        after = LogSteps(earlier, clock)
        if stepped := self._stepped():
            self._ended.update(dict.fromkeys(stepped, self._counts()))
        else:  # a `load` holds until a job has trained
            after.resume(self._resumed, self._loaded)
        after._ended = self._ended
        return after

    def carried(self, optimizers: Mapping[str, Optimizer]) -> Carried:
        """What earlier jobs have left for these optimizers. Call it before the job trains."""
        loaded = [key for key, each in optimizers.items() if each in self._loaded]
        ended = {key: self._ended[each] for key, each in optimizers.items() if each in self._ended}
        return Carried(self._resumed, loaded, ended)

    def carry(self, carried: Carried, optimizers: Mapping[str, Optimizer]) -> None:
        """Go on from what `carried` gave, in this process or in another."""
        self._resumed = carried.resumed
        self._loaded = weakref.WeakSet(v for k, v in optimizers.items() if k in carried.loaded)
        self._ended = weakref.WeakKeyDictionary(
            {each: carried.ended[key] for key, each in optimizers.items() if key in carried.ended}
        )

    def runs(self) -> set[str | None]:
        return {*self._earlier, *self._logged, *self._in_pauses}

    def has(self, run: str | None) -> bool:
        return run in self._logged or run in self._earlier or run in self._in_pauses

    def names(self, run: str | None, *, in_pause: bool) -> set[str]:
        """The names that count toward a run's limit. A pause's do not count against the job."""
        own = {name.removesuffix(_IN_PAUSE) for name in self._earlier.get(run, ())}
        own.update(self._logged.get(run, ()))
        return own | self._in_pauses.get(run, set()) if in_pause else own

    def advance(self, run: str | None, name: str, step: int | None) -> int:
        """Count a value of the job's, and return its step."""
        logged, now = self._logged.setdefault(run, {}), self._iterations()
        last = logged.get(name)
        if step is None:
            step = last.step + 1 if last else self._first(run, name)
        keeps_pace = last is not None and step - last.step == now - last.iterations > 0
        logged[name] = _Last(step, now, keeps_pace)
        return step

    def in_pause(self, run: str | None, name: str, step: int | None) -> tuple[str, int]:
        """The name and the step of a value from a pause. The job's own counts stay as they are."""
        self._in_pauses.setdefault(run, set()).add(name)
        if name in self._logged.get(run, ()):  # it could be averaged with a point of the job's
            name += _IN_PAUSE
        if step is None:  # a step before a named run's end would replace the points from there on
            step = max(self._current(run), self._earlier.get(run, {}).get(name, 0))
        return name, step

    def to_save(self, optimizers: Collection[Optimizer]) -> dict[str | None, dict[str, int]]:
        """How far the training of these optimizers has logged, as plain data."""
        stepped, found = self._stepped(), list[Counts]()
        for each in optimizers:
            is_current = self._clock is None or each in stepped
            found.append(self._counts() if is_current else self._ended.get(each, {}))
        return merged(*found)

    def resume(self, saved: Counts, optimizers: Collection[Optimizer]) -> None:
        """Go on from what `to_save` gave, now that these optimizers have been loaded."""
        self._resumed, self._loaded = saved, weakref.WeakSet(optimizers)
        self._ended.update(dict.fromkeys(optimizers, saved))
        for run, names in saved.items():
            for name in names:
                self._logged.get(run, {}).pop(name, None)

    def begin_again(self, run: str) -> bool:
        """Forget where a run ended, unless a checkpoint of it was loaded. Returns whether so."""
        if self._loaded and run in self._resumed:
            return False
        self._earlier = {**self._earlier, run: {}}
        return True

    def _first(self, run: str | None, name: str) -> int:
        resumed, earlier = self._resumed if self._loaded else {}, self._earlier.get(run, {})
        if run in resumed:
            return resumed[run].get(name, 0)
        if name in earlier:
            return earlier[name]
        # A new run branches off where the checkpoint was.
        return max((names.get(name, 0) for names in resumed.values()), default=0)

    def _current(self, run: str | None) -> int:
        """The job's furthest step: on this run if it logs to it, and else on any."""
        now, logged = self._iterations(), self._logged
        runs = [logged[run]] if logged.get(run) else logged.values()
        lasts = [last for names in runs for last in names.values()]
        if lasts:
            return max(e.step + now - e.iterations if e.keeps_pace else e.step for e in lasts)
        began = max((n for names in self._counts().values() for n in names.values()), default=0)
        return max(began + now - 1, 0)

    def _counts(self) -> Counts:
        own = {
            run: {name: last.step + 1 for name, last in names.items()}
            for run, names in self._logged.items()
        }
        resumed = self._resumed if self._loaded else {}
        earlier = {run: self._earlier.get(run, {}) for run in own if run not in resumed}
        return merged(earlier, resumed, own)

    def _stepped(self) -> list[Optimizer]:
        return self._clock.stepped() if self._clock else []

    def _iterations(self) -> int:
        return self._clock.iterations if self._clock else 0


def merged(*counts: Counts) -> dict[str | None, dict[str, int]]:
    """Every run and name of these. Where several have one, the last decides."""
    found: dict[str | None, dict[str, int]] = {}
    for each in counts:
        for run, names in each.items():
            found.setdefault(run, {}).update(names)
    return found
