"""What a cell was seen to do on the ranks, from which export tells whether a script repeats it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class RunId(NamedTuple):
    """One run of a cell on the ranks."""

    job: int
    label: str


@dataclass(frozen=True)
class Changes:
    """The variables that a cell in a pause has changed."""

    rebound: frozenset[str] = frozenset()
    in_place: frozenset[str] = frozenset()  # they hold an object that has changed
    training: frozenset[str] = frozenset()  # of those: it is a DDP model's, or steps one


@dataclass(frozen=True)
class RankEffects:
    """What a cell has trained, or in a pause what it has changed."""

    trained_as: frozenset[RunId] = frozenset()  # empty unless it trained. Each turn is a job.
    builds_on: frozenset[RunId] = frozenset()  # the runs that had last trained the same weights
    # After it: each variable that holds trained weights, with the run that last trained them.
    held: frozenset[tuple[str, RunId]] = frozenset()
    # If it failed in a statement that had done no training: how many statements it had finished.
    statements: int | None = None
    changes: Changes | None = None


def merged(ranks: Sequence[RankEffects | None]) -> RankEffects | None:
    """The effects on all of a cell's ranks, or None if none has told. A dead rank's are None."""
    if not (known := [each for each in ranks if each]):
        return None
    statements = {each.statements if each else None for each in ranks}
    changes = [each.changes for each in known if each.changes]
    fields = zip(*((each.rebound, each.in_place, each.training) for each in changes), strict=True)
    return RankEffects(
        trained_as=frozenset(run for each in known for run in each.trained_as),
        builds_on=frozenset(run for each in known for run in each.builds_on),
        held=frozenset(pair for each in known for pair in each.held),
        statements=statements.pop() if len(statements) == 1 else None,
        changes=Changes(*(frozenset().union(*sets) for sets in fields)) if changes else None,
    )
