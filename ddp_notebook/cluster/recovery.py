"""Making the group whole again after a fault."""

from collections.abc import Callable, Iterable, Sequence

from ddp_notebook.cluster import launch
from ddp_notebook.cluster.fleet import Fleet, RanksGone
from ddp_notebook.cluster.planning import Plan
from ddp_notebook.cluster.supervision import release
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.snapshots import Subgroup
from ddp_notebook.views.words import ranks_text

_ATTEMPTS = 3
_FREE_SECONDS = 40.0
_LEAVE_SECONDS = 120.0


class Regrouping:
    """One recovery. A rank may die during it, and then it starts again."""

    def __init__(self, plan: Plan, fleet: Fleet, progress: Callable[[str], None]) -> None:
        self._plan, self._fleet, self._progress = plan, fleet, progress
        self._subgroups: list[Subgroup] | None = None
        self._count = 1
        self.replaced: set[int] = set()
        self.stale: set[str] = set()

    def run(self) -> None:
        """Replace the dead, form a new group, and move its users over."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._attempt()
                return
            except ClusterError as error:
                self._free_the_others()
                if not isinstance(error, RanksGone) or not attempts_left:
                    raise

    def _attempt(self) -> None:
        fleet = self._fleet
        launch.revive_hosts(self._plan, fleet, self._progress)  # first, since it may well fail
        asked = {rank: fleet.submit(rank, "leave") for rank in fleet.living}
        left = fleet.collect(asked, _LEAVE_SECONDS)
        if self._subgroups is None:
            self._subgroups = whole_subgroups({rank: own for rank, (own, _) in left.items()})
            self._count = max([1, *(count for _, count in left.values())])
        if dead := fleet.dead:
            self.replaced.update(dead)
            news = f"Replacing {ranks_text(dead)} …"
            fleet.retire(dead, lambda: self._progress(news))
            launch.spawn_ranks(self._plan, fleet, dead)
            launch.enlist(fleet, dead, lambda _: self._progress(news))
        launch.form_group(fleet, subgroups=self._subgroups, count=self._count)
        self.stale.update(*fleet.call(fleet.ranks, "rebind").values())

    def _free_the_others(self) -> None:
        fleet = self._fleet

        def free() -> bool:
            return not any(fleet.members[rank].busy for rank in fleet.living)

        # One cut is not enough: a rank may only now be entering its wait.
        for _ in range(int(_FREE_SECONDS * 4)):
            release(fleet, job=-1)
            if fleet.wait(free, 0.25):
                return
        stuck = [rank for rank in fleet.living if fleet.members[rank].busy]
        raise ClusterError(f"No answer from {ranks_text(stuck)} while the group was being made.")


def whole_subgroups(by_rank: dict[int, Sequence[Subgroup]]) -> list[Subgroup]:
    """The subgroups that all their living members have, in one order for every rank."""

    def identities(subgroups: Iterable[Subgroup]) -> set[tuple[str, tuple[int, ...]]]:
        return {(subgroup.name, subgroup.ranks) for subgroup in subgroups}

    held = {rank: identities(subgroups) for rank, subgroups in by_rank.items()}
    unique = {(s.name, s.ranks): s for subgroups in by_rank.values() for s in subgroups}
    return [
        subgroup
        for identity, subgroup in sorted(unique.items())
        if all(identity in held[rank] for rank in subgroup.ranks if rank in held)
    ]
