"""Finds the DDP models that an optimizer, a scheduler, a scaler or a copy of weights belongs to."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat.torch_nn import parameters_in
from ddp_notebook.engine.recovery.objects import TrackedObject, optimized, tensors_in


class Relations:
    """The relations among `everything`. `scaled` has the optimizers of each scaler."""

    def __init__(
        self, everything: Mapping[str, TrackedObject], scaled: Mapping[Any, Iterable[Optimizer]]
    ) -> None:
        self._everything, self._scaled = everything, scaled
        models = {key: found.value for key, found in everything.items() if found.kind == "model"}
        self._parameters = {key: parameters_in(model) for key, model in models.items()}
        self._ids = {key: set(map(id, own)) for key, own in self._parameters.items()}

    def serves(self, key: str) -> frozenset[str]:
        """The keys of the models that this object belongs to."""
        value, kind, _ = self._everything[key]
        if kind == "hook":
            return frozenset([key.removesuffix(" hook")])
        if kind == "scaler":
            if value not in self._scaled:
                return frozenset(self._parameters)
            return frozenset().union(*map(self._trained_by, self._scaled[value]))
        if kind == "counter":
            return self._trained_by(value.optimizer)
        if kind == "scheduler":
            return self._trained_by(vars(value).get("optimizer"))
        if isinstance(value, Optimizer):
            return self._trained_by(value)
        if kind == "tensors":
            return self._copied_in(list(tensors_in(value).values()), exactly=False)
        return self._copied_in(parameters_in(value), exactly=True) - {key}

    def outline(self, optimizer: Any) -> list[list[tuple[object, ...]]]:
        """An optimizer's parameters: the shape of each, and its place in a DDP model."""
        places = {id(p): i for own in self._parameters.values() for i, p in enumerate(own)}
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
        return [[(places.get(id(p)), *p.shape) for p in group["params"]] for group in groups]

    def _trained_by(self, optimizer: Any) -> frozenset[str]:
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
