"""Decides the seed and the epoch of a loader's next pass, so that all ranks have the same."""

import operator
import os
import sys
import time
import weakref
import zlib
from collections import Counter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook.records.jobs import Epoch

_RANK_0_SECONDS = 5.0  # that the others wait for its seed
_POLL_SECONDS = 0.002

counters: "weakref.WeakSet[EpochCounter]" = weakref.WeakSet()

# By call stack: the next epoch, and how many loaders it has made. A stack begins at a line of a
# cell or a script, so only a loop repeats one. A rank forgets them before each cell.
_next_epochs: dict[object, int] = {}
_made: Counter[object] = Counter()


def forget_call_stacks() -> None:
    _next_epochs.clear()
    _made.clear()


class EpochCounter:
    """A loader's seed, and its count of passes.

    With no `seed` and no `generator`, a loader that a loop makes anew counts on from the last one.
    """

    seed, shared_name = 0, ""  # loaders in format 0 have neither

    def __init__(
        self, *, shuffle: bool, origin: str, seed: int | None, generator: torch.Generator | None
    ) -> None:
        stack = _call_stack(sys._getframe(1))
        _made[stack] += 1
        self.shared_name = f"ddp_notebook/loader/{zlib.crc32(repr(stack).encode())}/{_made[stack]}"
        if seed is None and generator is not None and shuffle:
            seed = self._agreed(_seed_from(generator))
        self._shuffle, self._site = shuffle, stack if seed is None else None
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

    def set_epoch(self, epoch: int) -> None:
        self.epoch = operator.index(epoch)
        self.next_epoch = Epoch(explicit=True, number=self.epoch)

    def advance(self) -> None:
        """Move to the next epoch, as a pass begins."""
        self.epoch = self.next_epoch.number
        self.next_epoch = Epoch(explicit=False, number=self.epoch + 1)
        if self._shuffle and self._site:
            _next_epochs[self._site] = self.epoch + 1

    def _agreed(self, seed: int) -> int:
        """Rank 0's seed, since ranks often seed a generator differently. If it is late, another's.

        This is no collective, so one rank alone may make a loader.
        """
        give_up = time.monotonic() + (_RANK_0_SECONDS if dist.get_rank() else 0)
        while time.monotonic() < give_up and not _store().check([self.shared_name]):
            time.sleep(_POLL_SECONDS)
        return first_offer(self.shared_name, seed)


def first_offer(name: str, number: int) -> int:
    """The first number that any rank has offered under this name. It waits for no rank."""
    return int(_store().compare_set(name, "", str(number)))


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()


def _seed_from(generator: torch.Generator) -> int:
    """A number that follows from the generator's state, and leaves that as it is."""
    copy = generator.clone_state()
    return int(torch.randint(2**31, (), generator=copy, device=copy.device))


def _call_stack(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """The lines that led here from a cell or a script, without the folders, which may differ."""
    lines = []
    while frame:
        lines.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
        at_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__")
        frame = None if at_top == "__main__" else frame.f_back
    return tuple(lines)
