"""Splits an iterable dataset over ranks and workers, and ends its passes on all ranks together."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from ddp_notebook._compat import data_workers
from ddp_notebook.training import process
from ddp_notebook.training.data import partition
from ddp_notebook.training.data.epochs import first_offer
from ddp_notebook.training.data.passes import Pass, announce_batch

Batch = tuple[Any, Any]  # what the user gets, and its samples' keys


class StreamShare(IterableDataset[Any]):
    """A stream of this worker's samples of `source`, each with its position, or None if padding.

    Every worker of every rank reads the whole stream with the same random numbers, and keeps its
    own batches. A Hugging Face stream whose order does not matter is split by that library.
    """

    def __init__(
        self,
        source: Any,
        *,
        seed: int,
        shared_name: str,
        shuffle: bool,
        pad: bool,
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
        self._already_split = hub and data_workers.is_split_by_node(source)
        self._by_library = (shuffle and not cut) or self._already_split
        # An epoch would reorder the files of a stream that was never shuffled.
        fixed = cut or (hub and not data_workers.is_shuffled(self.source))
        self._takes_epoch = hasattr(source, "set_epoch") and not fixed
        if hub and not self._already_split:
            _require_one_seed(source, shared_name)
        self.with_epochs = [source] * self._takes_epoch
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu")
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        if self._by_library or not isinstance(self.source, Sized):
            kind = type(self.source).__name__
            raise TypeError(f"This loader has no length, since its {kind} has none.")
        return partition.share_length(len(self.source), self._rank, self._world_size, pad=self._pad)

    def begin(self, epoch: int, *, persistent_workers: bool) -> None:
        """Prepare a pass, in the rank's own process. Workers have no group to ask."""
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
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

    def __iter__(self) -> Iterator[tuple[int | None, Any]]:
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
            source.set_epoch(epoch)
        if self._by_library:
            return enumerate(source)
        data_workers.pose_as_only_worker(source, self._seed + epoch)
        (worker, workers), size = self._worker, self._batch_size

        def own() -> Iterator[tuple[int | None, Any]]:
            dealt = enumerate(partition.share(source, rank, world_size, pad=self._pad))
            return (sample for n, sample in dealt if n // size % workers == worker)

        return itertools.chain.from_iterable(partition.seeded(own, self._seed + epoch, size))


def _require_one_seed(stream: Any, shared_name: str) -> None:
    own = zlib.crc32(data_workers.random_state(stream).encode())
    if first_offer(f"{shared_name}/stream", own) != own:
        raise ValueError(
            f"loader: this stream is shuffled in another way on rank {dist.get_rank()} than on "
            "other ranks, so samples would be repeated and lost. Give it one seed on all ranks, "
            "as in dataset.shuffle(seed=0)."
        )


@dataclass(frozen=True)
class KeepingKeys:
    """A `collate_fn` for `StreamShare`, which returns a `Batch`."""

    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> Batch:
        if not self.batched:
            return self.collate(samples[1]), samples[0]
        return self.collate([sample for _, sample in samples]), [key for key, _ in samples]


def recorded(batches: Iterator[Batch], record: Pass) -> Iterator[Any]:
    announce_batch(record)
    for batch, keys in batches:
        record.note(keys)
        record.batches += 1
        yield batch
        announce_batch(record)
    record.finished = True


def in_step(begin: Callable[[], Iterator[Batch]], *, shortest: bool) -> Iterator[Batch]:
    """As many batches on each rank as the longest stream has, or as the `shortest`.

    The ranks agree before each batch but the first, so one rank alone may look at that. A rank
    that has run out starts again, and those batches count as padding.
    """
    batches, world_size = begin(), dist.get_world_size()
    if (first := next(batches, None)) is None:
        raise ValueError(
            f"loader: the stream has no batch for rank {dist.get_rank()}. Give it more samples or "
            "a smaller batch_size. If it can be read only once, make it again. If Hugging Face "
            "splits it by file and some are empty, shuffle it yourself and leave out shuffle=True."
        )
    yield first
    padding, place = _padding(begin, first), _flag_device()
    while True:
        batch = next(batches, None)
        with_more = torch.tensor([int(batch is not None)], device=place)
        dist.all_reduce(with_more)
        if int(with_more) < (world_size if shortest else 1):
            return
        if batch is None:
            batches = iter(())  # with persistent workers, the padding reuses this iterator
        yield next(padding) if batch is None else batch


def _padding(begin: Callable[[], Iterator[Batch]], first: Batch) -> Iterator[Batch]:
    while True:
        again = begin()
        for batch, keys in itertools.chain([next(again, first)], again):
            yield batch, [None] * len(keys) if type(keys) is list else None


def _flag_device() -> torch.device:
    return torch.device("cpu") if "gloo" in dist.get_backend_config() else process.local_device()
