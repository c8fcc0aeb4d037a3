"""Works out what deleting a variable would free, from the counts of references to what it holds.

An object that has more references than the variable's own objects account for has another holder.
That may be anything: a cell's result, a class, a library's cache or autograd's graph.
"""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import torch

from ddp_notebook._compat import torch_nn, torch_storage
from ddp_notebook.engine.features.memory.storages import Search, Storages, is_tensor


def freed_by_deleting(
    name: str, namespace: Mapping[str, Any], device: torch.device, frames: Iterable[FrameType]
) -> int:
    """The bytes that are sure to be freed. The caller must hold no reference to the value.

    `frames` are an error's, whose variables are dropped before the next cell runs.
    """
    search, references = Search(device, [namespace]), Counter[int]()
    storages = search.under(namespace.get(name), references=references)
    references[id(namespace.get(name))] += 1
    _count_frames(search, frames, references)
    shared = [key for key in search.entered if _python_references(search, key) > references[key]]
    kept = Search(device, [namespace]).under(*(search.entered[key] for key in shared))
    kept |= _held_by_torch(search)
    return sum(size for address, size in storages.items() if address not in kept)


def _count_frames(search: Search, frames: Iterable[FrameType], references: Counter[int]) -> None:
    for frame in frames:
        variables = frame.f_locals  # before Python 3.13, a dict with references of its own
        held = [each for each in gc.get_referents(frame) if each is not variables]
        if type(variables) is dict:
            held += variables.values()
        references.update(map(id, held))
        search.under(*held, references=references)


def _python_references(search: Search, key: int) -> int:
    probe = {key: object()}  # has only the references that the counting itself makes
    return sys.getrefcount(search.entered[key]) - sys.getrefcount(probe[key])


def _held_by_torch(search: Search) -> Storages:
    """The storages that were found, and that some other tensor, a graph or a NumPy array uses."""
    tensors = list(filter(is_tensor, search.entered.values()))
    plain = {id(t): t for t in tensors if [*map(id, torch_nn.plain_parts(t) or ())] == [id(t)]}
    unknown = [each for each in tensors if id(each) not in plain]
    return search.of_tensors([*unknown, *torch_storage.used_elsewhere(list(plain.values()))])
