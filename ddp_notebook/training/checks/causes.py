"""Finds why the ranks' gradients are not one process's, from measurements. Pure functions."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from ddp_notebook.records.trials import Cause

Shape = tuple[int, ...]
_NEAR = 0.05  # how far, relatively, a fitted weight may be from the one that a cause predicts


@dataclass(frozen=True)
class Measured:
    """What is kept of one run. The same entries of the gradients are sampled in each."""

    loss: float
    sample: torch.Tensor
    shapes: Collection[Shape]  # of the forward's results
    communicates: bool  # the forward has a collective, other than a broadcast


def find(
    one: Measured,
    ranks: Sequence[Measured],
    averaged: torch.Tensor,
    rows: Sequence[int],
    tolerance: float,
) -> Cause:
    """The cause, from one process's run, each rank's before DDP, and what DDP made of those.

    If each row adds a term of its own to the loss, one process's gradient is a weighted sum of the
    ranks'. DDP's weights are equal and add up to 1. Those that fit tell what the loss does instead.
    """
    own = torch.stack([each.sample for each in ranks], dim=1)
    gap = _distance(one.sample, averaged)
    if _distance(one.sample, own.mean(1)) < gap / 3:
        return Cause("hook")
    fitted = torch.linalg.lstsq(own, one.sample[:, None], driver="gelsd").solution[:, 0]
    weights: list[float] = fitted.tolist()
    total, losses = sum(weights), [each.loss for each in ranks]

    # A loss is far more exact than its gradients.
    is_right = math.isclose(sum(losses) / len(ranks), one.loss, rel_tol=tolerance / 8)
    gathers = is_right and any(each.communicates for each in ranks)
    if _distance(one.sample, own @ fitted) < min(tolerance, gap / 3):
        if math.isclose(total, 1, rel_tol=_NEAR):
            by_rows = all(
                math.isclose(weight, n / sum(rows), rel_tol=tolerance)
                for weight, n in zip(weights, rows, strict=True)
            )
            return Cause("unequal_rows" if by_rows else "unequal_tokens", shares=tuple(weights))
        if total and all(math.isclose(w, total / len(ranks), rel_tol=_NEAR) for w in weights):
            if gathers:
                return Cause("gather", factor=1 / total)
            is_sum = math.isclose(total, len(ranks), rel_tol=_NEAR)
            return Cause("sum" if is_sum else "scale", factor=1 / total)
    if gathers:
        return Cause("gather")
    if any(
        _pairs_rows(one.shapes, r.shapes, sum(rows), n) for r, n in zip(ranks, rows, strict=True)
    ):
        return Cause("negatives")
    return Cause("whole_batch")


def _pairs_rows(joined: Collection[Shape], own: Collection[Shape], total: int, rows: int) -> bool:
    """Whether some result has two dimensions that both grow with the rows, as similarities do."""
    for shape in (each for each in joined if each not in own):
        growing = [dim for dim, size in enumerate(shape) if size % total == 0]
        for pair in ((dim, dim + 1) for dim in growing if dim + 1 in growing):
            if tuple(n // total * rows if d in pair else n for d, n in enumerate(shape)) in own:
                return True
    return False


def _distance(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float((actual - expected).norm() / (expected.norm() or 1.0))
