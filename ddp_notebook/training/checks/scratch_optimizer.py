"""A stand-in for an optimizer, which takes as much memory and changes none of the user's state."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import torch_nn

# Under these names ZeRO, Accelerate and Lightning keep the optimizer that has the state.
_INNER = ("optim", "optimizer", "_optimizer")


class ScratchOptimizer:
    """An optimizer of the same class, which steps the gradients in place of the weights.

    State that the user's optimizer has already is in memory, so the gradients stand in for that
    too. Any other state is made by the first step, and lives as long as this object.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        while inner := [
            v for name in _INNER if isinstance(v := vars(optimizer).get(name), Optimizer)
        ]:
            optimizer = inner[0]
        self._real, self._copy = optimizer, object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name != "step":  # a scheduler's wrapper, which would step the user's optimizer
                vars(self._copy)[name] = copy.copy(value) if type(value) in (list, dict) else value
        self._copy.state = defaultdict(dict)
        self._copy.param_groups = [
            {name: copy.deepcopy(value) for name, value in group.items() if name != "params"}
            for group in optimizer.param_groups
        ]
        self._stand_ins: dict[int, torch.Tensor] = {}

    def step(self) -> None:
        """Take one step, which leaves the gradients with arbitrary values."""
        for real, own in zip(self._real.param_groups, self._copy.param_groups, strict=True):
            own["params"] = [self._stand_in(p) for p in real["params"] if p.grad is not None]
        try:
            torch_nn.step_without_hooks(self._copy)
        finally:
            for each in self._stand_ins.values():  # so that clearing a gradient frees it
                each.grad, each.data = None, each.new_empty(0)

    def _stand_in(self, parameter: torch.Tensor) -> torch.Tensor:
        gradient: Any = parameter.grad
        scratch = torch.zeros_like(parameter) if gradient.is_sparse else gradient.detach()
        if (found := self._stand_ins.get(id(parameter))) is None:
            found = self._stand_ins[id(parameter)] = torch.nn.Parameter(scratch)

            def state(value: torch.Tensor) -> torch.Tensor:
                forms = {(t.shape, t.dtype, t.device, t.layout) for t in (value, scratch)}
                return found if len(forms) == 1 and value.numel() > 1 else value.clone()

            earlier = self._real.state.get(parameter, {})
            self._copy.state[found] = torch_nn.tree_map_only(torch.Tensor, state, earlier)
        found.data = scratch
        found.grad = gradient
        return found
