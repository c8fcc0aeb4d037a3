"""Whether a model's replicas agree, and whose to believe if a fault has parted them."""

from collections.abc import Mapping
from dataclasses import dataclass

from ddp_notebook.records.snapshots import Replica
from ddp_notebook.views.words import ranks_text

Replicas = Mapping[int, Replica]


@dataclass(frozen=True)
class Mending:
    """What to copy after a fault, or why nothing can be."""

    source: int | None = None
    targets: tuple[int, ...] = ()
    warning: str = ""
    suspect: bool = False


def mending(name: str, replicas: Replicas, *, cut_short: bool) -> Mending:
    """Undo only what the fault did. `cut_short` means that we stopped the ranks ourselves."""
    by_hand = cut_short and not any(r.steps or r.mid_step for r in replicas.values())
    by_hand &= bool(_first_difference({rank: r.prints for rank, r in replicas.items()}))

    def progress(rank: int) -> tuple[int, int]:
        replica = replicas[rank]
        # Writes through `.data` are not counted, but a rank that has made them goes on to forward.
        return (replica.writes, replica.forwards) if by_hand else (replica.steps, replica.schedule)

    sound = [rank for rank, r in sorted(replicas.items()) if not (r.mid_step or r.aborted)]
    if not sound:
        why = (
            "a step may have used an aborted all-reduce"
            if any(replica.aborted for replica in replicas.values())
            else "optimizer.step() stopped halfway"
        )
        return Mending(
            warning=f"The weights of {name} are suspect: on every rank, {why}. Nothing was "
            "copied. Load a checkpoint to be sure.",
            suspect=True,
        )
    source = max(sound, key=progress)
    targets = [r for r in sorted(replicas) if r not in sound or progress(r) != progress(source)]
    if not targets:
        return Mending()
    if _first_difference({rank: r.prints_before for rank, r in replicas.items()}):
        return Mending(
            warning=f"{name} differed between the ranks before this cell, so it was left as it "
            f"is, with {ranks_text(targets)} out of step. To make it equal: "
            f"%ddp sync --from {source}"
        )
    return Mending(source, tuple(targets))


def divergence(name: str, replicas: Replicas) -> str | None:
    """A warning, if the replicas differ."""
    difference = _first_difference({rank: replica.prints for rank, replica in replicas.items()})
    if difference is None:
        return None
    parameter, others = difference
    first = min(replicas)
    return (
        f"The replicas of {name} have diverged: {parameter} on {ranks_text(others)} is not what it "
        f"is on rank {first}. {_cause(replicas)} Nothing was changed. To make them equal: "
        f"%ddp sync --from {first}"
    )


def _first_difference(prints: Mapping[int, Mapping[str, int]]) -> tuple[str, list[int]] | None:
    for parameter, checksum in prints[min(prints)].items():
        if others := [rank for rank, own in prints.items() if own.get(parameter) != checksum]:
            return parameter, others
    return None


def _cause(replicas: Replicas) -> str:
    each = replicas.values()
    if _first_difference({rank: replica.prints_before for rank, replica in replicas.items()}):
        return "They already differed when this cell began to train."
    if len({replica.steps for replica in each}) > 1:
        steps = ", ".join(f"{r.steps} on rank {rank}" for rank, r in sorted(replicas.items()))
        return f"The ranks took different numbers of optimizer steps: {steps}."
    if len({replica.rates for replica in each}) > 1:
        return "The ranks have different learning rates."
    if any(replica.unsynced_step for replica in each):
        return "A step used gradients from under no_sync(), which are not averaged."
    if not all(replica.forwards for replica in each):
        return "The cell did not call the DDP wrapper, so gradients were not averaged."
    return (
        "Most likely, gradients, weights or optimizer state were changed in a way that depends "
        "on the rank."
    )
