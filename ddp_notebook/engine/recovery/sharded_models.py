"""Puts FSDP2's models back between two steps after an error or a pause."""

from typing import Any, cast

from ddp_notebook._compat import fsdp, torch_nn
from ddp_notebook.engine.runtime.training_threads import TrainingThreads
from ddp_notebook.logs import observing
from ddp_notebook.training import model_records
from ddp_notebook.training.steps.clock import StepClock


class ShardedModels:
    """The FSDP2 models that have run. They are left alone while a thread of the user's trains."""

    def __init__(self, threads: TrainingThreads) -> None:
        self._threads = threads

    def abandon_steps(self) -> None:
        """After an error, make the models that it caught in a step fit for the next."""
        for module in () if self._threads.alive else list(model_records.sharded):
            with observing("an FSDP model's step"):
                fsdp.abandon_step(module)

    def reshard(self) -> None:
        """Free what a forward has left gathered. A rank that kept it would skip an all-gather."""
        if self._threads.alive:
            return
        self.abandon_steps()
        for module in filter(fsdp.is_module, torch_nn.submodules(model_records.sharded)):
            with observing("an FSDP model's parameters"):
                cast(Any, module).reshard()

    def clear_gradients(self, clock: StepClock) -> None:
        """After an abort, drop what a job's reduce-scatters may have filled with garbage."""
        self.reshard()
        for module in _trained(clock):
            module.zero_grad()

    def drop_unaveraged_gradients(self, clock: StepClock) -> None:
        """After a job's error, drop what it had accumulated, or the next step would add that."""
        for module in () if self._threads.alive else _trained(clock):
            with observing("an FSDP model's gradients"):
                fsdp.drop_unaveraged_gradients(module)


def _trained(clock: StepClock) -> list[Any]:
    return [m for m, record in list(model_records.sharded.items()) if record in clock.models]
