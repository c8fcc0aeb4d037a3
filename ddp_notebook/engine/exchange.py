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

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._staged: Mapping[str, Any] = {}

    def stage(self, names: list[str], pickled: bytes) -> None:
        """Load pushed values, one after another from one stream."""
        unpickler, staged = pickle.Unpickler(io.BytesIO(pickled)), {}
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


class _PlainPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        # Through a tuple, so that the notebook needs no function of ours to load it.
        if isinstance(item, torch.nn.Module) and unwrap(item) is not item:
            return tuple.__getitem__, ((unwrap(item),), 0)
        if type(item) is torch.Tensor and not (item.is_cpu and item.is_leaf):
            return tuple.__getitem__, ((item.detach().cpu(),), 0)
        return super().reducer_override(item)
