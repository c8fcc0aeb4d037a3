"""Sending Python objects from one rank to another, with their tensors outside the pickle."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ddp_notebook.cargo.definitions import CellPickler
from ddp_notebook.engine import c10d

Reference = tuple[Any, ...]  # names something that the receiver has its own of


@dataclass
class Parcel:
    """A pickle, and the tensors that it refers to by position."""

    pickled: bytes
    tensors: list[torch.Tensor]


class _Packer(CellPickler):
    def __init__(
        self, file: io.BytesIO, namespace: dict[str, Any], references: Mapping[int, Reference]
    ) -> None:
        super().__init__(file)
        # Functions from cells then see the receiver's variables, as if their cell had run there.
        home = self.globals_ref[id(namespace)] = {"__name__": "__main__"}
        groups = {id(group): ("group", name) for group, (name, _) in c10d.live_groups().items()}
        self._references = {**references, **groups, id(home): ("namespace",)}
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, item: Any) -> Reference | None:
        plain = type(item) is torch.Tensor and item.layout == torch.strided and not item.is_meta
        if plain and id(item) not in self._references:
            self._references[id(item)] = ("tensor", len(self.tensors))
            self.tensors.append(item)
        if type(item) is torch.device and item.type != "cpu":
            return ("device",)
        return self._references.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if type(item) is DistributedSampler and item.num_replicas == dist.get_world_size():
            return _own_sampler, (vars(item),)
        return super().reducer_override(item)


class _Unpacker(pickle.Unpickler):
    resolve: Callable[[Reference], Any]

    def persistent_load(self, reference: Reference) -> Any:
        return self.resolve(reference)


def pack(value: Any, namespace: dict[str, Any], references: Mapping[int, Reference]) -> Parcel:
    """Pickle `value`. Objects whose id is in `references` travel as that reference."""
    buffer = io.BytesIO()
    packer = _Packer(buffer, namespace, references)
    packer.dump(value)
    return Parcel(buffer.getvalue(), packer.tensors)


def unpack(
    parcel: Parcel,
    namespace: dict[str, Any],
    device: torch.device,
    resolve: Callable[[Reference], Any],
) -> Any:
    """The value. Variables that its functions use are defined too, if they are missing."""

    def load(reference: Reference) -> Any:
        match reference:
            case ("namespace",):
                return namespace
            case ("tensor", position):
                return parcel.tensors[position]
            case ("device",):
                return device
            case ("group", name):
                found = (group for group, (own, _) in c10d.live_groups().items() if own == name)
                return next(found, dist.GroupMember.NON_GROUP_MEMBER)
        return resolve(reference)

    unpacker = _Unpacker(io.BytesIO(parcel.pickled))
    unpacker.resolve = load
    with _keeping_values(namespace):
        return unpacker.load()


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
