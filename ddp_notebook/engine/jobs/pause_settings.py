"""Keeps an optimizer's setting that a cell in a pause has changed, or says that it is not kept."""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.jobs import schedules
from ddp_notebook.engine.jobs.summaries import is_a, summary
from ddp_notebook.logs import contained, observing
from ddp_notebook.training import cuda_graphs, search
from ddp_notebook.training.checkpoints.listeners import before_save
from ddp_notebook.training.steps.listener import StepListener

_SMALL_CHANGE = 0.2  # the share by which a loop may change a setting in one step, unremarked
_Place = tuple[int, str]  # a group's index, and a key
_Numbers = tuple[float, ...]  # one, or several such as Adam's betas


@dataclass
class _Change:
    """A setting that the cell has changed."""

    optimizer: str  # its name
    index: int
    key: str
    old: _Numbers
    new: _Numbers
    version: object
    followed_by: "weakref.WeakSet[LRScheduler]"  # whose later rates include the change

    def __str__(self) -> str:
        return f'{self.optimizer}.param_groups[{self.index}]["{self.key}"]'

    def advice(self, value: Any) -> str:
        """How to hold the setting, whatever else writes it. `value` is what the group has now."""
        group, new = f"o.param_groups[{self.index}]", _text(self.new, "")
        if is_a(value, torch.Tensor):
            new = f'{group}["{self.key}"].fill_({new})'
        hook = f'lambda o, *_: {group}.update({{"{self.key}": {new}}})'
        return (
            f"To hold it at {_text(self.new)} until `held.remove()`, run this with --now. A "
            f"checkpoint does not keep it.\n"
            f"  held = {self.optimizer}.register_step_pre_hook({hook})"
        )


class SettingWatcher(StepListener):
    """A listener for a paused job, which says once if the job undoes a setting that was changed."""

    def __init__(self) -> None:
        self.changes = weakref.WeakKeyDictionary[Optimizer, dict[_Place, _Change]]()

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if (changes := self.changes.get(optimizer)) and not cuda_graphs.capturing():
            with observing("a setting that --now has changed"):
                for place, change in list(changes.items()):
                    del changes[place]
                    if self._is_as_set(optimizer.param_groups[change.index][change.key], change):
                        changes[place] = change

    def _is_as_set(self, value: Any, change: _Change) -> bool:
        """Only a write is looked at, so a tensor on a device is not read at every step."""
        if _version(value) == change.version:
            return True
        now, change.version = _numbers(value), _version(value)
        if now == change.new:
            return not is_a(value, torch.Tensor)
        scheduled = (_last_rate(each, change.index) for each in change.followed_by)
        if now and now not in scheduled and _is_undone(change, now):
            print(
                f"The run has set {change} to {_text(now)}, in place of the {_text(change.new)} "
                f"from --now. Change what the loop computes it from. {change.advice(value)}",
                file=sys.stderr,
            )
        return False


class _Settings:
    """One optimizer's settings and schedulers, as they were before the cell."""

    def __init__(self, optimizer: Optimizer, name: str, schedulers: list[LRScheduler]) -> None:
        self.optimizer, self._name, self._schedulers = optimizer, name, schedulers
        self._groups = list(optimizer.param_groups)
        self._values = self._read(from_device=True)
        self._epochs = [vars(each).get("last_epoch") for each in schedulers]
        self._plans = self._read_plans()

    def changes(self, schedulers: list[LRScheduler], *, from_device: bool) -> list[_Change]:
        """What the cell has set by hand. What it has loaded, or has scheduled anew, is left out."""
        is_loaded = any(
            a is not b for a, b in zip(self._groups, self.optimizer.param_groups, strict=False)
        )
        if is_loaded or not set(map(id, schedulers)) <= set(map(id, self._schedulers)):
            return []
        found, plans = [], self._read_plans()
        epochs = zip(self._schedulers, self._epochs, strict=True)
        moved = [each for each, epoch in epochs if vars(each).get("last_epoch") != epoch]
        for (index, key), new in self._read(from_device=from_device).items():
            old = self._values.get((index, key))
            if moved and key == "lr":  # the cell has stepped the scheduler too
                old = _last_rate(moved[-1], index) or old
            elif any(schedules.cycles(each, key) for each in moved):
                continue
            is_planned = key == "lr" and plans[index] != self._plans[index]
            if old and len(old) == len(new) and old != new and not is_planned:
                version = _version(self._groups[index][key])
                found.append(_Change(self._name, index, key, old, new, version, weakref.WeakSet()))
        return found

    def make_last(self, changes: list[_Change]) -> None:
        """Have the schedulers keep these changes, and print what was done or could not be."""
        rates = [each for each in changes if each.key == "lr"]
        if rates and self._schedulers:
            self._scale(rates)
        for change in changes:
            cycling = [each for each in self._schedulers if schedules.cycles(each, change.key)]
            if cycling and change.old[0] != change.new[0]:
                for each in cycling:
                    schedules.hold_momentum(each, change.index, change.new[0])
                print(f"{change} stays at {_text(change.new)}: its scheduler no longer cycles it.")

    def _scale(self, rates: list[_Change]) -> None:
        unknown = [each for each in self._schedulers if not schedules.is_known(each)]
        # These keep a rate by themselves. Only their `step(epoch)` needs the scaling.
        factors, is_kept = {}, all(map(schedules.keeps_a_rate, self._schedulers))
        for change in rates:
            [old], [new] = change.old, change.new
            if not unknown and 0 < old < math.inf and 0 < new < math.inf:
                factors[change.index] = new / old
                change.followed_by.update(self._schedulers)
                self._note_rate(change)
                continue
            if is_kept:
                continue
            why = f"a schedule cannot be scaled from {old:.3g} to {new:.3g}"
            if unknown:
                why = f"the schedule of a {type(unknown[0]).__name__} cannot be scaled"
            advice = change.advice(self._groups[change.index]["lr"])
            print(f"The scheduler may undo {change}, since {why}. {advice}", file=sys.stderr)
        if factors:
            floor = schedules.scale(self._schedulers, self.optimizer.param_groups, factors)
            if is_kept:
                return
            each = ", and ".join(f"{c} by {factors[c.index]:.3g}" for c in rates if c.followed_by)
            shared = f" Its groups share eta_min, so it still tends to {floor:.3g}."
            print(f"Scaled the rest of the schedule of {each}.{shared if floor else ''}")

    def _note_rate(self, change: _Change) -> None:
        """Have `get_last_lr` give the new rate."""
        rate = self._groups[change.index]["lr"]
        for each in self._schedulers:
            if _last_rate(each, change.index) == change.old:
                own = rate.clone() if is_a(rate, torch.Tensor) else rate
                schedules.last_rates(each)[change.index] = own

    def _read(self, *, from_device: bool) -> dict[_Place, _Numbers]:
        return {
            (index, key): numbers
            for index, group in enumerate(self._groups)
            for key, value in group.items()
            if key != "params" and key not in schedules.KEYS
            if (numbers := _numbers(value, from_device=from_device))
        }

    def _read_plans(self) -> list[object]:
        """For each group, a value that differs once the cell has changed its schedule itself."""
        lists = [vars(each).get(name, ()) for each in self._schedulers for name in schedules.LISTS]
        lists += [vars(each).get("lr_lambdas", ()) for each in self._schedulers]
        return [
            [_version(own[index]) for own in lists if type(own) is list and index < len(own)]
            + [_version(group.get(key)) for key in ("max_lr", "min_lr")]
            for index, group in enumerate(self._groups)
        ]


class SettingKeeper:
    """Compares the optimizers' settings round a cell in a pause, on the main thread.

    `variables` gives the user's by name, and `made` the objects that this process has constructed.
    """

    def __init__(
        self, variables: Callable[[], dict[str, Any]], made: Callable[[], list[Any]]
    ) -> None:
        self._variables, self._made = variables, made

    @contextlib.contextmanager
    def during(self, listeners: list[StepListener]) -> Iterator[None]:
        """Run the cell in the block. The paused job's `listeners` may get a `SettingWatcher`."""
        before, failed = list[_Settings](), True

        def keep_so_far() -> None:  # a checkpoint must have the scaled schedule
            with _comparing():
                earlier, before[:] = list(before), []
                self._keep(earlier, listeners, from_device=True)
                before.extend(_Settings(each, *found) for each, found in self._optimizers().items())

        keep_so_far()
        before_save.append(keep_so_far)
        try:
            yield
            failed = False
        finally:
            before_save.remove(keep_so_far)
            with _comparing():
                self._keep(before, listeners, from_device=not failed)  # the device may be stuck
            before.clear()  # an error's frames must not hold a replaced optimizer

    def _keep(
        self, before: list[_Settings], listeners: list[StepListener], *, from_device: bool
    ) -> None:
        now = self._optimizers() if before else {}
        for settings in (each for each in before if each.optimizer in now):
            if changes := settings.changes(now[settings.optimizer][1], from_device=from_device):
                settings.make_last(changes)
                watched = _watcher_in(listeners).changes.setdefault(settings.optimizer, {})
                watched.update({(each.index, each.key): each for each in changes})

    def _optimizers(self) -> dict[Optimizer, tuple[str, list[LRScheduler]]]:
        """Each with its name and its schedulers, but none that only wraps another's groups."""
        held = list(search.walk(self._variables()))
        objects = {id(each): each for each in (*self._made(), *(each for _, each in held))}
        schedulers = schedules.with_parts(objects.values())
        names: dict[int, str] = {}
        for path, each in sorted((e for e in held if is_a(e[1], Optimizer)), key=_path_length):
            names.setdefault(_groups_id(each), path)
        found, seen = {}, {id(None)}
        for each in objects.values():
            if is_a(each, Optimizer) and (key := _groups_id(each)) not in seen:
                seen.add(key)
                own = [s for s in schedulers if _groups_id(vars(s).get("optimizer")) == key]
                found[each] = names.get(key, "optimizer"), own
        return found


def _path_length(found: tuple[str, Any]) -> int:
    return len(found[0])


def _groups_id(optimizer: Any) -> int:
    return id(getattr(optimizer, "param_groups", None))


def _watcher_in(listeners: list[StepListener]) -> SettingWatcher:
    for each in listeners:
        if isinstance(each, SettingWatcher):
            return each
    listeners.append(watcher := SettingWatcher())
    return watcher


def _numbers(value: Any, *, from_device: bool = True) -> _Numbers:
    """A setting's numbers. It has none if it is anything else, or may not be read."""
    parts = value if type(value) in (tuple, list) else [value]
    for part in parts:
        if is_a(part, torch.Tensor):
            if part.numel() != 1 or part.is_meta or not (from_device or part.is_cpu):
                return ()
        elif not is_a(part, int | float) or type(part) is bool:
            return ()
    return tuple(float(part.item() if is_a(part, torch.Tensor) else part) for part in parts)


def _version(value: Any) -> object:
    """A value that differs after a setting is written, and that takes no wait for a device."""
    if type(value) in (tuple, list):
        return tuple(map(_version, value))
    if is_a(value, torch.Tensor):
        return _numbers(value, from_device=False) or (id(value), torch_nn.write_count(value))
    return float(value).hex() if is_a(value, float) else summary(value)


def _last_rate(scheduler: LRScheduler, index: int) -> _Numbers:
    return _numbers(schedules.last_rates(scheduler)[index : index + 1])


def _is_undone(change: _Change, now: _Numbers) -> bool:
    """Whether a number is far from the new one, or nearer to the old. Else it may build on it."""
    return any(
        abs(value - new) > min(_SMALL_CHANGE * abs(new), abs(value - old))
        for old, new, value in zip(change.old, change.new, now, strict=False)
        if old != new
    )


def _text(numbers: _Numbers, form: str = ".3g") -> str:
    listed = ", ".join(format(each, form) for each in numbers)
    return listed if len(numbers) == 1 else f"({listed})"


def _comparing() -> contextlib.AbstractContextManager[None]:
    sequel = "Your code goes on, but a scheduler may undo a rate that this cell sets."
    return contained("compare the optimizers' settings", sequel, ours=False)
