"""Gathers DTensors and ZeRO's state into one rank's host memory, a tensor at a time, for `pull`."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddp_notebook._compat import fsdp, torch_nn
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.transfers import Holdings
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.training.wrapping import unwrap

_PIECES = 4


class _Header(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def is_gatherable(item: Any) -> bool:
    return type(item).__name__ == "DTensor" or torch_nn.is_instance(item, "ZeroRedundancyOptimizer")


def find(values: Mapping[str, Any]) -> list[Any]:
    """The DTensors and ZeRO optimizers that pickling these values would meet, in that order."""
    found: dict[int, Any] = {}

    def note(item: Any) -> Any:
        if is_gatherable(item):
            found[id(item)] = item
            return None
        if not issubclass(type(item), torch.nn.Module):
            return None if torch.is_tensor(item) else torch_nn.uncompiled_function(item)
        if fsdp.is_module(item):
            item.reshard()  # a forward leaves the outermost parameters whole, perhaps as bfloat16
        return plain.setdefault(id(item), fsdp.without_sharding(unwrap(item)))

    plain: dict[int, Any] = {}
    try:
        pack(values, Holdings(frozenset()), note)
    except SerializationError as error:
        raise unpicklable(error) from None
    return list(found.values())


def unpicklable(error: SerializationError) -> ArgumentError:
    return ArgumentError(
        f"{error.name} cannot be pickled ({error}). Nothing was pulled. "
        "Pull the part of it that you need."
    )


def describe(item: Any) -> tuple[str, tuple[int, ...]]:
    """What it is, and the ranks that hold its parts."""
    if torch.is_tensor(item):
        whole: Any = item
        members = whole.device_mesh.mesh.flatten().tolist()
        return f"{whole.dtype}{list(whole.shape)} {whole.placements}", tuple(members)
    sizes = [len(group["params"]) for group in item.param_groups]
    return f"ZeRO {sizes}", tuple(dist.get_process_group_ranks(item.process_group))


def gather(items: list[Any], target: int, device: torch.device) -> dict[int, Any]:
    """On `target`, a whole CPU copy of each item, by the item's id. All its ranks must call it."""
    with torch.no_grad():
        wholes = [(_tensor if torch.is_tensor(i) else _optimizer)(i, target, device) for i in items]
    return dict(zip(map(id, items), wholes, strict=True))


def _tensor(shard: Any, target: int, _: torch.device) -> torch.Tensor | None:
    keep = dist.get_rank() == target
    whole = torch.empty(shard.shape if keep else 0, dtype=shard.dtype, device="cpu")
    # Gathering may make a second copy, to join the parts. In pieces, both fit in one tensor's room.
    cut = {each.dim for each in shard.placements if hasattr(each, "dim")}
    dim = max(set(range(shard.ndim)) - cut, key=shard.size, default=None)
    pieces = [shard] if dim is None or not shard.numel() else shard.detach().chunk(_PIECES, dim)
    start = 0
    for piece in pieces:
        # FSDP's CPU offload keeps shards off their mesh's device.
        gathered = piece.detach().to(shard.device_mesh.device_type).full_tensor()
        if keep and len(pieces) > 1 and dim is not None:
            whole.narrow(dim, start, piece.size(dim)).copy_(gathered)
            start += piece.size(dim)
        elif keep:
            whole.copy_(gathered)
        del gathered
    if isinstance(shard, torch.nn.Parameter):
        return torch.nn.Parameter(whole, shard.requires_grad)
    return whole


def _optimizer(zero: Any, target: int, device: torch.device) -> Any:
    """The plain optimizer that ZeRO stands for. Its own method sends whole ranks' state at once."""
    inner = getattr(zero, "optim", None)
    if not isinstance(inner, torch.optim.Optimizer):
        raise ArgumentError("a ZeRO optimizer with overlap_with_ddp has no state that can be read.")
    group, parameters = zero.process_group, [p for g in zero.param_groups for p in g["params"]]
    own = {n: inner.state[p] for n, p in enumerate(parameters) if p in inner.state}
    outlines: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outlines, _outline(own), group)
    carrier = torch.device("cpu") if "gloo" in dist.get_backend_config(group) else device
    state: Any = collections.defaultdict(dict)
    for owner, outline in zip(dist.get_process_group_ranks(group), outlines, strict=True):
        for (number, key), value in outline.items():
            if isinstance(value, _Header):
                mine = owner == dist.get_rank()
                sent = own[number][key].to(carrier).contiguous() if mine else None
                value = (
                    torch.empty(value.shape, dtype=value.dtype, device=carrier)
                    if sent is None
                    else sent
                )
                dist.broadcast(value, owner, group)
                value = value.to("cpu") if dist.get_rank() == target else None
            state[parameters[number]][key] = value
    plain = object.__new__(type(inner))
    vars(plain).update(defaults=inner.defaults, state=state, param_groups=zero.param_groups)
    return plain


def _outline(state: Mapping[int, Mapping[str, Any]]) -> dict[tuple[int, str], Any]:
    return {
        (number, key): _Header(value.shape, value.dtype) if torch.is_tensor(value) else value
        for number, own in state.items()
        for key, value in own.items()
    }
