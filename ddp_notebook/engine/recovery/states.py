"""Reads and writes, in place, the part of an object's state that ranks should share.

A state is a dict of fields. A module's fields are its tensors, and an optimizer has two.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.recovery import hook_states
from ddp_notebook.engine.recovery.objects import TrackedObject, managed, optimized, tensors_in
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.training import model_records


@dataclass
class Staged:
    """A tensor that waits in host memory to be copied into its place on `device`."""

    tensor: torch.Tensor
    device: torch.device


def not_private() -> Callable[[torch.Tensor], bool]:
    """A test for the parameters that are neither shards nor ignored by a DDP model."""
    ignored = set[int]()
    for ddp in (each.ddp for each in model_records.live() if each.ddp.parameters_to_ignore):
        named = ddp.module.named_parameters()
        ignored.update(id(p) for name, p in named if name in ddp.parameters_to_ignore)
    return lambda t: type(t) in (torch.Tensor, torch.nn.Parameter) and id(t) not in ignored


def read(found: TrackedObject, *, replicated_only: bool) -> dict[Any, Any]:
    """An object's state.

    `replicated_only` leaves out what may differ on purpose: a plain module's buffers, and what an
    optimizer keeps for parameters outside its DDP models.
    """
    value = found.value
    if found.kind in ("model", "module", "tensors"):
        return {name: t.detach() for name, t in _tensors(value, replicated_only).items()}
    if found.kind == "optimizer":
        return _optimizer_state(value, replicated_only)
    if found.kind == "counter":
        return {"count": getattr(value.holder, value.name)}
    if found.kind == "hook":
        return hook_states.numbers(value)
    return {} if found.kind == "sharded" else {"state": value.state_dict()}


def check(found: TrackedObject, state: Mapping[Any, Any], fields: int) -> None:
    """Refuse a state that does not fit. The source's whole state has this many `fields`."""
    value = found.value
    if found.kind in ("model", "module", "tensors"):
        own = _tensors(value, replicated_only=False)
        fits = len(own) == fields and all(
            name in own and own[name].shape == _contents(tensor).shape
            for name, tensor in state.items()
        )
    elif found.kind == "optimizer":
        sizes = {"settings": len(value.param_groups), "state": len(optimized(value))}
        fits = all(sizes[name] == len(items) for name, items in state.items())
    else:
        fits = True
    if not fits:
        name = found.path or f"a {type(value).__name__}"
        raise ArgumentError(
            f"{name} has other parameters here than on the source. To replace it whole, "
            f"run `del {name}` on this rank and sync again."
        )


def write(found: TrackedObject, state: Mapping[Any, Any]) -> None:
    """Assign these fields. Tensors keep their identity, so compiled code stays valid."""
    value = found.value
    with torch.no_grad():
        if found.kind in ("model", "module", "tensors"):
            own = _tensors(value, replicated_only=False)
            for name, tensor in state.items():
                _copy(own[name], _contents(tensor))
        elif found.kind == "optimizer":
            for group, settings in zip(value.param_groups, state.get("settings", ()), strict=False):
                _update(group, settings)
            for parameter, entry in zip(optimized(value), state.get("state", ()), strict=False):
                if entry:
                    _update(value.state[parameter], entry)
                    for key in value.state[parameter].keys() - entry.keys():
                        del value.state[parameter][key]
                elif entry is not None:
                    value.state.pop(parameter, None)
        elif found.kind == "counter":
            setattr(value.holder, value.name, state["count"])
        elif found.kind == "hook":
            hook_states.set_numbers(value, state)
        elif scaler_or_scheduler := state.get("state"):  # a disabled scaler's is empty
            value.load_state_dict(_placed(scaler_or_scheduler))


def _optimizer_state(optimizer: Any, replicated_only: bool) -> dict[str, Any]:
    wanted = set(map(id, filter(not_private(), optimized(optimizer))))
    if replicated_only:
        wanted = (
            wanted & {id(p) for w in model_records.live() for p in managed(w).values()} or wanted
        )
    settings = [
        {key: item for key, item in group.items() if key != "params"}
        if not wanted.isdisjoint(map(id, group["params"]))
        else {}
        for group in optimizer.param_groups
    ]
    state = [optimizer.state.get(p, {}) if id(p) in wanted else None for p in optimized(optimizer)]
    return {"settings": settings, "state": state}


def _tensors(value: Any, replicated_only: bool) -> Mapping[Any, torch.Tensor]:
    if not isinstance(value, torch.nn.Module):
        return tensors_in(value)
    if watched := model_records.find(value):
        return managed(watched)
    tensors: dict[str, torch.Tensor] = dict(value.named_parameters())
    if replicated_only:  # an average's count of its updates goes with its weights
        own = value.named_buffers(recurse=False)
        tensors |= {name: t for name, t in own if not t.ndim and not t.is_floating_point()}
    else:
        tensors |= value.state_dict(keep_vars=True)
    shared = not_private()
    return {torch_nn.plain_name(name): t for name, t in tensors.items() if shared(t)}


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def _update(target: dict[str, Any], source: Mapping[str, Any]) -> None:
    for key, new in source.items():
        old, contents = target.get(key), _contents(new)
        if torch.is_tensor(old) and torch.is_tensor(contents) and old.shape == contents.shape:
            _copy(old, contents)
        else:
            target[key] = _placed(new)


def _contents(value: Any) -> Any:
    return value.tensor if isinstance(value, Staged) else value


def _placed(value: Any) -> Any:
    """The value, with each staged tensor in it moved to its device."""
    if not any(isinstance(leaf, Staged) for leaf in torch_nn.tree_leaves(value)):
        return value
    return torch_nn.tree_map_only(Staged, lambda each: each.tensor.to(each.device), value)
