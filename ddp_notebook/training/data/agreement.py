"""Compares and exchanges values through the group's store. Nothing here is a collective.

So one rank alone may make or read a loader. What waits for other ranks gives up after a time.
"""

import os
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from ddp_notebook._compat import c10d

PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.002
_KEPT_OFFERS = 1024  # a rank that is further behind than this many is not compared

cell = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # the store outlives cells and restarts
_collectives_before_cell = 0
_calls = Counter[int]()  # in this cell, by their lines
_offers: dict[str, int] = {}  # how many this rank has made under each of its latest names
_keys: dict[str, None] = {}  # the latest that this rank has used in comparisons and meetings


class Offer(NamedTuple):
    rank: int
    value: str


def begin_cell(name: str) -> None:
    global cell, _collectives_before_cell
    cell, _collectives_before_cell = name, c10d.sequence_number(dist.group.WORLD)
    _calls.clear()


def name_of_call(kind: str) -> str:
    """A name for this call, of its cell, the user's lines that led to it, and their count so far.

    Other ranks that run those lines give it the same name.
    """
    # Folders may differ between hosts, and one rank may go through a library's progress bar.
    lines = [(os.path.basename(file), n) for file, n in call_stack() if "-packages" not in file]
    site = zlib.crc32(repr((kind, lines)).encode())
    _calls[site] += 1
    return f"{cell}/{site}/{_calls[site]}"


def collectives() -> int:
    """How many collectives this rank has begun with all ranks in this cell."""
    return c10d.sequence_number(dist.group.WORLD) - _collectives_before_cell


class FirstCollective:
    """Finds the first collective in a loop. Ranks whose loops have the same one run together."""

    def __init__(self) -> None:
        self._cell: str | None = None
        self._before: int | None = None

    def name(self) -> str | None:
        """Call this before each batch. It returns a name once in a cell, after that collective."""
        is_new = self._cell != cell
        if self._before is None and not is_new:
            return None
        if threading.current_thread() is not threading.main_thread():
            return None  # it reads ahead of the loop, by more on some ranks
        count = collectives()
        if is_new:
            self._cell, self._before = cell, count
        if count == self._before:
            return None
        before, self._before = self._before, None
        return f"ddp_notebook/loop/{cell}/{before}-{count}"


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
    """The first rank's offer, if it is not this value. It waits for no rank.

    A rank's second offer under a name is compared with the others' second.
    """
    if dist.get_world_size() == 1:
        return None
    key = _expiring(numbered(name))
    rank, first = _first_offer(key, f"{dist.get_rank()} {value}").split(" ", 1)
    return None if first == value else Offer(int(rank), first)


def numbered(name: str) -> str:
    """A key for one more use of this name."""
    _offers[name] = _offers.pop(name, 0) + 1
    if len(_offers) > _KEPT_OFFERS:
        del _offers[next(iter(_offers))]
    return f"{name}/{_offers[name]}"


def _expiring(key: str) -> str:
    """The same key, which is deleted from the store once this rank has used many newer ones."""
    _keys[key] = _keys.pop(key, None)
    if len(_keys) > _KEPT_OFFERS:
        del _keys[oldest := next(iter(_keys))]
        _store().delete_key(oldest)
    return key


def from_rank_0(name: str, number: int) -> int:
    """Rank 0's number. If that rank is late, all take another's."""
    if dist.get_rank():
        _wait_until(lambda: _store().check([name]))
    return int(_first_offer(name, str(number)))


def publish(name: str, number: int, *, briefly: bool = False) -> None:
    key = f"{name}/{dist.get_rank()}"
    _store().set(_expiring(key) if briefly else key, str(number))


def published(name: str, *, wait: bool) -> list[int] | None:
    """The number that each rank has published, or None if some rank has not."""
    keys = [f"{name}/{rank}" for rank in range(dist.get_world_size())]
    if wait:
        _wait_until(lambda: _store().check(keys))
    return list(map(int, _store().multi_get(keys))) if _store().check(keys) else None


class Meeting:
    """A place at which the ranks find out whether all of them have come."""

    def __init__(self, name: str) -> None:
        self._name, self._tries = name, 0

    def attend(self) -> bool:
        """Whether all ranks make this call in time. Those that make it get the same answer.

        A later call waits again only if the missing ranks have made their first by now.
        """
        self._tries += 1
        store, everyone = _store(), dist.get_world_size()
        if self._tries > 1 and store.add(_expiring(f"{self._name}/came/1"), 0) < everyone:
            return False
        is_last = store.add(_expiring(f"{self._name}/came/{self._tries}"), 1) == everyone
        verdict = _expiring(f"{self._name}/met/{self._tries}")
        if not is_last:
            _wait_until(lambda: store.check([verdict]))
        return _first_offer(verdict, str(is_last)) == "True"


def _wait_until(condition: Callable[[], bool]) -> None:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)


def _first_offer(name: str, value: str) -> str:
    return str(_store().compare_set(name, "", value).decode())


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()
