"""Decides the seed and the epoch of a loader's next pass, so that all ranks have the same."""

import ast
import contextlib
import functools
import linecache
import operator
import os
import sys
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook.records.jobs import Epoch

_RANK_0_SECONDS = 5.0  # that the others wait for its seed
_POLL_SECONDS = 0.002

counters: "weakref.WeakSet[EpochCounter]" = weakref.WeakSet()

# A rank forgets these two before each cell. The first is by the line that called `loader`, with
# the line or the loop of the cell or the script that led there. So a cell's end changes nothing.
_next_epochs: dict[object, int] = {}
_made: Counter[str] = Counter()  # how many loaders each call stack has made
_told: Any = WeakIdKeyDictionary()  # the epoch that we last gave a user's sampler or stream


def forget_loops() -> None:
    _next_epochs.clear()
    _made.clear()
    _outer_loop.cache_clear()


class EpochCounter:
    """A loader's seed, and its count of passes.

    With no `seed` and no `generator`, a loader that a loop makes anew counts on from the last one.
    """

    seed, shared_name = 0, ""  # loaders in format 0 have neither

    def __init__(
        self, *, shuffle: bool, origin: str, seed: int | None, generator: torch.Generator | None
    ) -> None:
        stack = _call_stack(sys._getframe(1))
        # Without the folders, which may differ between hosts.
        lines = repr([(os.path.basename(file), line) for file, line in stack])
        _made[lines] += 1
        self.shared_name = f"ddp_notebook/loader/{zlib.crc32(lines.encode())}/{_made[lines]}"
        if seed is None and generator is not None and shuffle:
            drawn = torch.randint(2**31, (), generator=generator, device=generator.device)
            seed = self._agreed(int(drawn))
        self._shuffle = shuffle
        self._site = (_outer_loop(*stack[-1]), origin) if seed is None else None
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

    @contextlib.contextmanager
    def position_kept(self) -> Iterator[None]:
        """Passes within the block do not count, unless it sets an epoch."""
        before, loops = vars(self).copy(), _next_epochs.copy()
        try:
            yield
        finally:
            chosen = {"next_epoch": self.next_epoch} if self.next_epoch.explicit else {}
            vars(self).update(before | chosen)
            _next_epochs.update(loops)

    def advance(self, sources: Sequence[Any] = ()) -> None:
        """Move to the next epoch, as a pass begins.

        It is given to the `sources`, the user's objects that have a `set_epoch`. If the user has
        called that, theirs wins.
        """
        for each in sources:
            theirs = getattr(each, "epoch", None)
            if type(theirs) is int and theirs != _told.get(each, 0):
                self.set_epoch(theirs)
        self.epoch = self.next_epoch.number
        self.next_epoch = Epoch(explicit=False, number=self.epoch + 1)
        if self._shuffle and self._site:
            _next_epochs[self._site] = self.epoch + 1
        for each in sources:
            each.set_epoch(self.epoch)
            _told[each] = getattr(each, "epoch", None)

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


def _call_stack(frame: FrameType | None) -> list[tuple[str, int]]:
    """The files and lines that led here from a cell or a script, innermost first."""
    lines = []
    while frame:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        at_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__")
        frame = None if at_top == "__main__" else frame.f_back
    return lines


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
