"""Tells which optimizer steps end an iteration of the training loop, alike on every rank."""

from weakref import WeakKeyDictionary, WeakSet, ref

from torch.optim import Optimizer

from ddp_notebook.training.model_records import Model, optimized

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
        # Most loops repeat one forward and one step. Those skip the slow weak containers.
        self._repeated: tuple[ref[Model], ref[Optimizer]] | None = None
        self._in_repeat = False

    def note_forward(self, model: Model) -> None:
        if self._repeated and self._repeated[0]() is model:
            self._in_repeat = True
            return
        self._leave_repeat()
        self.has_models = True
        if model not in self._stepped:
            self._awaited.setdefault(model, _PATIENCE * (model in self._frozen))

    def ends_with(self, optimizer: Optimizer) -> bool:
        """Note a step, and return whether it is the last of its iteration."""
        if not self.has_models:
            return True
        if self._in_repeat and self._repeated and self._repeated[1]() is optimizer:
            self._in_repeat = False
            return True
        self._leave_repeat()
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
            if served:
                self._repeated = ref(served[0]), ref(optimizer)
        return not self._awaited

    def _leave_repeat(self) -> None:
        """Record the forward that was taken for a repeat, if there was one."""
        model = self._repeated[0]() if self._repeated and self._in_repeat else None
        self._repeated, self._in_repeat = None, False
        if model is not None:
            self.note_forward(model)

    def _steps(self, optimizer: Optimizer, model: Model) -> bool:
        known = self._serves.get(optimizer)
        if known is None:
            known = self._serves[optimizer] = WeakKeyDictionary()
        if model not in known:
            known[model] = not model.parameter_ids.isdisjoint(map(id, optimized(optimizer)))
        return known[model]
