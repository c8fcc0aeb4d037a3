"""Joins every rank's results for a pass over a loader, in the dataset's order."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import process
from ddp_notebook.training.data.passes import MOST_SAMPLES, Pass, sortable
from ddp_notebook.views.words import count


class _BadResults(Exception):
    """The error when one rank's results are not what `gather` takes."""


def gather(results: Any, record: Pass | None, batch_size: int | None, *, shard: bool) -> Any:
    """See `ShardedLoader.gather`. One rank's mistake is raised on all, so that none is left."""
    drawn = record.order if record and shard and record.batches else None
    try:
        batches = _keys_by_batch(results, record, batch_size)
        on_device = any(torch.is_tensor(t) and not t.is_cpu for t in torch_nn.tree_leaves(results))
        parts = [_checked(results[n], keys, n) for n, keys in enumerate(batches)]
        listed = [[sortable(k) for k in _listed(b)] for b in batches]
        own: Any = listed, _joined(parts), on_device, drawn
    except _BadResults as error:
        own = f"gather: on rank {dist.get_rank()}, {error}"
    theirs: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(theirs, own)
    if problem := next((each for each in theirs if isinstance(each, str)), None):
        raise ValueError(problem)
    if len({each[3] for each in theirs} - {None}) > 1:
        raise ValueError(
            "gather: the ranks' last passes were of different orders, so samples are repeated and "
            "missing. Call the loader's set_epoch(0) on every rank before the pass."
        )
    places = [
        (0 if shard else rank, key, number, offset, rank)
        for rank, (keys_by_batch, *_) in enumerate(theirs)
        for number, keys in enumerate(keys_by_batch)
        for offset, key in enumerate(keys)
    ]
    real = (row for row, place in enumerate(places) if place[1] is not None)
    order = sorted(real, key=places.__getitem__)
    device = process.local_device() if any(each[2] for each in theirs) else torch.device("cpu")
    try:
        whole = _joined([part for keys, part, *_ in theirs if keys])
    except _BadResults as error:
        raise ValueError(f"gather: between the ranks, {error}") from None
    return _map(lambda rows: _taken(rows, order, device), [whole])


def _keys_by_batch(results: Any, record: Pass | None, batch_size: int | None) -> list[Any]:
    if not isinstance(results, list | tuple):
        raise _BadResults(
            f"the results are a {type(results).__name__}. Give a list with one result for each "
            "batch, as in loader.gather([f(batch) for batch in loader])."
        )
    if record is None:
        raise _BadResults("there has been no pass over this loader. Loop over it first.")
    if len(results) != record.batches:
        raise _BadResults(
            f"the last pass gave {record.batches} batches, and there are "
            f"{count(len(results), 'result')}. Keep one result for each batch of one pass."
        )
    if record.too_long:
        raise _BadResults(f"the pass had over {MOST_SAMPLES:,} samples. Gather a shorter stream.")
    draws = record.draws()
    if batch_size is None:
        return list(itertools.islice(draws, len(results)))
    return [list(itertools.islice(draws, batch_size)) for _ in results]


def _listed(keys: Any) -> list[Any]:
    return keys if type(keys) is list else [keys]


def _checked(result: Any, keys: Any, number: int) -> Any:
    """A batch's result on the CPU, if each of its parts has a row for each sample."""
    if type(keys) is not list:  # the loader does not batch
        return _on_cpu([result])

    def checked(parts: Sequence[Any]) -> Any:
        [rows] = parts
        if rows is None:
            return None
        if not isinstance(rows, list | tuple) and getattr(rows, "ndim", 0) == 0:
            raise _BadResults(
                f"batch {number}'s result has one value, {rows!r:.40}, for "
                f"{count(len(keys), 'sample')}. Give one for each, as reduction='none' does."
            )
        if len(rows) != len(keys):
            raise _BadResults(
                f"batch {number} has {count(len(keys), 'sample')}, and a {type(rows).__name__} in "
                f"its result has length {len(rows)}. Give one row or item for each sample, and "
                "put several results in a tuple or a dict."
            )
        return _on_cpu(list(rows) if isinstance(rows, tuple) else rows)

    return _map(checked, [result])


def _on_cpu(value: Any) -> Any:
    # A copy, since pickle would send all that a view is part of.
    return torch_nn.tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), value)


def _names(result: Any) -> Any:
    """The keys of a dict, the length of a tuple of results, or None for rows of samples."""
    if isinstance(result, Mapping):
        return set(result)
    # DataLoader's own batch of texts is a tuple.
    is_group = isinstance(result, tuple) and not all(isinstance(each, str) for each in result)
    return len(result) if is_group else None


def _map(function: Callable[[Sequence[Any]], Any], results: Sequence[Any]) -> Any:
    """One result of the same form, with what `function` makes of the corresponding parts."""
    first, names = results[0], _names(results[0])
    if any(_names(each) != names for each in results):
        raise _BadResults("the results differ in their keys or their form. Make them all alike.")
    if names is None:
        return function(results)
    if isinstance(first, Mapping):
        return {key: _map(function, [each[key] for each in results]) for key in first}
    members = [_map(function, parts) for parts in zip(*results, strict=True)]
    return type(first)(*members) if "_make" in dir(first) else tuple(members)


def _joined(results: Sequence[Any]) -> Any:
    return _map(_concatenated, results) if results else []


def _concatenated(parts: Sequence[Any]) -> Any:
    """One tensor or array if the parts' rows have one shape, and otherwise a list of the rows."""
    if any(part is None for part in parts):
        if any(part is not None for part in parts):
            raise _BadResults(
                "a part of the results is None in some batches only. Make them all alike."
            )
        return None
    if len({(type(p), getattr(p, "shape", ())[1:]) for p in parts}) == 1:
        if torch.is_tensor(parts[0]):
            return torch.cat(list(parts))
        if type(parts[0]).__module__ == "numpy":
            return import_module("numpy").concatenate(parts)
    return [row for part in parts for row in _rows(part)]


def _rows(part: Any) -> Iterable[Any]:
    return (row.clone() for row in part) if torch.is_tensor(part) else part


def _taken(parts: Sequence[Any], order: list[int], device: torch.device) -> Any:
    [rows] = parts
    if isinstance(rows, list):
        return [rows[row] for row in order]
    taken = None if rows is None else rows[order]
    return taken.to(device) if torch.is_tensor(taken) else taken
