"""Finds weights and state that were bad before a step began, for which no batch is to blame."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.features.finite import weights
from ddp_notebook.engine.ipython.variables import Variables


class SpoiledState:
    """Looks at each model, parameter and optimizer once, as one cell first uses it.

    The `in_` methods give the name of the first tensor that training has spoiled, or nothing. An
    infinite weight may be meant, as a mask is, so it counts only if the first step then fails.
    """

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._seen: Any = WeakIdKeyDictionary()  # a parameter with whether it was finite
        self._models: Any = WeakIdKeyDictionary()

    def in_model(self, model: torch.nn.Module) -> str:
        if model in self._models:
            return ""
        self._models[model] = None
        norms = (m for m in torch_nn.submodules([model]) if isinstance(m, torch_nn.NORM_LAYERS))
        statistics = (buffer for norm in norms for buffer in norm.buffers(recurse=False))
        return self.in_parameters(model.parameters()) or self._first(
            each for each in statistics if not weights.is_finite(each)
        )

    def in_parameters(self, parameters: Iterable[torch.Tensor]) -> str:
        new = [each for each in parameters if each not in self._seen]
        for each in new:
            self._seen[each] = weights.is_finite(each)
        return self._first(each for each in new if not self._seen[each] and weights.has_nan(each))

    def in_optimizer(self, optimizer: Optimizer) -> str:
        if optimizer in self._seen:
            return ""
        self._seen[optimizer] = True
        state = filter(torch.is_tensor, torch_nn.tree_leaves(list(optimizer.state.values())))
        # A single number, such as the best loss so far, may be infinite on purpose.
        if all(weights.is_finite(t) if t.dim() else not weights.has_nan(t) for t in state):
            return ""
        paths = (path for path, each in self._variables.trainers().items() if each is optimizer)
        return f"the state of {next(paths, f'its {type(optimizer).__name__}')}"

    def infinite_at_first(self, parameters: Iterable[torch.Tensor]) -> str:
        return self._first(each for each in parameters if not self._seen.get(each, True))

    def by_an_update(self, parameters: Iterable[torch.Tensor]) -> str:
        """A parameter that was finite at first, and no longer is."""
        return self._first(p for p in parameters if self._seen.get(p) and not weights.is_finite(p))

    def _first(self, tensors: Iterable[torch.Tensor]) -> str:
        return next((weights.named([each], self._variables)[0] for each in tensors), "")
