"""Compares a model's replicas, and chooses the rank to copy from if a fault made them differ."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ddp_notebook.diagnosis import hints
from ddp_notebook.diagnosis.matching import differing
from ddp_notebook.records.replicas import Replica
from ddp_notebook.views.words import ranks_text

Replicas = Mapping[int, Replica]
UNKNOWN_CAUSE = (
    "Most likely, gradients, weights or optimizer state were changed in a way that depends on the "
    "rank."
)


@dataclass(frozen=True)
class RepairPlan:
    """What to copy after a fault, or why nothing can be."""

    furthest: int | None = None  # the rank that has come furthest, if it can be trusted
    targets: tuple[int, ...] = ()  # those that lag behind it
    warning: str = ""
    suspect: bool = False
    tied: tuple[int, ...] = ()  # failed within the same step as `furthest`, so either may be ahead

    @property
    def source(self) -> int | None:
        """The rank to copy the weights from, if they need copying."""
        return self.furthest if self.targets else None


def plan_repair(
    name: str, replicas: Replicas, *, cut_short: bool, early: Collection[int] = ()
) -> RepairPlan:
    """Plan the copy that undoes what the fault did, and no other difference.

    `cut_short` means that we stopped the ranks ourselves. The `early` ranks left the cell before
    the others did.
    """
    by_hand = cut_short and not any(r.steps or r.mid_step for r in replicas.values())
    by_hand &= bool(_differences({rank: r.sums for rank, r in replicas.items()}))

    def progress(rank: int) -> tuple[int, int]:
        replica = replicas[rank]
        # Writes through `.data` are not counted, but a rank that has made them goes on to forward.
        return (replica.writes, replica.forwards) if by_hand else (replica.steps, replica.schedule)

    sound = [rank for rank, r in sorted(replicas.items()) if not (r.mid_step or r.aborted)]
    if not sound:
        why = "optimizer.step() stopped halfway"
        if any(replica.aborted for replica in replicas.values()):
            why = "a step may have used an aborted all-reduce"
        return RepairPlan(
            warning=f"The weights of {name} are suspect: on every rank, {why}. Nothing was "
            "copied. Load a checkpoint to be sure.",
            suspect=True,
        )

    def lead(rank: int) -> tuple[object, ...]:
        """Of two ranks that stopped after the same step, one may have gone on to a forward."""
        return progress(rank), rank not in early, replicas[rank].forwards

    source = max(sound, key=lead)

    def missed_an_update(rank: int) -> bool:
        """Whether it left before a change that follows the step, such as clipping the weights."""
        own, theirs = replicas[rank], replicas[source]
        unequal = set(differing(own.sums, theirs.sums))
        moved = set(differing(theirs.sums, theirs.sums_before))
        explained = own.writes < theirs.writes or unequal <= theirs.frozen & moved
        return rank in early and source not in early and bool(unequal) and explained

    targets = [
        rank
        for rank in sorted(replicas)
        if rank not in sound or progress(rank) != progress(source) or missed_an_update(rank)
    ]
    if targets and (unequal := _differences({r: x.sums_before for r, x in replicas.items()})):
        changed = _changes(replicas, unequal)
        return RepairPlan(
            warning=f"{name} differed between the ranks before this cell, so it was left as it "
            f"is, with {ranks_text(targets)} out of step. {changed and changed + ' '}"
            f"To make it equal: %ddp sync --from {source}"
        )
    tied = [r for r in sound if r != source and r in early and lead(r) == lead(source)]
    return RepairPlan(source, tuple(targets), tied=tuple(tied))


def divergence(name: str, replicas: Replicas, *, unfinished: bool = False) -> str | None:
    """A warning, if the replicas differ. `unfinished` says that DDP gave up on a backward."""
    unequal = _differences({rank: replica.sums for rank, replica in replicas.items()})
    if not unequal:
        return None
    first, changes = min(replicas), _all_changes(replicas)
    furthest = max(sorted(replicas), key=lambda r: (replicas[r].steps, replicas[r].lifetime_steps))
    advice = "Nothing was changed. To make them equal:"
    parameter = next((each for each in unequal if each in changes), next(iter(unequal)))
    if unfinished:
        cause = "DDP could not finish the backward, so its gradients were not all averaged."
    elif cause := _changes(replicas, unequal):
        advice = "Then make the optimizers equal too:"
    else:
        cause = _cause(replicas)
    start = opening(name, parameter, unequal[parameter], first)
    return f"{start} {cause} {advice} %ddp sync --from {furthest}"


def opening(name: str, parameter: str, ranks: Collection[int], first: int) -> str:
    """The first sentence of a warning that replicas differ."""
    return (
        f"The replicas of {name} have diverged: {parameter} on {ranks_text(ranks)} is not what it "
        f"is on rank {first}."
    )


def untrained(replicas: Iterable[Replica]) -> list[str]:
    """A warning for unfrozen parameters that no step moved: a compiled graph still skips them."""
    idle = {
        name: change
        for each in replicas
        if each.steps and each.sums != each.sums_before
        for name, change in each.changes.items()
        if change == "unfrozen" and each.sums.get(name) == each.sums_before.get(name)
    }
    text = "These parameters did not train: {} An optimizer must have them, too."
    return [text.format(hints.wrap_again(idle))] if idle else []


def _differences(sums: Mapping[int, Mapping[str, int]]) -> dict[str, list[int]]:
    """For each parameter that differs, the ranks where it is not what it is on the first."""
    found: dict[str, list[int]] = {}
    for rank, own in sorted(sums.items()):
        for parameter in differing(sums[min(sums)], own):
            found.setdefault(parameter, []).append(rank)
    return found


def _all_changes(replicas: Replicas) -> dict[str, str]:
    return {name: change for each in replicas.values() for name, change in each.changes.items()}


def _changes(replicas: Replicas, unequal: Collection[str]) -> str:
    changes = _all_changes(replicas)
    explaining = {n: change for n, change in changes.items() if n in unequal and change != "frozen"}
    return hints.wrap_again(explaining) if explaining else ""


def _cause(replicas: Replicas) -> str:
    each = replicas.values()
    if _differences({rank: replica.sums_before for rank, replica in replicas.items()}):
        return "They already differed when this cell began to train."
    if len({replica.steps for replica in each}) > 1:
        counts = ", ".join(f"{r.steps} on rank {rank}" for rank, r in sorted(replicas.items()))
        return f"The ranks took different numbers of optimizer steps: {counts}."
    if len({replica.rates for replica in each}) > 1:
        return "The ranks have different learning rates."
    if any(replica.unsynced_step for replica in each):
        return "A step used gradients from under no_sync(), which are not averaged."
    if not all(replica.forwards for replica in each):
        return "The cell did not call the DDP wrapper, so gradients were not averaged."
    if len({replica.lifetime_steps for replica in each}) > 1:
        return "Their optimizers were already at different steps, as they are after join()."
    return UNKNOWN_CAUSE
