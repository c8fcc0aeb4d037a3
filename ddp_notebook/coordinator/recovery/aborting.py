"""Aborts the ranks' collectives, to unblock ranks that wait in one that cannot complete."""

import logging
from collections.abc import Callable, Collection, Mapping

from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.records import requests
from ddp_notebook.records.requests import SideRequest, T
from ddp_notebook.records.snapshots import Snapshot

_log = logging.getLogger(__name__)
_ANSWER_SECONDS = 15.0


def abort(
    rpc: RpcClient,
    job: int,
    snapshots: Mapping[int, Snapshot],
    *,
    working: Collection[int] = (),
    silent: Collection[int] = (),
) -> None:
    """Abort on every living rank.

    The `working` ranks lose their groups but go on. The `silent` ones are not waited for.
    """
    _log.info("Aborting job %d's collectives; dead: %s, silent: %s", job, rpc.dead, sorted(silent))
    faulted = bool(rpc.dead) or any(snapshot.nccl_failed for snapshot in snapshots.values())

    def call(ranks: list[int], request: Callable[[int], SideRequest[T]]) -> dict[int, T]:
        rpc.call_side([r for r in ranks if r in silent], request)
        calls = rpc.call_side([r for r in ranks if r not in silent], request)
        return calls.results_within(_ANSWER_SECONDS)

    # First every rank saves its state, since one rank's abort can send garbage to the others.
    ready, asked = set[int](), rpc.living
    while asked:
        replies = call(asked, lambda r: requests.prepare_abort(job, r not in working, faulted))
        ready.update(rank for rank in replies if replies[rank])
        asked = [rank for rank in replies if not replies[rank]]
    ends = rpc.call_nanny(rpc.dead, requests.list_sockets()).results_within(_ANSWER_SECONDS)
    finish = requests.finish_messages(frozenset().union(*ends.values()))
    rpc.call_nanny(ends, finish).results_within(_ANSWER_SECONDS)
    call(rpc.living, lambda rank: requests.abort(in_time=rank in ready))
