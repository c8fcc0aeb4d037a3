"""Makes `wrap`'s buckets end at its cuts.

A split's gradients all arrive at once, in no useful order, so a bucket that fills by size would
close in the middle of a split.
"""

from collections.abc import Sequence

import torch

from ddp_notebook.training.compile import plan
from ddp_notebook.training.compile.capture import GraphCall


def snapped_caps(
    calls: Sequence[GraphCall], parameters: Sequence[torch.Tensor], caps: Sequence[int]
) -> list[int] | None:
    """A cap for each bucket that closes it exactly at a cut, or None if that cannot be known."""
    reads: list[list[int]] = []
    for call in calls:
        graph = call.compiled.graph
        tensors = dict(zip(call.compiled.state, call.state, strict=True))
        own: list[list[int]] = [[] for _ in graph.splits]
        for node in graph.nodes:
            own[node.split] += [id(tensors[i]) for i in node.reads if i in tensors]
        reads += own
    if len(reads) < 2 or len({(p.dtype, p.device) for p in parameters}) > 1:
        return None
    gradients = {id(p): p.numel() * p.element_size() for p in parameters}
    return plan.bucket_sizes(reads, gradients, caps)
