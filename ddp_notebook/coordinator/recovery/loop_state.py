"""Repairs or names what a training loop keeps beside its models: iterators and counts."""

from collections.abc import Mapping, Sequence

from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.diagnosis import counters, iterators
from ddp_notebook.diagnosis.repair_plan import Ranks
from ddp_notebook.records import requests
from ddp_notebook.records.replicas import WholeNumbers


def move_iterators(rpc: RpcClient, ranks: Ranks, *, rewind: bool) -> list[str]:
    """Bring each iterator over a loader to the same batch on these ranks. Returns notes."""
    held: iterators.Held = rpc.call_main(ranks, requests.held_iterators()).results()
    earlier = iterators.earlier_passes(held) if rewind else {}
    targets, notes = iterators.plan(held := iterators.as_if_moved(held, earlier), rewind=rewind)
    seek = requests.seek_iterators(targets, earlier)
    problems = rpc.call_main(ranks if targets else (), seek).results()
    why = {key: text for own in problems.values() for key, text in own.items()}
    for key, taken in targets.items():
        name = held[min(held)][key].name
        if key in why:
            notes.append(iterators.not_moved(name, why[key]))
        elif name:
            notes.append(iterators.moved(name, taken))
    return notes


def name_numbers(
    rpc: RpcClient, histories: Mapping[int, WholeNumbers], order: Sequence[int], lagged: Ranks
) -> list[str]:
    """The note on the whole numbers that the last cell has left unequal, and that still are.

    `order` has the ranks that came furthest first. The ranks are told to watch those numbers.
    """
    if not (paths := counters.parted(histories)):
        return []
    values = counters.unequal(rpc.call_main(order, requests.read_numbers(paths)).results(), paths)
    source, corrections = counters.source_of(values, histories, order, lagged)
    rpc.call_main(rpc.ranks, requests.watch_numbers(dict.fromkeys(values, source))).results()
    return [counters.left_unequal(values, source, corrections)] if values else []
