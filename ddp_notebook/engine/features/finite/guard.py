"""`--finite`: stops a cell after a backward whose gradients are not finite, before any step.

A hook on each parameter sums its gradient as it arrives, before DDP or FSDP averages it. That
tells a rank whose own batch was bad from those that only received its NaN.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import fsdp, patches, torch_frames, torch_nn
from ddp_notebook._compat.patching import attributes_kept, never_compile
from ddp_notebook.engine.features.finite.locator import Locator
from ddp_notebook.engine.features.finite.numbering import StepNumbering
from ddp_notebook.engine.features.finite.spoiled import SpoiledState
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.records.jobs import NonFinite
from ddp_notebook.training import cuda_graphs, model_records
from ddp_notebook.training.model_records import DDPRecord, Model, optimized
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener


class NonFiniteGradient(FloatingPointError):
    """The error with which `--finite` stops a rank."""

    def __init__(self, found: NonFinite) -> None:
        peers = "another rank's gradients are not finite"
        where = f"was already in {found.spoiled}" if found.spoiled else found.where
        super().__init__(f"a NaN or an infinity {where}" if where else peers)
        self.found = found


class FiniteGuard(StepListener):
    """The listener that checks gradients within `during`."""

    def __init__(self, registry: ObjectRegistry, locator: Locator, variables: Variables) -> None:
        self._registry, self._locator, self._variables = registry, locator, variables
        self._numbering, self._spoiled = StepNumbering(StepClock()), SpoiledState(variables)
        self._hooks: contextlib.ExitStack | None = None  # while a cell is guarded
        self._hooked: Any = WeakIdKeyDictionary()
        self._own: list[tuple[str | torch.Tensor, torch.Tensor]] = []  # each gradient's sum
        self._scaled: tuple[Any, Any] | None = None  # a scaler, and the loss that it was given
        self._in_backward = False
        self._leftovers: list[tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = []
        patches.loss_scaling.wrap(self._scale)

    @contextlib.contextmanager
    def during(self, guarded: bool, clock: StepClock) -> Iterator[None]:
        """Guard the block or do not, whatever holds for a cell that is paused beneath it."""
        kept = attributes_kept(self, "_hooks", "_hooked", "_numbering", "_spoiled")
        with kept, contextlib.ExitStack() as hooks:
            if guarded:
                self._numbering, self._spoiled = StepNumbering(clock), SpoiledState(self._variables)
                hooks.enter_context(patches.scaler_step.replaced(self._numbering.scaler_step))
                hooks.callback(self._locator.clear)
            self._hooks, self._hooked = hooks if guarded else None, WeakIdKeyDictionary()
            yield

    @property
    def _is_on(self) -> bool:
        return self._hooks is not None and not cuda_graphs.capturing()

    def on_forward(self, model: Model) -> None:
        if self._hooks is None or not self._is_on:
            return
        root = model.ddp if isinstance(model, DDPRecord) else model.module()
        self._require_unspoiled(self._spoiled.in_model(root), [])
        if not torch.is_grad_enabled():
            return
        self._numbering.note_forward()
        if isinstance(model, DDPRecord):
            self._locator.note_forward(model.ddp, torch_frames.ddp_inputs(sys._getframe()))
            return
        self._locator.note_forward(root, None)
        if root not in self._hooked:
            self._hooked[root] = None
            self._locator.watch_units(root, self._hooks)
            for name, unit in root.named_modules():
                if fsdp.is_module(unit):  # its gradients go to the copies that it has gathered
                    hook = torch.compiler.disable(functools.partial(self._hook_gathered, name))
                    self._hooks.enter_context(unit.register_forward_pre_hook(hook))

    def _hook_gathered(self, prefix: str, unit: torch.nn.Module, _: object) -> None:
        for name, parameter in unit.named_parameters(prefix):
            if not torch_nn.is_dtensor(parameter):
                self._hook(parameter, torch_nn.plain_name(name))

    def _hook(self, parameter: torch.Tensor, name: str = "") -> None:
        if self._hooks is None or parameter in self._hooked or not parameter.requires_grad:
            return
        reference = weakref.ref(parameter)

        @never_compile
        def note(gradient: torch.Tensor | None) -> None:
            if self._in_backward and gradient is not None and (own := reference()) is not None:
                self._own.append((name or own, _total(gradient)))

        self._hooked[parameter] = None
        self._hooks.enter_context(parameter.register_hook(note))

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        if self._is_on and scaler.is_enabled():
            self._scaled = scaler, torch_nn.tree_map_only(torch.Tensor, _total, outputs)
        return original(scaler, outputs)

    def around_backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or not kwargs.get("accumulate_grad"):  # nested, or `autograd.grad`
            return backward(*args, **kwargs)
        self._drop_leftovers()
        if not self._is_on:
            return backward(*args, **kwargs)
        parameters = self._parameters()
        for parameter in parameters:
            self._hook(parameter)
        before = {id(p): _stamp(p) for p in parameters}
        scaled, self._scaled, self._in_backward = self._scaled, None, True
        try:
            result = backward(*args, **kwargs)
            self._in_backward = False
            # Not other models' gradients, which may be left from an earlier cell.
            hit = {id(each) for each, _ in self._own}
            reached = [p for p in parameters if id(p) in hit or _stamp(p) != before[id(p)]]
            self._numbering.note_backward(reached, self._optimizers())
            self._require_unspoiled(self._spoiled.in_parameters(reached), reached)
            self._check_backward(reached, scaled[1] if scaled else args[0], scaled and scaled[0])
        finally:
            self._in_backward, self._own = False, []
            self._locator.clear()
        return result

    def _check_backward(self, parameters: list[torch.Tensor], loss: Any, scaler: Any) -> None:
        own = [total for _, total in self._own]
        # A scaler skips the step by itself, so there the averaged gradients are not looked at.
        if _all_finite([*own, *([] if scaler else _totals(parameters))], parameters):
            return
        bad = [which for which, total in self._own if not total.isfinite()]
        losses = (each for each in torch_nn.tree_leaves(loss) if torch.is_tensor(each))
        bad_loss = not _all_finite(list(map(_total, losses)))
        if scaler and not (bad and (bad_loss or scaler.get_scale() <= 1)):
            return  # an overflow, after which it lowers its scale
        where = "in forward or backward" if bad else ""
        with observing("where a NaN began"):
            where = self._locator.where(bad, bad_loss=bad_loss) if bad else ""
            self._locator.restore_statistics()
        if self._numbering.is_first_step:
            self._require_unspoiled(self._spoiled.infinite_at_first(parameters), parameters)
        spoiled = self._spoiled.by_an_update(parameters)
        self._stop(parameters, self._numbering.found(where, spoiled=spoiled, by_an_update=True))

    def _require_unspoiled(self, spoiled: str, parameters: list[torch.Tensor]) -> None:
        if spoiled:
            self._locator.restore_statistics()
            self._stop(parameters, self._numbering.found("", spoiled=spoiled))

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._drop_leftovers()
        if not self._is_on:
            return
        parameters = optimized(optimizer)
        self._require_unspoiled(self._spoiled.in_optimizer(optimizer), parameters)
        # A scaler leaves it to a fused optimizer to skip the step.
        if has_closure or getattr(optimizer, "found_inf", None) is not None:
            return
        if not _all_finite(_totals(parameters), parameters):  # as clipping may have done
            where = "that came after backward, where the gradients were clipped or averaged"
            self._stop(parameters, self._numbering.found(where, after_backward=True))

    def _optimizers(self) -> list[Optimizer]:
        return [each for each in self._registry.with_keys() if isinstance(each, Optimizer)]

    def _parameters(self) -> list[torch.Tensor]:
        found = [p for optimizer in self._optimizers() for p in optimized(optimizer)]
        found += [p for record in model_records.live() for p in record.parameters]
        return list({id(p): p for p in found}.values())

    def _stop(self, parameters: list[torch.Tensor], found: NonFinite) -> None:
        with_gradient = ((p, p.grad) for p in parameters if p.grad is not None)
        self._leftovers = [(weakref.ref(p), weakref.ref(grad)) for p, grad in with_gradient]
        raise NonFiniteGradient(found)

    def _drop_leftovers(self) -> None:
        """Clear the bad step's gradients, which stay to be looked at until training goes on."""
        while self._leftovers:
            parameter, gradient = (reference() for reference in self._leftovers.pop())
            if parameter is not None and parameter.grad is gradient:
                parameter.grad = None


def _stamp(parameter: torch.Tensor) -> tuple[int, int]:
    gradient = parameter.grad
    return id(gradient), 0 if gradient is None else torch_nn.write_count(gradient)


def _totals(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [_total(p.grad) for p in parameters if p.grad is not None]


def _total(tensor: torch.Tensor) -> torch.Tensor:
    """A number that is finite if all the tensor's are. It is the quickest reduction there is."""
    local = torch_nn.local_part(tensor.detach())
    local = local.to_sparse_coo().coalesce().values() if local.layout != torch.strided else local
    total: torch.Tensor = local.sum(dtype=torch.float32 if local.dtype == torch.float16 else None)
    return total


def _all_finite(totals: list[torch.Tensor], parameters: Iterable[torch.Tensor] = ()) -> bool:
    """This waits for the device. If any of the `parameters` is sharded, it asks its ranks too."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for total in totals:
        by_device.setdefault(total.device, []).append(total)
    finite = all(bool(torch.stack(own).isfinite().all()) for own in by_device.values())
    shard: Any = next(
        (p for p in parameters if torch_nn.is_dtensor(p) and p.grad is not None), None
    )
    if shard is not None:
        flag = torch.tensor([int(finite)], device=shard.device)
        for group in shard.device_mesh.get_all_groups():
            dist.all_reduce(flag, dist.ReduceOp.MIN, group)
        finite = bool(flag)
    return finite
