"""Names the model that an optimizer trains, so that `log` can tell a new one from the last."""

from typing import Any

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook.training import model_records
from ddp_notebook.training.state.registry import ObjectRegistry


class ModelKeys:
    """A model's keys are those of the optimizers and wrappers that have had its parameters.

    So a model with a new optimizer shares a key with its past, and so does a new rank's copy of it.
    """

    def __init__(self, registry: ObjectRegistry) -> None:
        self._registry = registry
        self._by_parameter: Any = WeakIdKeyDictionary()

    def of(self, optimizer: Optimizer) -> frozenset[str]:
        wrappers = (record.ddp for record in model_records.trained_by(optimizer))
        parameters = model_records.optimized(optimizer)
        own = frozenset(filter(None, map(self._registry.key, [optimizer, *wrappers])))
        keys = own.union(*{self._by_parameter.get(each, own) for each in parameters})
        for each in parameters:
            self._by_parameter[each] = keys
        return keys
