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

_names = agreement.CallNames()


def check_dataset(dataset: Any, name: str) -> None:
    """Raise ValueError if the ranks have split a dataset differently.

    Other contents get only a line, since they cannot be told from data that is drawn at random.
    """
    if dist.get_world_size() == 1:
        return
    rank, kind = dist.get_rank(), type(dataset).__name__
    if isinstance(dataset, Sized):
        site = _names.next()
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
    if name.endswith("/1"):  # once for a loop
        print(
            f"loader: this {kind} holds other data {where}, and each rank takes only its share. "
            f"If it comes from a random split, give that one seed on all ranks. {_OWN_DATA}",
            file=sys.stderr,
        )


def require_same_order(record: Pass) -> None:
    """Raise ValueError unless another rank's share of this pass is of the same order."""
    own = f"{record.order}+{record.skipped_draws} {record.epoch} {record.seed}"
    if not (other := agreement.differing(f"{record.name}/order", own)):
        return
    order, epoch, seed = other.value.split()
    if order == own.split()[0]:
        return
    rank = dist.get_rank()
    if int(epoch) != record.epoch or order.startswith(f"{record.order}+"):
        raise _epochs_differ(
            f"rank {rank} begins epoch {record.epoch} and rank {other.rank} epoch {epoch}"
            if int(epoch) != record.epoch
            else f"rank {rank} and rank {other.rank} go on from different places of epoch {epoch}"
        )
    if int(seed) != record.seed:
        raise ValueError(
            f"loader: the seed is {record.seed} on rank {rank} and {seed} on rank {other.rank}, so "
            "samples would be repeated and lost. Give one seed on all ranks, such as seed=0."
        )
    raise ValueError(
        f"loader: the sampler draws another order on rank {rank} than on rank {other.rank}, so "
        "samples would be repeated and lost. Build it from the same data on all ranks, and give "
        "its own random generator the same seed. If it draws one rank's share, pass shard=False."
    )


def require_same_length(record: Pass, length: int) -> None:
    """Raise ValueError if ranks with their own data have not padded it to one length."""
    if other := agreement.differing(f"{record.name}/length", str(length)):
        raise ValueError(
            f"loader: this pass has {length:,} batches on rank {dist.get_rank()} and "
            f"{int(other.value):,} on rank {other.rank}, so they would not end together. Give all "
            "ranks one batch_size, make the loader after its data has its final length, and call "
            "dist.barrier() after that, since a rank waits only briefly for the others' lengths."
        )


def require_same_stream(record: Pass, checksum: int, *, has_more: bool) -> None:
    """Raise ValueError if another rank's stream had another checksum at this batch."""
    # At its end a stream has the checksum of its last batch.
    name = f"{record.name}/stream/{record.skipped_batches + record.batches}/{has_more}"
    other = agreement.differing(name, f"{checksum} {record.epoch}")
    if other and not other.value.startswith(f"{checksum} "):
        raise streams_differ(*sorted([int(other.value.split()[1]), record.epoch or 0]))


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
        "generator of its own, give that the same seed on all ranks."
    )


def _epochs_differ(how: str) -> ValueError:
    return ValueError(
        f"loader: {how}, so samples would be repeated and lost. One rank has made a pass that "
        "another has not. Call the loader's set_epoch(epoch) on every rank before each pass."
    )
