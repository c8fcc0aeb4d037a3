"""Gives each rank its share of a sequence that all ranks draw alike."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ddp_notebook.training.generators import States, set_states, states

T = TypeVar("T")
_LISTED_TOGETHER = 4096  # indices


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


def indices(
    n: int, seed: int | None, positions: range, *, mark_padding: bool = False
) -> Iterator[Any]:
    """The indices at these positions of `range(n)`, which is shuffled if there is a `seed`.

    A position past the end is padding. It repeats an index, or with `mark_padding` gives None.
    """
    real = range(positions.start, min(positions.stop, n), positions.step)
    padding = [position % n for position in positions[len(real) :]]
    if seed is None:
        yield from real
    else:
        order = torch.randperm(n, generator=torch.Generator().manual_seed(seed), device="cpu")
        padding = [int(order[position]) for position in padding]
        for part in order[real.start : real.stop : real.step].split(_LISTED_TOGETHER):
            yield from part.tolist()
    yield from [None] * len(padding) if mark_padding else padding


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
    own = list(dict.fromkeys(generators))

    def read() -> tuple[States, list[torch.Tensor]]:
        return states(), [each.get_state() for each in own]

    def write(shared: States, others: Sequence[torch.Tensor]) -> None:
        set_states(shared)
        for generator, state in zip(own, others, strict=True):
            generator.set_state(state)

    @contextlib.contextmanager
    def callers_kept() -> Iterator[None]:
        callers = read()
        try:
            yield
        finally:
            write(*callers)

    with callers_kept():
        reseeds: list[Any] = [
            random.seed,
            *(g.manual_seed for g in (torch.default_generator, *own)),
        ]
        reseeds += [numpy.random.seed] if (numpy := sys.modules.get("numpy")) else []
        for reseed in reseeds:
            reseed(seed % 2**32)
        items = iter(make())
        ours = read()
    while True:
        with callers_kept():
            write(*ours)
            drawn = list(itertools.islice(items, chunk))
            ours = read()
        if not drawn:
            return
        yield drawn
