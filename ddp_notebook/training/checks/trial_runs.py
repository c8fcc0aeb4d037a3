"""Runs a user's step on copies of a model, for `check` and `tune`, and changes nothing else."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import generators, model_records, process
from ddp_notebook.training.wrapper.wrapper_settings import WrapperSettings
from ddp_notebook.training.wrapping import unwrap, wrap

Step = Callable[[Any], torch.Tensor]


class Trials(contextlib.ExitStack):
    """A context for runs on a model's copies. It retires them, and restores the random state."""

    def __init__(self, caller: str, model: torch.nn.Module, step: Step) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{caller} needs a torch.nn.Module first, and got {model!r:.60}.")
        if not callable(step):
            raise TypeError(
                f"{caller} needs a function second, such as lambda m: m(x).sum(), "
                f"and got {step!r:.60}."
            )
        if any(map(torch_nn.is_shard, model.parameters())):
            raise TypeError(f"{caller} is for DDP, and this model is sharded.")
        process.ensure_group()
        self._caller, self._step = caller, step
        self.device = process.local_device()
        self.module = unwrap(model)
        self.settings = WrapperSettings.of(model)
        self.group = self.settings.group
        self.not_kept: set[str] = set()  # of the user's hooks and settings
        states = generators.states(self.device)
        self.reseed = functools.partial(generators.set_states, states, self.device)
        self.callback(self.reseed)

    def wrapped_copy(
        self, keywords: Mapping[str, Any], weights_of: torch.nn.Module | None = None
    ) -> DistributedDataParallel:
        """A copy of the model under `wrap`. It shares its weights with `weights_of`."""
        lent = weights_of.parameters() if weights_of else ()
        pairs = zip(self.module.parameters(), lent, strict=False)
        shared = {id(own): torch.nn.Parameter(p.data, own.requires_grad) for own, p in pairs}
        ddp = wrap(copy.deepcopy(self.module, shared), process_group=self.group, **keywords)
        self.not_kept.update(self.settings.give_hooks(ddp, trial=True))
        if watched := model_records.of(ddp):
            self.callback(setattr, watched, "replaced", True)
        return ddp

    def run(self, ddp: DistributedDataParallel) -> torch.Tensor:
        """One forward and backward. Returns the loss."""
        ddp.zero_grad()
        watched = model_records.of(ddp)
        before = watched.forwards if watched else -1
        with torch.enable_grad():
            loss = self._step(ddp)
            if watched and watched.forwards == before:
                raise ValueError(
                    f"{self._caller}: step must call the model that it is given, and no other."
                )
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise TypeError(
                    f"{self._caller}: step must return the loss as a one-element tensor with its "
                    f"graph, before any backward or item(), and returned {loss!r:.60}."
                )
            loss.backward()
        return loss.detach()

    def gathered(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values


def stance(compiled: bool) -> Any:
    """A context in which, unless `compiled`, even the user's compiled submodules run eagerly."""
    return contextlib.nullcontext() if compiled else torch.compiler.set_stance("force_eager")
