"""Stops a loader, or says so, when its data or its order is not that of the other ranks.

Of two ranks that differ, the one that comes later finds it. Neither waits for the other.
"""

import sys
from collections.abc import Sized
from typing import Any

import torch.distributed as dist

from ddp_notebook.training.data import agreement, fingerprints
from ddp_notebook.training.data.passes import Pass

_OWN_DATA = "If each rank's data is its own on purpose, pass shard=False."
_ONE_SPLIT = (
    "Give the split or the shuffle that made it one seed on all ranks, as in "
    "train_test_split(..., seed=0) or "
    "random_split(..., generator=torch.Generator().manual_seed(0))."
)

_said: set[str] = set()  # the calls that have had their line, which a loop gets once


def check_dataset(dataset: Any, name: str) -> None:
    """Raise ValueError if the ranks have split a dataset differently.

    Other contents get only a line, since they cannot be told from data that is drawn at random.
    """
    if dist.get_world_size() == 1:
        return
    rank, kind = dist.get_rank(), type(dataset).__name__
    if isinstance(dataset, Sized):
        site = agreement.name_of_call("length")
        if other := agreement.differing(f"ddp_notebook/length/{site}", str(len(dataset))):
            text = (
                f"loader: this {kind} has {len(dataset):,} samples on rank {rank} and "
                f"{int(other.value):,} on rank {other.rank}. Each rank takes only its share, so "
                f"samples are lost. Give all ranks the same data. {_OWN_DATA}"
            )
            if site.endswith("/1"):
                raise ValueError(text)
            print(text, file=sys.stderr)  # a loop may have made a loader on one rank alone
    own = fingerprints.of_dataset(dataset)
    if not (other := agreement.differing(f"{name}/data", f"{own.content} {own.indices}")):
        return
    where = f"on rank {rank} than on rank {other.rank}"
    if other.value.startswith(f"{own.content} "):
        raise ValueError(
            f"loader: this {kind} picks other rows {where}, so one rank's validation rows may be "
            f"another's training rows. {_ONE_SPLIT} {_OWN_DATA}"
        )
    if (call := name.rpartition("/")[0]) not in _said:
        _said.add(call)
        print(
            f"loader: this {kind} holds other data {where}, and each rank takes only its share. "
            f"If it comes from a random split, give that one seed on all ranks. {_OWN_DATA}",
            file=sys.stderr,
        )


def require_same_order(record: Pass, name: str, order: str) -> None:
    """Raise ValueError unless the other ranks' passes of this `name` have the same order."""
    order = f"{order}+{record.skipped_draws}"
    other = agreement.differing(name, f"{order} {record.epoch} {record.seed}")
    if not other or other.value.startswith(f"{order} "):
        return
    (_, epoch, seed), rank = other.value.split(), dist.get_rank()
    if int(epoch) != record.epoch:
        raise _epochs_differ(
            f"rank {rank} is in epoch {record.epoch} and rank {other.rank} in epoch {epoch}"
        )
    if int(seed) != record.seed:
        raise ValueError(
            f"loader: the seed is {record.seed} on rank {rank} and {seed} on rank {other.rank}, so "
            "samples would be repeated and lost. Give one seed on all ranks, such as seed=0."
        )
    raise ValueError(
        f"loader: epoch {epoch} has another order on rank {rank} than on rank {other.rank}, so "
        "samples would be repeated and lost. If the sampler or the stream has a random generator "
        f"of its own, seed that from the epoch in its __iter__, alike on all ranks. {_OWN_DATA}"
    )


def require_same_draws(record: Pass) -> None:
    """Raise ValueError if another rank's sampler drew another order for this pass."""
    if other := agreement.differing(f"{_name_of_epoch(record)}/draws", record.order):
        raise ValueError(
            f"loader: the sampler draws another order on rank {dist.get_rank()} than on rank "
            f"{other.rank}, so samples would be repeated and lost. Build it from the same data on "
            "all ranks, and give its own random generator the same seed. If it draws one rank's "
            "share, pass shard=False."
        )


def require_same_length(length: int, loader: str, loop: str) -> None:
    """Raise ValueError if the ranks in this `loop` have not padded their own data alike."""
    if other := agreement.differing(f"{loop}/{loader}", str(length)):
        raise ValueError(
            f"loader: this pass has {length:,} batches on rank {dist.get_rank()} and "
            f"{int(other.value):,} on rank {other.rank}, so they would not end together. Give all "
            "ranks one batch_size, and make the loader after its data has its final length."
        )


def require_same_stream(record: Pass, checksum: int) -> None:
    """Raise ValueError if another rank's stream had another checksum at this batch."""
    name = f"{_name_of_epoch(record)}/stream/{record.skipped_batches + record.batches}"
    if agreement.differing(name, str(checksum)):
        raise streams_differ(0, 0)


def _name_of_epoch(record: Pass) -> str:
    return f"{record.occasion}/{record.seed}/{record.epoch}"


def streams_differ(lowest_epoch: int, highest_epoch: int) -> ValueError:
    if lowest_epoch != highest_epoch:
        return _epochs_differ(
            f"the ranks read epochs {lowest_epoch} and {highest_epoch} of this stream, and its "
            "samples differ"
        )
    return ValueError(
        f"loader: this stream has other samples on rank {dist.get_rank()} than on another rank. "
        "Each rank keeps only its turn of them, so samples would be lost. If it splits itself by "
        "rank, or draws each rank's data at random, pass shard=False. If it shuffles with a "
        "generator of its own, seed that anew in __iter__, alike on all ranks, since a peek on "
        "one rank moves it. If only a field such as a time differs, add that field in collate_fn "
        "instead, and leave out shard=False."
    )


def _epochs_differ(how: str) -> ValueError:
    return ValueError(
        f"loader: {how}, so samples would be repeated and lost. One rank has made a pass that "
        "another has not. Call the loader's set_epoch(epoch) on every rank before each pass."
    )
