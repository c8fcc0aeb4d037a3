"""Values to and from the notebook."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch

from ddp_notebook.engine.variables import Variables
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.training.wrapping import unwrap


class Exchange:
    """A push has two phases, so that it is assigned on every rank or on none."""

    def __init__(self, variables: Variables, device: torch.device) -> None:
        self._variables, self._device = variables, device
        self._staged: Mapping[str, Any] = {}

    def stage(self, names: list[str], pickled: bytes) -> None:
        """Load pushed values, one after another from one stream."""
        unpickler, staged = _Loader(pickled, self._device), {}
        self._staged = {}
        for name in names:
            try:
                staged[name] = unpickler.load()
            except Exception as error:
                raise ArgumentError(
                    f"{name} could not be loaded ({type(error).__name__}: {error}). Nothing was "
                    "pushed. Make it in a %%ddp cell instead."
                ) from None
        self._staged = staged

    def finish(self, keep: bool) -> None:
        """Assign what was staged, or drop it."""
        staged, self._staged = self._staged, {}
        if keep:
            self._variables.namespace.update(staged)

    def fetch(self, name: str) -> bytes:
        """A variable, pickled as a plain copy on the CPU."""
        value, buffer = self._variables.get(name), io.BytesIO()
        try:
            _PlainPickler(buffer).dump(value)
        except Exception as error:
            raise ArgumentError(
                f"{name} cannot be pickled ({error}). Pull the part of it that you need."
            ) from None
        return buffer.getvalue()


class _Loader(pickle.Unpickler):
    """Puts what was on the notebook's GPU on this rank's device, and not all on the same one."""

    def __init__(self, pickled: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(pickled))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), self._place, weights_only=False)
        return super().find_class(module, name)

    def _place(self, storage: Any, location: str) -> Any:
        on_cpu = "cpu" in (location, self._device.type)
        return storage if on_cpu else storage.to(device=self._device)


class _PlainPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        # Through a tuple, so that the notebook needs no function of ours to load it.
        if isinstance(item, torch.nn.Module) and unwrap(item) is not item:
            return tuple.__getitem__, ((unwrap(item),), 0)
        if type(item) is torch.Tensor and not (item.is_cpu and item.is_leaf):
            return tuple.__getitem__, ((item.detach().cpu(),), 0)
        return super().reducer_override(item)
