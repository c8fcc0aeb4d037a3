"""What the explorer's slider shows: the plan that `wrap` would follow at other caps. Pure."""

from collections.abc import Sequence

from ddp_notebook.records.graphs import Graph, Parameter, Prediction
from ddp_notebook.training.compile import plan

_MIB = 2**20
_CAPS = (0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 25, 32, 50, 64, 100, 128)
_CAPS_MB = (*_CAPS, 200, 256, 512, 1024, 2048)


def predictions(
    graphs: Sequence[Graph], parameters: Sequence[Parameter], present_cap: int
) -> tuple[Prediction, ...]:
    """One for the present cap, and for each round one that suits the model's size.

    A new wrapper reduces the parameters that are trainable now, so those are counted.
    """
    reduced = {
        each.name: each.bytes
        for each in parameters
        if (each.since == "unfrozen" if each.since else each.role == "reduced")
    }
    planners = [
        plan.Planner(g.nodes, g.inputs, {i for i, x in enumerate(g.inputs) if x.name in reduced})
        for g in graphs
    ]

    def predict(cap_mb: float) -> Prediction:
        caps = [max(1, int(cap_mb * _MIB))]
        plans = [planner.plan(caps) for planner in planners]
        reads = [
            [graph.inputs[i].name for node in graph.nodes[s.start : s.stop] for i in node.reads]
            for graph, spans in zip(graphs, plans, strict=True)
            for s in spans
        ]
        buckets = plan.bucket_sizes(reads, reduced, caps)
        splits = tuple(
            tuple((planner.size(span), span.stop - span.start) for span in spans)
            for planner, spans in zip(planners, plans, strict=True)
        )
        return Prediction(cap_mb, splits, len(buckets) if buckets else None)

    total, present = sum(reduced.values()) / _MIB, float(f"{present_cap / _MIB:.4g}")
    useful = {cap for cap in _CAPS_MB if total / 300 < cap < total * 2}
    return tuple(map(predict, sorted(useful | {present}))) if graphs else ()
