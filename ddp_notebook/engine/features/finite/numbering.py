"""Gives the step that `--finite` stops the number that the warning about `log` would give it."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from ddp_notebook.records.jobs import NonFinite
from ddp_notebook.records.series import StepNumber
from ddp_notebook.training import metrics, user_code
from ddp_notebook.training.model_records import optimized
from ddp_notebook.training.steps.clock import StepClock


class _Counts(NamedTuple):
    """How far a loop had come at one backward, by each measure that it may count in."""

    variable: int | None
    steps: int  # of the optimizer, before this one
    backwards: int
    epoch: int | None


class StepNumbering:
    """The counts of one cell, and the numbers under which it has logged its last steps.

    A step is stopped before it is logged. So its number is that of the last logged step, plus the
    rise in whichever count has kept pace with the log.
    """

    def __init__(self, clock: StepClock) -> None:
        self._clock, self._now = clock, _Counts(None, 0, 0, None)
        self._skipped = WeakKeyDictionary[Optimizer, int]()
        self._seen, self._has_forward = dict(metrics.recorder.latest), False
        self._logged: dict[str, list[tuple[StepNumber, _Counts]]] = {}  # the last two of a name
        self._early: set[str] = set()  # the names that are logged before their step's backward

    @property
    def is_first_step(self) -> bool:
        return self._now.steps == 0

    def scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A scaler's `step`, which counts those that it skips. The user's loop counts them too."""

        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            before = self._clock.steps(optimizer)
            result = original(scaler, optimizer, *args, **kwargs)
            if self._clock.steps(optimizer) == before:
                self._skipped[optimizer] = self._skipped.get(optimizer, 0) + 1
            return result

        return step

    def note_forward(self) -> None:
        if not self._has_forward:
            self._has_forward = True
            self._note_logged(self._news())

    def note_backward(self, reached: Sequence[torch.Tensor], optimizers: list[Optimizer]) -> None:
        news, own = self._news(), user_code.step_number(sys._getframe())
        if not self._now.backwards:
            self._early = set(news)
        early = {k: v for k, v in news.items() if self._has_forward or k in self._early}
        self._note_logged({k: v for k, v in news.items() if k not in early})
        step, epoch = own or (None, None)
        self._now = _Counts(step, self._steps(reached, optimizers), self._now.backwards + 1, epoch)
        self._note_logged(early)
        self._has_forward = False

    def found(self, where: str, **details: Any) -> NonFinite:
        """A finding in the step of the last backward."""
        self._note_logged(self._news())
        now = self._now
        for name in sorted(self._logged, key=lambda each: "loss" not in each):
            if (rise := _rise(self._logged[name], now)) is not None:
                last = self._logged[name][-1][0]
                number = StepNumber(last.step + rise, None if last.epoch is None else now.epoch)
                return NonFinite(number, "log", where, **details)
        if now.variable is not None:
            return NonFinite(StepNumber(now.variable, now.epoch), "variable", where, **details)
        return NonFinite(StepNumber(now.steps + 1), "optimizer", where, **details)

    def _news(self) -> dict[str, StepNumber]:
        latest = dict(metrics.recorder.latest)
        news = {name: each for name, each in latest.items() if self._seen.get(name) != each}
        self._seen = latest
        return news

    def _note_logged(self, news: dict[str, StepNumber]) -> None:
        for name, number in news.items() if self._now.backwards else ():
            self._logged[name] = [*self._logged.get(name, [])[-1:], (number, self._now)]

    def _steps(self, reached: Sequence[torch.Tensor], optimizers: list[Optimizer]) -> int:
        """Those of the optimizer that this backward is for, which is the one that is behind.

        A generator's backward also reaches its discriminator, which has had this step already.
        """
        by_parameter = Counter[int]()
        for optimizer in optimizers:
            steps = self._clock.steps(optimizer) + self._skipped.get(optimizer, 0)
            for key in map(id, optimized(optimizer)):
                by_parameter[key] = max(by_parameter[key], steps)
        counts = {by_parameter[id(p)] for p in reached if id(p) in by_parameter}
        if max(counts, default=0) > 1:
            counts.discard(0)  # that optimizer is not in use
        return min(counts, default=self._clock.most_steps)


def _rise(logged: list[tuple[StepNumber, _Counts]], now: _Counts) -> int | None:
    """What the log's number has risen by since its last value, if some count tells."""
    (first, before), (last, then) = logged[0], logged[-1]
    if len(logged) == 2:
        for a, b, c in zip(before[:3], then[:3], now[:3], strict=True):
            if (
                a is not None
                and b is not None
                and c is not None
                and b - a == last.step - first.step
            ):
                return c - b
        return None
    if (
        then.variable is not None
        and now.variable is not None
        and abs(last.step - then.variable) < 2
    ):
        return now.variable - then.variable
    return {0: now.backwards - then.backwards, 1: 1}.get(now.steps - then.steps)
