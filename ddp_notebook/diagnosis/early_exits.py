"""Recognises a deadlock in which some ranks have left a loop on a value of their own."""

from typing import NamedTuple

from ddp_notebook.records.verdicts import Evidence
from ddp_notebook.views.words import ranks_text

_LISTED = 3


class EarlyExit(NamedTuple):
    """The hint, and the ranks whose own waits may still have another cause."""

    hint: str
    unexplained: set[int]


def find(evidence: Evidence) -> EarlyExit | None:
    """Look for a loop with such an exit, which some ranks wait in and the others are outside."""
    loops = {rank: each.loops for rank, each in evidence.snapshots.items()}
    if evidence.chosen != evidence.ranks or any(each.by_rank for each in loops.values()):
        return None
    for blockage in evidence.blockages:
        if (own := loops.get(blockage.rank)) is None:
            continue
        peers = loops.keys() & {*blockage.absent, *blockage.clashing}
        exits = [each for each in own.exits if any(each not in loops[r].exits for r in peers)]
        if not exits:
            continue
        stayed = {rank for rank, each in loops.items() if exits[0] in each.exits}
        left = loops.keys() - stayed
        if stayed & evidence.trained and not left & evidence.trained:
            continue  # they never began it
        places = "".join(f"\n  {each}" for each in exits[:_LISTED])
        hint = (
            f"It {'seems' if own.even else 'may be'} that {ranks_text(left)} left the loop early "
            f"while {ranks_text(stayed)} went on, as when each rank stops on its own loss. Average "
            "the value on every rank first, as in val_loss = ddp_notebook.mean(val_loss), so that "
            f"all decide alike here:{places}"
        )
        return EarlyExit(hint, set() if own.even else stayed)
    return None
