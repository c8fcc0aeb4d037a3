"""Repairs or names what a training loop keeps beside its models: iterators and counts."""

from collections.abc import Mapping, Sequence

from ddp_notebook.cluster.rpc.client import RpcClient
from ddp_notebook.diagnosis import counters, iterators
from ddp_notebook.diagnosis.repair_plan import Ranks
from ddp_notebook.records import requests


def move_iterators(rpc: RpcClient, ranks: Ranks, *, rewind: bool) -> list[str]:
    """Bring each iterator over a loader to the same batch on these ranks. Returns notes."""
    held = rpc.call_main(ranks, requests.held_iterators()).results()
    targets, notes = iterators.plan(held, rewind=rewind)
    problems = rpc.call_main(ranks if targets else (), requests.seek_iterators(targets)).results()
    why = {key: text for own in problems.values() for key, text in own.items()}
    for key, taken in targets.items():
        name = held[min(held)][key].name
        if key in why:
            notes.append(iterators.not_moved(name, why[key]))
        elif name:
            notes.append(iterators.moved(name, taken))
    return notes


def parted_numbers(rpc: RpcClient, ranks: Ranks) -> list[str]:
    """The paths of the whole numbers that the last cell has left unequal."""
    return counters.parted(rpc.call_main(ranks, requests.number_history()).results())


def name_numbers(
    rpc: RpcClient, paths: Sequence[str], exact: Mapping[int, bool], order: Sequence[int]
) -> list[str]:
    """The note on those that still differ, which the ranks are told to watch.

    The source is the first rank in `order` that has them all. `exact` says of each rank whether it
    has counted just the steps that the weights have had.
    """
    if not paths:
        return []
    values = counters.unequal(rpc.call_main(order, requests.read_numbers(paths)).results(), paths)
    source = max(order, key=lambda rank: sum(rank in each for each in values.values()))
    rpc.call_main(rpc.ranks, requests.watch_numbers(dict.fromkeys(values, source))).results()
    return [counters.left_unequal(values, source, exact=exact[source])] if values else []
