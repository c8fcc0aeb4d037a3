"""Names the user's whole numbers that a fault has left unequal, such as counts of steps."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ddp_notebook.diagnosis.repair_plan import sync_command
from ddp_notebook.records.replicas import Numbers, WholeNumbers
from ddp_notebook.views.words import alike, ranks_text

Unequal = dict[str, dict[int, int]]  # by path, each rank's value
_MOST_SHOWN = 12


def unequal(numbers: Mapping[int, Numbers], paths: Iterable[str]) -> Unequal:
    """Those of the paths whose values differ, among the ranks that have them."""
    values = {p: {r: own[p] for r, own in sorted(numbers.items()) if p in own} for p in paths}
    return {path: each for path, each in values.items() if len(set(each.values())) > 1}


def parted(histories: Mapping[int, WholeNumbers]) -> list[str]:
    """The paths that differ now, and were equal earlier or have been named for an earlier fault.

    A number that no moment shows on all ranks counts if one rank has changed it while it trained.
    """
    each = list(histories.values())

    def was_equal(path: str) -> bool:
        moments = dict.fromkeys(moment for own in each for moment in own.earlier)
        seen = [[own.earlier.get(moment, {}).get(path) for own in each] for moment in moments]
        if whole := [values for values in seen if None not in values]:
            return any(len(set(values)) == 1 for values in whole)
        return any(
            then.get(path) not in (None, own.now.get(path))
            for own in each
            for then in own.earlier.values()
        )

    now = {rank: own.now for rank, own in histories.items()}
    paths = unequal(now, dict.fromkeys(path for own in each for path in own.now))
    return [path for path in paths if was_equal(path) or any(path in own.named for own in each)]


def source_of(
    values: Unequal,
    histories: Mapping[int, WholeNumbers],
    order: Sequence[int],
    lagged: Collection[int],
) -> tuple[int, Numbers]:
    """The rank to copy from, and the values that go with the weights where its own do not.

    That is the first in `order` that has neither missed a step nor counted one that was undone.
    """

    def ahead(rank: int) -> Numbers:
        then = histories[rank].at_rollback
        return {
            p: then[p] for p, each in values.items() if then.get(p) not in (None, each.get(rank))
        }

    def unfitness(rank: int) -> tuple[object, ...]:
        return sum(rank not in each for each in values.values()), bool(ahead(rank)), rank in lagged

    source, best = min(order, key=unfitness), min(order, key=lambda rank: rank in lagged)
    wrong = {path: n for path, n in ahead(best).items() if values[path].get(source) != n}
    return source, wrong


def left_unequal(values: Unequal, source: int, corrections: Numbers) -> str:
    """The note in a fault's report."""
    lines = "".join(f"\n    {path} = {number}" for path, number in corrections.items())
    check = lines and f"\nNo rank has counted just the steps that were kept. So then set:{lines}"
    return (
        f"These numbers were equal, and now differ:\n{_table(values)}\n"
        f"Leave out what differs on purpose, and run:\n    {sync_command(values, source)}{check}\n"
        "A count in a tracked dict is repaired with the model: ddp_notebook.track({'step': 0})"
    )


def still_unequal(values: Unequal, source: int) -> str:
    """The warning before the first step of a later cell."""
    return (
        f"This cell trains with numbers that have differed since the last fault:\n{_table(values)}"
        f"\nUnless that is on purpose, interrupt it and run:\n    {sync_command(values, source)}"
    )


def _table(values: Unequal) -> str:
    lines = [
        f"  {path} is " + ", ".join(f"{n} on {ranks_text(r)}" for n, r in alike(each).items())
        for path, each in list(values.items())[:_MOST_SHOWN]
    ]
    more = len(values) - len(lines)
    return "\n".join(lines + [f"  and {more:,} more"] * bool(more))
