"""Splits and buckets to findings."""

from collections.abc import Mapping

from ddp_notebook.records.splits import Finding, ModelSplits


def findings(by_rank: Mapping[int, ModelSplits]) -> list[Finding]:
    """What stands out, judged on the lowest rank."""
    model = by_rank[min(by_rank)]
    found = []
    if not model.graphs:
        why = "" if model.forwards else " The model has not run yet: run a training step first."
        found.append(Finding("not-compiled", f"No graph went through DDPOptimizer.{why}"))
    if not model.final:
        found.append(
            Finding("provisional", "The reducer settles its buckets in the second step. Run two.")
        )
    return found
