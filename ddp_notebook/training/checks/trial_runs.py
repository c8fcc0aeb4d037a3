"""Runs a user's step on a model or its copies, for `check`, `tune` and `find_batch_size`."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import c10d, dynamo, torch_nn
from ddp_notebook.training import generators, model_records, process
from ddp_notebook.training.checks import isolation
from ddp_notebook.training.compile.capture import is_ours
from ddp_notebook.training.wrapper.wrapper_settings import WrapperSettings
from ddp_notebook.training.wrapping import unwrap, wrap

Step = Callable[..., torch.Tensor]


class Trials(contextlib.ExitStack):
    """A context for runs on a model's copies. It retires them, and restores the random state.

    `second` names the argument that `step` takes after the model, if it takes one.
    """

    def __init__(
        self, caller: str, model: torch.nn.Module, step: Step, second: str | None = None
    ) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{caller} needs a torch.nn.Module first, and got {model!r:.60}.")
        if not _takes(step, 2 if second else 1):
            raise TypeError(
                f"{caller} needs a function second, which it will call as "
                f"step(model{f', {second}' if second else ''}), and got {step!r:.60}."
            )
        if any(map(torch_nn.is_shard, model.parameters())):
            raise TypeError(f"{caller} is for DDP, and this model is sharded.")
        process.ensure_group()
        self._caller, self._step = caller, step
        self.device = process.local_device()
        self.module = unwrap(model)
        self.settings = WrapperSettings.of(model)
        self.group = self.settings.group
        self.outside: dict[int, torch.Tensor] = {}  # by id, other leaves that the loss depends on
        self.looked_after: set[int] = set()  # those of them whose gradients the caller keeps
        self._has_run = False
        self._model, self._parameters = model, list(self.module.parameters())
        self.not_kept: set[str] = set()  # of the user's hooks and settings
        states = generators.states(self.device)
        self.reseed = functools.partial(generators.set_states, states, self.device)
        self.callback(self.reseed)

    @property
    def is_compiled(self) -> bool:
        """Whether the user's model runs compiled, in whole or in part."""
        modules = torch_nn.submodules([self.settings.ddp or self.module, self._model])
        return is_ours(self.settings.ddp) or any(map(dynamo.is_compiled, modules))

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

    def run(
        self,
        ddp: DistributedDataParallel,
        *given: Any,
        before_backward: Callable[[], None] = lambda: None,
    ) -> torch.Tensor:
        """One forward and backward of a copy, from no gradients. Returns the loss."""
        ddp.zero_grad()
        watched = model_records.of(ddp)
        before = watched.forwards if watched else -1

        def after_step() -> None:
            if watched and watched.forwards == before:
                raise ValueError(
                    f"{self._caller}: step must call the model that it is given, and no other."
                )
            before_backward()

        # A step may also reach the user's own parameters, through a variable.
        own = [(p, p.grad) for p in self._parameters]
        try:
            for parameter, _ in own:
                parameter.grad = None
            return self.backward(ddp, *given, after_step=after_step)
        finally:
            for parameter, gradient in own:
                parameter.grad = gradient

    def backward(self, *given: Any, after_step: Callable[[], None] = lambda: None) -> torch.Tensor:
        """Call the step with these arguments, and run its loss's backward. Returns the loss."""
        with torch.enable_grad():
            loss = self._step(*given)
            after_step()
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise TypeError(
                    f"{self._caller}: step must return the loss as a one-element tensor with its "
                    f"graph, before any backward or item(), and returned {loss!r:.60}."
                )
            if not self._has_run:
                self._keep_other_gradients(loss, given[0])
            loss.backward()
        return loss.detach()

    def _keep_other_gradients(self, loss: torch.Tensor, model: torch.nn.Module) -> None:
        own, self._has_run = set(map(id, (*self._parameters, *model.parameters()))), True
        self.outside = {id(each): each for each in _leaves(loss) if id(each) not in own}
        for key in self.outside.keys() - self.looked_after:
            self.callback(setattr, self.outside[key], "grad", self.outside[key].grad)
            self.outside[key].grad = None

    def numbered_places(
        self, variables: dict[str, Any], model: torch.nn.Module
    ) -> list[isolation.Place]:
        """Those among the caller's `variables`, the step's and a copy's. All ranks must call it."""
        namespaces = [
            variables,
            getattr(self._step, "__globals__", {}),
            *map(vars, model.modules()),
        ]
        return isolation.numbered_places(namespaces, self.gathered)

    def release_buckets(self, ddp: DistributedDataParallel) -> None:
        """Free a copy's buckets until its next use. No collective may be running."""
        model_records.of_any(ddp).release_reducer()
        c10d.await_watchdog(ddp.process_group)  # it holds the buckets

    def gathered(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values


def stance(compiled: bool) -> Any:
    """A context in which, unless `compiled`, even the user's compiled submodules run eagerly."""
    return contextlib.nullcontext() if compiled else torch.compiler.set_stance("force_eager")


def _leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        found = {each for each, _ in node.next_functions if each is not None} - seen
        nodes += found
        seen |= found
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _takes(step: Any, arguments: int) -> bool:
    try:
        inspect.signature(step).bind(*range(arguments))
    except ValueError:  # a native function has no signature
        return True
    except TypeError:
        return False
    return True
