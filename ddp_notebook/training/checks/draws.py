"""Gives each row the same random numbers on its rank as in the joined batch, and stops dropout."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_notebook._compat import torch_frames
from ddp_notebook._compat.dispatch import Operation

_RATES = ("dropout_p", "dropout")  # the argument of fused attention, and of cuDNN's layers


@dataclass
class Draws:
    """The random tensors of one run. `record` and `replay` each run an operator.

    A draw's key comes from the CPU's generator, which then moves on alike for a draw of any size.
    So a checkpoint's second forward, which resets that generator, gets the same draws.
    """

    recorded: dict[tuple[Any, ...], torch.Tensor] = field(default_factory=dict)
    unmatched: set[str] = field(default_factory=set)  # operators whose rows may not correspond

    def record(self, operation: Operation) -> Any:
        if (result := _without_dropout(operation)) is not NotImplemented:
            return result
        key, result = _key(operation), operation.run()
        torch.default_generator.manual_seed(key[0])
        if isinstance(result, torch.Tensor):
            self.recorded[key] = result.detach().to("cpu", copy=True)
        return result

    def replay(self, operation: Operation, rows: range, total: int) -> Any:
        """Run it for these rows of the `total` that the recorded run had."""
        if (result := _without_dropout(operation)) is not NotImplemented:
            return result
        key, result = _key(operation), operation.run()
        torch.default_generator.manual_seed(key[0])
        part = self.recorded.get(key)
        if part is None or part.ndim != result.ndim:
            self.unmatched.add(operation.name)
            return result
        sizes = list(zip(part.shape, result.shape, strict=True))
        if len(rows) < total and (total, len(rows)) in sizes:
            part = part.narrow(sizes.index((total, len(rows))), rows.start, len(rows))
        elif len(rows) < total and part.shape != result.shape:
            self.unmatched.add(operation.name)
        part = part[tuple(map(slice, result.shape))]  # without the joined batch's padding
        if part.shape != result.shape:
            self.unmatched.add(operation.name)
            return result
        return result.copy_(part)


def _key(operation: Operation) -> tuple[Any, ...]:
    """It has whatever bounds the values, so that a replayed index is never out of range."""
    given = operation.arguments
    bounds = [value for value in given.values() if isinstance(value, int | float)]
    if operation.name == "multinomial":
        bounds.append(given["self"].shape[-1])
    return int(torch.randint(2**62, (), device="cpu")), operation.name, *bounds


def _without_dropout(operation: Operation) -> Any:
    """The result with dropout off, or NotImplemented for a draw of another kind."""
    name = operation.name
    if not (operation.is_random or "backward" in name):
        return operation.run()
    given = operation.arguments
    if name == "native_dropout":
        return given["input"].clone(), torch.ones_like(given["input"], dtype=torch.bool)
    if name == "native_dropout_backward":
        return given["grad_output"].clone()
    # Dropout's mask gets its mean, by which dropout then divides it. The user's own is replayed.
    if name == "bernoulli_" and not torch_frames.is_called_by_name(name, sys._getframe()):
        return given["self"].fill_(given.get("p", 0.5))
    rates = {each: 0.0 for each in _RATES if each in given}
    if rates or not operation.is_random or "attention" in name:
        return operation.run(**rates)
    return NotImplemented
