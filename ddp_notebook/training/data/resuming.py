"""Says where a loader is in its pass, and starts a later pass from there.

The sampler leaves out the indices that were used, so their samples are not read again. A worker's
random numbers depend on all that it has read, so each batch brings its generators' state along.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypedDict

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ddp_notebook._compat import data_workers
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.training import generators
from ddp_notebook.training.data.epochs import EpochCounter
from ddp_notebook.training.data.passes import FromWorker, Pass


class Shape(TypedDict):
    """The settings that decide which samples a batch has, and which worker reads it."""

    world_size: int
    batch_size: int | None
    num_workers: int


class Position(TypedDict):
    """A loader's state in a checkpoint. `batches` and `draws` are None between two passes."""

    seed: int
    epoch: int
    next_epoch: int
    batches: int | None
    draws: int | None
    offset: int  # see `Pass`. Earlier checkpoints have none.
    length: int | None
    shape: Shape
    generator: Any
    base_seed: int | None
    worker_states: dict[int, bytes]


def shape_of(loader: DataLoader[Any]) -> Shape:
    world_size = dist.get_world_size() if getattr(loader, "shard", True) else 1
    return Shape(
        world_size=world_size, batch_size=loader.batch_size, num_workers=loader.num_workers
    )


def length_of(loader: DataLoader[Any]) -> int | None:
    indexed = isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset)
    return len(loader.dataset) if indexed else None  # type: ignore[arg-type]


def position(
    loader: DataLoader[Any], counter: EpochCounter, last: Pass | None, loaded: Position | None
) -> Position:
    if last is None and loaded:  # no pass has begun since
        return loaded
    last = last or Pass()
    used, worker_states = last.used
    # An explicit epoch means that the user has left that pass for another.
    is_left = counter.next_epoch.explicit
    is_over = (last.finished and not last.undone) or last.epoch is None or is_left
    if last.iterator() is None:  # a loop such as zip(range(n), loader) never asks past the end
        with contextlib.suppress(TypeError):
            is_over |= last.skipped_batches + used >= len(loader)
    draws = last.skipped_draws + used * (loader.batch_size or 1)
    went_back = last.undone and not is_left  # the counter may be some passes ahead
    epoch = last.epoch if last.epoch is not None and (went_back or is_over) else counter.epoch
    return Position(
        seed=counter.seed,
        epoch=epoch,
        next_epoch=epoch + 1 if went_back else counter.next_epoch.number,
        batches=None if is_over else last.skipped_batches + used,
        draws=None if is_over else draws,
        offset=0 if is_over else last.offset,
        length=length_of(loader),
        shape=shape_of(loader),
        generator=None if loader.generator is None else loader.generator.get_state(),
        base_seed=last.base_seed,
        worker_states=dict(worker_states),
    )


def agreed(own: Position, everyones: Sequence[Position]) -> Position:
    """Where a rank goes on. A fault may leave the ranks a step apart, and a repair takes the later.

    A rank that has begun a pass and used none of it is level with one that has not begun it.
    """
    within = [each for each in everyones if each["draws"] is not None]
    if not within:
        return own
    furthest = max(within, key=lambda each: (each["epoch"], each["draws"]))
    between = [each for each in everyones if each["draws"] is None]
    if any(furthest["draws"] or _has_ended(each, furthest["epoch"]) for each in between):
        next_epoch = max(each["next_epoch"] for each in everyones)
        return own | {"draws": None, "batches": None, "next_epoch": next_epoch}
    is_elsewhere = own["draws"] is None or own["epoch"] != furthest["epoch"]
    if is_elsewhere:
        own = own | {"offset": 0}
    if not furthest["draws"] and is_elsewhere:
        own = own | {"base_seed": None, "worker_states": {}}  # those were for an earlier pass
    return own | {
        "epoch": furthest["epoch"],
        "draws": furthest["draws"],
        "batches": furthest["batches"],
    }


def _has_ended(between: Position, epoch: int) -> bool:
    """Whether a loader that is between two passes has had this epoch's."""
    return between["base_seed"] is not None and between["epoch"] == epoch < between["next_epoch"]


class PassStarter:
    """The function that starts DataLoader's iterator for a pass, whose `record` it prepares."""

    def __init__(
        self,
        loader: DataLoader[Any],
        record: Pass,
        loaded: Position | None,
        last: Pass | None,
    ) -> None:
        self._loader, self._record = loader, record
        self._indexed = not isinstance(loader.dataset, IterableDataset)
        self.for_next_pass: Position | None = None
        self._resumed, self._first_worker = False, 0
        if loader.persistent_workers and last:  # their generators go on from the last pass
            record.base_seed, record.worker_states = last.base_seed, dict(last.worker_states)
        if loaded is None:
            return
        draws = loaded["draws"] if loaded["epoch"] == record.epoch else None
        if draws is not None:
            then, now = loaded["shape"]["world_size"], shape_of(loader)["world_size"]
            record.skipped_draws = draws * then // now
            record.offset, record.loaded = loaded.get("offset", 0) * then // now, loaded
            record.skipped_batches = record.skipped_draws // (loader.batch_size or 1)
        self._resumed = loaded["base_seed"] is not None and (
            draws is not None or loader.persistent_workers
        )
        if self._resumed and last is None:
            record.base_seed = loaded["base_seed"]
            if loaded["shape"] == shape_of(loader):
                record.worker_states = dict(loaded["worker_states"])
            elif loaded["base_seed"] is not None:  # or they would repeat their random numbers
                record.base_seed = loaded["base_seed"] + loaded["next_epoch"] + (draws or 0) + 1
        if self._indexed and loader.num_workers:
            self._first_worker = record.skipped_batches % loader.num_workers
        if self._first_worker and loader.persistent_workers:  # the next pass needs them in order
            self.for_next_pass = loaded | {"draws": None}

    def again(self, batches: int) -> Iterator[Any]:
        """Another iterator for this pass, whose workers go on as after so many `batches`."""
        loader, self._resumed = self._loader, True
        if self._indexed and loader.num_workers:
            self._first_worker = (self._record.skipped_batches + batches) % loader.num_workers
        with data_workers.own_workers(loader):
            return self()

    def __call__(self) -> Iterator[Any]:
        loader, record = self._loader, self._record
        resumed, self._resumed = self._resumed, False  # a stream may start again, for padding
        with contextlib.ExitStack() as stack:
            stack.enter_context(attributes_kept(loader, "collate_fn", "worker_init_fn"))
            if loader.num_workers and self._indexed:
                loader.collate_fn = _StateCollator(loader.collate_fn)
            if resumed and record.base_seed is not None:
                # The first run drew this pass's seed before the checkpoint.
                stack.enter_context(generators.preserved())
                if loader.generator is not None:
                    stack.callback(loader.generator.set_state, loader.generator.get_state())
                states = dict(record.worker_states)
                loader.worker_init_fn = _WorkerRestorer(
                    loader.worker_init_fn, record.base_seed, states, self._first_worker
                )
                data_workers.forget_workers(loader)
            iterator = DataLoader.__iter__(loader)
        if record.base_seed is None:
            record.base_seed = data_workers.base_seed(iterator)
        return iterator


@dataclass(frozen=True)
class _StateCollator:
    """A `collate_fn` that sends its worker's random state along with each batch."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> FromWorker:
        batch, info = self.collate(samples), get_worker_info()
        assert info is not None
        return FromWorker(batch, info.id, pickle.dumps(generators.states()))


@dataclass(frozen=True)
class _WorkerRestorer:
    """A `worker_init_fn` that restores saved workers. Worker 0 takes the place of `first`."""

    user_init: Callable[[int], None] | None
    base_seed: int
    states: Mapping[int, bytes]
    first: int

    def __call__(self, number: int) -> None:
        info = get_worker_info()
        assert info is not None
        number = (number + self.first) % info.num_workers
        data_workers.become_worker(number, self.base_seed)
        if self.user_init:
            self.user_init(number)
        if number in self.states:
            generators.set_states(pickle.loads(self.states[number]))
