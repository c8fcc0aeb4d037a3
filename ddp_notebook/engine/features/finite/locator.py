"""Says where a rank's step first went non-finite, from what was kept of its forwards."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ddp_notebook._compat import fsdp, torch_nn
from ddp_notebook.engine.features.finite import replay
from ddp_notebook.engine.features.finite.replay import Forward, Output
from ddp_notebook.engine.features.finite.weights import parameter_names
from ddp_notebook.engine.ipython.variables import Variables

_FORWARDS = 8  # that are kept, of those since the last backward
_OUTPUTS = 4096


class Locator:
    """A record of the forwards since the last backward, and of the statistics before them."""

    def __init__(self, variables: Variables, device: torch.device) -> None:
        self._variables, self._device = variables, device
        self._forwards: deque[Forward] = deque(maxlen=_FORWARDS)
        self._outputs: deque[Output] = deque(maxlen=_OUTPUTS)  # of FSDP's modules
        self._statistics: dict[torch.nn.Module, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def clear(self) -> None:
        for kept in (self._forwards, self._outputs, self._statistics):
            kept.clear()

    def note_forward(self, model: torch.nn.Module, inputs: Any) -> None:
        """Call this as a model's forward begins. With no `inputs` it cannot be run again."""
        if inputs is not None:
            self._forwards.append(Forward(model, inputs, self._device))
        if model not in self._statistics:
            norms = (m for m in torch_nn.submodules([model]) if isinstance(m, torch_nn.NORM_LAYERS))
            buffers = (buffer for norm in norms for buffer in norm.buffers(recurse=False))
            self._statistics[model] = [(buffer, buffer.clone()) for buffer in buffers]

    def watch_units(self, root: torch.nn.Module, hooks: ExitStack) -> None:
        """Hook the modules that FSDP gathers for. One rank cannot run those again by itself."""
        for unit in filter(fsdp.is_module, root.modules()):
            hook = replay.recorder(self._outputs.append)
            hooks.enter_context(unit.register_forward_hook(hook))

    def restore_statistics(self) -> None:
        """Take the bad batch out of BatchNorm's running statistics."""
        for buffer, before in (pair for own in self._statistics.values() for pair in own):
            buffer.data.copy_(before)

    def where(self, gradients: Sequence[str | torch.Tensor], *, bad_loss: bool) -> str:
        """The place in words. `gradients` has the bad ones as they came, by name or parameter."""
        self.restore_statistics()
        runs = [(each.module, each.outputs()) for each in self._forwards]
        runs += [(root, list(self._outputs)) for root in self._statistics if fsdp.is_module(root)]
        for model, outputs in runs:
            if found := replay.origin(outputs or (), finished=bad_loss):
                return f"in forward, first in {_place(model, found.module)}"
        if bad_loss:
            replayed = runs and all(outputs for _, outputs in runs)
            return "in forward, in the loss after the model" if replayed else "in forward"
        modules = [each.module for _, outputs in runs for each in outputs or () if each.module]
        order = {id(p): n for n, m in enumerate(modules) for p in m.parameters(recurse=False)}
        # A compiled split hands over all its gradients at once, so their order says little.
        first = max(gradients, key=lambda each: order.get(id(each), -1))
        if not isinstance(first, str):
            unnamed = "", f"a parameter of shape {list(first.shape)}"
            first = parameter_names(self._variables).get(id(first), unnamed)[1]
        return f"in backward, first in the gradient of {first}"


def _place(model: torch.nn.Module, module: torch.nn.Module | None) -> str:
    if module is None:
        return "the model's input"
    name = next((name for name, each in model.named_modules() if each is module), "")
    kind = type(module).__name__
    return (
        f"the output of {torch_nn.plain_name(name)} ({kind})" if name else f"{kind}'s own forward"
    )
