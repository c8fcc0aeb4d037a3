"""Sends Python objects from one rank to another, with their tensors outside the pickle."""

import contextlib
import io
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from ddp_notebook._compat import c10d, torch_ddp, torch_nn, torch_storage
from ddp_notebook.engine.features.transfer import process_bound
from ddp_notebook.engine.runtime.device import bytes_of
from ddp_notebook.records.replicas import WIDGET
from ddp_notebook.serialization.pickling import Pickler, Unpickler, keep_sources
from ddp_notebook.training import model_records, search
from ddp_notebook.training.model_records import optimized
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.nested import Staged
from ddp_notebook.training.state.tracking import kind_of

Reference = tuple[Any, ...]  # names something that the receiver has its own of
Resolve = Callable[[Reference], Any]

_CHUNK_BYTES = 8 << 20
_SMALL_BYTES = 1 << 20
_SINGLETONS = "a framework's state"  # stands where a variable's name would


class _Header(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: str
    requires_grad: bool
    staged: bool

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"


@dataclass
class Payload:
    """A pickle, and the tensors that it refers to by position."""

    pickled: bytes
    tensors: list[Any]  # the storages, then from the end the tensors that may arrive `Staged`
    in_place: frozenset[int] = frozenset()  # the ids of those that are copied into existing ones
    replaced: list[tuple[str, Any]] = field(default_factory=list)  # by `NotCopied`, and in what
    with_rank: set[str] = field(default_factory=set)  # values that hold the sender's number


class Context(NamedTuple):
    """What `pack` must know of the two ranks."""

    namespace: dict[str, Any]
    references: Mapping[int, Reference]  # objects whose id is here travel as that reference
    key_of: Callable[[Any], str | None]
    target: int
    with_globals: bool  # whether a cell's function brings the variables that it uses
    essential: Collection[str]  # values that must travel, even if some parts of them cannot
    to_itself: bool = False  # the target replaces this very rank, so it gets what is its own


class Arrival(NamedTuple):
    """What `unpack` returns."""

    values: dict[str, Any]
    keys: list[tuple[Any, str]]  # the training objects in it, with the source's keys for them
    wrappers: list[
        tuple[DistributedDataParallel, dict[str, Any]]
    ]  # each needs `model_records.adopt`
    tracked: list[tuple[Any, str | None]]  # the objects in it that the source tracks, with keys


class _Packer(Pickler):
    def __init__(self, context: Context, in_place: frozenset[int]) -> None:
        super().__init__()
        self._context, self._in_place = context, in_place
        # Functions from cells then see the receiver's variables, as if their cell had run there.
        home = self.globals_ref[id(context.namespace)] = {"__name__": "__main__"}
        groups = {id(group): ("group", name) for group, (name, _) in c10d.live_groups().items()}
        self._references = {**context.references, **groups, id(home): ("namespace",)}
        self.tensors: list[torch.Tensor] = []
        self.keys: list[tuple[Any, str]] = []
        self.name = ""  # of the value that is being pickled
        self.replaced: list[tuple[str, Any]] = []
        self.with_rank: set[str] = set()
        self.singletons: dict[str, Any] = {}  # one for each module
        self.numbered: list[tuple[Any, list[str]]] = []
        self.wrappers: list[tuple[DistributedDataParallel, dict[str, Any]]] = []
        self.tracked: dict[int, tuple[Any, str | None]] = {}
        own = declarations.per_rank_objects()
        self._declared = own | {id(each): each for each in declarations.live()}
        self.per_rank = own.keys() - self._references.keys()  # that the target has none of
        if context.to_itself:
            self.per_rank = set()

    def persistent_id(self, item: Any) -> Reference | None:
        plain = type(item) is torch.Tensor and item.layout == torch.strided and not item.is_meta
        staged = plain and id(item) in self._in_place and not torch_nn.is_overwritten(item)
        if staged and id(item) not in self._references:
            self._references[id(item)] = ("tensor", len(self.tensors))
            self.tensors.append(item)
        if id(item) in self._declared and id(item) not in self._references:
            if id(item) in self.per_rank:
                self.replaced.append((self.name, item))
                self._references[id(item)] = ("per rank", type(item).__name__)
            else:
                self.tracked[id(item)] = item, self._context.key_of(item)
        return self._references.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if type(item) is DistributedSampler and item.num_replicas == dist.get_world_size():
            return _own_sampler, (vars(item),)
        if torch_nn.is_instance(item, "DeviceMesh") or torch_nn.is_shard(item):
            raise TypeError(f"each rank has its own {type(item).__name__}")
        if process_bound.is_widget(item) and not self._context.to_itself:
            is_part = item is not self._context.namespace.get(self.name)
            if not (is_part and self.name in self._context.essential):
                raise TypeError(WIDGET)
            self.replaced.append((self.name, item))
            return process_bound.NotCopied, (type(item).__name__,)
        if torch_nn.is_instance(item, "PowerSGDState"):  # its own pickle would lose its group
            errors: dict[str, Any] = {} if self._context.to_itself else {"error_dict": {}}
            return _by_attributes(item, search.attributes(item) | errors)
        if self.per_rank and not self.per_rank.isdisjoint(map(id, _indispensable(item))):
            raise TypeError("a tensor or a layer of it is tracked with per_rank=True")
        if key := self._context.key_of(item):
            if kind_of(item) == "sharded":
                raise TypeError("each rank has its own shard")
            self.keys.append((item, key))
        if issubclass(type(item), DistributedDataParallel) and (record := model_records.of(item)):
            if self._context.target not in c10d.members(item.process_group):
                raise TypeError(f"rank {self._context.target} is not in its DDP model's group")
            self.wrappers.append((item, record.portable()))
            return _by_attributes(item, torch_ddp.wrapper_attributes(item))
        reduced = super().reducer_override(item)
        ours = type(item) is FunctionType and item.__globals__ is self._context.namespace
        if ours and reduced is not NotImplemented and not self._context.with_globals:
            reduced[2][1]["__globals__"] = {}
        if reduced is not NotImplemented or issubclass(type(item), type | FunctionType):
            return reduced
        if names := process_bound.own_numbers(item):
            self.numbered.append((item, names))
        if process_bound.may_keep_rank(item):
            self.with_rank.add(self.name)
        if process_bound.is_singleton(item):
            self.singletons.setdefault(type(item).__module__, item)
            return process_bound.reduce_singleton(item)
        if self.name not in self._context.essential and self.name != _SINGLETONS:
            return NotImplemented
        replaced: list[Any] = []
        reduced = process_bound.reduce_or_replace(item, self._reduce, replaced)
        self.replaced += [(self.name, each) for each in replaced]
        return reduced

    def _reduce(self, item: Any) -> Any:
        if torch_nn.is_overwritten(item):
            raise TypeError(f"a tensor in it {torch_storage.OVERWRITTEN}")
        reduce = self.dispatch_table.get(type(item))
        return reduce(item) if reduce else item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _Unpacker(Unpickler):
    own: Resolve

    def persistent_load(self, reference: Reference) -> Any:
        return self.own(reference)


def pack(values: Mapping[str, Any], context: Context, in_place: Any = None) -> Payload:
    """Pickle the values together, so that what they share stays shared.

    The device tensors in `in_place`, a part of the values, arrive as `Staged`. That spares the
    receiver's device a second copy of its model and optimizer.
    """
    staged = frozenset(map(id, torch_nn.tree_leaves(in_place)))
    packer = _Packer(context, staged)
    packer.dump(list(values))
    with warnings.catch_warnings(action="ignore"):  # about pickling, which the user did not ask for
        for packer.name, value in values.items():
            if id(value) in packer.per_rank:
                raise TypeError("it is tracked with per_rank=True")
            packer.dump(value)
        packer.name = _SINGLETONS
        packer.dump(list(map(process_bound.related_singletons, packer.singletons.values())))
    packer.dump((list(packer.keys), list(packer.wrappers), list(packer.tracked.values())))
    packer.dump((list(packer.numbered), packer.sources))
    tensors = [*map(bytes_of, packer.storages), *reversed(packer.tensors)]
    return Payload(packer.file.getvalue(), tensors, staged, packer.replaced, packer.with_rank)


def unpack(
    payload: Payload, namespace: dict[str, Any], device: torch.device, resolve: Resolve
) -> Arrival:
    """Load the values. Variables that their functions use are defined too, if they are missing."""

    def load(reference: Reference) -> Any:
        match reference:
            case ("namespace",):
                return namespace
            case ("tensor", position):
                return payload.tensors[-1 - position]
            case ("per rank", what):
                return process_bound.NotCopied(what)
            case ("group", name):
                found = (group for group, (own, _) in c10d.live_groups().items() if own == name)
                return next(found, dist.GroupMember.NON_GROUP_MEMBER)
        return resolve(reference)

    storages = (each.untyped_storage() for each in payload.tensors if torch.is_tensor(each))
    unpacker = _Unpacker(io.BytesIO(payload.pickled), storages, str(device))
    unpacker.own = load
    with _keeping_values(namespace), warnings.catch_warnings(action="ignore"):
        values = unpacker.load_named(unpacker.load())
        unpacker.load()  # the singletons, whose classes keep their state
        arrival = Arrival(values, *unpacker.load())
    numbered, sources = unpacker.load()
    process_bound.renumber(numbered)
    keep_sources(sources)
    return arrival


def send(payload: Payload, target: int, carrier: torch.device) -> None:
    """Send over the default group. `carrier` is the device that its backend moves tensors on."""
    headers = [
        _Header(t.shape, t.dtype, str(t.device), t.requires_grad, id(t) in payload.in_place)
        for t in payload.tensors
    ]
    dist.send_object_list([payload.pickled, headers], target, device=carrier)
    for batch in _batches(headers):
        tensors = (payload.tensors[n].detach().resolve_conj().resolve_neg() for n in batch)
        parts = [_bytes(each.contiguous()) for each in tensors]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        for chunk in joined.split(_CHUNK_BYTES):
            dist.send(chunk.to(carrier), target)


def receive(source: int, carrier: torch.device, device: torch.device) -> Payload:
    """Receive what `send` sent. Tensors from the source's accelerator land on `device`."""
    head: list[Any] = [None, None]
    dist.recv_object_list(head, source, device=carrier)
    headers = head[1]
    homes = ["cpu" if each.staged or each.on_cpu else device for each in headers]
    tensors: list[Any] = [
        torch.empty(each.shape, dtype=each.dtype, device=home)
        for each, home in zip(headers, homes, strict=True)
    ]
    for batch in _batches(headers):
        parts = [_bytes(tensors[n]) for n in batch]
        sizes = [part.numel() for part in parts]
        joined = parts[0] if len(parts) == 1 else parts[0].new_empty(sum(sizes))
        for chunk in joined.split(_CHUNK_BYTES):
            buffer = chunk if chunk.device == carrier else torch.empty_like(chunk, device=carrier)
            dist.recv(buffer, source)
            chunk.copy_(buffer)
        for part, piece in zip(parts, joined.split(sizes), strict=True) if parts[1:] else ():
            part.copy_(piece)
    for n, header in enumerate(headers):
        tensors[n].requires_grad_(header.requires_grad)
        if header.staged and not header.on_cpu:
            tensors[n] = Staged(tensors[n], device)
    if carrier.type != "cpu":
        torch.accelerator.synchronize(carrier.index)
    return Payload(head[0], tensors)


def _batches(headers: list[_Header]) -> Iterator[list[int]]:
    """The positions of the tensors that travel together: small ones from the same device."""
    filling: dict[tuple[str, bool], tuple[list[int], int]] = {}
    for n, header in enumerate(headers):
        size, kind = header.shape.numel() * header.dtype.itemsize, (header.device, header.staged)
        batch, filled = filling.get(kind, ([], 0))
        if size > _SMALL_BYTES:
            yield [n]
        elif size:
            batch.append(n)
            filling[kind] = batch, filled + size
            if filled + size > _CHUNK_BYTES - _SMALL_BYTES:
                yield filling.pop(kind)[0]
    yield from (batch for batch, _ in filling.values())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _indispensable(item: Any) -> list[Any]:
    """The parts that a module or an optimizer cannot be built without."""
    if issubclass(type(item), torch.nn.Module):
        return [*torch_nn.submodules([item]), *torch_nn.tensors_of([item])]
    return optimized(item) if issubclass(type(item), torch.optim.Optimizer) else []


def _by_attributes(item: Any, attributes: dict[str, Any]) -> Any:
    """Reduce an object for pickle so that its own `__getstate__` and `__setstate__` are skipped."""
    return object.__new__, (type(item),), attributes, None, None, _set_attributes


def _set_attributes(item: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(item, name, value)


def _own_sampler(state: dict[str, Any]) -> Any:
    sampler = DistributedSampler.__new__(DistributedSampler)
    vars(sampler).update(state, rank=dist.get_rank())
    return sampler


@contextlib.contextmanager
def _keeping_values(namespace: dict[str, Any]) -> Iterator[None]:
    """Restore our globals after the block: cloudpickle writes the sender's over them."""
    before = dict(namespace)
    try:
        yield
    finally:
        namespace.update(before)
