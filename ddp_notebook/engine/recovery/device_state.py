"""Finds the training state on a device, which `rollback` saves before an abort."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import fsdp, torch_nn
from ddp_notebook.engine.ipython.variables import Variables, reachable
from ddp_notebook.engine.recovery.objects import optimized
from ddp_notebook.engine.recovery.registry import ObjectRegistry
from ddp_notebook.training import model_records

_SEARCH_SECONDS = 10.0


class _Known(NamedTuple):
    since: int  # the record of the rollback's log by which it was written
    shape: torch.Size | None  # for a tensor outside any module or scaler


class _Scalar(NamedTuple):
    tensor: torch.Tensor
    value: Any


class DeviceState:
    """A record of which storages on the device hold state, and since when.

    A tensor that was made behind the stuck collective has no value yet, so it is never saved.
    """

    def __init__(
        self, variables: Variables, registry: ObjectRegistry, device: torch.device
    ) -> None:
        self._variables, self._device = variables, device
        self.registry = registry
        self._known: Any = WeakIdKeyDictionary()
        self._schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._names = 0  # how many variables there were at the last search
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers, and DDP's records
        self._search_at = 0.0

    def begin_job(self, record: int) -> None:
        self._trained.clear()
        self._search_at = 0.0
        self.refresh(record)

    def trains(self, trainer: Optimizer | model_records.DDPRecord) -> None:
        """Note that the job steps this optimizer, or runs this model with gradients."""
        if trainer not in self._trained:
            self._trained.add(trainer)
            self._search_at = 0.0

    def refresh(self, record: int) -> None:
        """Record the storages of new objects. Every few seconds, search all the variables again."""
        found = self.registry.take_new()
        held: list[Any] = []
        if time.monotonic() > self._search_at or len(self._variables.namespace) != self._names:
            self._search_at = time.monotonic() + _SEARCH_SECONDS
            self._names = len(self._variables.namespace)
            found = self.registry.everything()
            for value in self._variables.public().values():
                found += reachable(value, stop_at=torch.nn.Module)
            self._optimizers.update(filter(_is_a(Optimizer), found))
            held = [*self._parameters(), *_state_of(self._unhooked_optimizers())]
        if not found:
            return
        self._schedulers.update(filter(_is_a(LRScheduler), found))
        held += torch_nn.tensors_of(filter(_is_a(torch.nn.Module), found))
        for scaler in filter(_is_a(torch.amp.GradScaler), found):
            held += vars(scaler).values()
        for _, storage in self._on_device(held):
            self._known[storage] = _Known(self._known.get(storage, (record,))[0], None)
        for tensor, storage in self._on_device(found):
            self._known.setdefault(storage, _Known(record, tensor.shape))

    def storages(self, reached: int) -> tuple[list[Any], list[Any], bool]:
        """What is being trained, the other state, and whether all of the first has a value."""
        parameters = self._parameters()
        shapes = {None, *(tensor.shape for tensor in parameters)}  # as an EMA's tensors have
        valid = {
            id(storage): storage
            for storage, known in list(self._known.items())
            if known.since <= reached and known.shape in shapes
        }
        needed = [*parameters, *_state_of(self._unhooked_optimizers())]
        # State that a queued step has made is dropped when that step is undone.
        state = _state_of(filter(_is_a(Optimizer), list(self._trained)))
        trained = {id(storage): storage for _, storage in self._on_device(needed)}
        here = (tensor for tensor in (*needed, *state) if tensor.device == self._device)
        plain = (torch_nn.plain_parts(tensor) is not None for tensor in here)
        whole = trained.keys() <= valid.keys() and all(plain)
        trained = {key: storage for key, storage in trained.items() if key in valid}
        trained |= {id(storage): storage for _, storage in self._on_device(state)}
        return list(trained.values()), [valid[key] for key in valid.keys() - trained], whole

    def unsaved_names(self, saved: Iterable[Any]) -> list[str]:
        """The variables that hold state which is not among these storages."""
        known = set(map(id, saved))
        parameters = self._parameters()
        shapes = {parameter.shape for parameter in parameters if parameter.numel() > 1}
        names = []
        for name, value in self._variables.public().items():
            found = list(reachable(value, stop_at=torch.nn.Module))
            loose = [each for each in filter(_is_a(torch.Tensor), found) if each.shape in shapes]
            modules = torch_nn.submodules(filter(_is_a(torch.nn.Module), found))
            copies = set(map(id, fsdp.gathered_copies(modules)))
            held = [each for each in torch_nn.tensors_of(modules) if id(each) not in copies]
            if any(len(s) and id(s) not in known for _, s in self._on_device([*held, *loose])):
                names.append(name)
        return names

    def host_state(self, optimizer: Optimizer) -> Callable[[], None]:
        """A function that puts back what an optimizer and its schedulers keep on the CPU.

        It raises LookupError if the optimizer has since replaced a tensor on the device.
        """
        schedulers = [s for s in self._schedulers if vars(s).get("optimizer") is optimizer]
        stateful = list(optimizer.state)
        entries = [*optimizer.param_groups, *optimizer.state.values(), *map(vars, schedulers)]
        frozen = list(map(_frozen, entries))

        def put_back() -> None:
            for parameter in optimizer.state.keys() - stateful:
                del optimizer.state[parameter]
            for entry, items in zip(entries, frozen, strict=True):
                values = {key: _thawed(value) for key, value in items.items()}
                entry.clear()
                entry.update(values)

        return put_back

    def _unhooked_optimizers(self) -> list[Optimizer]:
        """Optimizers whose steps we may have missed: a compiled or captured one runs no hooks."""
        trained = set(map(id, self._parameters()))
        others = (each for each in list(self._optimizers) if each not in self._trained)
        return [o for o in others if not trained.isdisjoint(map(id, vars(o).get("state", ())))]

    def _parameters(self) -> list[Any]:
        found: list[Any] = []
        for trainer in list(self._trained):
            found += optimized(trainer) if isinstance(trainer, Optimizer) else trainer.parameters
        return found

    def _on_device(self, values: Iterable[Any]) -> Iterator[tuple[torch.Tensor, Any]]:
        for value in filter(_is_a(torch.Tensor), values):
            with contextlib.suppress(Exception):  # a subclass's own code must not fail a step
                for part in torch_nn.plain_parts(value) or ():
                    if part.device == self._device:
                        yield value, part.untyped_storage()


def _state_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """The optimizers' tensors, apart from the parameters. Some keep lists of them."""
    entries = (entry for each in optimizers for entry in (*each.param_groups, *each.state.values()))
    values = [value for entry in entries for key, value in entry.items() if key != "params"]
    return list(filter(_is_a(torch.Tensor), torch_nn.tree_leaves(values)))


def _is_a(kind: type) -> Callable[[Any], bool]:
    """An `isinstance` test that runs no `__class__` property of the user's."""
    return lambda value: issubclass(type(value), kind)


def _frozen(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy of an optimizer's entry, for `_thawed`, that keeps no device memory alive."""
    items = dict(entry)
    for key, value in entry.items():
        if isinstance(value, torch.Tensor):
            is_scalar = value.is_cpu and not value.ndim
            items[key] = _Scalar(value, value.item()) if is_scalar else _Weak(value)
        elif type(value) is list and key != "params":
            items[key] = _List(_frozen(dict(enumerate(value))).values())
    return items


class _Weak(weakref.ref[torch.Tensor]):
    """A weak reference of ours, as opposed to one that the entry itself holds."""


class _List(list[Any]):
    """A list whose items are frozen."""


def _thawed(value: Any) -> Any:
    if type(value) is _List:
        return list(map(_thawed, value))
    if type(value) is _Scalar:
        value.tensor.data.fill_(value.value)
        return value.tensor
    if type(value) is _Weak and (value := value()) is None:
        raise LookupError("The optimizer has replaced a tensor of its state.")
    return value
