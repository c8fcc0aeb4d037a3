"""What one rank has to save: an outline of each object, and the tensors that are taken out."""

import dataclasses
import functools
import io
import marshal
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import dcp_files, torch_nn, torch_storage
from ddp_notebook.training import generators, metrics, process
from ddp_notebook.training.checkpoints import archives
from ddp_notebook.training.checkpoints.objects import GivenObjects
from ddp_notebook.training.checkpoints.plan import Offer
from ddp_notebook.training.state import declarations, placeholders
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.handler import Saved, StateHandler

_SAMPLED_VALUES = 32
_SMALL_BYTES = 1 << 14


def outline_key(rank: int, name: str | None = None) -> str:
    """The key of an object's outline, or without a name that of the rank's generators."""
    return f"ddp_notebook/rank{rank}" + ("" if name is None else f"/{name}")


@dataclasses.dataclass(slots=True)
class Entry:
    """A tensor of an object's state."""

    tensor: torch.Tensor  # perhaps a DTensor
    local: torch.Tensor  # this rank's part of it
    owner: StateHandler


class Contents:
    """This rank's part of a save. It refers to the objects' tensors, and copies none."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.given = given = GivenObjects(objects)
        given.require_plain_values()
        self.kinds = {each.name: each.stored_as for each in given.handlers}
        self.entries: dict[str, Entry] = {}  # by path
        self.saved: dict[str, Saved] = {}
        for each in given.handlers:
            saved = each.saved(given.names)
            if each.stored_as == "value" and declarations.of(each.value):
                saved["per_rank"] = each.per_rank
            placeholders.mapped_saved(saved, each.name, functools.partial(self._note, each))
            self.saved[each.name] = saved

    def offers(self) -> dict[str, Offer]:
        """By path, what tells this rank's tensors from each other and from other ranks'."""
        alone, equal, firsts = dist.get_world_size() == 1, set[int](), dict[Any, str]()
        if not alone:
            equal = equal.union(*(each.averaged() for each in self.given.models))
            states = [t for each in self.given.handlers for t in each.replicated(equal)]
            equal |= {each.data_ptr() for each in states if placeholders.is_stored_apart(each)}
        offers = {}
        for path, entry in self.entries.items():
            local, sizes = entry.local, tuple(entry.local.shape)
            shape, offsets, address = sizes, (0,) * len(sizes), local.data_ptr()
            if sharded := local is not entry.tensor:
                shape, offsets = tuple(entry.tensor.shape), dcp_files.shard_offsets(entry.tensor)
            view = local.stride(), local.dtype, local.is_conj(), local.is_neg(), local.get_device()
            first = firsts.setdefault((address, offsets, sizes, view), path)
            checksum = 0 if alone else _checksum(local, sampled=sharded or address in equal)
            offers[path] = shape, local.dtype, offsets, sizes, checksum, first
        return offers

    def pickled_outlines(self, keys: Mapping[str, str]) -> dict[str, torch.Tensor]:
        """The bytes of each outline by its key, given the key of each tensor's path."""
        rank, paths, pickled = dist.get_rank(), iter(self.entries), {}
        shared = functools.cache(_placeholder)  # equal ones are pickled once

        def outlined(path: str, leaf: Any) -> Any:
            if not placeholders.is_stored_apart(leaf):
                return leaf
            key = keys[next(paths)]  # they come in the order in which they were noted
            return shared(None if key == path else key, leaf.shape, leaf.dtype, leaf.is_cpu)

        for name, saved in self.saved.items():
            outline = placeholders.mapped_saved(saved, name, outlined)
            pickled[outline_key(rank, name)] = _pickled(outline, name)
        own: dict[str, Any] = {"generators": generators.states(process.local_device())}
        optimizers = [each.value for each in self.given.handlers if each.stored_as == "optimizer"]
        if logged := metrics.recorder.to_save(optimizers):
            own["logged"] = logged
        return pickled | {outline_key(rank): _pickled(own, "A generator")}

    def _note(self, owner: StateHandler, path: str, leaf: Any) -> None:
        if not placeholders.is_stored_apart(leaf):
            return
        if leaf.is_meta:
            raise TypeError(f"{path} is on the meta device, and has no values. Leave it out.")
        if torch_nn.is_overwritten(leaf):
            raise TypeError(f"{path} {torch_storage.OVERWRITTEN}, or leave it out.")
        tensor = local = leaf.detach() if leaf.requires_grad else leaf
        if torch_nn.is_dtensor(leaf):
            if any(each.is_partial() for each in leaf.placements):
                raise TypeError(f"{path} is a partial sum. Save its full_tensor() instead.")
            local = torch_nn.local_part(tensor)
        while path in self.entries:  # as the keys 1 and "1" would
            path += "+"
        self.entries[path] = Entry(tensor, local, owner)


def _placeholder(key: str | None, shape: torch.Size, dtype: Any, is_cpu: bool) -> dict[str, Any]:
    return {placeholders.KEY: key, "shape": tuple(shape), "dtype": dtype, "on_device": not is_cpu}


def _checksum(tensor: torch.Tensor, *, sampled: bool) -> int:
    if tensor.nbytes <= _SMALL_BYTES:
        return sum(map(zlib.crc32, archives.value_bytes(tensor)))
    if not sampled:
        return int(Checksum(tensor))
    # Replicas that have drifted differ nearly everywhere, so a few values tell.
    spread = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES + 1]
    return zlib.crc32(marshal.dumps(spread.tolist(), 2))


def _pickled(outline: Any, name: str) -> torch.Tensor:
    try:
        torch.save(outline, data := io.BytesIO())
    except Exception as error:
        raise TypeError(f"{name} cannot be pickled ({error}). Leave it out.") from None
    return torch.frombuffer(bytearray(data.getbuffer()), dtype=torch.uint8)
