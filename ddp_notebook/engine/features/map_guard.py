"""Puts a rank in a world of one for `Cluster.map`, and keeps its items from reaching other ranks.

An item may read the models that earlier cells have made. To train one, or to use the group of all
ranks, would mix the item with others, and so raises.
"""

import contextlib
import secrets
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import c10d, patches, torch_nn
from ddp_notebook._compat.patching import attributes_kept, never_compile
from ddp_notebook.engine.features.transfer import torch_settings
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.training import model_records, search
from ddp_notebook.training.alone import world_of_one
from ddp_notebook.training.checks.isolation import modules_kept
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.listener import StepListener

_SHARED_MODEL = (
    "This model belongs to the ranks, and an item of map must not change it for the other items. "
    "Make the model within the function. To start from this one's weights, take "
    "copy.deepcopy(ddp_notebook.unwrap(model)). To only evaluate it, use torch.no_grad()."
)
_CHANGED = (
    "The item has changed a DDP model's weights in place, on this rank alone. Put them back with "
    "%ddp sync --from R, where R is a rank whose items have not."
)
_RESTRUCTURED = (
    "The item has changed which parameters a DDP model has, as pruning does, on this rank alone. "
    "Make the model again, and have items change copy.deepcopy(ddp_notebook.unwrap(model))."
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


class MapGuard(StepListener):
    """One map's guard of the models that exist when it is made."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._epochs = variables, variables.epochs()
        self._shared = [each for each in model_records.live() if each.ddp.process_group.size() > 1]
        self._wrappers = [each.ddp for each in self._shared]
        self._replicated = {id(p): p for each in self._wrappers for p in each.parameters()}
        found = (value for _, value in search.walk(variables.own()))
        modules = [each for each in found if isinstance(each, torch.nn.Module)]
        self._existing = {id(p): p for m in modules for p in m.parameters()} | self._replicated
        self._checked = weakref.WeakSet[Optimizer]()

    @contextlib.contextmanager
    def during_map(self, given: Mapping[str, Any]) -> Iterator[None]:
        """Be alone within the block. The variables that still have their `given` values say so."""
        namespace = self._variables.namespace
        numbers = {k: v for k, v in _NUMBERS.items() if namespace.get(k) is given[k]}
        with contextlib.ExitStack() as stack:
            stack.enter_context(c10d.groups_hidden_from_lookups())
            stack.enter_context(world_of_one())
            stack.callback(namespace.update, {name: given[name] for name in numbers})
            namespace.update(numbers)
            for ddp in self._wrappers:
                stack.enter_context(ddp.register_forward_pre_hook(_refuse_training))
                stack.enter_context(ddp.module.register_load_state_dict_pre_hook(_refuse))
            for patch in (patches.collectives, patches.send, patches.recv, patches.recv_any):
                stack.enter_context(patch.replaced(_only_alone))
            stack.enter_context(patches.buffer_broadcast.replaced(_skipped_unless_alone))
            stack.enter_context(patches.model_verification.replaced(self._unless_shared))
            stack.enter_context(patches.sampler_pass.replaced(_only_whole))
            yield

    @contextlib.contextmanager
    def during_item(self) -> Iterator[None]:
        """Afterwards put back torch's settings, loaders' epochs, and DDP models' attributes."""
        writes, names = self._writes(), self._names()
        with contextlib.ExitStack() as stack:
            for ddp in self._wrappers:
                stack.enter_context(modules_kept(ddp.module))
                # Any forward sets the latter, and the ranks must agree on it.
                stack.enter_context(attributes_kept(ddp, "training", "require_forward_param_sync"))
            stack.callback(self._variables.set_epochs, self._epochs, secrets.token_hex(8))
            stack.callback(torch_settings.write, torch_settings.read())
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            yield
        if self._names() != names:
            raise RuntimeError(_RESTRUCTURED)
        if self._writes() != writes:
            raise RuntimeError(_CHANGED)

    def _names(self) -> list[str]:
        return [name for each in self._wrappers for name, _ in each.named_parameters()]

    def _writes(self) -> list[tuple[int, int]]:
        return [(torch_nn.write_count(p), p.data_ptr()) for p in self._replicated.values()]

    def on_forward(self, model: Model) -> None:
        if model in self._shared:  # its `forward` was called directly, which runs no hook
            _refuse_training()

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self._checked:
            _refuse_any((p for g in optimizer.param_groups for p in g["params"]), self._existing)
            self._checked.add(optimizer)

    def _unless_shared(self, original: Any) -> Callable[..., Any]:
        def verify(group: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
            _refuse_any(parameters, self._replicated)
            return original(group, parameters, *args, **kwargs)

        return verify


def _refuse(*_: object) -> None:
    raise RuntimeError(_SHARED_MODEL)


def _refuse_any(parameters: Iterable[torch.Tensor], ids: Container[int]) -> None:
    if any(each.requires_grad and id(each) in ids for each in parameters):
        _refuse()


@never_compile
def _refuse_training(*_: object) -> None:
    if torch.is_grad_enabled():
        _refuse()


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
