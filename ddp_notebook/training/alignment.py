"""Makes `wrap`'s splits and buckets end at the same parameters.

In stock torch they differ for two reasons. DDPOptimizer ignores the reducer's first cap and its
list of caps. And a split's gradients all arrive at once, in no useful order, so a bucket that fills
by size closes in the middle of a split.
"""

import functools
from collections.abc import Sequence

import torch

from ddp_notebook._compat import dynamo, torch_ddp
from ddp_notebook.training import watching
from ddp_notebook.training.capture import GraphCall, is_ours


@functools.cache
def install() -> None:
    """Give DDPOptimizer the reducer's caps, for models from `wrap` only."""
    dynamo.override_caps(_reducers_caps)


def _reducers_caps() -> tuple[list[int], frozenset[int]] | None:
    capture = watching.active_capture()
    if capture is None or not is_ours(capture.ddp()):
        return None
    return [max(1, cap) for cap in torch_ddp.bucket_caps(capture.ddp())], capture.reduced


def snapped_caps(
    calls: Sequence[GraphCall], parameters: Sequence[torch.Tensor], caps: Sequence[int]
) -> list[int] | None:
    """A cap for each bucket that closes it exactly at a cut, or None if that cannot be known."""
    waiting = {id(p): p.numel() * p.element_size() for p in parameters}
    finished: list[int] = []  # the bytes of gradient that each split completes, in forward order
    for call in calls:
        graph = call.compiled.graph
        tensors = dict(zip(call.compiled.state, call.state, strict=True))
        sizes = [0] * len(graph.splits)
        # A gradient is whole after its parameter's first use.
        for node in sorted(graph.nodes, key=lambda each: each.split):
            sizes[node.split] += sum(waiting.pop(id(tensors.get(i)), 0) for i in node.reads)
        finished += sizes
    if waiting or len(finished) < 2 or len({(p.dtype, p.device) for p in parameters}) > 1:
        return None

    snapped: list[int] = []
    filled = 0
    for size in reversed(finished):
        filled += size
        # What is left over before a graph break, or beside a tied weight, joins the next split.
        if filled and filled >= caps[min(len(snapped), len(caps) - 1)] / 2:
            snapped.append(filled)
            filled = 0
    return [*snapped, filled] if filled else snapped
