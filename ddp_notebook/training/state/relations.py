"""Finds the DDP models that each training object belongs to.

The one guess about the user's state is here: a copy of the weights, by its shapes. `track` replaces
it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat.torch_nn import parameters_in
from ddp_notebook.training import search
from ddp_notebook.training.model_records import optimized
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.training.state.hooks import HookHandler
from ddp_notebook.training.state.modules import ModuleHandler, NamedTensorsHandler
from ddp_notebook.training.state.stateful import ScalerHandler


class WeightsHandler(NamedTensorsHandler):
    """An untracked list or dict that holds tensors and nothing else, as an EMA may."""

    kind = "tensors"

    def tensors(self) -> Iterable[Any]:
        return self._named(shared_only=False).values()

    def _named(self, shared_only: bool) -> Mapping[Any, torch.Tensor]:
        items = search.items(self.value)
        return items if all(type(item) is torch.Tensor for item in items.values()) else {}


class Relations:
    """The relations among one rank's objects, by key. `scaled` has each scaler's optimizers."""

    def __init__(
        self, objects: Mapping[str, StateHandler], scaled: Mapping[Any, Iterable[Optimizer]]
    ) -> None:
        self._objects, self._scaled = objects, scaled
        models = {
            k: e.value for k, e in objects.items() if isinstance(e, ModuleHandler) and e.is_ddp
        }
        self._parameters = {key: parameters_in(model) for key, model in models.items()}
        self._ids = {key: set(map(id, own)) for key, own in self._parameters.items()}

    def serves(self, key: str) -> frozenset[str]:
        """The keys of the models that this object belongs to. A tracked one goes with any."""
        handler, every = self._objects[key], frozenset(self._parameters) - {key}
        if isinstance(handler, HookHandler):
            return frozenset([key.removesuffix(" hook")])
        if isinstance(handler, ScalerHandler):
            if handler.value not in self._scaled:
                return every
            return frozenset().union(*map(self.trained_by, self._scaled[handler.value]))
        if (trained := self.trained_by(handler.optimizer)) or handler.tracked:
            return trained or every
        if isinstance(handler, ModuleHandler):
            return self._copied_in(parameters_in(handler.value), exactly=True) - {key}
        if isinstance(handler, WeightsHandler):
            return self._copied_in(list(handler.tensors()), exactly=False)
        return frozenset()

    def outline(self, handler: StateHandler) -> list[list[tuple[object, ...]]]:
        """The parameters of an optimizer or its scheduler: their shapes, and places in a model."""
        if not isinstance(handler.optimizer, Optimizer):
            return []
        places = {id(p): i for own in self._parameters.values() for i, p in enumerate(own)}
        groups = handler.optimizer.param_groups
        return [[(places.get(id(p)), *p.shape) for p in group["params"]] for group in groups]

    def trained_by(self, optimizer: Any) -> frozenset[str]:
        """The keys of the models that have one of an optimizer's parameters."""
        own = set(map(id, optimized(optimizer))) if isinstance(optimizer, Optimizer) else set()
        return frozenset(key for key, ids in self._ids.items() if not own.isdisjoint(ids))

    def _copied_in(self, tensors: list[torch.Tensor], *, exactly: bool) -> frozenset[str]:
        """The models whose weights these tensors may be a copy of, going by the shapes."""
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            return frozenset()
        shapes, own = _shapes(tensors), set(map(id, tensors))

        def fits(parameters: list[torch.Tensor]) -> bool:
            if exactly:
                return shapes == _shapes(parameters)
            return shapes >= _shapes([p for p in parameters if p.requires_grad] or parameters)

        others = (key for key, ids in self._ids.items() if own.isdisjoint(ids))
        return frozenset(key for key in others if fits(self._parameters[key]))


def _shapes(tensors: Iterable[torch.Tensor]) -> Counter[torch.Size]:
    return Counter(tensor.shape for tensor in tensors)
