"""A rank's end of `push` and `pull`. `records.requests` describes each step."""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddp_notebook._compat import fsdp, torch_nn
from ddp_notebook.engine.features.transfer import shards
from ddp_notebook.engine.features.transfer.held_values import HeldValues
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.runtime.device import Accelerator, bytes_of
from ddp_notebook.engine.runtime.device_thread import DriverBlocked
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.functions import HELD
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.serialization import definitions, fingerprints
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.scattered import ScatteredBytes
from ddp_notebook.serialization.unpacking import Arrival
from ddp_notebook.training.state import declarations, tracking
from ddp_notebook.training.wrapping import unwrap

_SHARDED = "holds only this rank's shard. Gather it with get_model_state_dict, and pull that"
_DOWNLOAD_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 100e6


class Exchange:
    """One transfer at a time. A push is staged first, so it is assigned on every rank or none.

    The bytes themselves pass through `write` and `read`, on the side thread.
    """

    def __init__(
        self, variables: Variables, accelerator: Accelerator, before_read: Callable[[], None]
    ) -> None:
        self._variables, self._before_read = variables, before_read
        self._accelerator, self._device = accelerator, accelerator.device
        self._dependencies: dict[str, Any] = {}  # constants and definitions sent only as needed
        self._arrival: Arrival | None = None
        self._data = ScatteredBytes([])
        self._staged: Mapping[str, Any] = {}
        self._shards: list[Any] = []
        self._gathered: dict[str, Any] = {}  # the values that hold them
        self._wholes: dict[int, Any] | None = None  # by the ids of the shards
        self.held = HeldValues(variables, self._device)

    def holdings(self) -> Holdings:
        """The classes and variables here, apart from those that came only as dependencies."""
        return Holdings(frozenset(fingerprints.own_classes()), frozenset(self._own_names()))

    def _own_names(self) -> set[str]:
        namespace = self._variables.namespace
        return set(namespace) - {
            n for n, value in self._dependencies.items() if namespace.get(n) is value
        }

    def expect(self, manifest: Manifest) -> None:
        self._arrival = Arrival(manifest)
        self._data = self._arrival.data

    def write(self, start: int, data: Any) -> None:
        self._data.write(start, data)

    def stage(self) -> None:
        assert self._arrival is not None
        try:
            self._staged = self._arrival.load(str(self._device))
        except SerializationError as error:
            raise ArgumentError(
                f"{error.name} could not be loaded ({error}). Nothing was pushed. "
                "Make it in a %%ddp cell instead."
            ) from None

    def offer(self, names: list[str], theirs: Holdings) -> Manifest | None:
        self._before_read()
        if self._wholes is None:
            values, models = self._look_up(names)
            if models:
                return None
        else:
            values = self._gathered  # a property might give other tensors the second time
        substitution = Substitution(self._wholes)
        try:
            manifest, self._data = pack(values, theirs, substitution)
        except SerializationError as error:
            if substitution.needs_gathering:
                return None
            raise shards.unpicklable(error) from None
        return manifest

    def find_shards(self, names: list[str]) -> list[tuple[str, tuple[int, ...]]]:
        self._before_read()
        models = self._look_up(names)[1]
        for model in models:  # a forward leaves the outermost parameters whole
            model.reshard()
        self._gathered = self._look_up(names)[0]
        # All ranks of a model must reshard it, even if what is pulled turns out to have no shard.
        firsts = [next(filter(shards.is_gatherable, each.parameters()), None) for each in models]
        self._shards = shards.find(self._gathered) or shards.find({names[0]: firsts})
        return list(map(shards.describe, self._shards))

    def _look_up(self, names: list[str]) -> tuple[dict[str, Any], list[Any]]:
        """The values of these names or paths, and the FSDP2 models whose parts are among them."""
        values, models, held = {}, list[Any](), self.held.by_name
        for name in names:
            found = [held[name]] if name in held else self._variables.along(name)
            *holders, values[name] = found
            if not issubclass(type(values[name]), torch.nn.Module | torch.Tensor):
                continue
            if any(torch_nn.is_instance(each, "FullyShardedDataParallel") for each in found):
                raise ArgumentError(f"{name} {_SHARDED}.")
            models += filter(fsdp.is_module, map(torch_nn.uncompiled, holders))
        return values, models

    def gather_shards(self, target: int) -> None:
        self._wholes = shards.gather(self._shards, target, self._device)

    def read(self, start: int, stop: int) -> pickle.PickleBuffer:
        return pickle.PickleBuffer(self._data.read(start, stop, self._downloaded))

    def finish(self, keep: bool) -> None:
        if keep and self._arrival:
            self._assign(self._arrival)
        self._arrival, self._data, self._staged = None, ScatteredBytes([]), {}
        self._shards, self._gathered, self._wholes = [], {}, None

    def _assign(self, arrival: Arrival) -> None:
        own, needed = self._own_names(), arrival.manifest.needed
        asked = {name: value for name, value in self._staged.items() if name not in needed}
        if held := {name: asked.pop(name) for name in HELD if name in asked}:
            self.held.put(held, arrival)
        # pickle finds a class by its name, as torch.save and DataLoader's workers need it to.
        extra = {c.__name__: c for c in arrival.classes if c.__name__ == c.__qualname__}
        extra |= {name: self._staged[name] for name in needed}
        extra = {name: v for name, v in extra.items() if name not in own and name not in asked}
        for name, value in asked.items():
            if declared := declarations.of(self._variables.namespace.get(name)):
                with contextlib.suppress(TypeError, ValueError):  # it is another kind of thing now
                    tracking.track(value, per_rank=declared.per_rank)
        self._variables.namespace.update(extra | asked)
        self._dependencies = {
            name: value for name, value in self._dependencies.items() if name not in asked
        }
        self._dependencies |= {name: v for name, v in extra.items() if not definitions.is_state(v)}

    def _downloaded(self, storage: Any) -> Any:
        """Copy a storage to the CPU on a free stream, since the rank's own may be stuck."""
        copy = torch.empty(len(storage), dtype=torch.uint8, device="cpu")
        accelerator, own = self._accelerator, storage.device == self._device

        def download() -> None:
            with accelerator.free_stream() if own else contextlib.nullcontext():
                copy.copy_(bytes_of(storage))

        try:
            accelerator.ask(download, _DOWNLOAD_SECONDS + len(storage) / _SLOWEST_BYTES_PER_SECOND)
        except DriverBlocked:
            raise ArgumentError(
                f"The driver of {storage.device} is blocked behind work that does not end, so its "
                "tensors cannot be read. Pull them from another rank, with --rank."
            ) from None
        return copy.untyped_storage()


class Substitution:
    """What travels in place of each object. `wholes` is None until shards have been gathered."""

    def __init__(self, wholes: Mapping[int, Any] | None = None) -> None:
        self._wholes, self._modules = wholes, dict[int, Any]()
        self.needs_gathering = False

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if self._wholes is None and (shards.is_gatherable(item) or fsdp.is_module(item)):
            self.needs_gathering = True
            raise TypeError("it is sharded")
        if self._wholes and id(item) in self._wholes:
            return self._wholes[id(item)]
        if issubclass(kind, torch.nn.Module):
            return self._modules.setdefault(id(item), fsdp.without_sharding(unwrap(item)))
        if issubclass(kind, torch.Tensor):
            if torch_nn.is_shard(item):
                raise TypeError(f"a tensor in it {_SHARDED}")
            return item if item.is_leaf else item.detach()
        if kind is torch.Generator and item.device.type != "cpu":
            raise TypeError(f"it holds a generator on {item.device}")
        return torch_nn.uncompiled_function(item)
