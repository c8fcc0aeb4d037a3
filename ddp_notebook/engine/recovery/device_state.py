"""Finds the training state on a device, which `rollback` saves before an abort."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import fsdp, torch_nn, torch_storage
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.training import model_records, search
from ddp_notebook.training.model_records import optimized
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.optimizers import OptimizerHandler
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.state.stateful import SchedulerHandler
from ddp_notebook.training.state.tracking import handler_by_type, handler_for

_SEARCH_SECONDS = 10.0


class _Known(NamedTuple):
    since: int  # the record of the rollback's log by which it was written
    shape: torch.Size | None  # for a tensor outside any module or scaler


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
        self.note_tracked(record)

    def trains(self, trainer: Optimizer | model_records.DDPRecord) -> None:
        """Note that the job steps this optimizer, or runs this model with gradients."""
        if trainer not in self._trained:
            self._trained.add(trainer)
            self._search_at = 0.0

    def refresh(self, record: int) -> None:
        """Record the storages of new objects. Every few seconds, search all the variables again."""
        objects = self.registry.take_new()
        held: list[Any] = []
        if time.monotonic() > self._search_at or len(self._variables.namespace) != self._names:
            self._search_at = time.monotonic() + _SEARCH_SECONDS
            self._names = len(self._variables.namespace)
            objects = [*self.registry.everything(), *_reached(self._variables.public())]
            self._optimizers.update(filter(_is_a(Optimizer), objects))
            held = [*self._parameters(), *_state_of(self._unhooked_optimizers())]
        if objects:
            self._schedulers.update(filter(_is_a(LRScheduler), objects))
            held += torch_nn.tensors_of(filter(_is_a(torch.nn.Module), objects))
            for scaler in filter(_is_a(torch.amp.GradScaler), objects):
                held += handler_by_type(scaler).tensors()
            self._note(held, record)
            for tensor, storage in self._on_device(_loose_tensors(objects)):
                self._known.setdefault(storage, _Known(record, tensor.shape))

    def note_tracked(self, record: int) -> None:
        """Record the storages of the tracked objects, which may gain tensors at any time."""
        for value in declarations.live():
            if not issubclass(type(value), torch.nn.Module):  # the registry reports those
                with observing(f"a tracked {type(value).__name__}"):
                    self._note(handler_for(value).tensors(), record)

    def storages(self, reached: int) -> tuple[list[Any], list[Any], bool]:
        """What is being trained, the other state, and whether all of the first has a value."""
        parameters = self._parameters()
        shapes = {None, *(tensor.shape for tensor in parameters)}  # as an EMA's tensors have
        valid = {
            id(storage): storage
            for storage, known in list(self._known.items())
            if known.since <= reached and known.shape in shapes
            if torch_storage.is_readable(storage)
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

    def is_among(self, operands: Any, reached: int) -> bool:
        """Whether any state is among these tensors, which may be in lists and dictionaries."""
        if not (given := {id(storage) for _, storage in self._on_device(_leaves(operands))}):
            return False
        trained, others, whole = self.storages(reached)
        return not whole or not given.isdisjoint(map(id, (*trained, *others)))

    def unsaved_names(self, saved: Iterable[Any]) -> list[str]:
        """The variables that hold state which is not among these storages."""
        known = set(map(id, saved))
        parameters = self._parameters()
        shapes = {parameter.shape for parameter in parameters if parameter.numel() > 1}
        names = []
        for name, value in self._variables.public().items():
            objects = _reached({name: value})
            # A tracked container gets back the tensors that it had, so its new ones do not matter.
            untracked = [each for each in objects if not declarations.of(each)]
            loose = [each for each in _loose_tensors(untracked) if each.shape in shapes]
            modules = torch_nn.submodules(filter(_is_a(torch.nn.Module), objects))
            copies = set(map(id, fsdp.gathered_copies(modules)))
            held = [each for each in torch_nn.tensors_of(modules) if id(each) not in copies]
            if any(len(s) and id(s) not in known for _, s in self._on_device([*held, *loose])):
                names.append(name)
        return names

    def host_state(self, optimizer: Optimizer) -> list[Callable[[], None]]:
        """The undos of the host state of an optimizer, its schedulers and tracked objects.

        One raises LookupError if the optimizer has since replaced a tensor on the device.
        """
        schedulers = map(SchedulerHandler, self._schedulers)
        own = [OptimizerHandler(optimizer), *(s for s in schedulers if s.optimizer is optimizer)]
        undos = [each.host_state() for each in own]
        for value in declarations.live():
            with observing(f"a tracked {type(value).__name__}"):
                undos.append(_contained(handler_for(value).host_state(), value))
        return undos

    def _note(self, tensors: Iterable[Any], record: int) -> None:
        for _, storage in self._on_device(tensors):
            self._known[storage] = _Known(self._known.get(storage, (record,))[0], None)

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


def _reached(variables: dict[str, Any]) -> list[Any]:
    return [value for _, value in search.walk(variables, for_tensors=True)]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return _leaves(list(value.values()))
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def _loose_tensors(objects: list[Any]) -> list[torch.Tensor]:
    """The tensors that these objects are or hold, apart from those of modules."""
    others = (each for each in objects if not issubclass(type(each), torch.nn.Module))
    held = [tensor for each in others for tensor in search.tensors_held(each)]
    return held + _state_of(filter(_is_a(Optimizer), objects))


def _state_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [tensor for each in optimizers for tensor in OptimizerHandler(each).tensors()]


def _contained(undo: Callable[[], None], value: Any) -> Callable[[], None]:
    """An undo that runs the user's code, whose error must not stop the others."""
    what = f"a tracked {type(value).__name__}"

    def call() -> None:
        with observing(what):
            undo()

    return call


def _is_a(kind: type) -> Callable[[Any], bool]:
    """An `isinstance` test that runs no `__class__` property of the user's."""
    return lambda value: issubclass(type(value), kind)
