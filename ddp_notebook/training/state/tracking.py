"""The table of handlers, and `track`, with which the user declares training state."""

import sys
import traceback
from typing import Any, TypeVar

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook._compat.patching import graph_break
from ddp_notebook.training.model_records import managed, trained_by
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.containers import ContainerHandler, TensorHandler
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.training.state.loaders import LoaderHandler
from ddp_notebook.training.state.modules import ModuleHandler, live_models
from ddp_notebook.training.state.optimizers import OptimizerHandler
from ddp_notebook.training.state.stateful import (
    GeneratorHandler,
    HostGeneratorHandler,
    ScalerHandler,
    SchedulerHandler,
    StatefulHandler,
)

T = TypeVar("T")
HANDLERS: tuple[type[StateHandler], ...] = (  # the first that accepts an object handles it
    ModuleHandler,
    OptimizerHandler,
    SchedulerHandler,
    ScalerHandler,
    GeneratorHandler,
    LoaderHandler,
    HostGeneratorHandler,
    TensorHandler,
    ContainerHandler,
    StateHandler,
)


def handler_by_type(value: Any, name: str = "") -> StateHandler:
    """The handler of an object that we have come across. This runs none of the object's code."""
    return next(each for each in HANDLERS if each.accepts(value))(value, name)


def handler_for(value: Any, name: str = "") -> StateHandler:
    """The handler of an object that the user has handed to `track`, `save` or `load`.

    Its own `state_dict` is used, unless its type's handler can store it.
    """
    handler = handler_by_type(value, name)
    stored = handler.stored_as != "value" and getattr(handler, "has_position", True)
    return handler if stored or not _has_state_dict(value) else StatefulHandler(value, name)


def _has_state_dict(value: Any) -> bool:
    if isinstance(value, type):
        return False
    try:
        return callable(value.state_dict) and callable(value.load_state_dict)
    except (AttributeError, KeyError):  # the latter from a dict whose keys are its attributes
        return False


def kind_of(value: Any) -> str:
    return handler_by_type(value).kind


@graph_break
def track(obj: T, /, *, per_rank: bool = False) -> T:
    """Declare an object as training state, and return it.

    After a fault it is repaired with the model, from the same rank, and `%ddp sync` copies it. On
    NCCL, steps that an abort has spoiled are undone in it too. Every rank should make the call.
    Change the object in place from then on. Outside a notebook's ranks, this only checks it.

    Args:
        obj: A tensor, a module, a dict, list or namespace of tensors and numbers, or anything with
            `state_dict` and `load_state_dict`.
        per_rank: Whether it differs between ranks on purpose. It is then never copied to another.

    Raises:
        TypeError: It cannot be changed in place, as a number cannot, or holds another type.
        ValueError: `per_rank` is set for a DDP model's weights, optimizer or scheduler.

    Example:
        >>> ema = track(copy.deepcopy(net))
        >>> counts = track({"step": 0})
        >>> totals = track({"loss": 0.0}, per_rank=True)
    """
    if isinstance(obj, type):
        raise TypeError(f"track was given the class {obj.__name__}. Give it an instance.")
    if not isinstance(per_rank, bool):
        raise TypeError(f"track was given per_rank={per_rank!r}. Give it True or False.")
    handler = handler_for(torch_nn.uncompiled(obj))
    try:
        handler.require_trackable()
    except RecursionError:
        raise TypeError(
            f"track was given a {type(obj).__name__} that holds itself. Take that member out."
        ) from None
    if per_rank and _has_averaged_weights(handler):
        raise ValueError(
            f"track(per_rank=True) was given a {type(obj).__name__} with weights that DDP "
            "keeps equal on all ranks. Track a copy of it, or leave per_rank out."
        )
    origin = f"{type(handler.value).__name__} tracked in lines {_calling_lines()}"
    declarations.declare(handler.value, per_rank=per_rank, origin=origin)
    return obj


def _has_averaged_weights(handler: StateHandler) -> bool:
    """Whether it is part of a DDP model, or an optimizer or a scheduler of one."""
    if isinstance(handler.optimizer, torch.optim.Optimizer):
        return bool(trained_by(handler.optimizer))
    if not isinstance(handler, ModuleHandler | TensorHandler):
        return False
    averaged = {id(p) for record in live_models() for p in managed(record).values()}
    return not averaged.isdisjoint(map(id, handler.tensors()))


def _calling_lines() -> list[int]:
    """The line of each call that has led to `track`, back to the cell or the module."""
    lines = []
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        lines.append(line)
        if frame.f_code.co_name == "<module>":
            break
    return lines
