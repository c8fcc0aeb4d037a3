"""Splits an iterable dataset over ranks and workers, and ends its passes on all ranks together."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from ddp_notebook._compat import data_workers
from ddp_notebook.training import generators, process
from ddp_notebook.training.data import agreement, comparing, fingerprints, partition, user_epochs
from ddp_notebook.training.data.passes import Pass, PassIterator

_FIRST_SAMPLES = 32  # that all go into a stream's checksum


class Batch(NamedTuple):
    value: Any  # what the user gets
    keys: Any  # of its samples
    checksum: int  # of the stream up to the turn in which this batch began


class StreamShare(IterableDataset[Any]):
    """A stream of this worker's samples of `source`, each with its position and a checksum.

    Padding has no position. Every worker of every rank reads the whole stream with the same random
    numbers, and keeps its own batches. A Hugging Face stream whose order does not matter is split
    by that library.
    """

    _shard = _in_order = True  # for loaders that an earlier release has pickled
    _marks_end = _drop_last = False

    def __init__(
        self,
        source: Any,
        *,
        seed: int,
        shared_name: str,
        shuffle: bool,
        pad: bool,
        shard: bool,
        in_order: bool,
        batch_size: int,
        worker_init_fn: Callable[[int], None] | None,
    ) -> None:
        hub = data_workers.is_hub_stream(source)
        if shuffle and not hub:
            raise TypeError(
                f"loader cannot shuffle a {type(source).__name__}, which has no indices. Leave out "
                "shuffle=True, and shuffle in its __iter__."
            )
        # Another order of reading would put other samples before a `take` or a `skip`.
        cut = hub and data_workers.is_cut(source)
        self.source = source.shuffle(seed=seed) if shuffle and not cut else source
        self._seed, self._pad, self._batch_size = seed, pad, batch_size
        self._user_init, self._worker, self._reshuffles = worker_init_fn, (0, 1), shuffle and cut
        self._already_split = hub and (not shard or data_workers.is_split_by_node(source))
        self._shard, self._in_order = shard, in_order
        self._by_library = (shuffle and not cut) or self._already_split
        # An epoch would reorder the files of a stream that was never shuffled.
        fixed = cut or (hub and not data_workers.is_shuffled(self.source))
        self._takes_epoch = hasattr(source, "set_epoch") and not fixed
        if hub and not self._already_split:
            _require_one_seed(source, shared_name)
        self.with_epochs = [source] * self._takes_epoch
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu")
        self._rank, self._world_size = self._place()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        if self._by_library or not isinstance(self.source, Sized):
            kind = type(self.source).__name__
            raise TypeError(f"This loader has no length, since its {kind} has none.")
        return partition.share_length(len(self.source), self._rank, self._world_size, pad=self._pad)

    @property
    def can_take_seed(self) -> bool:
        """Whether its seed is this rank's own, and has not gone into a library's shuffle."""
        return not self._shard and not self._by_library

    @property
    def is_dealt(self) -> bool:
        """Whether the ranks take turns of one stream, and so have as many batches."""
        return self._shard and not self._by_library

    def _place(self) -> tuple[int, int]:
        return (dist.get_rank(), dist.get_world_size()) if self._shard else (0, 1)

    def begin(self, seed: int, epoch: int, *, persistent_workers: bool, drop_last: bool) -> None:
        """Prepare a pass, in the rank's own process. Workers have no group to ask."""
        self._rank, self._world_size = self._place()
        self._seed, self._marks_end, self._drop_last = seed, persistent_workers, drop_last
        (self._epoch.share_memory_() if persistent_workers else self._epoch).fill_(epoch)

    def start_worker(self, number: int) -> None:
        """DataLoader's `worker_init_fn`. It keeps the source from splitting itself by worker."""
        info = get_worker_info()
        assert info is not None
        if not self._by_library:
            self._worker = info.id, info.num_workers
            data_workers.pose_as_only_worker(self.source, self._seed)
        if self._user_init:
            self._user_init(0 if not self._by_library else number)

    def __iter__(self) -> Iterator[tuple[int | None, Any, int]]:
        samples: Iterator[Any] = self._samples()
        return self._with_end(samples) if self._marks_end and get_worker_info() else samples

    def _with_end(self, samples: Iterator[Any]) -> Iterator[Any]:
        """The samples, and then a batch that ends in None, to carry the worker's final state."""
        size, count = self._batch_size, 0
        for sample in samples:
            count += 1
            yield sample
        if self._drop_last:  # a short batch is dropped with it
            yield from [None] * (size - count % size)
        else:  # empty tuples fill a short batch
            yield from [()] * (-count % size) + [None] * size

    def _samples(self) -> Iterator[tuple[int | None, Any, int]]:
        epoch, source, rank, world_size = (
            int(self._epoch),
            self.source,
            self._rank,
            self._world_size,
        )
        source = source.shuffle(seed=self._seed + epoch) if self._reshuffles else source
        if self._by_library and not self._already_split:
            split = import_module("datasets.distributed").split_dataset_by_node
            source = split(source, rank, world_size)
        if self._takes_epoch:
            user_epochs.tell([source], epoch)
        if self._by_library:  # the ranks read different samples, in an order that the epoch decides
            order = epoch if self._takes_epoch or self._reshuffles else 0
            return ((n, sample, order) for n, sample in enumerate(source))
        data_workers.pose_as_only_worker(source, self._seed + epoch)
        (worker, workers), size = self._worker, self._batch_size

        def own() -> Iterator[tuple[int | None, Any, int]]:
            # Batches that come in any order can only be compared by what all of them know.
            read = _Checksummed(source, size * world_size if self._in_order else None)
            dealt = enumerate(partition.share(read, rank, world_size, pad=self._pad))
            return (
                (position, sample, read.checksum)
                for n, (position, sample) in dealt
                if n // size % workers == worker
            )

        chunks = partition.seeded(own, self._seed + epoch, size)
        return itertools.chain.from_iterable(
            user_epochs.reading([source] * self._takes_epoch, chunks)
        )


class _Checksummed:
    """A stream with a `checksum` of its first samples, and of later ones at growing intervals.

    That changes only as a `turn` of samples begins, which is where every rank has read as far.
    """

    def __init__(self, source: Iterable[Any], turn: int | None) -> None:
        self._source, self._turn, self.checksum = source, turn, 0

    def __iter__(self) -> Iterator[Any]:
        samples = itertools.chain(self._source)  # which stays at its end
        running = position = 0
        due: int | None = 0
        for sample in samples:
            running = zlib.crc32(fingerprints.of_value(sample).to_bytes(4, "big"), running)
            if position == due:
                self.checksum, due = running, self._turn and (2 * position or self._turn)
            yield sample
            position += 1
            if due is None:
                yield from samples
            elif position >= _FIRST_SAMPLES:
                yield from itertools.islice(samples, due - position)
                position = due


def _require_one_seed(stream: Any, shared_name: str) -> None:
    own = zlib.crc32(data_workers.random_state(stream).encode())
    if agreement.differing(f"{shared_name}/stream", str(own)):
        raise ValueError(
            f"loader: this stream is shuffled in another way on rank {dist.get_rank()} than on "
            "other ranks, so samples would be repeated and lost. Give it one seed on all ranks, "
            "as in dataset.shuffle(seed=0)."
        )


@dataclass(frozen=True)
class KeepingKeys:
    """A `collate_fn` for `StreamShare`, which returns a `Batch`, or None at a worker's end."""

    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> Batch | None:
        if (samples[-1] if self.batched else samples) is None:
            return None
        if not self.batched:
            return Batch(self.collate(samples[1]), samples[0], samples[2])
        keys, values, checksums = map(list, zip(*filter(None, samples), strict=True))
        return Batch(self.collate(values), keys, checksums[0])


class StreamIterator(PassIterator):
    """A pass over a stream. With `pad`, it has as many batches on each rank that reads it.

    That is as many as the longest stream has, or as the `shortest`. A rank that has run out starts
    again, and those batches count as padding. The ranks agree before each batch but the first, in
    an all-reduce, once they have found through the store that all of them read this pass.

    `begin(again)` starts to read the stream. With `again`, it leaves a read under way as it is.
    """

    def __init__(
        self,
        begin: Callable[[bool], Iterator[Batch]],
        record: Pass,
        *,
        loader: str,
        pad: bool,
        shortest: bool,
        shard: bool,
        dealt: bool,
    ) -> None:
        self._pad, self._shortest = pad and dist.get_world_size() > 1, shortest
        self._loader, self._shard, self._dealt = loader, shard, dealt
        self._begin, self._to_skip = begin, record.skipped_batches
        self._held: list[Batch | None] = []  # while the ranks agree, which a fault may cut short
        self._first_checksum: int | None = None
        self._checksum, self._ran_out = 0, False
        self._padding: Iterator[Batch] = iter(())
        self._cell: str | None = None
        self._meetings: list[agreement.Meeting] = []
        self._loops: list[str | None] = []  # the last is the loop's name, just after its collective
        self._loop: str | None = None
        self._checksums: dict[int, int] = {}  # by the batch, at growing intervals
        self._asked, self._together = 0, False
        super().__init__(
            _lazily(begin), record, reopen=lambda _: begin(True), compare=self._loops.append
        )

    def __len__(self) -> int:
        raise TypeError("The iterator of a stream has no length.")

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except StopIteration:
            latest = [] if self._together else list(self._checksums)[-2:]
        for n in latest:  # a rank may have one batch fewer, and so lack the last
            self._require_same_order(self._record.occasion, n, self._checksums[n])
        raise StopIteration

    def _require_same_order(self, name: str, batch: int, checksum: int) -> None:
        if self._shard:
            comparing.require_same_order(self._record, f"{name}/{batch}", str(checksum))

    def _go_back(self, n: int) -> None:
        first = next(batches := self._reopen(0), None)
        if first is None or self._first_checksum not in (None, first.checksum):
            raise ValueError("its stream gives other samples, or none, when it is read again")
        self._batches, self._held = itertools.chain([first], batches), []
        self._reading = self._lost_place = self._ran_out = False
        self._first_checksum = None
        self._record.batches, self._to_skip = 0, self._record.skipped_batches
        self._record.forget_draws()

    def _take(self, *, seeking: bool) -> Any:
        record = self._record
        if record.finished and not seeking:
            raise StopIteration
        if self._to_skip:  # a resumed pass has to read those batches again
            with generators.preserved(), self._replaying():
                while self._to_skip:
                    self._to_skip -= 1
                    if self._next_own() is None:
                        next(self._padding, None)
        self._held = self._held or [self._next_own()]
        [batch] = self._held
        if record.skipped_batches + record.batches == 0:
            goes_on = self._has_first(batch)
        elif seeking:
            goes_on = batch is not None or (self._pad and not self._dealt and not self._shortest)
        else:
            goes_on = self._agree(batch is not None)
        if goes_on and batch is None:
            batch = next(self._padding, None)
        if not goes_on or batch is None:
            raise StopIteration
        self._held = []
        record.note(batch.keys)
        record.batches += 1
        return batch.value

    def _replaying(self) -> AbstractContextManager[None]:
        """A block in which the stream's own generators are as they were when the pass began."""
        record = self._record
        if record.loaded.get("is_level", True):
            return record.generators.at(record.first_states)
        record.generators.set_states(record.first_states)  # the saved ones are of another place
        return nullcontext()

    def _next_own(self) -> Batch | None:
        if self._ran_out:  # with persistent workers, the padding reuses the iterator
            return None
        try:
            batch: Batch = self._read(self._batches)
        except StopIteration:
            self._ran_out = True
            return None
        if self._first_checksum is None:
            self._first_checksum = batch.checksum
            self._record.order = str(batch.checksum)
            if self._pad and not self._dealt:
                self._padding = _padding(self._begin, batch)
        self._checksum = batch.checksum
        return batch

    def _has_first(self, batch: Batch | None) -> bool:
        if batch is None and self._pad:
            raise ValueError(
                f"loader: the stream has no batch for rank {dist.get_rank()}. Give it more samples "
                "or a smaller batch_size. If it can be read only once, make it again. If Hugging "
                "Face splits it by file and some are empty, shuffle it yourself and leave out "
                "shuffle=True."
            )
        if batch is not None and self._shard and not self._pad:  # no all-reduce will compare it
            comparing.require_same_stream(self._record, self._checksum)
        return batch is not None

    def _agree(self, has_more: bool) -> bool:
        """Whether the pass goes on. Raises ValueError if the ranks' streams differ."""
        own = [int(has_more), self._checksum, self._record.epoch or 0]
        loop = self._loops.pop() if self._loops else None
        self._loop, n = loop or self._loop, self._record.skipped_batches + self._record.batches
        if not self._is_read_by_all(loop):
            if self._shard and self._asked.bit_count() == 1 and has_more:
                comparing.require_same_stream(self._record, self._checksum)
            if has_more and (loop or n.bit_count() == 1):
                self._checksums[n] = self._checksum
                if self._loop:
                    self._require_same_order(f"{self._loop}/{self._loader}", n, self._checksum)
            return has_more
        both = torch.tensor(own + [-each for each in own], device=_flag_device())
        dist.all_reduce(both, dist.ReduceOp.MAX)
        any_more, checksum, epoch, *negated = both.tolist()
        all_more, lowest_checksum, lowest_epoch = (-each for each in negated)
        if self._shard and (checksum != lowest_checksum or (self._dealt and any_more != all_more)):
            raise comparing.streams_differ(lowest_epoch, epoch)
        return bool(all_more if self._shortest else any_more)

    def _is_read_by_all(self, loop: str | None) -> bool:
        """The ranks meet at the pass's line, or else at the first collective of its `loop`.

        They do so once in each cell, and again at growing intervals if one was only late.
        """
        if self._cell != agreement.cell:
            self._cell, self._asked, self._together = agreement.cell, 0, False
            self._meetings = [agreement.Meeting(f"{self._record.name}/{self._cell}")]
        if loop and self._pad and not self._together:
            self._meetings.append(agreement.Meeting(agreement.numbered(loop)))
            self._asked = 0
        self._asked += 1
        if self._pad and not self._together and self._asked.bit_count() == 1:
            self._together = any(each.attend() for each in self._meetings)
        return self._together


def _lazily(begin: Callable[[bool], Iterator[Batch]]) -> Iterator[Batch]:
    yield from begin(False)


def _padding(begin: Callable[[bool], Iterator[Batch]], first: Batch) -> Iterator[Batch]:
    while True:
        again = begin(False)
        for batch in itertools.chain([next(again, first)], again):
            keys = [None] * len(batch.keys) if type(batch.keys) is list else None
            yield batch._replace(keys=keys)


def _flag_device() -> torch.device:
    return torch.device("cpu") if "gloo" in dist.get_backend_config() else process.local_device()
