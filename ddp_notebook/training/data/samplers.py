"""This rank's share of what a user's sampler or batch sampler draws."""

import itertools
import sys
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from ddp_notebook.training.data import partition
from ddp_notebook.training.data.epochs import EpochCounter, first_offer
from ddp_notebook.training.data.passes import Pass

_CHUNK = 1024


class SamplerShare(EpochCounter, Sampler[Any]):
    """A sampler of this rank's turns of `source`, which all ranks draw with one seed."""

    def __init__(
        self,
        source: Any,
        *,
        batches: bool,
        pad: bool,
        origin: str,
        seed: int | None,
        generator: torch.Generator | None,
    ) -> None:
        for each in _layers(source):
            if getattr(each, "num_replicas", 1) > 1 and hasattr(each, "rank"):
                raise TypeError(
                    f"loader shards its sampler, and this {type(each).__name__} is already one "
                    "rank's share. Leave it out and pass shuffle=True, or give it to DataLoader."
                )
        generator = next(iter(_generators(source)), generator)
        super().__init__(shuffle=True, origin=origin, seed=seed, generator=generator)
        self.source, self._pad, self._passes = source, pad, 0
        self._batches, self.record = batches, Pass()

    def begin(self) -> Pass:
        """Move to the next epoch, and return the record that its iteration will fill."""
        self.advance([each for each in _layers(self.source) if hasattr(each, "set_epoch")])
        self._passes += 1
        self.record = Pass(bounded=not isinstance(self.source, Sized))
        return self.record

    def __iter__(self) -> Iterator[Any]:
        record, self.record = self.record, Pass(bounded=True)
        seed, generators = self.seed + self.epoch, _generators(self.source)
        chunks = partition.seeded(lambda: map(self._copied, self.source), seed, _CHUNK, generators)
        self._warn_if_ranks_differ(first := next(chunks, []))
        draws = itertools.chain(first, itertools.chain.from_iterable(chunks))
        rank, world_size = dist.get_rank(), dist.get_world_size()
        own = partition.share(draws, rank, world_size, pad=self._pad)
        for position, draw in itertools.islice(own, record.skipped_draws, None):
            padding = [None] * len(draw) if type(draw) is list else None
            record.note(padding if position is None else draw)
            yield draw

    def __len__(self) -> int:
        if not isinstance(self.source, Sized):
            raise TypeError(f"This loader has no length, since its {self._kind} has none.")
        count = len(self.source)
        return partition.share_length(count, dist.get_rank(), dist.get_world_size(), pad=self._pad)

    @property
    def _kind(self) -> str:
        return type(self.source).__name__

    def _copied(self, draw: Any) -> Any:
        """A batch as a new list, since a batch sampler may reuse its own, or give an array."""
        if getattr(draw, "ndim", 0) == 1:
            return draw.tolist()
        return list(draw) if self._batches or isinstance(draw, list) else draw

    def _warn_if_ranks_differ(self, draws: list[Any]) -> None:
        flat = (key for draw in draws for key in (draw if type(draw) is list else [draw]))
        own = zlib.crc32(repr([int(key) for key in flat if hasattr(key, "__index__")]).encode())
        if first_offer(f"{self.shared_name}/{self.epoch}/{self._passes}", own) != own:
            print(
                f"loader: this {self._kind} draws another order on rank {dist.get_rank()} than on "
                "other ranks, so their samples may overlap. Build it from the same data on all "
                "ranks, and give its own random generator the same seed.",
                file=sys.stderr,
            )


def _layers(sampler: Any) -> list[Any]:
    """A sampler, and those inside it, as a BatchSampler has one."""
    inner = getattr(sampler, "sampler", None)
    return [sampler, *(() if inner is None or inner is sampler else _layers(inner))]


def _generators(sampler: Any) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in _layers(sampler))
    return [each for each in found if isinstance(each, torch.Generator)]
