"""Computes which split finishes which bucket's gradients. Pure functions."""

import hashlib
import itertools
import math

from ddp_notebook.records.graphs import Flow, ModelSplits, Split

Groups = tuple[tuple[str, ...], ...]


def all_splits(model: ModelSplits) -> list[Split]:
    return [split for graph in model.graphs for split in graph.splits]


def code_numbers(model: ModelSplits) -> list[int]:
    """For each split, the first one that runs the same compiled code, which may be itself."""
    numbers: list[int] = []
    firsts: dict[tuple[int, int, int], int] = {}
    for graph in model.graphs:  # Dynamo may have run one graph for several blocks
        for place, split in enumerate(graph.splits):
            code = graph.frame, graph.compile, place if split.twin is None else split.twin
            numbers.append(firsts.setdefault(code, len(numbers)))
    return numbers


def homes(model: ModelSplits) -> dict[str, int]:
    """The split that first reads each input. Its backward completes the gradient."""
    found: dict[str, int] = {}
    offset = 0
    for graph in model.graphs:
        for node in graph.nodes:
            for position in node.reads:
                found.setdefault(graph.inputs[position].name, offset + node.split)
        offset += len(graph.splits)
    return found


def flows(model: ModelSplits) -> list[Flow]:
    """One flow for each split and bucket that share parameters.

    Splits that a bucket holds whole, and in the order of backward, were meant to leave together.
    So a flow counts as waiting only if its bucket begins or ends away from a cut.
    """
    home, sizes = homes(model), {p.name: p.bytes for p in model.parameters}
    leaves = departures(model)
    firsts = [max((home.get(name, -1) for name in b.params), default=-1) for b in model.buckets]
    after = [*itertools.accumulate(reversed(firsts), max, initial=-1)][-2::-1]
    ends_at_cut = [last is None or last > later for last, later in zip(leaves, after, strict=True)]
    found = []
    for number, (bucket, last) in enumerate(zip(model.buckets, leaves, strict=True)):
        aligned = all(ends_at_cut[max(0, number - 1) : number + 1])
        by_split: dict[int | None, list[str]] = {}
        for name in bucket.params:
            by_split.setdefault(home.get(name), []).append(name)
        for split, names in by_split.items():
            waits_for = None if aligned or split in (None, last) else last
            size = sum(sizes.get(name, 0) for name in names)
            found.append(Flow(split, number, tuple(names), size, waits_for))
    return found


def departures(model: ModelSplits) -> list[int | None]:
    """For each bucket, the split whose backward must end before it is sent, if there is one.

    DDP sends buckets strictly in order, so a full one also waits for those before it.
    """
    home = homes(model)
    own = (min((home[n] for n in b.params if n in home), default=math.inf) for b in model.buckets)
    return [None if last == math.inf else int(last) for last in itertools.accumulate(own, min)]


def parameters_read(model: ModelSplits) -> Groups:
    """The parameters that each split reads, in that order, whether or not DDP reduces them."""
    names = {each.name for each in model.parameters if each.role != "buffer"}
    found: list[dict[str, None]] = []
    for graph in model.graphs:
        own: list[dict[str, None]] = [{} for _ in graph.splits]
        for node in graph.nodes:
            own[node.split] |= {graph.inputs[i].name: None for i in node.reads}
        found += own
    return tuple(tuple(filter(names.__contains__, each)) for each in found)


def contents(model: ModelSplits) -> tuple[Groups, Groups]:
    """The parameters of each split and of each bucket, in the order that forward reads them."""
    known = dict.fromkeys([*homes(model), *(each.name for each in model.parameters)])
    order = {name: position for position, name in enumerate(known)}
    buckets = (sorted(b.params, key=lambda name: order.get(name, -1)) for b in model.buckets)
    return parameters_read(model), tuple(map(tuple, buckets))


def layout_key(model: ModelSplits) -> str:
    """What is equal for views in which each number means the same split or bucket."""
    return hashlib.sha256(repr((model.name, contents(model))).encode()).hexdigest()[:16]


def marks(model: ModelSplits) -> dict[str, list[str]]:
    """What is unusual about each parameter and buffer."""
    home = homes(model)
    whole = model.wrapping != "compile inside" and not model.breaks
    found = {}
    for parameter in model.parameters:
        own = [] if parameter.role == "reduced" else [parameter.role]
        own += [f"{parameter.since} since wrapping"] if parameter.since else []
        own += ["tied"] if parameter.aliases else []
        if model.graphs and parameter.name not in home and parameter.role != "buffer":
            own.append("unused" if whole else "in no graph")
        found[parameter.name] = own
    return found


def variants(by_rank: dict[int, ModelSplits]) -> list[tuple[list[int], ModelSplits]]:
    """The ranks that compiled the same operations into the same splits, lowest first."""
    groups: dict[object, tuple[list[int], ModelSplits]] = {}
    for rank, model in sorted(by_rank.items()):
        key = tuple(
            (tuple(node.op for node in graph.nodes), tuple(split.params for split in graph.splits))
            for graph in model.graphs
        )
        groups.setdefault(key, ([], model))[0].append(rank)
    return list(groups.values())
