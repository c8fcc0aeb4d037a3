"""Gives each rank its share of a sequence that all ranks draw alike."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def share(
    items: Iterable[T], rank: int, world_size: int, *, pad: bool
) -> Iterator[tuple[int | None, T]]:
    """Every `world_size`th item with its position, as DistributedSampler deals them.

    Padding repeats one of the first items, and has no position.
    """
    first, count = list[T](), 0
    for count, item in enumerate(items, 1):
        if count <= world_size:
            first.append(item)
        if (count - 1) % world_size == rank:
            yield count - 1, item
    if pad and 0 < count % world_size <= rank:
        yield None, first[(rank - count % world_size) % len(first)]


def share_length(count: int, rank: int, world_size: int, *, pad: bool) -> int:
    return len(range(rank, count + (-count % world_size if pad else 0), world_size))


def seeded(
    make: Callable[[], Iterable[T]],
    seed: int,
    chunk: int,
    generators: Sequence[torch.Generator] = (),
) -> Iterator[list[T]]:
    """Lists of `chunk` items, drawn as if the random generators were seeded and had no other user.

    Those are Python's, NumPy's and torch's global ones on the CPU, and `generators`. Whenever the
    caller runs, they are as it had them.
    """
    own = (torch.default_generator, *generators)
    sources: list[Any] = [(g.get_state, g.set_state, g.manual_seed) for g in dict.fromkeys(own)]
    sources.append((random.getstate, random.setstate, random.seed))
    if numpy := sys.modules.get("numpy"):
        sources.append((numpy.random.get_state, numpy.random.set_state, numpy.random.seed))
    with _restoring(sources):
        for _, _, reseed in sources:
            reseed(seed % 2**32)
        items = iter(make())
        states = [get() for get, _, _ in sources]
    while True:
        with _restoring(sources):
            for (_, put, _), state in zip(sources, states, strict=True):
                put(state)
            drawn = list(itertools.islice(items, chunk))
            states = [get() for get, _, _ in sources]
        if not drawn:
            return
        yield drawn


@contextlib.contextmanager
def _restoring(sources: Sequence[Any]) -> Iterator[None]:
    states = [(put, get()) for get, put, _ in sources]
    try:
        yield
    finally:
        for put, state in states:
            put(state)
