"""Adapters for the private parts of FSDP2. None of them imports it, which takes a second."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ddp_notebook._compat import patches

_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_OWN_HOOKS = ("torch.distributed.fsdp", "torch.distributed.tensor")
_OWN_ATTRIBUTES = ("__composable_api", "_is_fsdp_managed", "_fsdp_")


def before_root_forward(callback: Callable[[torch.nn.Module], None]) -> bool:
    """Have each outermost FSDP module call this as its forward begins, before any collective.

    Returns false, and does nothing, if FSDP has not been imported.
    """
    if not hasattr(sys.modules.get(_STATE), "FSDPState"):
        return False

    @patches.fsdp_forward.wrap
    def begin(original: Any, own: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if own._state_ctx.iter_forward_root is None and own._is_root is not False:
            # Nothing else has begun, so the callback may raise, or run the model itself.
            begun, to_run = own._training_state, set(own._modules_to_run_forward)
            own._training_state = type(begun).IDLE
            own._modules_to_run_forward.clear()
            callback(module)
            own._training_state = begun
            own._modules_to_run_forward.update(to_run)
        return original(own, module, *args, **kwargs)

    return True


def is_module(value: Any) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return any(kind.__name__ == "FSDPModule" for kind in type(value).__mro__)


def gathered_copies(modules: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    """These modules' own parameters that FSDP has gathered for a step. They hold no state."""
    managed = (vars(each) for each in modules if vars(each).get("_is_fsdp_managed_module"))
    found = (p for own in managed for p in own["_parameters"].values())
    return [p for p in found if type(p) is torch.nn.Parameter]


def abandon_step(root: Any) -> None:
    """Put a model whose forward or backward was cut short back between two steps."""
    state = root._get_fsdp_state()
    context, states = state._state_ctx, state._state_ctx.all_states or [state]
    idle = type(state._training_state).IDLE
    if context.iter_forward_root is None and all(each._training_state is idle for each in states):
        return
    for each in states:
        each._training_state = idle
        each._modules_to_run_forward.clear()
    for group in _groups(root):
        # Nothing is waited for, since its collective may have been aborted.
        group._training_state, group._all_gather_result = idle, None
        group._to_sharded()
    drop_unaveraged_gradients(root)
    state._comm_ctx.all_gather_state = None
    if hasattr(state._comm_ctx, "post_forward_order"):
        state._comm_ctx.post_forward_order.clear()
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    if hasattr(root, "reset_iter_state") and state._is_root:
        root.reset_iter_state()


def drop_unaveraged_gradients(root: Any) -> None:
    """Drop the gradients that await a reduce-scatter. `zero_grad` does not reach them."""
    for parameter in (each for group in _groups(root) for each in group.fsdp_params):
        if "unsharded_accumulated_grad" in vars(parameter):  # in torch 2.16 it is the grad below
            parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None


def _groups(root: Any) -> Iterator[Any]:
    state = root._get_fsdp_state()
    for each in state._state_ctx.all_states or [state]:
        several = getattr(each, "_fsdp_param_groups", None)  # torch 2.11 has one at most
        yield from filter(None, [each._fsdp_param_group] if several is None else several)


def without_sharding(module: torch.nn.Module) -> torch.nn.Module:
    """A shallow copy with the class, attributes and hooks it had before it was sharded.

    If FSDP and tensor parallelism have left nothing on it, it is the module itself.
    """
    own = vars(module)
    attributes = {name: v for name, v in own.items() if not name.startswith(_OWN_ATTRIBUTES)}
    tables = {name: v for name, v in own.items() if "_hooks" in name and isinstance(v, dict)}
    added = {key for hooks in tables.values() for key, hook in hooks.items() if _is_added(hook)}
    if not (added or is_module(module) or len(attributes) < len(own)):
        return module
    for name, hooks in tables.items():
        attributes[name] = copy.copy(hooks)
        for key in added & hooks.keys():
            del attributes[name][key]
    kind = type(module).__bases__[-1] if is_module(module) else type(module)
    plain: torch.nn.Module = object.__new__(kind)
    vars(plain).update(attributes)
    return plain


def _is_added(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # a load_state_dict hook is wrapped
    return str(getattr(function, "__module__", "")).startswith(_OWN_HOOKS)
