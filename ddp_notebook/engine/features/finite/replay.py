"""Finds the module in which a forward first made a NaN or an infinity, by running it again.

Hooks on every module would break a compiled graph, and slow each step. A second run, eager and on
the same inputs, costs nothing until there is something to find.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import generators
from ddp_notebook.training.wrapping import unwrap


class Output(NamedTuple):
    """What one call of a module gave. `module` is None for the model's inputs."""

    module: torch.nn.Module | None
    nan: Any  # a bool, or a tensor of one that has not been read yet
    infinite: Any

    @classmethod
    def of(cls, module: torch.nn.Module | None, values: Any) -> "Output":
        leaves = (each for each in torch_nn.tree_leaves(values) if torch.is_tensor(each))
        dense = [t.detach() for t in leaves if t.is_floating_point() and t.layout == torch.strided]
        ends = [end for t in map(torch_nn.local_part, dense) if t.numel() for end in t.aminmax()]
        if not ends:
            return cls(module, False, False)
        stacked = torch.stack([end.to(ends[0].device) for end in ends])
        return cls(module, stacked.isnan().any(), stacked.isinf().any())


class Forward:
    """One forward of a DDP model, with all that it takes to run it again."""

    def __init__(self, ddp: torch.nn.Module, inputs: Any, device: torch.device) -> None:
        self.module, self._device = unwrap(ddp), device
        self._inputs = torch_nn.tree_map_only(torch.Tensor, torch.Tensor.detach, inputs)
        self._generators = generators.states(device, torch_only=True)
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def outputs(self) -> list[Output] | None:
        """Every module's output, in the order they were made. None if it cannot be run again."""
        found = [Output.of(None, self._inputs)]
        args, kwargs = self._inputs
        with contextlib.ExitStack() as stack:
            for module in self.module.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(recorder(found.append)))
            for buffer in self.module.buffers():
                stack.callback(buffer.data.copy_, buffer.clone())
            stack.enter_context(generators.preserved(self._device))
            generators.set_states(self._generators, self._device)
            stack.callback(torch.clear_autocast_cache)
            try:
                with (
                    torch.compiler.set_stance("force_eager"),
                    torch.no_grad(),
                    warnings.catch_warnings(action="ignore"),
                    torch.autocast(*self._autocast),
                    torch_nn.RefusingCollectives(),  # type: ignore[no-untyped-call]
                ):
                    self.module(*args, **kwargs)
            except Exception:
                return found if origin(found, finished=False) else None
        return found


def recorder(take: Callable[[Output], None]) -> Callable[..., None]:
    """A forward hook."""
    return torch.compiler.disable(lambda module, _, output: take(Output.of(module, output)))  # type: ignore[no-any-return]


def origin(outputs: Iterable[Output], *, finished: bool = True) -> Output | None:
    """The first of the bad outputs in a row that lead to a NaN, or to the model's own output.

    An infinity that goes away again, as a mask's does, is no fault.
    """
    first = None
    for each in outputs:
        first = (first or each) if each.nan or each.infinite else None
        if each.nan:
            return first
    return first if finished else None
