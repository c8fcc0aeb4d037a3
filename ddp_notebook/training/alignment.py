"""Making `wrap`'s splits and buckets end at the same parameters.

Two things part them in stock torch. DDPOptimizer ignores the reducer's first cap and its list of
caps. And a split's gradients all arrive at once, in no useful order, so a bucket that fills by
size closes in the middle of a split.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ddp_notebook.training import dynamo, internals, watching

if TYPE_CHECKING:
    from ddp_notebook.training.capture import GraphCall


@functools.cache
def install() -> None:
    """Give DDPOptimizer the reducer's caps, for models from `wrap` only."""
    internals.around(dynamo.DDPOptimizer, "__init__")(_configure)


def _configure(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    ddp = internals.active_ddp()
    watched = watching.of(ddp)
    if watched is None or not watching.is_ours(ddp):
        original(optimizer, *args, **kwargs)
        return
    caps = [max(1, cap) for cap in internals.bucket_caps(watched.ddp)]
    original(optimizer, **{**kwargs, "bucket_bytes_cap": caps[0], "first_bucket_cap": caps[0]})
    add_param = optimizer.add_param
    seen: list[Any] = []

    def add(bucket: Any, *args: Any) -> None:
        # It has one cap for all buckets, which it reads again at each node.
        if not seen or seen[-1] is not bucket:
            optimizer.bucket_bytes_cap = caps[min(len(seen), len(caps) - 1)]
            seen.append(bucket)
        add_param(bucket, *args)

    def add_args(bucket: Any, node: torch.fx.Node) -> None:
        # Its own version looks for the ignore mark on fake tensors, which do not carry it.
        for arg in node.args:
            source = arg.meta.get("grapharg") if isinstance(arg, torch.fx.Node) else None
            if source and isinstance(arg, torch.fx.Node) and id(source.example) in reduced:
                add(bucket, arg.meta["example_value"], str(arg.target))

    reduced = set(map(id, watched.parameters))
    optimizer.add_param, optimizer.add_param_args = add, add_args


def snapped_caps(
    calls: Sequence["GraphCall"], parameters: Sequence[torch.Tensor], caps: Sequence[int]
) -> list[int] | None:
    """A cap for each bucket that closes it exactly at a cut, or None if that cannot be known."""
    waiting = {id(p): p.numel() * p.element_size() for p in parameters}
    finished: list[int] = []  # the bytes of gradient that each split completes, in forward order
    for call in calls:
        graph = call.compiled.graph
        tensors = dict(zip(call.compiled.state, call.state, strict=True))
        sizes = [0] * len(graph.splits)
        for node in graph.nodes:  # a gradient is whole after its parameter's first use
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
