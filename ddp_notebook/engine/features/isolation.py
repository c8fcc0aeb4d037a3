"""Puts a rank in a world of one for `Cluster.map`, and keeps its items from reaching other ranks.

What earlier cells have made still holds the group of all ranks. An item may read such a model. To
train it, or to use that group, would mix the item with another rank's, and so raises.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import patches
from ddp_notebook._compat.patching import attributes_kept, never_compile
from ddp_notebook.training import model_records
from ddp_notebook.training.alone import world_of_one
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.listener import StepListener

_SHARED_MODEL = (
    "This model is shared by all ranks, and map runs each item on one rank alone. Make the model "
    "within the function. To start from this one's weights, take "
    "copy.deepcopy(ddp_notebook.unwrap(model)). To only evaluate it, use torch.no_grad()."
)
_SHARED_GROUP = (
    "This process group has other ranks, and map runs each item on one rank alone. Make what "
    "holds the group within the function, or run the function on all ranks with call."
)
_SHARED_SAMPLER = (
    "This DistributedSampler gives only one rank's share of the data, and map runs each item on "
    "one rank alone. Make it within the function, or use ddp_notebook.loader."
)
_NUMBERS = {"rank": 0, "world_size": 1}


class Isolation(StepListener):
    """One map's guard of the models that exist when it is made."""

    def __init__(self) -> None:
        self._shared = [each for each in model_records.live() if each.ddp.process_group.size() > 1]
        self._parameters = frozenset().union(*(each.parameter_ids for each in self._shared))
        self._checked = weakref.WeakSet[Optimizer]()

    @contextlib.contextmanager
    def during(self, namespace: dict[str, Any], given: dict[str, Any]) -> Iterator[None]:
        """Be alone within the block. The variables that still have their `given` values say so."""
        numbers = {k: v for k, v in _NUMBERS.items() if namespace.get(k) is given[k]}
        with contextlib.ExitStack() as stack:
            stack.enter_context(world_of_one())
            stack.callback(namespace.update, {name: given[name] for name in numbers})
            namespace.update(numbers)
            for record in self._shared:
                # The ranks must agree on this, which any forward sets.
                stack.enter_context(attributes_kept(record.ddp, "require_forward_param_sync"))
                stack.enter_context(record.ddp.register_forward_pre_hook(_refuse_training))
            for patch in (patches.collectives, patches.send, patches.recv, patches.recv_any):
                stack.enter_context(patch.replaced(_only_alone))
            stack.enter_context(patches.buffer_broadcast.replaced(_skipped_unless_alone))
            stack.enter_context(patches.model_verification.replaced(self._unless_shared))
            stack.enter_context(patches.sampler_pass.replaced(_only_whole))
            yield

    def on_forward(self, model: Model) -> None:
        if model in self._shared:  # its `forward` was called directly, which runs no hook
            _refuse_training()

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._parameters and optimizer not in self._checked:
            self._refuse_shared([p for group in optimizer.param_groups for p in group["params"]])
            self._checked.add(optimizer)

    def _refuse_shared(self, parameters: list[torch.Tensor]) -> None:
        if not self._parameters.isdisjoint(id(each) for each in parameters if each.requires_grad):
            raise RuntimeError(_SHARED_MODEL)

    def _unless_shared(self, original: Any) -> Callable[..., Any]:
        def verify(group: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
            self._refuse_shared(parameters)
            return original(group, parameters, *args, **kwargs)

        return verify


@never_compile
def _refuse_training(*_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(_SHARED_MODEL)


def _only_alone(original: Any) -> Callable[..., Any]:
    @never_compile
    def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.size() > 1:
            raise RuntimeError(_SHARED_GROUP)
        return original(group, *args, **kwargs)

    return issue


def _skipped_unless_alone(original: Any) -> Callable[..., Any]:
    @never_compile
    def broadcast(group: Any, *args: Any, **kwargs: Any) -> Any:
        return original(group, *args, **kwargs) if group.size() == 1 else None

    return broadcast


def _only_whole(original: Any) -> Callable[..., Any]:
    def begin(sampler: Any) -> Any:
        if sampler.num_replicas > 1:
            raise RuntimeError(_SHARED_SAMPLER)
        return original(sampler)

    return begin
