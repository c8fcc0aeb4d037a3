"""Decides the seed and the epoch of a loader's next pass, so that all ranks have the same."""

import ast
import contextlib
import functools
import linecache
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook.records.jobs import Epoch
from ddp_notebook.training.data import agreement, user_epochs
from ddp_notebook.training.data.passes import Pass, whole_passes

counters: "weakref.WeakSet[EpochCounter]" = weakref.WeakSet()

# By the line that called `loader`, with the line or the loop of the cell or the script that led
# there. So a cell's end changes nothing, although a rank forgets it before each cell.
_next_epochs: dict[object, int] = {}


def begin_cell(name: str) -> None:
    """Forget the last cell's loops. The `name` is the same on all ranks, and new."""
    agreement.begin_cell(name)
    _next_epochs.clear()
    whole_passes.clear()
    _outer_loop.cache_clear()


class EpochCounter:
    """A loader's seed, and its count of passes.

    With no `seed` and no `generator`, a loader that a loop makes anew counts on from the last one.
    """

    # For loaders that an earlier release has pickled.
    seed, shared_name, shard, _peeks = 0, "", True, 0
    _last: Pass | None = None
    sources: Sequence[Any] = ()  # the user's samplers or stream, if they have a `set_epoch`

    def __init__(
        self,
        *,
        shuffle: bool,
        origin: str,
        name: str,
        shard: bool,
        seed: int | None,
        generator: torch.Generator | None,
    ) -> None:
        self.shared_name, self.shard = name, shard
        if seed is None and generator is not None and shuffle:
            seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
            if shard:  # ranks often seed a generator differently
                seed = agreement.from_rank_0(f"{name}/seed", seed)
        self._shuffle = shuffle
        self._site = (_outer_loop(*agreement.call_stack()[-1]), origin) if seed is None else None
        self.seed, self.epoch = seed or 0, _next_epochs.get(self._site, 0)
        self.next_epoch = Epoch(explicit=False, number=self.epoch)
        taken = {counter.origin for counter in counters}
        while origin in taken:
            origin += "+"
        self.origin: str = origin
        counters.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        counters.add(self)

    @property
    def varies(self) -> bool:
        """Whether the order may depend on the epoch."""
        return self._shuffle

    @property
    def place(self) -> tuple[int, int]:
        """This rank's number among those that share the data, and how many those are."""
        return (dist.get_rank(), dist.get_world_size()) if self.shard else (0, 1)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = operator.index(epoch)
        self.take(Epoch(explicit=True, number=self.epoch))

    def take(self, epoch: Epoch) -> None:
        """Begin the next pass at the start of this epoch, whatever peeks there were."""
        self.next_epoch, self._last = Epoch(epoch.explicit, epoch.number), None

    def between_cells(self) -> Epoch:
        """The next epoch if the cell ends here. A peek then counts as a pass."""
        if not (self._last and self._last.is_peek):
            return self.next_epoch
        # The rest of a resumed pass is still to come.
        resumed = self._last.skipped_draws and not self._last.has_stepped
        return Epoch(False, self.epoch if resumed else self.next_epoch.number, after_peek=True)

    def watch(self, sources: Sequence[Any]) -> None:
        """Take the epochs that the user gives to these objects."""
        self.sources = [each for each in sources if hasattr(each, "set_epoch")]
        for each in self.sources:
            if (chosen := user_epochs.watch(each)) is not None and not self.next_epoch.explicit:
                self.set_epoch(chosen)

    @contextlib.contextmanager
    def position_kept(self) -> Iterator[None]:
        """Passes within the block do not count, unless it sets an epoch."""
        before, loops = vars(self).copy(), _next_epochs.copy()
        try:
            yield
        finally:
            chosen = self.next_epoch
            vars(self).update({"_last": None, "_peeks": 0} | before)
            if chosen.explicit:
                self.take(chosen)
            _next_epochs.update(loops)

    def begin(self, record: Pass, *, batch_size: int = 0, length: int = 0) -> None:
        """Give a pass its epoch: the next one, or that of a peek just before it.

        No rank can know whether the others have peeked too, so a peek must leave its share as it
        is. Given the share's `length`, the pass starts after the peeked batches, which come last.
        Otherwise it has that batch again, and so further peeks in a row count as passes.
        """
        record.name = f"{self.shared_name}/{agreement.name_of_call(self.shared_name)}"
        # Ranks that take turns at a line, or other branches in a loop, differ in one of these.
        record.outer_loop = _outer_loop(*agreement.call_stack()[-1])
        whole = whole_passes[record.outer_loop]
        chosen = self.next_epoch.number if self.next_epoch.explicit else ""
        record.occasion = f"{record.name}/{agreement.collectives()}/{whole}/{chosen}"
        last, keeps_epoch = self._last, False
        if last and last.is_peek and last.skipped_draws:
            # A resumed loop that had one batch left comes back to its own line for the next epoch.
            same_line = last.name.split("/")[-2] == record.name.split("/")[-2]
            keeps_epoch = not (same_line or last.has_stepped)
        elif last and last.is_peek:
            self._peeks += last.batches
            offset = last.offset + last.batches * batch_size
            keeps_epoch = offset < length or self._peeks == 1 or not last.batches
            record.offset = offset if offset < length else 0
        else:
            self._peeks = 0
        self.epoch = self.epoch if keeps_epoch else self.next_epoch.number
        self.next_epoch = Epoch(explicit=False, number=self.epoch + 1)
        if self._shuffle and self._site:
            _next_epochs[self._site] = self.epoch + 1
        record.epoch, record.seed, self._last = self.epoch, self.seed, record
        user_epochs.tell(self.sources, self.epoch)


def _take_users_epoch(source: Any, epoch: int) -> None:
    for counter in list(counters):
        if any(each is source for each in counter.sources):
            counter.set_epoch(epoch)


user_epochs.on_chosen.append(_take_users_epoch)


@functools.lru_cache(256)
def _outer_loop(filename: str, line: int) -> tuple[str, int]:
    """The first line of the outermost loop that a line is in, or else that line."""
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
            if isinstance(node, ast.For | ast.While) and node.lineno <= line <= (
                node.end_lineno or 0
            ):
                return filename, node.lineno
    return filename, line
