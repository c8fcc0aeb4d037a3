"""Installs each hook of a training step once, and passes its events on to the listeners."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddp_notebook._compat import patches
from ddp_notebook._compat.patching import graph_break, never_compile
from ddp_notebook.training import model_records
from ddp_notebook.training.data import passes
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener

_EVENTS = [name for name in vars(StepListener) if not name.startswith("_")]


class StepHooks:
    """This process's hooks on loaders, forwards, backward and optimizers. Make only one."""

    def __init__(self) -> None:
        self.attach(StepClock(), [])
        passes.before_batch.append(self._before_batch)
        patches.next_batch.wrap(functools.partial(self._around, "around_data"))
        model_records.install()
        model_records.before_forward.append(self._before_forward)
        patches.backward.wrap(functools.partial(self._around, "around_backward"))
        register_optimizer_step_pre_hook(self._before_optimizer)
        register_optimizer_step_post_hook(self._after_optimizer)

    def attach(self, clock: StepClock, listeners: Sequence[StepListener]) -> None:
        """From now on, call these listeners, in this order. `clock` is one of them."""
        model_records.watch_fsdp()
        calls: dict[str, list[Callable[..., Any]]] = {event: [] for event in _EVENTS}
        for listener in listeners:
            kind: type = type(listener)
            for event in _events_of(kind):
                calls[event].append(getattr(listener, event))
        self._clock, self._calls = clock, calls  # only now, since another thread may be training

    @graph_break
    def _before_batch(self, record: passes.Pass) -> None:
        for call in self._calls["on_batch"]:
            call(record)

    def _before_forward(self, model: model_records.Model) -> None:
        for call in self._calls["on_forward"]:
            call(model)

    def _around(self, event: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for call in self._calls[event]:
            run = functools.partial(call, run)
        return run(*args, **kwargs)

    @never_compile
    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        has_closure = any(map(callable, [*args[1:], kwargs.get("closure")]))
        for call in self._calls["before_optimizer"]:
            call(optimizer, has_closure)
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": self._clock.watch_closure(optimizer, closure)}
        if has_closure and len(args) == 2:
            return (args[0], self._clock.watch_closure(optimizer, args[1])), kwargs
        return None

    @never_compile
    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        for call in self._calls["after_optimizer"]:
            call(optimizer)
        if self._clock.ends_iteration(optimizer):
            for call in self._calls["on_step_end"]:
                call()


@functools.cache
def _events_of(kind: type) -> list[str]:
    """The events whose methods a class of listeners overrides."""
    return [event for event in _EVENTS if getattr(kind, event) is not getattr(StepListener, event)]
