"""Describes and moves the iterators over our loaders that this rank still holds after a fault."""

from collections.abc import Mapping
from typing import Any

from ddp_notebook.records.replicas import HeldIterator
from ddp_notebook.training import search
from ddp_notebook.training.data import passes
from ddp_notebook.training.data.passes import PassIterator
from ddp_notebook.training.steps.batches import BatchTracker


def describe(batches: BatchTracker, variables: Mapping[str, Any]) -> dict[str, HeldIterator]:
    """Each one by its key, with what the last job did to it."""
    if not (held := _held(batches)):
        return {}
    paths = {id(_inner(value)): path for path, value in reversed(list(search.walk(variables)))}
    marks = {id(record.iterator()): each for record, each in batches.marks.items()}
    return {
        key: HeldIterator(
            paths.get(id(each), ""), each.taken, batches.steps, marks.get(id(each), ())
        )
        for key, each in held.items()
    }


def seek(
    batches: BatchTracker, variables: Mapping[str, Any], targets: Mapping[str, int]
) -> dict[str, str]:
    """Move iterators to these counts of batches. Returns by key why any is not quite there."""
    held, problems = _held(batches), {}
    counted = {id(_inner(v)) for _, v in search.walk(variables) if type(v) is enumerate}
    for key in targets.keys() & held.keys():
        if held[key].taken != targets[key] and id(held[key]) in counted:
            problems[key] = "enumerate cannot count backwards"
        try:
            held[key].seek(targets[key])
        except ValueError as error:
            problems[key] = str(error)
    return problems


def _held(batches: BatchTracker) -> dict[str, PassIterator]:
    """Those that have not ended, and those that the last job has ended."""
    read = (record.iterator() for record in batches.marks)
    every = (*passes.live_iterators(), *read)
    return {each.key: each for each in every if isinstance(each, PassIterator)}


def _inner(value: Any) -> Any:
    return value.__reduce__()[1][0] if type(value) is enumerate else value
