"""Writes a rank's variables to a file as a cell begins, for a process that replaces that rank."""

import mmap
import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.engine.features.retries import heap
from ddp_notebook.engine.features.retries.blobs import Blob, Blobs
from ddp_notebook.engine.features.transfer import payloads
from ddp_notebook.engine.features.transfer.payloads import Context, Reference
from ddp_notebook.engine.features.transfer.process_bound import NotCopied
from ddp_notebook.training import model_records
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.registry import ObjectRegistry

_EXTRAS = "what is kept beside the variables"  # no variable has this name


@dataclass
class Contents:
    """What the file holds. Large tensors and arrays are in files of their own."""

    pickled: bytes
    storages: list[Blob]
    refused: dict[str, str]  # the variables that are not in it, with the reasons
    partial: list[str]  # those in which some part has given way to an object that raises
    needed: set[str]  # the names that the cell reads before it assigns them
    cwd: str
    path: list[str]


@dataclass
class Loaded:
    """A file's variables on a new rank, before they are assigned."""

    contents: Contents
    arrival: payloads.Arrival


@dataclass(eq=False)
class StartFile:
    """The file of one rank, for one cell. Only that rank's replacement ever reads it."""

    path: Path
    rank: int
    device: torch.device
    namespace: dict[str, Any]
    registry: ObjectRegistry

    def write(self, state: heap.Heap, blobs: Blobs, needed: set[str], extras: Any) -> Contents:
        """Write the variables that can be pickled. `assign` returns the `extras`."""
        refused = {name: f"it holds {what}" for name, what in state.stuck.items()}
        values = {name: v for name, v in state.variables.items() if name not in refused}
        arrays = {id(each): _reference(n, each, blobs) for n, each in enumerate(state.arrays)}
        references = {identity: each for identity, each in arrays.items() if each}
        context = Context(
            self.namespace, references, self.registry.key, self.rank, False, set(values), True
        )
        try:
            payload = self._pack(values, context, state, extras)
        except Exception:  # find what is at fault
            for name, value in list(values.items()):
                try:
                    payloads.pack({name: value}, context)
                except Exception as error:
                    refused[name] = str(error)
                    del values[name]
            payload = self._pack(values, context, state, extras)
        gone = {id(item) for _, item in payload.replaced}
        for name in (name for name, value in values.items() if id(value) in gone):
            refused[name] = f"a {type(values[name]).__name__} cannot be pickled"
        partial = [name for name, _ in payload.replaced if name in values and name not in refused]
        storages = list(map(blobs.put, payload.tensors))
        blobs.count(len(payload.pickled))
        contents = Contents(
            payload.pickled, storages, refused, partial, needed, os.getcwd(), list(sys.path)
        )
        data = pickle.dumps(contents)
        blobs.write(self.path.name, iter([memoryview(data)]), len(data))
        return contents

    def read(self) -> Contents:
        contents: Contents = pickle.loads(self.path.read_bytes())
        return contents

    def load(self, contents: Contents, blobs: Blobs) -> Loaded:
        """Unpickle the variables. This runs the user's code, and raises what that raises."""
        os.chdir(contents.cwd)
        sys.path[:] = dict.fromkeys([*contents.path, *sys.path])
        payload = payloads.Payload(contents.pickled, list(map(blobs.read, contents.storages)))
        arrays: dict[int, Any] = {}

        def resolve(reference: Reference) -> Any:
            if reference[1] not in arrays:
                arrays[reference[1]] = _array(reference, blobs)
            return arrays[reference[1]]

        return Loaded(contents, payloads.unpack(payload, self.namespace, self.device, resolve))

    def assign(self, loaded: Loaded) -> Any:
        """Make what was loaded this rank's variables. Returns the extras."""
        arrival = loaded.arrival
        gradients, per_rank, extras = arrival.values.pop(_EXTRAS)
        for tensor, gradient in gradients:
            tensor.grad = gradient
        for ddp, record in arrival.wrappers:
            torch_ddp.move_wrapper(ddp, self.device)
            model_records.adopt(ddp, record)
        own = set(map(id, per_rank))
        for value, _ in arrival.tracked:
            declarations.declare(value, per_rank=id(value) in own)
        for value, key in (*arrival.keys, *arrival.tracked):
            if key:
                self.registry.take_key(value, key)
        values = arrival.values.items()
        self.namespace.update({name: v for name, v in values if type(v) is not NotCopied})
        return extras

    def _pack(
        self, values: Mapping[str, Any], context: Context, state: heap.Heap, extras: Any
    ) -> payloads.Payload:
        gradients = [pair for pair in state.gradients if not torch_nn.is_shard(pair[0])]
        tracked = ((each, declarations.of(each)) for each in declarations.live())
        per_rank = [each for each, declared in tracked if declared and declared.per_rank]
        return payloads.pack({**values, _EXTRAS: (gradients, per_rank, extras)}, context)


def _reference(number: int, array: Any, blobs: Blobs) -> Reference | None:
    """What stands for an array in the pickle, so that its bytes are not copied into that."""
    order = "C" if array.flags.c_contiguous else "F"
    if heap.is_mapped(array) and isinstance(array.base, mmap.mmap):
        mode = "r" if array.mode == "r" else "r+"  # never one that would empty the file
        arguments = array.filename, array.dtype, mode, array.offset, array.shape, order
        return "mapped", number, pickle.dumps(arguments)
    if type(array).__name__ != "ndarray" or array.dtype.hasobject or not array.size or order != "C":
        return None
    blob = blobs.put(heap.array_bytes(array))
    return "array", number, pickle.dumps((blob, array.dtype, array.shape))


def _array(reference: Reference, blobs: Blobs) -> Any:
    details = pickle.loads(reference[2])
    if reference[0] == "mapped":
        return import_module("numpy").memmap(*details)
    blob, dtype, shape = details
    return blobs.read(blob).numpy().view(dtype).reshape(shape)
