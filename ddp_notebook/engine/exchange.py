"""Values to and from the notebook."""

import pickle
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ddp_notebook.cargo.packing import CargoError, pack
from ddp_notebook.cargo.tape import Tape
from ddp_notebook.cargo.unpacking import Arrival
from ddp_notebook.engine.variables import Variables, kind_of
from ddp_notebook.records.cargo import Manifest
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.training import internals
from ddp_notebook.training.wrapping import unwrap

_SHARDED = (
    "holds only this rank's shard. Gather it in a %%ddp cell first, with full_tensor(), "
    "get_model_state_dict or consolidate_state_dict, and pull that"
)


class Exchange:
    """A push has two phases, so that it is assigned on every rank or on none.

    The bytes themselves pass through `write` and `read`, on the side thread.
    """

    def __init__(self, variables: Variables, given: Mapping[str, Any]) -> None:
        self._variables, self._given = variables, given
        self._arrival: Arrival | None = None
        self._tape = Tape([])
        self._staged: Mapping[str, Any] = {}

    def expect(self, manifest: Manifest) -> None:
        """Make room for a push."""
        self._arrival = Arrival(manifest)
        self._tape = self._arrival.tape

    def write(self, start: int, data: Any) -> None:
        """Take a part of a push."""
        self._tape.write(start, data)

    def stage(self) -> None:
        """Load what was pushed."""
        assert self._arrival is not None
        try:
            self._staged = self._arrival.load(str(self._given["device"]), self._given)
        except CargoError as error:
            raise ArgumentError(
                f"{error.name} could not be loaded ({error}). Nothing was pushed. "
                "Make it in a %%ddp cell instead."
            ) from None

    def offer(self, names: list[str], their_classes: Collection[str]) -> Manifest:
        """Get these variables ready to be read, without their DDP and compile wrappers."""
        values = {name: self._variables.get(name) for name in names}
        for name, value in values.items():
            if kind_of(value) == "sharded":
                raise ArgumentError(f"{name} {_SHARDED}.")
        try:
            manifest, self._tape = pack(values, their_classes, _plain)
        except CargoError as error:
            raise ArgumentError(
                f"{error.name} cannot be pickled ({error}). Nothing was pulled. "
                "Pull the part of it that you need."
            ) from None
        return manifest

    def read(self, start: int, stop: int) -> pickle.PickleBuffer:
        """A part of what was offered."""
        return pickle.PickleBuffer(self._tape.read(start, stop))

    def finish(self, keep: bool) -> None:
        """End a transfer. Assign what was staged, or drop it."""
        if keep:
            self._variables.namespace.update(self._staged)
        self._arrival, self._tape, self._staged = None, Tape([]), {}


def _plain(item: Any) -> Any:
    kind = type(item)
    if issubclass(kind, torch.nn.Module):
        return unwrap(item)
    if issubclass(kind, torch.Tensor):
        if internals.is_shard(item):
            raise TypeError(f"a tensor in it {_SHARDED}")
        return item if item.is_leaf else item.detach()
    if kind is torch.Generator and item.device.type != "cpu":
        raise TypeError(f"it holds a generator on {item.device}")
    return internals.uncompiled_function(item)
