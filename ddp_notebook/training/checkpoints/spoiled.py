"""Tells the NaNs and infinities that training has caused from those that are there on purpose."""

from collections import defaultdict
from collections.abc import Mapping

import torch

_STATISTICS = ("running_mean", "running_var")


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The paths of those with a NaN or an infinity. Sums are the quickest way to them."""
    sums = defaultdict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]](dict)
    for path, tensor in tensors.items():
        if tensor.is_floating_point() or tensor.is_complex():
            total = _computable(tensor).sum()
            sums[total.device, total.dtype][path] = total
    suspects = {
        path
        for alike in sums.values()
        for path, finite in zip(
            alike, torch.stack([*alike.values()]).isfinite().tolist(), strict=True
        )
        if not finite
    }
    # A sum of finite values can overflow.
    return [p for p, t in tensors.items() if p in suspects and not _computable(t).isfinite().all()]


def is_spoiled(
    path: str, tensor: torch.Tensor, earlier: torch.Tensor | None, *, trained: bool
) -> bool:
    """Whether a tensor that is not finite is worse than the checkpoint's that it would replace.

    `earlier` is that one, if it has the same shape. An optimizer changes a `trained` tensor.
    """
    tensor = _computable(tensor)
    if not trained and (zero := tensor == 0).any() and (zero | (tensor == -torch.inf)).all():
        return False  # an additive mask
    if earlier is None:
        return trained or path.endswith(_STATISTICS) or bool(tensor.isnan().any())
    earlier = _computable(earlier)
    return not (tensor.isfinite() | (tensor == earlier) | (tensor.isnan() & earlier.isnan())).all()


def fault_of(tensor: torch.Tensor) -> str:
    return "a NaN" if _computable(tensor).isnan().any() else "an infinity"


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """torch computes little in 8 bits, and nothing in 4, which have no NaN and no infinity."""
    if tensor.itemsize > 1:
        return tensor
    return tensor.bfloat16() if "float8" in str(tensor.dtype) else tensor.view(torch.uint8)
