"""Tells which optimizer steps end an iteration of the training loop, alike on every rank."""

from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from ddp_notebook.engine.monitor.sharded_models import Sharded
from ddp_notebook.engine.state.objects import optimized
from ddp_notebook.training.watching import Watched

Model = Watched | Sharded
_PATIENCE = 8  # steps of other models, after which one that runs with gradients counts as frozen


class Iteration:
    """The DDP and FSDP models that have run with gradients since the last iteration ended.

    It ends once all have been stepped, since until then one may await its backward. An optimizer
    of none of them does not count: one rank alone may step it. With no such model, every step does.
    """

    def __init__(self) -> None:
        self.has_models = self._seen_stepped = False
        self._awaited = WeakKeyDictionary[Model, int]()  # each with the steps that it has missed
        self._stepped, self._frozen = WeakSet[Model](), WeakSet[Model]()
        self._serves = WeakKeyDictionary[Optimizer, WeakKeyDictionary[Model, bool]]()

    def note_forward(self, model: Model) -> None:
        self.has_models = True
        if model not in self._stepped:
            self._awaited.setdefault(model, _PATIENCE * (model in self._frozen))

    def ends_with(self, optimizer: Optimizer) -> bool:
        """Note a step, and return whether it is the last of its iteration."""
        if not self.has_models:
            return True
        served = [each for each in (*self._awaited, *self._stepped) if self._steps(optimizer, each)]
        if not served and (self._seen_stepped or not self._awaited):
            return False
        self._seen_stepped |= bool(served)  # else the optimizer may hold copies of the weights
        for model in served:
            self._awaited.pop(model, None)
            self._frozen.discard(model)
            self._stepped.add(model)
        for model in list(self._awaited):
            self._awaited[model] += 1
            if self._awaited[model] > _PATIENCE:
                self._frozen.add(model)
                del self._awaited[model]
        if not self._awaited:
            self._stepped.clear()
        return not self._awaited

    def _steps(self, optimizer: Optimizer, model: Model) -> bool:
        known = self._serves.get(optimizer)
        if known is None:
            known = self._serves[optimizer] = WeakKeyDictionary()
        if model not in known:
            own = model.parameters if isinstance(model, Sharded) else set(map(id, model.parameters))
            known[model] = not own.isdisjoint(map(id, optimized(optimizer)))
        return known[model]
