"""Comparing a model's replicas after a job, and deciding what to copy."""

from collections.abc import Callable, Mapping, Sequence

from ddp_notebook.cluster.fleet import Fleet
from ddp_notebook.cluster.supervision import Supervision
from ddp_notebook.diagnosis.replicas import divergence, mending
from ddp_notebook.records.snapshots import Replica

Mend = Callable[[str, int, Sequence[int]], str]  # copies a model from one rank to others


def compare(
    fleet: Fleet, supervision: Supervision, mend: Mend, *, failed: bool, regrouped: bool
) -> list[str]:
    """Mend replicas that a fault has parted, and report those that differ otherwise."""
    evidence, outcomes = supervision.evidence, supervision.outcomes
    cut_short = supervision.released or evidence.interrupted or evidence.timeout is not None
    torn = regrouped or cut_short
    faulted = failed and (torn or len({str(evidence.failures.get(r)) for r in fleet.ranks}) > 1)
    models = _by_model({rank: outcome.replicas for rank, outcome in outcomes.items()})
    complete = all(set(members) <= set(own) for (_, members), own in models.items())
    if failed or not complete:
        surveys = fleet.call(fleet.ranks, "survey")
        for rank in set(surveys) - set(outcomes):  # its diary is of an earlier job
            surveys[rank] = {name: each.untouched() for name, each in surveys[rank].items()}
        models = _by_model(surveys)
        models = {key: own for key, own in models.items() if any(r.touched for r in own.values())}

    notes = []
    plans = {key: mending(key[0], own, cut_short=cut_short) for key, own in models.items()}
    # An error that left everything consistent touches nothing, not even the gradients.
    parted = [key for key, plan in plans.items() if plan.source is not None]
    if faulted and (abandoned := list(models) if torn else parted):
        fleet.call(fleet.ranks, "abandon_step", models=[name for name, _ in abandoned])
        notes.append("The unfinished step's gradients were cleared.")
    for key, own in models.items():
        name, plan = key[0], plans[key]
        if faulted and plan.source is not None and set(own) <= set(outcomes):
            notes.append(mend(name, plan.source, plan.targets))
        elif plan.warning and (faulted or plan.suspect):
            notes.append(plan.warning)
        elif any(r.steps or r.prints != r.prints_before for r in own.values()) and (
            found := divergence(name, own)
        ):
            notes.append(found)
    return notes


def _by_model(
    by_rank: Mapping[int, Mapping[str, Replica]],
) -> dict[tuple[str, tuple[int, ...]], dict[int, Replica]]:
    models: dict[tuple[str, tuple[int, ...]], dict[int, Replica]] = {}
    for rank, replicas in by_rank.items():
        for name, replica in replicas.items():
            models.setdefault((name, replica.members), {})[rank] = replica
    return models
