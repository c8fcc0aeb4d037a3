"""Frees the models and optimizers that a cell has replaced. In cycles, they would pile up."""

import gc

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.training import search
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.registry import ObjectRegistry


class Collector:
    """Runs Python's collector, which takes a good part of a second, only where it may free one."""

    def __init__(self, variables: Variables, registry: ObjectRegistry) -> None:
        self._variables, self._registry = variables, registry
        self._is_due = False

    def note_job(self) -> None:
        self._is_due |= self._registry.made_any

    def collect_if_due(self) -> None:
        due, self._is_due = self._is_due, False
        with observing("the models that were replaced"):
            declarations.live()  # which releases tracked containers that were deleted
            if due and self._has_unheld():
                gc.collect()

    def _has_unheld(self) -> bool:
        found = [torch_nn.uncompiled(value) for _, value in search.walk(self._variables.own())]
        held = set(map(id, found))
        return not held.issuperset(map(id, self._registry.with_keys()))
