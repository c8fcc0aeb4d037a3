"""Describes and moves the iterators over our loaders that this rank still holds after a fault."""

import gc
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ddp_notebook.records.replicas import HeldIterator
from ddp_notebook.training import search
from ddp_notebook.training.data import passes
from ddp_notebook.training.data.passes import PassIterator
from ddp_notebook.training.steps.batches import BatchTracker

_COUNTING = (enumerate, itertools.cycle, itertools.islice)


def describe(batches: BatchTracker, variables: Mapping[str, Any]) -> dict[str, HeldIterator]:
    """Each one by its key, with what the last job did to it."""
    if not (held := _held(batches)):
        return {}
    paths, wrappers = dict[int, str](), dict[int, str]()
    for path, value in search.walk(variables):
        for each, wrapper in _inside(value):
            paths.setdefault(id(each), path)
            wrappers[id(each)] = wrappers.get(id(each)) or wrapper
    marks = {id(record.iterator()): each for record, each in batches.marks.items()}
    fed = {id(record.iterator()) for record in batches.fed}
    return {
        key: HeldIterator(
            name=paths.get(id(each), ""),
            taken=each.taken,
            steps=batches.steps,
            marks=marks.get(id(each), ()),
            fed=id(each) in fed,
            wrapper=wrappers.get(id(each), ""),
            epoch=each.repeatable_epoch,
        )
        for key, each in held.items()
    }


def seek(
    batches: BatchTracker, targets: Mapping[str, int], earlier: Mapping[str, tuple[str, int]]
) -> dict[str, str]:
    """Move iterators to these counts of batches. Returns by key why any could not be."""
    held, problems = _held(batches), {}
    for own in earlier.keys() & held.keys():
        key, epoch = earlier[own]
        try:
            held[own].go_back_to_pass(key, epoch, targets[key])
        except ValueError as error:
            problems[key] = str(error)
    for key in targets.keys() & held.keys():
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


def _inside(value: Any, wrapper: str = "") -> Iterator[tuple[PassIterator, str]]:
    """The iterators that a value is or wraps, each with the wrapper that counts its batches."""
    if (kind := type(value)) is PassIterator:
        yield value, wrapper
    elif kind in _COUNTING:
        for each in gc.get_referents(value):
            yield from _inside(each, kind.__name__)
