"""Compares the ranks' training state after a job, and copies it to ranks that missed a step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ddp_notebook.coordinator.jobs.job import Job
from ddp_notebook.coordinator.recovery import loop_state
from ddp_notebook.coordinator.rpc.client import RanksGone, RpcClient
from ddp_notebook.coordinator.rpc.waiting import GaveUp
from ddp_notebook.diagnosis import hints, repair_plan
from ddp_notebook.diagnosis.divergence import RepairPlan, divergence, plan_repair, untrained
from ddp_notebook.diagnosis.matching import Counterparts, differing, match
from ddp_notebook.diagnosis.repair_plan import Ranks
from ddp_notebook.records import requests
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.replicas import Copy, Delivery, Replica, StateSummary, WholeNumbers
from ddp_notebook.records.verdicts import Verdict
from ddp_notebook.views.words import listed, ranks_text

# Sends from one rank to others, and returns the report if that fails.
Send = Callable[[int, Mapping[int, Delivery]], str | None]
Groups = list[Counterparts]
Trained = tuple[Counterparts, dict[int, Replica]]
Copies = dict[int, dict[int, dict[str, Copy]]]  # by source, then target, then the source's key


class Repairer:
    """The comparison and repair that follow one job. If interrupted, `run` can be called again."""

    def __init__(self, rpc: RpcClient, job: Job, verdict: Verdict | None) -> None:
        self._rpc, self._outcomes = rpc, job.outcomes
        evidence = job.evidence
        # The ranks would each be read at another step. An abort has ended such a thread.
        self._thread_trains = job.thread_trains and not (job.aborted or evidence.deaths)
        self._failed = bool(verdict)
        self._stopped_early = job.aborted or evidence.interrupted or evidence.timeout is not None
        self._uneven = len({str(evidence.failures.get(rank)) for rank in rpc.ranks}) > 1
        self._early = set(verdict.culprits if verdict and verdict.kind != "timeout" else ())
        self._early |= set(evidence.failures)
        self._unreduced = [name for each in self._outcomes.values() for name in each.unreduced]
        # DDP raises about such parameters in the next forward, if the cell gets that far.
        named = map(hints.awaited_parameters, evidence.failures.values())
        self._awaited = self._unreduced + [name for names in named for name in names]
        self._spoiled: set[int] = set()  # where steps have run on an abort's garbage
        self.regrouped = False
        self.last_notes: list[str] = []  # advice that needs a dead rank's replacement to be filled

    def run(self, send: Send, replaced: Ranks) -> list[str]:
        """Repair replicas that differ because of a fault. Returns notes, on other drift too."""
        outcomes = {rank: each for rank, each in self._outcomes.items() if rank not in replaced}
        if self._thread_trains or not any(outcome.trained for outcome in outcomes.values()):
            return []
        if not (self._failed or self._unreduced) and _replicas_agree(outcomes):
            return untrained(r for each in outcomes.values() for r in each.replicas.values())
        summaries = self._summarize(outcomes)
        groups = match({rank: summary.parts for rank, summary in summaries.items()})
        models = [(model, _replicas(model, summaries)) for model in groups]
        models = [each for each in models if any(r.touched for r in each[1].values())]
        self._spoiled = {rank for _, own in models for rank in own if own[rank].aborted}
        plans = [
            plan_repair(own[min(own)].name, own, cut_short=self._stopped_early, early=self._early)
            for _, own in models
        ]
        disrupted = self.regrouped or self._stopped_early
        faulted = self._failed and (disrupted or self._uneven)
        changes = {n: c for _, own in models for r in own.values() for n, c in r.changes.items()}
        notes, names = list[str](), self._unreduced
        if caught := [
            o.backward_error for o in outcomes.values() if o.unreduced and o.backward_error
        ]:
            notes.append(hints.caught_in_backward(caught[0]))
        elif names:
            notes += hints.without_gradient(names, changes, "the last backward")

        # An error that left everything consistent touches nothing, not even the gradients.
        pairs = list(zip(models, plans, strict=True))
        unfinished = disrupted or any(map(_is_uneven_scaler, groups))
        if abandoned := [m for (m, _), plan in pairs if faulted and (unfinished or plan.targets)]:
            notes += self._abandon_step(abandoned)
            if any(part.kind == "hook" for group in groups for part in group.values()):
                summaries = self._summarize(outcomes)  # the hooks' counts have been put back
                groups = match({rank: summary.parts for rank, summary in summaries.items()})

        cleared = len(notes)
        trained = {(rank, part.key) for model, _ in models for rank, part in model.items()}
        others = [g for g in groups if trained.isdisjoint((r, p.key) for r, p in g.items())]
        copies: Copies = {}
        # Lagging models first, since a scaler or a copy of weights may fit several.
        for (model, own), plan in sorted(pairs, key=lambda each: not each[1].targets):
            belonging = repair_plan.belonging_to(model, others)
            source = plan.furthest if faulted and set(own) <= set(outcomes) else None
            if warning := self._warning(own, plan, faulted=faulted, repairable=source is not None):
                notes.append(warning)
            elif source is not None:
                others = _unclaimed(others, belonging, model)
                notes += self._plan_copies(model, belonging, source, plan, copies)
            elif len({each.steps for each in own.values()}) > 1:
                steps = {rank: each.steps for rank, each in own.items()}
                notes += filter(None, [repair_plan.uneven_steps(belonging, steps)])
        histories = {}
        if faulted:
            replicas = [each for _, own in models for each in own.values()]
            by_hand = any(r.sums != r.sums_before and not (r.steps or r.mid_step) for r in replicas)
            rewind = bool(abandoned or self.regrouped) and not by_hand
            notes += loop_state.move_iterators(self._rpc, outcomes, rewind=rewind)
            histories = self._rpc.call_main(outcomes, requests.number_history()).results()
        copied = []
        for source, by_target in copies.items():
            copied += self._copy(send, source, by_target, groups)
        notes[cleared:cleared] = copied
        if faulted:
            notes += filter(None, map(repair_plan.uneven_shards, groups))
            notes += filter(None, [repair_plan.uneven_orphans(groups)])
            self.last_notes = self._name_numbers(histories, pairs)
        return list(dict.fromkeys(notes))

    def _name_numbers(
        self, histories: Mapping[int, WholeNumbers], models: list[tuple[Trained, RepairPlan]]
    ) -> list[str]:
        def distance(rank: int) -> tuple[object, ...]:
            forwards = sum(own[rank].forwards for (_, own), _ in models if rank in own)
            return rank in self._early, -forwards, rank

        lagged = {rank for _, plan in models for rank in plan.targets}
        order = sorted(histories, key=distance)
        return loop_state.name_numbers(self._rpc, histories, order, lagged)

    def _summarize(self, outcomes: Ranks) -> dict[int, StateSummary]:
        summaries = self._rpc.call_main(self._rpc.ranks, requests.summarize()).results()
        # A rank that was not in this job still has the counts of an earlier one.
        return {r: each if r in outcomes else each.untouched() for r, each in summaries.items()}

    def _warning(
        self, own: Mapping[int, Replica], plan: RepairPlan, *, faulted: bool, repairable: bool
    ) -> str | None:
        """What to say of a model whose replicas differ, and will not be repaired."""
        if plan.warning and (faulted or plan.suspect):
            return plan.warning
        if repairable and plan.source is not None:
            return None
        if not any(r.steps or r.sums != r.sums_before for r in own.values()):
            return None
        first = own[min(own)]
        unfinished = any(name in first.sums or name in first.changes for name in self._awaited)
        return divergence(first.name, own, unfinished=unfinished)

    def _abandon_step(self, models: Groups) -> list[str]:
        rpc = self._rpc
        keys = {r: [model[r].key for model in models if r in model] for r in rpc.ranks}
        dropped = rpc.call_main(keys, lambda rank: requests.abandon_step(keys[rank])).results()
        notes = ["The unfinished step's gradients were cleared."]
        if any(dropped.values()):
            notes.append("PowerSGD starts its error feedback afresh, since the abort may spoil it.")
        return notes

    def _plan_copies(
        self, model: Counterparts, belonging: Groups, source: int, plan: RepairPlan, copies: Copies
    ) -> list[str]:
        def add(target: int, copy: Copy) -> None:
            copy = replace(copy, buffers=target in self._spoiled)
            copies.setdefault(source, {}).setdefault(target, {})[copy.source_key] = copy

        notes, left, ranks = [], [], set[int]()
        for target in plan.targets:
            fields = differing(model[source].sums, model[target].sums)
            if fields or target in self._spoiled:
                add(target, Copy(model[source].key, model[target].key, frozenset(fields), True))
        for group in belonging:
            repair = repair_plan.repair(group, model, source, plan.targets, self._early, plan.tied)
            for target, copy in repair.copies.items():
                add(target, copy)
            notes += repair.notes
            if repair.left:
                left.append(group[source])
                ranks.update(repair.left)
        return [*notes, repair_plan.not_repaired(left, ranks, source)] if left else notes

    def _copy(
        self, send: Send, source: int, by_target: Mapping[int, Mapping[str, Copy]], groups: Groups
    ) -> list[str]:
        parts = {group[source].key: group[source] for group in groups if source in group}
        deliveries = {
            rank: Delivery(tuple(each.values()), held=_training_keys(groups, source, rank))
            for rank, each in by_target.items()
        }
        can_go_on = True
        try:
            report = send(source, deliveries)
            failed = {} if report else unequal_copies(self._rpc, source, deliveries)
        except Refusal as error:
            report, can_go_on = str(error), not isinstance(error, GaveUp | RanksGone)
        if report:
            keys = dict.fromkeys(key for each in by_target.values() for key in each)
            if len(keys) > 1 and (own := [k for k in keys if parts[k].tracked]) and can_go_on:
                # A tracked object's own code may be what raised, and must not hold up the rest.
                batches = filter(None, [[k for k in keys if k not in own], *([k] for k in own)])
                return [
                    note
                    for batch in batches
                    for note in self._copy(send, source, _only(by_target, batch), groups)
                ]
            names = listed(parts[key].name for key in keys)
            return [
                f"Not repaired: {names} lagged behind on {ranks_text(by_target)}, and copying "
                f"did not finish. Try again with %ddp sync --from {source}\n{report}"
            ]
        copied: dict[tuple[int, ...], list[str]] = {}
        for key in dict.fromkeys(key for each in by_target.values() for key in each):
            targets = (rank for rank, each in by_target.items() if key in each)
            ranks = [rank for rank in targets if rank not in failed.get(key, ())]
            copied.setdefault(tuple(ranks), []).append(parts[key].name)
        return [
            f"Copied {', '.join(names)} from rank {source} to {ranks_text(ranks)}, "
            + ("whose own were suspect." if self._spoiled >= set(ranks) else "which lagged behind.")
            for ranks, names in copied.items()
            if ranks
        ] + [still_differs(parts[key].name, ranks, source) for key, ranks in failed.items()]


def _only(
    by_target: Mapping[int, Mapping[str, Copy]], keys: list[str]
) -> dict[int, dict[str, Copy]]:
    chosen = {rank: {k: own[k] for k in keys if k in own} for rank, own in by_target.items()}
    return {rank: own for rank, own in chosen.items() if own}


def unequal_copies(
    rpc: RpcClient, source: int, deliveries: Mapping[int, Delivery]
) -> dict[str, list[int]]:
    """Check what was copied. Returns the ranks that still differ, by the source's key."""
    copies = [(rank, copy) for rank, each in deliveries.items() for copy in each.in_place]
    keys = {key for _, copy in copies for key in (copy.source_key, copy.target_key)}
    summaries = rpc.call_main([source, *deliveries], requests.summarize(keys)).results()
    failed: dict[str, list[int]] = {}
    for rank, copy in copies:
        theirs, parts = summaries[source].parts.get(copy.source_key), summaries[rank].parts
        # A target has taken the source's key, unless that is only a path.
        own = parts.get(copy.target_key) or parts.get(copy.source_key)
        if theirs is None or not (own or theirs.path):  # garbage, which has been collected
            continue
        unequal = differing(theirs.sums, own.sums if own else {})
        if any(copy.fields is None or name in copy.fields for name in unequal):
            failed.setdefault(copy.source_key, []).append(rank)
    return failed


def still_differs(name: str, ranks: Ranks, source: int) -> str:
    return (
        f"Not repaired: {name} was sent from rank {source}, but still differs on "
        f"{ranks_text(ranks)}. Compare its dtypes and settings there, or make it again everywhere."
    )


def _training_keys(groups: Groups, source: int, target: int) -> tuple[tuple[str, str], ...]:
    """The source's and target's keys of training objects, which copies must refer to, not clone."""
    pairs = ((group[source], group[target]) for group in groups if {source, target} <= set(group))
    kinds = ("model", "optimizer", "scheduler", "scaler")
    return tuple((theirs.key, own.key) for theirs, own in pairs if theirs.kind in kinds)


def _unclaimed(groups: Groups, claimed: Groups, model: Counterparts) -> Groups:
    """What is left for other models. A tracked object may go with another on the other ranks."""
    rest = (
        {r: p for r, p in group.items() if group not in claimed or (p.tracked and r not in model)}
        for group in groups
    )
    return list(filter(None, rest))


def _is_uneven_scaler(group: Counterparts) -> bool:
    """Whether a rank has missed `update()`. Its scaler would then refuse the next step."""
    first = group[min(group)]
    return first.kind == "scaler" and any(part.sums != first.sums for part in group.values())


def _replicas_agree(outcomes: Mapping[int, Outcome[Any]]) -> bool:
    """Whether each trained model is equal on all its ranks, after as many steps."""
    return all(
        (other := outcomes[rank].replicas.get(key) if rank in outcomes else None) is not None
        and (other.sums, other.steps) == (replica.sums, replica.steps)
        for outcome in outcomes.values()
        for key, replica in outcome.replicas.items()
        for rank in replica.members
    )


def _replicas(model: Counterparts, summaries: Mapping[int, StateSummary]) -> dict[int, Replica]:
    found = {rank: summaries[rank].replicas.get(part.key) for rank, part in model.items()}
    return {rank: replica for rank, replica in found.items() if replica}
