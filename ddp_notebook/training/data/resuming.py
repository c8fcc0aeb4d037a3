"""Says where a loader is in its pass, and starts a later pass from there.

The sampler leaves out the indices that were used, so their samples are not read again. A worker's
random numbers depend on all that it has read, so each batch brings its generators' state along.
A sampler or a stream is read again from the start of its pass, with its generators as they were.

This does not build on torchdata's `StatefulDataLoader`, since a pass may have to be shared among
another number of ranks.
"""

import contextlib
import pickle
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NotRequired, TypedDict

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ddp_notebook._compat import data_workers
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.training import generators
from ddp_notebook.training.data.epochs import EpochCounter
from ddp_notebook.training.data.own_generators import OwnGenerators, States
from ddp_notebook.training.data.passes import Pass
from ddp_notebook.training.data.samplers import SamplerShare
from ddp_notebook.training.data.workers import Resumption, Worker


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
    worker_states: dict[int, bytes]  # within a stream's pass, those that it began with
    # Format 1 has none of these.
    ranks: NotRequired[int]
    own_states: NotRequired[States]  # of the generators in its dataset, sampler and `collate_fn`
    first_states: NotRequired[States]  # theirs, as the pass began
    chunks: NotRequired[int]  # see `Pass`
    interleaved: NotRequired[list[str]]
    sampled: NotRequired[list[str]]
    order: NotRequired[str]
    changed_in_place: NotRequired[list[str]]  # the sampler's lists, which are not stored
    remade: NotRequired[list[str]]  # generators that a pass makes anew, and so need no state
    is_level: NotRequired[bool]  # `own_states` are those after exactly `batches`
    was_left: NotRequired[bool]  # the user's loop had left the pass before its end


def shape_of(loader: DataLoader[Any]) -> Shape:
    world_size = dist.get_world_size() if getattr(loader, "shard", True) else 1
    return Shape(
        world_size=world_size, batch_size=loader.batch_size, num_workers=loader.num_workers
    )


def length_of(loader: DataLoader[Any]) -> int | None:
    indexed = isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset)
    return len(loader.dataset) if indexed else None  # type: ignore[arg-type]


def position(
    loader: DataLoader[Any],
    counter: EpochCounter,
    own: OwnGenerators,
    last: Pass | None,
    loaded: Position | None,
) -> Position:
    generator = None if loader.generator is None else loader.generator.get_state()
    if last is None and loaded:  # no pass has begun since
        now: Position = loaded | {"generator": generator, "own_states": own.states()}
        if (chosen := counter.next_epoch.number) == first_epoch(loaded):
            return now
        return now | {"epoch": chosen, "next_epoch": chosen, "batches": None, "draws": None}
    last = last or Pass()
    used, worker_states = last.used
    # An explicit epoch means that the user has left that pass for another.
    is_left = counter.next_epoch.explicit
    has_ended = (last.finished and not last.undone) or last.epoch is None
    if last.iterator() is None:  # a loop such as zip(range(n), loader) never asks past the end
        with contextlib.suppress(TypeError):
            has_ended |= last.skipped_batches + used >= len(loader)
    is_over = has_ended or is_left
    was_left = is_left or not (last.iterator() is not None or last.is_cut_short or last.undone)
    if isinstance(loader.dataset, IterableDataset) and not is_over:
        worker_states = last.first_worker_states
    draws = last.skipped_draws + used * (loader.batch_size or 1)
    went_back = last.undone and not is_left  # the counter may be some passes ahead
    epoch = last.epoch if last.epoch is not None and (went_back or is_over) else counter.epoch
    remade = own.made_since(last.generators)
    # A new one may be made once only. Within a pass, a sampler or a stream makes that again too.
    remade = {p for p in remade if p in last.first_states or (_decides_order(p) and not is_over)}
    return Position(
        seed=counter.seed,
        epoch=epoch,
        next_epoch=epoch + 1 if went_back else counter.next_epoch.number,
        batches=None if is_over else last.skipped_batches + used,
        draws=None if is_over else draws,
        offset=0 if is_over else last.offset,
        length=length_of(loader),
        shape=shape_of(loader),
        generator=generator,
        base_seed=last.base_seed,
        worker_states=dict(worker_states),
        ranks=dist.get_world_size(),
        own_states=own.states(),
        first_states={} if is_over else last.first_states,
        chunks=0 if is_over else last.chunks,
        interleaved=[] if is_over else sorted(last.interleaved),
        sampled=sorted(last.generators.sampled),
        order="" if is_over else last.order,
        changed_in_place=counter.changed_in_place() if isinstance(counter, SamplerShare) else [],
        remade=sorted(remade | set(filter(_decides_order, last.remade))),
        is_level=used == last.batches,
        was_left=was_left and not has_ended,
    )


def _decides_order(path: str) -> bool:
    return path.startswith(("sampler", "stream"))


def first_epoch(saved: Position) -> int:
    """The epoch of the first pass after a load."""
    return saved["next_epoch"] if saved["batches"] is None else saved["epoch"]


def on_other_ranks(saved: Position, *, shard: bool) -> Position:
    """For another number of ranks, which all get rank 0's position.

    Only the generators that decide the order are alike on all ranks. The others stay as they are.
    """
    sampled = saved.get("sampled", ())

    def alike(states: States) -> States:
        return {p: s for p, s in states.items() if shard and (_decides_order(p) or p in sampled)}

    own, first = alike(saved["own_states"]), alike(saved["first_states"])
    return saved | {"own_states": own, "first_states": first, "is_level": False}


def undo_peek(peek: Pass) -> None:
    """Put back the global generators, unless something else has drawn from them since the peek."""
    if peek.around_peek and pickle.dumps(peek.around_peek[-1]) == pickle.dumps(generators.states()):
        generators.set_states(peek.around_peek[0])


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
        first = own.get("own_states", {})
        own = own | {"offset": 0, "first_states": first, "chunks": 0, "order": ""}
    if is_elsewhere or own["draws"] != furthest["draws"]:
        own = own | {"is_level": False}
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
        record.first_states = record.generators.states()
        if loaded is not None:
            self._resume(loaded, last)
        record.first_worker_states = dict(record.worker_states)

    def _resume(self, loaded: Position, last: Pass | None) -> None:
        loader, record = self._loader, self._record
        draws = loaded["draws"] if loaded["epoch"] == record.epoch else None
        if draws is not None:
            then, now = loaded["shape"]["world_size"], shape_of(loader)["world_size"]
            record.skipped_draws = draws * then // now
            record.offset, record.loaded = loaded.get("offset", 0) * then // now, loaded
            record.skipped_batches = record.skipped_draws // (loader.batch_size or 1)
            record.first_states |= loaded.get("first_states", {})
            record.chunks = loaded.get("chunks", 0)
            record.interleaved = set(loaded.get("interleaved", ()))
            record.generators.set_states(loaded.get("own_states", {}))  # `set_epoch` may seed them
            record.around_peek = [generators.states()]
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
            resumption = None
            if resumed and record.base_seed is not None:
                # The first run drew this pass's seed before the checkpoint.
                stack.enter_context(generators.preserved())
                if loader.generator is not None:
                    stack.callback(loader.generator.set_state, loader.generator.get_state())
                states = dict(record.worker_states if self._indexed else record.first_worker_states)
                inherited = record.generators.inherited or record.first_states
                resumption = Resumption(record.base_seed, self._first_worker, inherited, states)
                data_workers.forget_workers(loader)
            if loader.num_workers:
                roots = {k: v for k, v in record.generators.roots.items() if k != "sampler"}
                worker = Worker(loader.worker_init_fn, loader.collate_fn, roots, resumption)
                loader.worker_init_fn = worker.start
                if self._indexed or loader.persistent_workers:  # others read the pass again
                    loader.collate_fn = worker.collate
            iterator = DataLoader.__iter__(loader)
        if record.base_seed is None:
            record.base_seed = data_workers.base_seed(iterator)
        return iterator
