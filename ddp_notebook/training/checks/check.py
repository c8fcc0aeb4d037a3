"""`check`: whether the compiled model computes what the eager one does."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ddp_notebook._compat import dynamo, features, torch_nn
from ddp_notebook.records.trials import Difference
from ddp_notebook.reports.check import Check
from ddp_notebook.training import model_records
from ddp_notebook.training.checks.trial_runs import Step, Trials, stance
from ddp_notebook.training.wrapper import split_records, wrap_snippet
from ddp_notebook.views.explorer import flows

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_TF32 = 1e-2
# A gradient that is zero in theory is all rounding. It is held to this share of a typical one.
_FLOOR = 0.01


@dataclass
class _Run:
    loss: torch.Tensor
    gradients: dict[str, torch.Tensor]
    homes: dict[str, int]  # each parameter's split
    coarsest: float  # the tolerance of the least exact type that was computed in
    compiled: bool


def check(model: torch.nn.Module, step: Step) -> Check:
    """Compare the loss and every gradient of compiled DDP with those of eager DDP.

    Every rank must make the call, and all get the same report, which is true if they agree.

    Args:
        model: A module, wrapped or not. Copies of it are run, from the same random state.
        step: A function from a model to its loss. It must use the same batch each time.

    Raises:
        TypeError: `model` is no module or is sharded, or `step` returns no loss with a graph.
        ValueError: `step` does not call the model that it is given.

    Example:
        >>> assert check(model, lambda m: loss_fn(m(x), y))
    """
    with Trials("check", wrap_snippet.as_called(model, sys._getframe(1).f_globals), step) as trials:
        eager = _run(trials, False)

        def differences(compile: Any) -> tuple[list[Difference], _Run]:
            run = _run(trials, compile)
            by_name = zip(*trials.gathered(list(_compare(eager, run))), strict=True)
            return [max(by_rank, key=lambda each: each.error) for by_rank in by_name], run

        found, run = differences(trials.settings.compile_options)
        repeatable = unsplit_ok = None
        if any(each.too_large for each in found):
            repeatable = not any(d.too_large for d in differences(False)[0])
        if repeatable:
            with dynamo.without_ddp_optimizer():
                unsplit_ok = not any(
                    d.too_large for d in differences(trials.settings.compile_options)[0]
                )
        homes = trials.gathered(run.homes)[0]
        found = [replace(each, split=homes.get(each.name)) for each in found]
        compiled = all(trials.gathered(run.compiled))
        return Check(found, compiled, repeatable, unsplit_ok, sorted(trials.not_kept))


def _run(trials: Trials, compile: Any) -> _Run:
    ddp = trials.wrapped_copy(
        {"compile": compile, **trials.settings.switches, **trials.settings.caps}
    )
    kinds = {p.dtype for p in ddp.parameters()}
    if compile is False:
        for module in ddp.modules():  # a model may turn autocast on by itself
            module.register_forward_pre_hook(lambda *_: kinds.update(_autocast_type(trials.device)))
    trials.reseed()
    with stance(compile is not False), dynamo.with_eager_random():  # for dropout
        loss = trials.run(ddp)
    gradients = {
        torch_nn.plain_name(name): torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in ddp.module.named_parameters()
        if p.requires_grad
    }
    coarsest = max(_TOLERANCES.get(kind.to_real(), 0.0) for kind in kinds)
    if torch.float32 in kinds and _may_use_tf32(ddp.module, trials.device):
        coarsest = max(coarsest, _TF32)
    homes, watched = {}, model_records.of(ddp)
    seen = watched is not None and not features.unavailable("splits")
    if watched and seen and compile is not False:
        homes = flows.homes(split_records.record(watched, None, compiled_outside=False))
    return _Run(loss, gradients, homes, coarsest, compiled=bool(homes) or not seen)


def _may_use_tf32(module: torch.nn.Module, device: torch.device) -> bool:
    """Whether TF32 is in use. From Ampere on, it is by default in cuDNN's layers."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    in_cudnn = any(isinstance(each, torch_nn.CUDNN_LAYERS) for each in module.modules())
    return in_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"


def _autocast_type(device: torch.device) -> list[torch.dtype]:
    return [torch.get_autocast_dtype(device.type)] if torch.is_autocast_enabled(device.type) else []


def _compare(eager: _Run, other: _Run) -> Iterable[Difference]:
    sizes = [(_norm(each), each.numel()) for each in eager.gradients.values()]
    finite = [(norm, n) for norm, n in sizes if math.isfinite(norm)]
    typical = math.sqrt(sum(norm**2 for norm, _ in finite) / max(1, sum(n for _, n in finite)))
    # A loss can be a sum that cancels, so it too gets a floor.
    yield Difference("the loss", _error(eager.loss, other.loss, _FLOOR), eager.coarsest)
    for name, expected in eager.gradients.items():
        floor = _FLOOR * typical * math.sqrt(expected.numel())
        yield Difference(name, _error(expected, other.gradients[name], floor), eager.coarsest)


def _error(expected: torch.Tensor, actual: torch.Tensor, floor: float) -> float:
    error = _norm(_wide(actual) - _wide(expected)) / ((_norm(expected) + floor) or 1.0)
    return error if math.isfinite(error) else math.inf


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor)))
