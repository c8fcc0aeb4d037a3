"""Compares and exchanges values through the group's store. Nothing here is a collective.

So one rank alone may make or read a loader. What waits for other ranks gives up after a time.
"""

import os
import sys
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.002
_KEPT_OFFERS = 1024  # a rank that is further behind than this many is not compared

cell = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # the store outlives cells and restarts
_offers: deque[str] = deque()


class Offer(NamedTuple):
    rank: int
    value: str


class CallNames:
    """Gives a call the name that the same call has on the other ranks, and that no other has.

    That is its cell, the user's lines that led to it, and how often they have done so.
    """

    def __init__(self) -> None:
        self._cell, self._counts = cell, Counter[int]()

    def __reduce__(self) -> Any:
        return CallNames, ()

    def next(self, kind: str = "") -> str:
        if self._cell != cell:
            self._cell, self._counts = cell, Counter()
        # Folders may differ between hosts, and one rank may go through a library's progress bar.
        lines = [
            (os.path.basename(file), line) for file, line in call_stack() if "-packages" not in file
        ]
        site = zlib.crc32(repr((kind, lines)).encode())
        self._counts[site] += 1
        return f"{cell}/{site}/{self._counts[site]}"


def call_stack() -> list[tuple[str, int]]:
    """The files and lines that led here from a cell or a script, innermost first."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        at_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__")
        frame = None if at_top == "__main__" else frame.f_back
    return lines


def differing(name: str, value: str) -> Offer | None:
    """The first rank's offer under this name, if it is not this value. It waits for no rank."""
    if dist.get_world_size() == 1:
        return None
    rank, first = _first_offer(name, f"{dist.get_rank()} {value}").split(" ", 1)
    if int(rank) == dist.get_rank():
        _offers.append(name)
        if len(_offers) > _KEPT_OFFERS:
            _store().delete_key(_offers.popleft())
    return None if first == value else Offer(int(rank), first)


def from_rank_0(name: str, number: int) -> int:
    """Rank 0's number. If that rank is late, all take another's."""
    if dist.get_rank():
        _wait_until(lambda: _store().check([name]))
    return int(_first_offer(name, str(number)))


def publish(name: str, number: int) -> None:
    _store().set(f"{name}/{dist.get_rank()}", str(number))


def published(name: str, *, wait: bool) -> list[int] | None:
    """The number that each rank has published, or None if some rank has not."""
    keys = [f"{name}/{rank}" for rank in range(dist.get_world_size())]
    if wait:
        _wait_until(lambda: _store().check(keys))
    return list(map(int, _store().multi_get(keys))) if _store().check(keys) else None


def all_meet(name: str) -> bool:
    """Whether all ranks make this call in time. Those that make it get the same answer."""
    verdict, is_last = f"{name}/met", _store().add(name, 1) == dist.get_world_size()
    if not is_last:
        _wait_until(lambda: _store().check([verdict]))
    return _first_offer(verdict, str(is_last)) == "True"


def all_came(name: str) -> bool:
    """Whether all ranks have called `all_meet` by now, however late."""
    return bool(_store().add(name, 0) == dist.get_world_size())


def _wait_until(condition: Callable[[], bool]) -> None:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)


def _first_offer(name: str, value: str) -> str:
    return str(_store().compare_set(name, "", value).decode())


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()
