"""`loader`: a DataLoader over this rank's share of a dataset."""

import copy
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from ddp_notebook._compat import data_workers
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.training import process
from ddp_notebook.training.data import agreement, comparing, gathering, resuming, streams
from ddp_notebook.training.data.epochs import EpochCounter
from ddp_notebook.training.data.late_padding import LatePadding
from ddp_notebook.training.data.own_generators import OwnGenerators
from ddp_notebook.training.data.passes import Pass, PassIterator, shares_read
from ddp_notebook.training.data.samplers import SamplerShare, ShardSampler, Share


class ShardedLoader(DataLoader[Any]):
    """A DataLoader whose every pass is the next epoch."""

    _last_pass: Pass | None = None
    _loaded: resuming.Position | None = None  # from a checkpoint, for the next pass

    @property
    def shard(self) -> bool:
        """Whether the ranks share one dataset."""
        return getattr(counter_of(self), "shard", True)

    def set_epoch(self, epoch: int) -> None:
        """Use this `epoch`'s order for the next pass, and count on from it: `set_epoch(3)`."""
        if (counter := counter_of(self)) is not None:
            counter.set_epoch(epoch)

    def gather(self, results: Sequence[Any]) -> Any:
        """Every rank's results for the last pass, in the dataset's order and without padding.

        Every rank must make the call, and all get the same answer.

        Args:
            results: One for each batch. Each is a tensor, an array or a list with a row for each
                sample, or a tuple or a dict of those. Rows of unequal shapes come back in a list.

        Raises:
            ValueError: On some rank, the results do not fit the batches.

        Example:
            >>> predicted = val.gather([model(x.to(device)).argmax(1) for x, _ in val])
        """
        by_stream = isinstance(self, StreamLoader)
        if self.num_workers > 1 and not self.in_order and not by_stream:
            raise ValueError("gather must know the batches' order. Leave out in_order=False.")
        size = None if by_stream else self.batch_size
        return gathering.gather(results, self._last_pass, size, shard=self.shard)

    def __iter__(self) -> Any:
        sampler = counter_of(self)
        # Frameworks rebuild a loader's class round a sampler of their own.
        if not isinstance(sampler, Share):
            return super().__iter__()
        if _is_asked_in_advance():
            return _begun_at_first_batch(self)
        own = generators_of(self)
        start = self._begin(record := sampler.start(self.batch_size or 1), own)
        padding = None
        if sampler.is_padded_to_others:
            padding = LatePadding(sampler, record, self.batch_size or 1, drop_last=self.drop_last)
        draws = sampler.draws(record)

        def compare(loop: str | None) -> bool:
            if padding:
                changed = not record.finished and padding.update(loop)
                if loop and sampler.knows_lengths:
                    comparing.require_same_length(padding.batches, sampler.shared_name, loop)
                return changed
            if sampler.shard and sampler.varies and (loop or record.finished):
                name = f"{loop}/{sampler.shared_name}" if loop else record.occasion
                comparing.require_same_order(record, name, record.order)
            return False

        def reopen(n: int) -> Iterator[Any]:
            if sampler.is_sized:
                most = (padding.batches if padding else len(self)) - record.skipped_batches
                if n > most:
                    raise ValueError(f"its pass has only {most} batches")
            if self.num_workers > 1 and not self.in_order:
                raise ValueError("with in_order=False, its batches come in no fixed order")
            rest = sampler.draws(record, n * (self.batch_size or 1))
            return _Batches(sampler, rest, functools.partial(start.again, n))

        batches = _Batches(sampler, draws, start)
        repeatable = None if padding or hasattr(sampler, "source") else self
        return PassIterator(batches, record, reopen=reopen, compare=compare, loader=repeatable)

    def _begin(self, record: Pass, own: OwnGenerators) -> resuming.PassStarter:
        """Make this the last pass. Returns the function that starts DataLoader's iterator.

        `own` has the generators from before the pass was given its epoch.
        """
        counter = counter_of(self)
        assert counter is not None
        last, loaded = self._last_pass, self._loaded
        # The checkpoint's place holds for its epoch.
        if last and last.is_peek and last.loaded and last.epoch == record.epoch:
            resuming.undo_peek(last)
            loaded, last = last.loaded, None
        record.generators = generators_of(self) if counter.sources else own
        record.remade = record.generators.made_since(own)
        start = resuming.PassStarter(self, record, loaded, last)
        self._last_pass, self._loaded = record, start.for_next_pass
        if counter.place[1] > 1:
            record.share_of = counter.origin.rpartition(":")[0]
            shares_read.setdefault(record.share_of, False)
        record.make_last = functools.partial(_make_last, weakref.ref(self))
        return start


class _Batches:
    """DataLoader's iterator over some draws, which it asks for at its start or first batch."""

    def __init__(
        self, sampler: Share, draws: Iterator[Any], start: Callable[[], Iterator[Any]]
    ) -> None:
        self._unread: tuple[Share, Iterator[Any]] | None = sampler, draws
        with sampler.giving(draws):
            self._iterator = start()

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        if not self._unread:
            return next(self._iterator)
        (sampler, draws), self._unread = self._unread, None
        with sampler.giving(draws):
            return next(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)


def _is_asked_in_advance() -> bool:
    """Whether `tqdm.auto` is calling `__iter__`. It keeps that iterator, and loops over another."""
    return sys._getframe(2).f_globals.get("__name__") == "tqdm.asyncio"


def _begun_at_first_batch(batches: ShardedLoader) -> Iterator[Any]:
    yield from batches


def _make_last(owner: Callable[[], ShardedLoader | None], record: Pass) -> None:
    if (batches := owner()) is not None:
        batches._last_pass = record  # noqa: SLF001


class StreamLoader(ShardedLoader):
    """The loader of an iterable dataset."""

    dataset: streams.StreamShare
    counter: EpochCounter
    pad: bool

    def __len__(self) -> int:
        # DataLoader would keep the length, and warn of the batches that mark its workers' ends.
        return DataLoader.__len__(copy.copy(self) if self.persistent_workers else self)

    def __iter__(self) -> Any:
        if _is_asked_in_advance():
            return _begun_at_first_batch(self)
        counter, stream = self.counter, self.dataset
        counter.watch(stream.with_epochs)
        own = generators_of(self)
        counter.begin(record := Pass(bounded=True))
        start = self._begin(record, own)

        def begin(again: bool) -> Iterator[streams.Batch]:
            stream.begin(
                record.seed,
                record.epoch or 0,
                persistent_workers=self.persistent_workers,
                drop_last=self.drop_last,
            )
            return filter(None, map(record.unpacked, start.again(0) if again else start()))

        return streams.StreamIterator(
            begin,
            record,
            loader=counter.shared_name,
            pad=self.pad,
            shortest=self.drop_last,
            shard=counter.shard,
            dealt=stream.is_dealt,
        )


def last_pass_kept(batches: ShardedLoader) -> AbstractContextManager[None]:
    """After the block, the loader's last pass is again the one that it was before."""
    return attributes_kept(batches, "_last_pass", "_loaded")


def position_of(batches: ShardedLoader) -> resuming.Position:
    """Where a loader is, for a checkpoint."""
    counter, record, loaded = counter_of(batches), batches._last_pass, batches._loaded  # noqa: SLF001
    assert counter is not None
    counter.watch(counter.sources)  # the user may have assigned an epoch to one
    return resuming.position(batches, counter, generators_of(batches, whole=True), record, loaded)


def generators_of(batches: ShardedLoader, *, whole: bool = False) -> OwnGenerators:
    """The random generators in what the user has given to a loader."""
    if isinstance(batches, StreamLoader):
        collate = getattr(batches.collate_fn, "collate", batches.collate_fn)
        return OwnGenerators({"stream": batches.dataset.source, "collate_fn": collate}, whole=whole)
    roots: dict[str, Any] = {"dataset": batches.dataset, "collate_fn": batches.collate_fn}
    roots["sampler"] = getattr(counter_of(batches), "source", None)
    return OwnGenerators(roots, whole=whole)


def resume_at(batches: ShardedLoader, saved: resuming.Position) -> None:
    """Have a loader's next pass go on from a checkpoint."""
    counter = counter_of(batches)
    assert counter is not None
    counter.watch(counter.sources)  # or an epoch that was assigned earlier would replace this one
    counter.seed = saved["seed"]
    counter.set_epoch(resuming.first_epoch(saved))
    if batches.generator is not None and saved["generator"] is not None:
        batches.generator.set_state(saved["generator"])
    generators_of(batches, whole=True).set_states(saved.get("own_states", {}))
    vars(batches).update(_last_pass=None, _loaded=saved)


def counter_of(batches: ShardedLoader) -> EpochCounter | None:
    own = (batches.sampler, batches.batch_sampler, vars(batches).get("counter"))
    return next((each for each in own if isinstance(each, EpochCounter)), None)


def loader(
    dataset: Any,
    *,
    pad: bool = True,
    seed: int | None = None,
    shard: bool = True,
    **dataloader_kwargs: Any,
) -> ShardedLoader:
    """Make a DataLoader over this rank's share of a dataset. Its `gather` joins the results.

    Args:
        dataset: A dataset with `__len__` and `__getitem__`, or an `IterableDataset`.
        pad: Repeat a few samples, so that all ranks run as many batches.
        seed: With it, the order depends only on this number and on the passes over this loader.
        shard: With False, the data is already this rank's own, and the rank reads all of it.
        dataloader_kwargs: DataLoader's keywords. `batch_size` is for each rank. With
            `shuffle=True` each pass has a new order, the same on all ranks. Give `sampler` or
            `batch_sampler` as for one process: the ranks share its draws.

    Raises:
        TypeError: It is no dataset, the keywords do not go together, or the sampler is sharded.
        ValueError: The ranks' datasets have different lengths, or are different splits.

    Example:
        >>> batches = loader(train_set, batch_size=64, shuffle=True, seed=0)
    """
    keywords, is_stream = dataloader_kwargs, isinstance(dataset, IterableDataset)
    shuffle = bool(keywords.pop("shuffle", False))
    given = {k: v for k in ("sampler", "batch_sampler") if (v := keywords.pop(k, None)) is not None}
    _check(dataset, seed, ["shuffle"] * shuffle + list(given))
    process.ensure_group()
    caller = sys._getframe(1)
    length = len(dataset) if isinstance(dataset, Sized) and not is_stream else ""
    name = "ddp_notebook/loader/" + agreement.name_of_call(str(length) if shard else "own")
    if shard and not is_stream:
        comparing.check_dataset(dataset, name)
    generator = keywords.get("generator")
    runs_users_code = given or (is_stream and not data_workers.is_hub_stream(dataset))
    if not shard and runs_users_code and generator is None:
        generator = torch.default_generator  # as in a DataLoader, each rank draws its own numbers
    counting: dict[str, Any] = {
        "origin": f"{caller.f_code.co_filename}:{caller.f_lineno}:{length}",
        "name": name,
        "shard": bool(shard),
        "seed": None if seed is None else operator.index(seed) % 2**63,
        "generator": generator,
    }
    if is_stream:
        return _stream_loader(
            dataset, EpochCounter(shuffle=True, **counting), shuffle, pad, keywords
        )
    sharing: dict[str, Any] = counting | {"pad": pad, "shortest": bool(keywords.get("drop_last"))}
    samplers: dict[str, Any] = {
        k: SamplerShare(v, batches=k == "batch_sampler", **sharing) for k, v in given.items()
    }
    samplers = samplers or {"sampler": ShardSampler(dataset, shuffle=shuffle, **sharing)}
    return ShardedLoader(cast(Any, dataset), **samplers, **keywords)


def _check(dataset: Any, seed: Any, orders: list[str]) -> None:
    kind, sampled = type(dataset).__name__, set(orders) - {"shuffle"}
    if seed is not None and not hasattr(seed, "__index__"):
        raise TypeError(f"loader: seed={seed!r:.60} is not a whole number. Give one, such as 0.")
    if len(orders) > 1:
        raise TypeError(f"loader: {' and '.join(orders)} each choose the order. Give only one.")
    if isinstance(dataset, IterableDataset):
        if sampled:
            raise TypeError(f"loader: a {kind} has no indices to sample. Leave out {orders[0]}=.")
    elif not (isinstance(dataset, Sized) or (sampled and hasattr(dataset, "__getitem__"))):
        raise TypeError(
            f"loader: a {kind} has no indices, and is no IterableDataset. Give a dataset with "
            "__len__ and __getitem__, or a subclass of torch.utils.data.IterableDataset."
        )


def _stream_loader(
    dataset: Any, counter: EpochCounter, shuffle: bool, pad: bool, keywords: dict[str, Any]
) -> ShardedLoader:
    batch_size = keywords.get("batch_size", 1)
    share = streams.StreamShare(
        dataset,
        seed=counter.seed,
        shared_name=counter.shared_name,
        shuffle=shuffle,
        pad=pad,
        shard=counter.shard,
        in_order=keywords.get("in_order", True),
        batch_size=batch_size or 1,
        worker_init_fn=keywords.pop("worker_init_fn", None),
    )
    batched = batch_size is not None
    collate = keywords.pop("collate_fn", None) or (default_collate if batched else default_convert)
    keywords |= {"collate_fn": streams.KeepingKeys(collate, batched)}
    made = StreamLoader(share, worker_init_fn=share.start_worker, **keywords)
    made.counter, made.pad = counter, pad
    counter.watch(share.with_epochs)
    return made
