"""Notices FSDP2's models as they run, for Interrupt and for the profiler."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from ddp_notebook._compat import fsdp, torch_nn
from ddp_notebook._compat.patching import never_compile
from ddp_notebook.engine.runtime.training_threads import TrainingThreads
from ddp_notebook.logs import observing


@dataclass(eq=False)
class Sharded:
    """The record of an outermost FSDP module. It does not keep the module alive."""

    module: Callable[[], Any]
    parameters: frozenset[int]  # the ids of its shards
    forwards: int = 0


class ShardedModels:
    """The hook on FSDP's forward. Call `watch` whenever FSDP may have been imported."""

    def __init__(self, threads: TrainingThreads) -> None:
        self._threads = threads
        self.before_forward: list[Callable[[Sharded], None]] = [threads.before_forward]
        self._known = weakref.WeakKeyDictionary[torch.nn.Module, Sharded]()
        self._trained = weakref.WeakSet[torch.nn.Module]()  # by the last job
        self._watching = False

    def begin_job(self) -> None:
        self._trained.clear()
        self.watch()

    def watch(self) -> None:
        self._watching = self._watching or fsdp.before_root_forward(self._before_forward)

    def abandon_steps(self) -> None:
        """After an error, make the models that it caught in a step fit for the next."""
        for module in () if self._threads.alive else list(self._known):
            with observing("an FSDP model's step"):
                fsdp.abandon_step(module)

    def reshard(self) -> None:
        """Free what a forward has left gathered. A rank that kept it would skip an all-gather."""
        if self._threads.alive:
            return
        self.abandon_steps()
        for module in filter(fsdp.is_module, torch_nn.submodules(self._known)):
            with observing("an FSDP model's parameters"):
                cast(Any, module).reshard()

    def clear_gradients(self) -> None:
        """After an abort, drop what the last job's reduce-scatters may have filled with garbage."""
        self.reshard()
        for module in list(self._trained):
            module.zero_grad()

    @never_compile
    def _before_forward(self, module: torch.nn.Module) -> None:
        if module not in self._known:
            shards = frozenset(map(id, torch_nn.parameters_in(module)))
            self._known[module] = Sharded(weakref.ref(module), shards)
        sharded = self._known[module]
        for listener in self.before_forward:
            listener(sharded)
        sharded.forwards += 1
        if torch.is_grad_enabled():
            self._trained.add(module)
