"""Computes which split finishes which bucket's gradients. Pure functions."""

import itertools

from ddp_notebook.records.graphs import Flow, ModelSplits, Split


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
    """One flow for each split and bucket that share parameters."""
    home, sizes = homes(model), {p.name: p.bytes for p in model.parameters}
    found = []
    for number, bucket in enumerate(model.buckets):
        by_split: dict[int | None, list[str]] = {}
        for name in bucket.params:
            by_split.setdefault(home.get(name), []).append(name)
        last = min((split for split in by_split if split is not None), default=None)
        for split, names in by_split.items():
            waits_for = last if split is not None and split != last else None
            size = sum(sizes.get(name, 0) for name in names)
            found.append(Flow(split, number, tuple(names), size, waits_for))
    return found


def boundary_distances(model: ModelSplits) -> list[int]:
    """For each boundary between buckets, the bytes of gradient between it and the nearest cut."""
    home, sizes = homes(model), {p.name: p.bytes for p in model.parameters}
    order = [name for bucket in model.buckets for name in bucket.params]
    ends = list(itertools.accumulate(sizes.get(name, 0) for name in order))
    # A split ends with the last of its gradients. Outside a graph, each arrives by itself.
    cuts = [0, *{home.get(name, name): end for name, end in zip(order, ends, strict=True)}.values()]
    boundaries = itertools.accumulate(bucket.bytes for bucket in model.buckets[:-1])
    return [min(abs(boundary - cut) for cut in cuts) for boundary in boundaries]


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
