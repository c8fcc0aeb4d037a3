"""Computes how much communication overlapped with backward, and what limits a step."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple

from ddp_notebook.diagnosis.findings import SMALL_BYTES
from ddp_notebook.records.profiles import Overlap, RankProfile, Span, Stall, StepTrace, Times
from ddp_notebook.views.words import alike, count, ranks_text

_NOTABLE = 0.15  # of a step
_SHORTEST_STALL_MS = 20  # the scheduler alone can delay a process by less


def covered(spans: Iterable[Span]) -> float:
    """The time during which at least one of these ran."""
    total, reached = 0.0, float("-inf")
    for span in sorted(spans, key=lambda each: each.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def times_of(step: StepTrace) -> Times:
    reducing, others = step.of("all_reduce"), step.of("collective")
    hiding = step.of("backward", *["forward"] * any(span.name for span in reducing))  # FSDP's
    exposed = covered([*hiding, *reducing]) - covered(hiding)
    # A collective in forward, such as the broadcast of buffers, is waiting and not compute.
    working = [*step.of("forward", "backward", "optimizer"), *others]
    compute, busy = covered(working) - covered(others), covered([*working, *reducing])
    return Times(
        step_ms=step.length,
        compute_ms=compute,
        hidden_comm_ms=max(0.0, covered(reducing) - exposed),
        exposed_comm_ms=exposed,
        collectives_ms=covered([*reducing, *others]),
        waiting_ms=busy - compute,
        outside_ms=max(0.0, step.length - busy),
    )


def overlap(profiles: Mapping[int, RankProfile]) -> Overlap | None:
    """The summary, or None if there is no step that every rank has measured."""
    numbers = [{step.number for step in each.steps} for each in profiles.values()]
    if not (numbers and (shared := set.intersection(*numbers))):
        return None
    steps = {r: [s for s in profiles[r].steps if s.number in shared] for r in sorted(profiles)}
    times = {rank: list(map(times_of, own)) for rank, own in steps.items()}
    by_rank = {rank: _mean(own) for rank, own in times.items()}
    most = max(by_rank, key=lambda rank: by_rank[rank].exposed_comm_ms)
    distances = [abs(step.length - by_rank[most].step_ms) for step in steps[most]]
    first, stalls = profiles[min(profiles)], _stalls(times)
    parameters = {f"split {n}": names for n, names in enumerate(first.splits)}
    parameters |= {f"bucket {n}": names for n, names in enumerate(first.buckets)}
    return Overlap(
        model=first.model,
        steps=steps,
        typical=distances.index(min(distances)),
        most_exposed=most,
        by_rank=by_rank,
        straggler=_straggler(by_rank)[0],
        stalls=stalls,
        advice=_stall_advice(stalls, len(shared), by_rank[most])
        or _advice(first, most, by_rank, steps[most]),
        parameters=parameters,
        later_steps=first.later_steps,
        later_step_ms=first.later_step_ms,
        sharded=first.sharded,
        cupti_attached=any(each.cupti_attached for each in profiles.values()),
        layout=first.layout,
    )


def offsets(steps: Mapping[int, StepTrace]) -> dict[int, float]:
    """What to subtract from each rank's clock, so that the earliest of these steps starts at 0.

    Hosts' clocks differ, but a step's last all-reduce ends on all ranks at about the same time.
    """
    sent = {rank: [span.end for span in step.of("all_reduce")] for rank, step in steps.items()}
    ends = {rank: max(sent[rank], default=step.start) for rank, step in steps.items()}
    lead = max(ends[rank] - step.start for rank, step in steps.items())
    return {rank: end - lead for rank, end in ends.items()}


def _mean(times: Sequence[Times]) -> Times:
    return Times(*map(statistics.fmean, zip(*map(astuple, times), strict=True)))


def _lower_quartile(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 4]


def _stalls(times: Mapping[int, Sequence[Times]]) -> tuple[Stall, ...]:
    """For each rank that loses a notable time so, the steps that its own work at least doubled."""
    found = []
    for rank, own in times.items():
        work = [each.step_ms - each.waiting_ms for each in own]
        usual, outside = _lower_quartile(work), _lower_quartile(t.outside_ms for t in own)
        least = max(_lower_quartile(each.step_ms for each in own), _SHORTEST_STALL_MS)
        extra = {position: ms - usual for position, ms in enumerate(work) if ms - usual > least}
        if (lost := sum(extra.values())) > _NOTABLE / 2 * sum(each.step_ms for each in own):
            lost_outside = sum(own[position].outside_ms - outside for position in extra)
            found.append(Stall(rank, tuple(extra), lost / len(extra), lost_outside > lost / 2))
    return tuple(sorted(found, key=lambda each: -each.extra_ms * len(each.positions)))


def _stall_advice(stalls: Sequence[Stall], steps: int, whole: Times) -> str:
    """What to do about the worst stall, if it is the largest loss of time."""
    if not stalls:
        return ""
    worst = stalls[0]
    lost = worst.extra_ms * len(worst.positions) / steps
    if lost < max(_NOTABLE * whole.step_ms, whole.waiting_ms / 2):
        return ""
    ranks = alike({each.rank: each.positions for each in stalls})[worst.positions]
    cause = "unusual batches, and at other work on its device"
    cause = "data loading, logging, evaluation and saving" if worst.outside else cause
    return (
        f"In {len(worst.positions)} of {count(steps, 'step')}, {ranks_text(ranks)} stalled for "
        f"{worst.extra_ms:.0f} ms, which is {lost / whole.step_ms:.0%} of all the time: "
        f"look at {cause}."
    )


def _straggler(by_rank: Mapping[int, Times]) -> tuple[int | None, float]:
    """The rank that others wait for, and for what share of their step. It waits the least."""
    last, *others = sorted(by_rank, key=lambda rank: by_rank[rank].waiting_ms)
    if not others:
        return None, 0.0
    least = by_rank[last].waiting_ms
    wait = statistics.median((by_rank[r].waiting_ms - least) / by_rank[r].step_ms for r in others)
    return (last if wait > _NOTABLE else None), wait


def _advice(
    profile: RankProfile,
    most_exposed: int,
    by_rank: Mapping[int, Times],
    steps: Sequence[StepTrace],
) -> str:
    (straggler, wait), whole = _straggler(by_rank), by_rank[most_exposed]

    def share(milliseconds: float) -> str:
        return f"{milliseconds / whole.step_ms:.0%} of the step"

    if straggler is not None:
        slower = by_rank[straggler].compute_ms - min(t.compute_ms for t in by_rank.values())
        cause = "its data loading and whatever else it does between steps"
        if slower > wait * whole.step_ms / 2:
            cause = "its device and the size of its batches"
        return f"The others wait for rank {straggler} for {wait:.0%} of the step: look at {cause}."
    if whole.waiting_ms > max(whole.outside_ms, _NOTABLE * whole.step_ms):
        if (others := whole.waiting_ms - whole.exposed_comm_ms) > whole.exposed_comm_ms:
            own = "FSDP's" if profile.sharded else "DDP's all-reduces"
            also = "gradient clipping" if profile.sharded else "broadcast_buffers"
            return (
                f"Collectives other than {own} take {share(others)}: look at barriers, "
                f"at metrics that are reduced in every step, and at {also}."
            )
        cure = _against_exposure(profile, steps)
        return (
            f"Communication limits the step, with {share(whole.exposed_comm_ms)} exposed: {cure}."
        )
    if whole.outside_ms > 2 * _NOTABLE * whole.step_ms:
        return (
            f"Work outside the model takes {share(whole.outside_ms)}: try more DataLoader "
            "workers, and less logging or evaluation between steps."
        )
    updating = statistics.fmean(covered(step.of("optimizer")) for step in steps)
    if updating > whole.compute_ms / 2:
        return f"The optimizer takes {share(updating)}: try its fused=True, or larger batches."
    cures = ["mixed precision"] * profile.may_mix_precision
    cures += ["compiling the model"] * bool(profile.buckets and not profile.splits)
    cure = f": try {', or '.join(cures)}" if cures else ""
    buckets = " Other bucket sizes will gain little." * (not profile.sharded)
    return (
        f"Compute limits the step, with only {share(whole.exposed_comm_ms)} spent on exposed "
        f"communication{cure}.{buckets}"
    )


def _against_exposure(profile: RankProfile, steps: Sequence[StepTrace]) -> str:
    if profile.sharded:
        return "try larger batches, or fully_shard(..., reshard_after_forward=False)"
    if sum(span.number == 0 for span in steps[0].of("all_reduce")) > 1:
        return "several backwards of a step all-reduce, so put all but the last under no_sync()"
    if profile.gradient_bytes is not None and profile.gradient_bytes < SMALL_BYTES:
        return "the gradients are too small for overlap to gain much, so try larger batches"
    if profile.misaligned:
        return "gradients that are ready wait for their buckets, so see misaligned in %ddp splits"
    if len(profile.buckets) == 1 or len(profile.splits) == 1:
        return "it starts only when backward ends, so try a lower bucket_cap_mb, or tune()"
    return "try larger batches, accumulating more of them under no_sync(), or a compression hook"
