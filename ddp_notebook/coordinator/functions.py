"""The coordinator's part of `Cluster.call` and `Cluster.map`, whose jobs are run as cells."""

from collections.abc import Collection

from ddp_notebook.coordinator.callers import Caller
from ddp_notebook.coordinator.jobs.cells import Cells
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.protocol import events
from ddp_notebook.records import requests
from ddp_notebook.records.functions import ErrorCopies, Free, Item
from ddp_notebook.records.transfers import Holdings


class Functions:
    """The relay between the ranks and the kernel, which chooses each item of a map."""

    def __init__(self, rpc: RpcClient, cells: Cells) -> None:
        self._rpc, self._cells = rpc, cells
        self.caller: Caller | None = None  # that of the last cell

    def variables(self, names: Collection[str]) -> dict[int, frozenset[str]]:
        held = self._rpc.call_main(self._rpc.ranks, requests.holdings()).results()
        return {rank: frozenset(names) & (each.variables or set()) for rank, each in held.items()}

    def common_error(self, ours: Holdings) -> ErrorCopies | None:
        rpc = self._rpc
        if rpc.dead or any(rpc.workers[rank].busy for rank in rpc.ranks):
            return None
        errors = rpc.call_main(rpc.ranks, requests.last_error(ours)).results()
        return errors[0] if len({each and each.kind for each in errors.values()}) == 1 else None

    def forget(self, keep_result: bool) -> None:
        self._rpc.call_main(self._rpc.living, requests.forget_call(keep_result))

    def take(self, rank: int, free: Free) -> None:
        """Pass on a rank's notice, on the transport's thread."""
        self._rpc.transcripts.end_item(rank, free.failure)
        caller = self.caller
        if caller and caller.client:
            caller.client.send(events.RankIsFree(caller.call.id, rank, free))
        if not (caller and caller.present):
            self.give(rank, None, "")

    def give(self, rank: int, item: Item | None, progress: str) -> None:
        """After a death no more items begin, so that the job ends and the rank can be replaced."""
        if progress and (run := self._cells.last):
            run.transcript.progress = progress
        self._rpc.call_side([rank], requests.give_item(None if self._rpc.dead else item))

    def end_map(self) -> None:
        """Have each rank stop after its item, since the kernel has gone."""
        for rank in self._rpc.living:
            self.give(rank, None, "")
