"""Sending Python objects from one rank to another, with their tensors outside the pickle."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ddp_notebook.engine import c10d

Reference = tuple[Any, ...]  # names something that the receiver has its own of
_NAMESPACE = ("namespace",)


@dataclass
class Parcel:
    """A pickle, and the tensors that it refers to by position."""

    pickled: bytes
    tensors: list[torch.Tensor]


def pack(value: Any, namespace: dict[str, Any], references: Mapping[int, Reference]) -> Parcel:
    """Pickle `value`. Objects whose id is in `references` travel as that reference."""
    tensors: dict[int, torch.Tensor] = {}
    positions: dict[int, int] = {}
    groups = c10d.live_groups()
    home: dict[str, Any] = {"__name__": "__main__"}

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> Reference | None:
            if item is home:
                return _NAMESPACE
            if id(item) in references:
                return references[id(item)]
            if type(item) is torch.Tensor and item.layout == torch.strided and not item.is_meta:
                tensors[id(item)] = item
                return "tensor", positions.setdefault(id(item), len(positions))
            if type(item) is torch.device and item.type != "cpu":
                return ("device",)
            if type(item) is dist.ProcessGroup and item in groups:
                return "group", groups[item][0]
            return None

        def reducer_override(self, item: Any) -> Any:
            if type(item) is DistributedSampler and item.num_replicas == dist.get_world_size():
                return _own_sampler, (vars(item),)
            return super().reducer_override(item)

    buffer = io.BytesIO()
    packer = Packer(buffer)
    # Functions from cells then see the receiver's variables, as if their cell had run there.
    packer.globals_ref[id(namespace)] = home
    packer.dump(value)
    return Parcel(buffer.getvalue(), list(tensors.values()))


def unpack(
    parcel: Parcel,
    namespace: dict[str, Any],
    device: torch.device,
    resolve: Callable[[Reference], Any],
) -> Any:
    """The value. Variables that its functions use are defined too, if they are missing."""
    groups = {name: group for group, (name, _) in c10d.live_groups().items()}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Reference) -> Any:
            match reference:
                case ("namespace",):
                    return namespace
                case ("tensor", position):
                    return parcel.tensors[position]
                case ("device",):
                    return device
                case ("group", name):
                    return groups.get(name, dist.GroupMember.NON_GROUP_MEMBER)
            return resolve(reference)

    with _keeping_values(namespace):
        return Unpacker(io.BytesIO(parcel.pickled)).load()


def send(parcel: Parcel, target: int, carrier: torch.device) -> None:
    """Send over the default group. `carrier` is the device that its backend moves tensors on."""
    shapes = [(t.shape, t.dtype, t.is_cpu, t.requires_grad) for t in parcel.tensors]
    dist.send_object_list([parcel.pickled, shapes], target, device=carrier)
    for tensor in parcel.tensors:
        if tensor.numel():
            dist.send(_as_bytes(tensor.detach().to(carrier).contiguous()), target)


def receive(source: int, carrier: torch.device, device: torch.device) -> Parcel:
    """Receive what `send` sent. Tensors from the source's accelerator land on `device`."""
    head: list[Any] = [None, None]
    dist.recv_object_list(head, source, device=carrier)
    tensors = []
    for shape, dtype, on_cpu, requires_grad in head[1]:
        tensor = torch.empty(shape, dtype=dtype, device=carrier)
        if tensor.numel():
            dist.recv(_as_bytes(tensor), source)
        tensors.append(tensor.to("cpu" if on_cpu else device).requires_grad_(requires_grad))
    return Parcel(head[0], tensors)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _own_sampler(state: dict[str, Any]) -> Any:
    sampler = DistributedSampler.__new__(DistributedSampler)
    vars(sampler).update(state, rank=dist.get_rank())
    return sampler


@contextlib.contextmanager
def _keeping_values(namespace: dict[str, Any]) -> Iterator[None]:
    """cloudpickle writes the sender's globals over ours, `rank` among them."""
    before = dict(namespace)
    try:
        yield
    finally:
        namespace.update(before)
