"""Adapters for the private parts of DataLoader's workers, and of Hugging Face's streams."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data._utils import worker


def pose_as_only_worker(dataset: Any, seed: int) -> None:
    """Have `get_worker_info` say that this worker is the only one, and has this dataset."""
    if (info := copy.copy(worker.get_worker_info())) is not None:
        for name, value in {"id": 0, "num_workers": 1, "seed": seed, "dataset": dataset}.items():
            object.__setattr__(info, name, value)
        worker._worker_info = info


def is_hub_stream(dataset: Any) -> bool:
    """Whether this is an `IterableDataset` of Hugging Face's `datasets`."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return isinstance(kind, type) and isinstance(dataset, kind)


def hub_tables(dataset: Any) -> tuple[Any, Any] | None:
    """The Arrow tables of a Hugging Face `Dataset`: its rows, and the indices that it picks."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    if not (isinstance(kind, type) and isinstance(dataset, kind)):
        return None
    hub: Any = dataset
    return hub.data.table, None if hub._indices is None else hub._indices.table


def is_split_by_node(stream: Any) -> bool:
    return stream._distributed is not None


def is_shuffled(stream: Any) -> bool:
    """Whether `shuffle` was called on a Hugging Face stream, or on one that it is made from."""
    return any("Shuffled" in type(each).__name__ for each in _layers(stream))


def is_cut(stream: Any) -> bool:
    """Whether it has a `take` or a `skip`, whose samples depend on the order that it is read in."""
    return any(type(each).__name__.startswith(("Take", "Skip")) for each in _layers(stream))


def random_state(stream: Any) -> str:
    """The state of the generators that shuffle a Hugging Face stream, as text."""
    generators = (getattr(each, "generator", None) for each in _layers(stream))
    return repr([each.bit_generator.state for each in generators if each is not None])


def _layers(stream: Any) -> list[Any]:
    layers = [stream._ex_iterable]
    for each in layers:  # it grows
        layers += [each.ex_iterable] if hasattr(each, "ex_iterable") else []
        layers += getattr(each, "ex_iterables", ())
    return layers


@contextlib.contextmanager
def own_workers(loader: Any) -> Iterator[None]:
    """Give a pass in the block new workers. Persistent ones would drop the pass under way."""
    under_way, loader._iterator = loader._iterator, None
    try:
        yield
    finally:
        loader._iterator = under_way


def forget_workers(loader: Any) -> None:
    """Have the next pass start new workers, even if the loader's are persistent."""
    loader._iterator = None


def global_generators() -> list[Any]:
    """The objects behind Python's, torch's and NumPy's global random functions."""
    found = [random._inst, torch.default_generator]
    if numpy := sys.modules.get("numpy.random"):
        found.append(numpy.mtrand._rand)
    return found


def base_seed(iterator: Any) -> int:
    """The number from which the workers of a DataLoader's iterator took their seeds."""
    return int(iterator._base_seed)


def become_worker(number: int, base: int) -> None:
    """Give this worker the id and the seeds that DataLoader gives that one under this base seed."""
    info = copy.copy(worker.get_worker_info())
    for name, value in {"id": number, "seed": base + number}.items():
        object.__setattr__(info, name, value)
    worker._worker_info = info
    random.seed(base + number)
    torch.manual_seed(base + number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(worker._generate_state(base, number))
