"""Writes a rank's variables to a file as a cell begins, for a process that replaces that rank."""

import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.engine.features.retries import heap, memory
from ddp_notebook.engine.features.retries.blobs import Blobs
from ddp_notebook.engine.features.transfer import payloads
from ddp_notebook.engine.features.transfer.payloads import Context
from ddp_notebook.engine.features.transfer.process_bound import NotCopied
from ddp_notebook.training import model_records
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.registry import ObjectRegistry

_EXTRAS = "what is kept beside the variables"  # no variable has this name


@dataclass
class Contents:
    """What the file holds. Large tensors and arrays are in files of their own."""

    pickled: bytes
    memory: memory.Memory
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
        refused |= dict.fromkeys(_sharing(state), "it shares memory with an array or a tensor")
        values = {name: v for name, v in state.variables.items() if name not in refused}
        held = [each for _, each in state.arrays]
        arrays = list(filter(memory.is_plain, held))
        blobs.check_room(sum(each.nbytes for each in held if not memory.is_plain(each)))
        references = {id(each): ("array", n) for n, each in enumerate(arrays)}
        context = Context(
            self.namespace, references, self.registry.key, self.rank, False, set(values), True
        )
        try:
            payload = self._pack(values, context, state, extras)
        except Exception:  # find what is at fault
            for name, value in list(values.items()):
                try:
                    _pack_with_hooks({name: value}, context, state)
                except Exception as error:
                    refused[name] = str(error)
                    del values[name]
            payload = self._pack(values, context, state, extras)
        gone = {id(item) for _, item in payload.replaced}
        for name in (name for name, value in values.items() if id(value) in gone):
            refused[name] = f"a {type(values[name]).__name__} cannot be pickled"
        partial = [name for name, _ in payload.replaced if name in values and name not in refused]
        kept = memory.keep(payload.tensors, arrays, blobs)
        blobs.count(len(payload.pickled))
        contents = Contents(
            payload.pickled, kept, refused, partial, needed, os.getcwd(), list(sys.path)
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
        storages, arrays = contents.memory.load(blobs)
        payload = payloads.Payload(contents.pickled, storages)
        arrival = payloads.unpack(payload, self.namespace, self.device, lambda at: arrays[at[1]])
        return Loaded(contents, arrival)

    def assign(self, loaded: Loaded) -> Any:
        """Make what was loaded this rank's variables. Returns the extras."""
        arrival = loaded.arrival
        for name, (value, hooked) in list(arrival.values.items()):
            arrival.values[name] = value
            for tensor, hooks in hooked:
                torch_nn.set_tensor_hooks(tensor, hooks)
        gradients, per_rank, next_hook, extras = arrival.values.pop(_EXTRAS)
        # Or a later hook could take the key of one that has arrived.
        RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)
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
        beside = gradients, per_rank, RemovableHandle.next_id, extras
        return _pack_with_hooks({**values, _EXTRAS: beside}, context, state)


def _pack_with_hooks(
    values: Mapping[str, Any], context: Context, state: heap.Heap
) -> payloads.Payload:
    """Pickle each value with the hooks of its tensors, which torch leaves out."""
    pairs = {
        name: (value, [(each, torch_nn.tensor_hooks(each)) for each in state.hooked.get(name, ())])
        for name, value in values.items()
    }
    with heap.without_our_hooks(each for own in state.hooked.values() for each in own):
        return payloads.pack(pairs, context)


def _sharing(state: heap.Heap) -> list[str]:
    """The variables whose copy on a new rank would no longer share its memory with another."""
    items: list[tuple[str, Any]] = [(name, each) for name, each in state.arrays if each.size]
    items += [*state.buffers, *(("", each) for each in state.storages if each.is_cpu)]
    found = []
    for _, members in memory.overlapping(memory.span_of(each) for _, each in items):
        group = [items[n] for n in members]
        has_tensor = any(not name for name, _ in group)
        for name, each in group if group[1:] else ():
            if not memory.is_plain(each):
                found.append(name)
            elif has_tensor and (root := memory.mapping_of(each)) is not None and root.mode != "r":
                found.append(name)  # the tensor would be a copy, and no longer write to the file
    return list(filter(None, found))
