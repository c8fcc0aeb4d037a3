"""The samplers that give a rank its share: of a dataset's indices, or of a user's sampler."""

import contextlib
import functools
import itertools
import warnings
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from ddp_notebook.training import search
from ddp_notebook.training.data import agreement, comparing, fingerprints, partition, user_epochs
from ddp_notebook.training.data.epochs import EpochCounter
from ddp_notebook.training.data.passes import Pass

_CHUNK = 1024


class Share(EpochCounter, Sampler[Any]):
    """A sampler of this rank's draws, with padding optional.

    It looks its rank up when used, so a copy sent to another rank takes that rank's share.
    """

    _pending: Iterator[Any] | None = None
    _lengths: list[int] | None = None  # of the ranks' own data
    _has_waited = False
    is_alone = False  # no other rank gave its length in the last loop, so the next does not wait

    def __init__(self, *, pad: bool, shortest: bool, **counting: Any) -> None:
        super().__init__(**counting)
        self._pad, self._shortest = pad, shortest
        if self.is_padded_to_others:
            agreement.publish(f"{self.shared_name}/length", self._count() or 0)

    @property
    def is_sized(self) -> bool:
        return self._count() is not None

    @property
    def pad(self) -> bool:
        return self._pad

    @property
    def is_padded_to_others(self) -> bool:
        """Whether it is this rank's own data, which takes its length from all ranks'."""
        return self._pad and not self.shard and self.is_sized

    @property
    def knows_lengths(self) -> bool:
        return self._lengths is not None

    def start(self, batch_size: int) -> Pass:
        """Move to the next epoch, and return the record of its pass."""
        raise NotImplementedError

    def draws(self, record: Pass, skip: int = 0) -> Iterator[Any]:
        """A pass's draws after the first `skip`. Raises ValueError if they are not as before."""
        raise NotImplementedError

    @contextlib.contextmanager
    def giving(self, draws: Iterator[Any]) -> Iterator[None]:
        """An iteration that takes its first item within the block gives these draws."""
        self._pending = draws
        try:
            yield
        finally:
            self._pending = None

    def __iter__(self) -> Iterator[Any]:
        if (draws := self._pending) is None:  # the user reads the sampler itself
            record = Pass(bounded=True)
            record.epoch, record.seed = self.epoch, self.seed
            draws = self.draws(record)
        yield from draws

    def __len__(self) -> int:
        if (count := self._count()) is None:
            raise TypeError("This loader has no length, since its sampler has none.")
        if not self.is_padded_to_others:
            return partition.share_length(count, *self.place, pad=self._pad)
        if self._lengths is None:
            name, wait = f"{self.shared_name}/length", not self._has_waited
            self._lengths, self._has_waited = agreement.published(name, wait=wait), True
        if not self._lengths or count not in self._lengths:  # it is read alone, or has changed
            return count
        if not count and any(self._lengths) and not self._shortest:
            raise ValueError(
                f"loader: rank {dist.get_rank()} has no samples to repeat while the others go on. "
                "Give every rank some data, or pass pad=False."
            )
        return min(self._lengths) if self._shortest else max(self._lengths)

    def _length_in(self, record: Pass) -> int:
        return len(self) if record.length is None else record.length

    def _count(self) -> int | None:
        """How many draws there are to share."""
        raise NotImplementedError


class ShardSampler(Share):
    """A sampler of this rank's indices, as DistributedSampler gives them."""

    def __init__(self, dataset: Sized, **sharing: Any) -> None:
        self._dataset = dataset
        super().__init__(**sharing)

    def start(self, batch_size: int) -> Pass:
        length = len(self) if self._shuffle else 0  # a fixed order stays as it is
        self.begin(record := Pass(), batch_size=batch_size, length=length)
        return record

    def draws(self, record: Pass, skip: int = 0) -> Iterator[Any]:
        seed = record.seed + (record.epoch or 0) if self._shuffle else None
        (rank, world_size), n = self.place, len(self._dataset)
        share = range(rank, self._length_in(record) * world_size, world_size)

        record.order = "" if seed is None else str(seed)
        record.redraw = functools.partial(
            _rotated, n, seed, share, record.offset, record.skipped_draws, mark_padding=True
        )
        return _rotated(n, seed, share, record.offset, record.skipped_draws + skip)

    def _count(self) -> int:
        return len(self._dataset)


def _rotated(
    n: int, seed: int | None, share: range, offset: int, skip: int, *, mark_padding: bool = False
) -> Iterator[Any]:
    """The indices at a share's positions, whose first `offset` come last, after `skip` of them."""
    first, last = share[offset:], share[:offset]
    for positions in filter(None, (first[skip:], last[max(0, skip - len(first)) :])):
        yield from partition.indices(n, seed, positions, mark_padding=mark_padding)


class SamplerShare(Share):
    """A sampler of this rank's turns of `source`, which all ranks draw with one seed."""

    _held: Sequence[tuple[str, Any, int]] = ()  # its lists as the last pass began, with checksums

    def __init__(
        self, source: Any, *, batches: bool, generator: torch.Generator | None, **sharing: Any
    ) -> None:
        for each in _layers(source) if sharing["shard"] else ():
            if getattr(each, "num_replicas", 1) > 1 and hasattr(each, "rank"):
                raise TypeError(
                    f"loader shards its sampler, and this {type(each).__name__} is already one "
                    "rank's share. Leave it out and pass shuffle=True, or pass shard=False."
                )
        self.source, self._batches = source, batches
        generator = next(iter(_generators(source)), generator)
        super().__init__(shuffle=True, generator=generator, **sharing)
        self.watch(_layers(source))

    def start(self, batch_size: int) -> Pass:
        self.watch(_layers(self.source))
        self._held = [(*each, fingerprints.of_value(each[1])) for each in _lists(self.source)]
        self.begin(record := Pass(bounded=not isinstance(self.source, Sized)))
        return record

    def changed_in_place(self) -> list[str]:
        """The source's lists and arrays that have changed since the last pass began."""
        return [name for name, each, then in self._held if fingerprints.of_value(each) != then]

    def draws(self, record: Pass, skip: int = 0) -> Iterator[Any]:
        epoch, kind = record.epoch or 0, type(self.source).__name__
        if record.order:  # it has been drawn before
            if any(isinstance(each, Iterator) for each in _layers(self.source)):
                raise ValueError(f"its {kind} can be read only once")
            with record.generators.at({}):  # its `set_epoch` may seed them
                user_epochs.tell(self.sources, epoch)
        seed, generators = record.seed + epoch, _generators(self.source)
        chunks = partition.seeded(lambda: map(self._copied, self.source), seed, _CHUNK, generators)
        chunks = user_epochs.reading(self.sources, chunks)
        chunks = _repeatable(chunks, record) if record.generators else chunks
        first = next(chunks, [])
        order = str(fingerprints.of_draws(first))
        if record.order not in ("", order):
            raise ValueError(f"its {kind} draws another order when it is read again")
        is_new, record.order = not record.order, order
        if is_new and record.name and self.shard:
            comparing.require_same_draws(record)
        if is_new and record.skipped_draws and record.loaded.get("order", "") not in ("", order):
            warnings.warn(
                f"loader: on rank {dist.get_rank()}, its {kind} draws another order than before "
                "the checkpoint, so this pass repeats some samples and leaves out others. Have "
                "the order depend only on the epoch and on the sampler's generators.",
                stacklevel=3,
            )
        record.forget_draws()
        draws = itertools.chain(first, itertools.chain.from_iterable(chunks))
        own = partition.share(draws, *self.place, pad=self._pad)
        if self.is_padded_to_others and (length := self._length_in(record)) != self._count():
            padding = zip(itertools.repeat(None), itertools.cycle(first))
            own = itertools.islice(itertools.chain(own, padding), length)
        noted = _noted(itertools.islice(own, record.skipped_draws, None), record)
        deque(itertools.islice(noted, skip), maxlen=0)
        return noted

    def _count(self) -> int | None:
        return len(self.source) if isinstance(self.source, Sized) else None

    def _copied(self, draw: Any) -> Any:
        """A batch as a new list, since a batch sampler may reuse its own, or give an array."""
        if getattr(draw, "ndim", 0) == 1:
            return draw.tolist()
        return list(draw) if self._batches or isinstance(draw, list) else draw


def _repeatable(chunks: Iterator[list[Any]], record: Pass) -> Iterator[list[Any]]:
    """The same chunks. Those that the pass has had before get the same random numbers again."""
    own, states = record.generators, record.first_states
    for n in itertools.count():
        with own.at(states) if n < record.chunks else contextlib.nullcontext():
            before, chunk, after = own.states(), next(chunks, None), own.states()
        own.sampled |= {p for p in after if after[p] != before[p]}
        if n == 0:
            own.inherited = after
        if n == record.chunks == 0:
            record.first_states = before
        elif n >= record.chunks:
            record.interleaved |= {p for p in after if after[p] != before[p] != states[p]}
        record.chunks, states = max(record.chunks, n + 1), after
        if chunk is None:
            return
        yield chunk


def _noted(own: Iterator[tuple[int | None, Any]], record: Pass) -> Iterator[Any]:
    for position, draw in own:
        padding = [None] * len(draw) if type(draw) is list else None
        record.note(padding if position is None else draw)
        yield draw


def _layers(sampler: Any) -> list[Any]:
    """A sampler, and those inside it, as a BatchSampler has one."""
    inner = getattr(sampler, "sampler", None)
    return [sampler, *(() if inner is None or inner is sampler else _layers(inner))]


def _lists(sampler: Any) -> Iterator[tuple[str, Any]]:
    """The lists, dicts and arrays that a sampler holds, by their paths."""
    for depth, layer in enumerate(_layers(sampler), 1):
        for name, each in search.attributes(layer).items():
            kind = type(each)
            if issubclass(kind, list | dict | torch.Tensor) or kind.__name__ == "ndarray":
                yield "sampler." * depth + name, each


def _generators(sampler: Any) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in _layers(sampler))
    return [each for each in found if isinstance(each, torch.Generator)]
