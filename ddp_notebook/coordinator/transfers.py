"""The coordinator's part of a push or a pull: it passes the kernel's chunks to and from ranks."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.rpc.client import Calls, RpcClient
from ddp_notebook.coordinator.rpc.waiting import GaveUp, WaitLimit
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError, ClusterError, interruption
from ddp_notebook.records.requests import Request
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.views.words import ranks_text

Send = Callable[[Sequence[int], Request[Literal["either"], Any]], Calls[Any]]


class Transfers:
    """The one push or pull that is under way. `turn` waits until the ranks are free."""

    def __init__(self, rpc: RpcClient, tracker: ChangeTracker, turn: Callable[[], Runner]) -> None:
        self._rpc, self._tracker, self._turn = rpc, tracker, turn
        self._open: tuple[Sequence[int], Send] | None = None  # its ranks, and how to reach them
        self._is_pull = False

    @property
    def _ranks(self) -> Sequence[int]:
        if self._open is None:
            raise ClusterError("The connection broke, and nothing was copied. Try again.")
        return self._open[0]

    def begin_push(self, ranks: Sequence[int]) -> Holdings:
        runner = self._turn()
        if not callers.current().call.in_pause:
            runner.prepare()
            runner.update(ranks)
        self._open, self._is_pull = (ranks, self._rpc.call_main), False
        held = list(self._rpc.call_main(ranks, requests.holdings()).results().values())
        classes = frozenset.intersection(*(each.classes for each in held))
        variables = frozenset.intersection(*(each.variables or frozenset() for each in held))
        return Holdings(classes, variables)

    def expect(self, manifest: Manifest) -> None:
        self._rpc.call_main(self._ranks, requests.expect(manifest)).results()

    def write(self, start: int, data: bytes | memoryview) -> None:
        self._rpc.call_side(self._ranks, requests.write(start, pickle.PickleBuffer(data))).results()

    def stage(self) -> None:
        self._rpc.call_main(self._ranks, requests.stage()).results()

    def end_push(self) -> None:
        ranks, self._open = self._ranks, None
        assigned = self._rpc.call_main(ranks, requests.finish_transfer(keep=True))
        try:
            with callers.current().held_interrupts() as count, self._rpc.limited(WaitLimit(count)):
                assigned.results()
        except GaveUp as error:
            raise interruption(
                f"{error} The push takes effect there once it does answer."
            ) from None

    def begin_pull(self, names: list[str], rank: int, ours: Holdings) -> tuple[Manifest, bool]:
        rpc, runner = self._rpc, self._turn()
        # When no cell can run, the survivors' work can still be saved.
        held_up = (
            runner.left_broken or bool(rpc.dead) or any(rpc.workers[r].busy for r in rpc.ranks)
        )
        if not (rescue := runner.unfinished and held_up and rank in rpc.living):
            runner.prepare()
        send: Send = rpc.call_side if rescue else rpc.call_main
        self._open, self._is_pull = ([rank], send), True
        is_running = rescue and rpc.workers[rank].busy
        while (manifest := send([rank], requests.offer(names, ours)).results()[rank]) is None:
            if rescue:
                raise ArgumentError(
                    f"{', '.join(names)} is sharded, and gathering it needs all its ranks, which "
                    "are not free. Nothing was pulled. Try again once a %%ddp cell can run."
                )
            self._gather_shards(runner, names, rank)
        return manifest, is_running

    def read(self, start: int, stop: int) -> memoryview:
        [chunk] = self._rpc.call_side(self._ranks, requests.read(start, stop)).results().values()
        return memoryview(chunk)

    def end_pull(self) -> None:
        if ended := self._end():
            ended.results()

    def drop(self) -> None:
        """End a transfer that has failed, without waiting. It assigns nothing."""
        if self._end() and self._is_pull:
            self._tracker.note_fault()  # only some ranks may have resharded

    def _end(self) -> Calls[None] | None:
        opened, self._open = self._open, None
        return opened and opened[1](opened[0], requests.finish_transfer(keep=False))

    def _gather_shards(self, runner: Runner, names: list[str], target: int) -> None:
        """Have the target put its sharded objects together, once the others are known to match."""
        rpc, what = self._rpc, ", ".join(names)
        own = rpc.call_main([target], requests.find_shards(names)).results()[target]
        others = sorted({rank for _, members in own for rank in members} - {target})
        try:
            if any(target not in members for _, members in own):
                raise ArgumentError(f"Rank {target} has no part of {what}. Add --rank {others[0]}.")
            found = rpc.call_main(others, requests.find_shards(names)).results()
            if unlike := [rank for rank, theirs in found.items() if theirs != own]:
                raise ArgumentError(
                    f"{what} is not sharded on {ranks_text(unlike)} as it is on rank {target}. "
                    "Nothing was pulled. Pull by itself each part that all its ranks have."
                )
            runner.run(requests.gather_shards(target), sorted([target, *others]))
        finally:
            rpc.call_main(set(others) & set(rpc.living), requests.finish_transfer(keep=False))
