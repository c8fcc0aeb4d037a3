"""Takes the gradients of one run of a step, and compares those of two."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_nn
from ddp_notebook.records.trials import Difference

TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_TF32 = 1e-2
# A gradient that is zero in theory is all rounding. It is held to this share of a typical one.
_FLOOR = 0.01


@dataclass
class Run:
    """The result of one forward and backward."""

    loss: torch.Tensor
    gradients: dict[str, torch.Tensor]
    tolerance: float  # that of the least exact type that was computed in

    @classmethod
    def of(cls, ddp: DistributedDataParallel, loss: torch.Tensor, kinds: set[torch.dtype]) -> "Run":
        """Take the gradients out of a wrapper, whose step has computed in these types too."""
        gradients = {
            torch_nn.plain_name(name): torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            for name, p in ddp.module.named_parameters()
            if p.requires_grad
        }
        ddp.zero_grad()
        kinds = kinds | {p.dtype for p in ddp.parameters()}
        tolerance = max(TOLERANCES.get(kind.to_real(), 0.0) for kind in kinds)
        if torch.float32 in kinds and _may_use_tf32(ddp.module, ddp.device):
            tolerance = max(tolerance, _TF32)
        return cls(loss, gradients, tolerance)

    def compare(self, other: "Run") -> list[Difference]:
        """How far the other's loss, and then each of its gradients, is from this one's."""
        tolerance = max(self.tolerance, other.tolerance)
        # A loss can be a sum that cancels, so it too gets a floor.
        found = [Difference("the loss", _error(self.loss, other.loss, _FLOOR), tolerance)]
        for name, floor in self.floors().items():
            error = _error(self.gradients[name], other.gradients[name], floor)
            found.append(Difference(name, error, tolerance))
        return found

    def floors(self) -> dict[str, float]:
        """For each gradient, what is added to its norm before an error is divided by that."""
        sizes = [(norm(each), each.numel()) for each in self.gradients.values()]
        finite = [(size, n) for size, n in sizes if math.isfinite(size)]
        typical = math.sqrt(sum(size**2 for size, _ in finite) / max(1, sum(n for _, n in finite)))
        return {name: _FLOOR * typical * g.numel() ** 0.5 for name, g in self.gradients.items()}


@contextlib.contextmanager
def autocast_types(ddp: DistributedDataParallel) -> Iterator[set[torch.dtype]]:
    """A set that collects the types of autocast, which a model may turn on by itself."""
    kinds, device = set[torch.dtype](), ddp.device.type

    def note(*_: object) -> None:
        if torch.is_autocast_enabled(device):
            kinds.add(torch.get_autocast_dtype(device))

    with contextlib.ExitStack() as stack:
        for module in ddp.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(module.register_forward_pre_hook(note))
        yield kinds


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor)))


def _may_use_tf32(module: torch.nn.Module, device: torch.device) -> bool:
    """Whether TF32 is in use. From Ampere on, it is by default in cuDNN's layers."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    in_cudnn = any(isinstance(each, torch_nn.CUDNN_LAYERS) for each in module.modules())
    return in_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"


def _error(expected: torch.Tensor, actual: torch.Tensor, floor: float) -> float:
    error = norm(_wide(actual) - _wide(expected)) / ((norm(expected) + floor) or 1.0)
    return error if math.isfinite(error) else math.inf


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
