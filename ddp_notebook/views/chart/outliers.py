"""Finds the range of a metric's ordinary values, so that a diverged run does not flatten the rest.

A value is an outlier if it is many times larger than both the runs' first values and the lower
quartile of all values. The climb to an outlier and the way back are left out with it. This chooses
only the range of an axis: what lies outside is marked, and can be shown.
"""

import math
from collections.abc import Sequence

from ddp_notebook.records.series import Series

_FACTOR = 20
_FIRSTS_FACTOR = 1000  # a run whose first value is this far above the others' has diverged by then


def ordinary_range(lines: Sequence[Series]) -> tuple[float, float] | None:
    """The lowest and the highest ordinary value, or None if no finite value is an outlier."""
    sizes = sorted(
        (abs(value), line.steps_per_point)
        for line in lines
        for value in line.mean
        if value and math.isfinite(value)
    )
    if not sizes:
        return None
    # A fraction or a percentage may rise from near 0, and that is no divergence.
    floor, start = 1 if "loss" in lines[0].name.lower() else 100, _start(lines)
    largest = sizes[-1][0]
    while True:
        usual = max(start, _lower_quartile(sizes))
        if sizes[-1][0] <= (limit := max(floor, _FACTOR * usual)):
            break
        sizes = [each for each in sizes if each[0] <= limit]
    if largest <= limit:
        return None
    kept = [(line, n) for line in lines for n in _ordinary(line.mean, usual, limit)]
    values = [each[n] for line, n in kept for each in (line.mean, line.low, line.high)]
    values = [value for value in values if abs(value) <= limit]
    return min(values), max(values)


def _start(lines: Sequence[Series]) -> float:
    found = (next((abs(v) for v in line.mean if v and math.isfinite(v)), 0) for line in lines)
    firsts = sorted(filter(None, found))
    return max(each for each in firsts if each <= _FIRSTS_FACTOR * firsts[(len(firsts) - 1) // 2])


def _lower_quartile(sizes: Sequence[tuple[float, int]]) -> float:
    """`sizes` are in order, and each has its weight."""
    left = sum(weight for _, weight in sizes) / 4
    return next(size for size, weight in sizes if (left := left - weight) <= 0)


def _ordinary(values: Sequence[float], usual: float, limit: float) -> set[int]:
    """The positions that are no outlier, nor joined to one by values above the `usual`."""
    kept = set(range(len(values)))
    for order in (range(len(values)), reversed(range(len(values)))):
        is_out = False
        for n in order:
            is_out = not abs(values[n]) <= (usual if is_out else limit)
            if is_out:
                kept.discard(n)
    return kept
