"""Capturing what DDPOptimizer and the reducer did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook.records.splits import Bucket, Graph, ModelSplits, Split
from ddp_notebook.training import internals, watching


@dataclass(frozen=True)
class _Cut:
    inputs: tuple[int, ...]  # positions of its parameters among the graph's arguments
    bytes: int
    ops: int


@dataclass(frozen=True)
class GraphCall:
    """One run of a compiled graph.

    Names come from the arguments of the run, not of the compile: Dynamo reuses a graph for
    every block, and every model, of the same class.
    """

    cuts: tuple[_Cut, ...]
    parameters: dict[int, torch.Tensor]


def _watch_optimizer() -> None:
    from torch._dynamo.backends.distributed import DDPOptimizer

    @internals.around(DDPOptimizer, "compile_fn")
    def compile_fn(
        original: Any, optimizer: Any, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        inputs = {str(n.target): i for i, n in enumerate(gm.graph.find_nodes(op="placeholder"))}
        compiled = original(optimizer, gm, *args, **kwargs)
        cuts = tuple(
            _Cut(
                # DDPOptimizer walks backward, and lists a parameter once for each use.
                tuple(dict.fromkeys(inputs[p] for p in reversed(bucket.params) if p in inputs)),
                bucket.size,
                len(bucket.nodes),
            )
            for bucket in optimizer.buckets
        )
        if watched := watching.of(internals.active_ddp()):
            watched.note_compiled()
        return _recording(compiled, cuts) if any(cut.inputs for cut in cuts) else compiled


watching.on_first_model.append(_watch_optimizer)


def _recording(compiled: Callable[..., Any], cuts: tuple[_Cut, ...]) -> Callable[..., Any]:
    positions = sorted({position for cut in cuts for position in cut.inputs})

    def run(*args: Any) -> Any:
        if watched := watching.of(internals.active_ddp()):
            watched.calls.append(GraphCall(cuts, {i: args[i] for i in positions}))
        return compiled(*args)

    return run


def record(watched: watching.Watched, name: str | None) -> ModelSplits:
    """The latest forward's graphs beside the reducer's buckets."""
    ddp = watched.ddp
    names = watched.names()

    def named(parameters: Sequence[torch.Tensor]) -> tuple[str, ...]:
        return tuple(names.get(id(p), "<outside the model>") for p in parameters)

    ignored = {internals.plain_name(each) for each in ddp.parameters_to_ignore}
    return ModelSplits(
        name=name or type(internals.uncompiled(ddp.module)).__name__,
        graphs=tuple(
            Graph(
                tuple(
                    Split(named([call.parameters[i] for i in cut.inputs]), cut.bytes, cut.ops)
                    for cut in call.cuts
                )
            )
            for call in watched.calls
        ),
        buckets=tuple(
            Bucket(named(bucket), sum(p.numel() * p.element_size() for p in bucket))
            for bucket in internals.reducer_buckets(ddp, watched.parameters)
        ),
        ignored=tuple(each for each in names.values() if each in ignored),
        cap_bytes=ddp.bucket_bytes_cap,
        final=internals.buckets_are_final(ddp),
        forwards=watched.forwards,
    )
