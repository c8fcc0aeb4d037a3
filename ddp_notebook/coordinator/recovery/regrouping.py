"""Replaces dead ranks and forms the process groups again after a fault.

The group is formed anew even where torch could reconfigure the old one. In torch 2.16 only the
default group has that mode, and it stops NCCL from binding its device.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator.launch import startup
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.recovery.aborting import abort
from ddp_notebook.coordinator.rpc.client import Calls, RanksGone
from ddp_notebook.coordinator.rpc.waiting import GaveUp
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.snapshots import LeftGroups, Snapshot, Subgroup
from ddp_notebook.views.words import ranks_text, spans

_ATTEMPTS = 3
_UNBLOCK_SECONDS = 40.0
_ABORT_SECONDS = 0.25
_LEAVE_SECONDS = 120.0


class CannotRegroup(ClusterError):
    """The error when a rank can no longer use its GPU, or has died while a job is paused."""


class Regrouping:
    """One re-creation of the process groups. It starts over if a rank dies meanwhile.

    If it fails or is stopped, run the same one again later, since only it still knows the
    subgroups. `reason` says why it is needed.
    """

    def __init__(self, plan: Plan, workers: WorkerGroup, reason: str) -> None:
        self._plan, self._workers, self._rpc, self._reason = plan, workers, workers.rpc, reason
        self._leaving: list[Calls[LeftGroups]] = []
        self._unregistered: set[int] = set()
        self._stale: set[str] = set()
        self.deaths: dict[int, int | None] = {}  # exit codes, of the ranks that it has replaced

    def run(self, snapshots: Mapping[int, Snapshot]) -> None:
        """Replace dead ranks, form new groups, and rebind models and variables to them."""
        if self._leaving:  # ranks may still be inside the last try
            self._finish_starting()
            self._abort_until_idle()
        elif self._plan.placement.backend != "gloo":
            abort(self._rpc, -1, snapshots)  # no rank may abort before all have saved
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._attempt()
                return
            except (CannotRegroup, GaveUp):
                raise
            except ClusterError as error:
                self._abort_until_idle()
                if not isinstance(error, RanksGone) or not attempts_left:
                    raise

    def notes(self, incomplete: Collection[int]) -> list[str]:
        """What to tell the user, once `run` has returned. `incomplete` ranks lack variables."""
        notes = []
        if len(self.deaths) < len(self._rpc.ranks):
            who = "The other ranks have" if self.deaths else "Every rank has"
            others_incomplete = set(incomplete) - set(self.deaths)
            kept = "That lost no variables" if others_incomplete else f"{who} kept all variables"
            reason = f"{ranks_text(self.deaths)} died" if self.deaths else self._reason
            notes.append(f"The group was formed again, since {reason}. {kept}.")
        if self._stale:
            names = ", ".join(sorted(self._stale))
            notes.append(f"These still use the old process group, so make them again: {names}.")
        left = [(rank, each) for rank, each in self._left() if rank not in self.deaths]
        if undid := [rank for rank, each in left if each.undid_steps]:
            notes.append(
                f"On {ranks_text(undid)}, optimizer steps were queued behind the aborted "
                "collective, and have been undone.\nYour own counters may be ahead, and other "
                "tensors that were computed there, such as losses and copies, may hold garbage."
            )
        if unsaved := {rank: each.unsaved for rank, each in left if each.unsaved}:
            names = ", ".join(sorted({name for own in unsaved.values() for name in own}))
            notes.append(
                f"On {ranks_text(unsaved)}, these were not put back, and may hold garbage: "
                f"{names}. State is kept only if it is updated in place, and fits in host memory."
            )
        return notes + _unprotected(left)

    def _left(self) -> list[tuple[int, LeftGroups]]:
        """Every reply to `leave_groups`, oldest first. Only a rank's first has its old groups."""
        return [item for calls in self._leaving for item in calls.succeeded.items()]

    def _attempt(self) -> None:
        workers, rpc, progress = self._workers, self._rpc, self._rpc.transcripts.refresh
        if rpc.dead:
            self._refuse_if_paused()
            workers.require_controller()
        startup.revive_hosts(self._plan, workers, progress)  # first, since it may well fail
        self._finish_starting()
        self._leaving.append(rpc.call_main(rpc.living, requests.leave_groups()))
        left = self._leaving[-1].results(_LEAVE_SECONDS)
        # Their init would fail, and leave the others inside NCCL's.
        if lost := {rank: own.device_error for rank, own in left.items() if own.device_error}:
            advice = (
                f"The GPU context of {ranks_text(lost)} is lost ({lost[min(lost)]}), and only a "
                "new process can have another. Until then no cell can run, and %ddp pull NAME "
                "--rank R reaches all but the GPU tensors there. To replace only that, run:\n"
                f"    %ddp restart --ranks {spans(lost)}"
            )
            raise CannotRegroup("\n".join([*_unprotected(left.items()), advice]))
        if dead := rpc.dead:
            self._refuse_if_paused()
            self.deaths = {rank: rpc.workers[rank].exit_code for rank in dead} | self.deaths
            progress(f"Replacing {ranks_text(dead)} …")
            workers.retire(dead, lambda: progress(f"Replacing {ranks_text(dead)} …"))
            workers.restore_folder()
            self._unregistered.update(dead)
            startup.spawn_ranks(self._plan, workers, dead)
            self._finish_starting()
        # A new process that answers in a later try has had no groups, and does not count.
        first = {rank: each for rank, each in reversed(self._left()) if each.had_groups}
        subgroups = whole_subgroups({rank: each.subgroups for rank, each in first.items()})
        startup.form_group(rpc, subgroups, max([1, *(each.group_count for each in first.values())]))
        layouts = {key: layout for each in first.values() for key, layout in each.layouts.items()}
        self._stale.update(*rpc.call_main(rpc.ranks, requests.rebind(layouts)).results().values())

    def _refuse_if_paused(self) -> None:
        if any(worker.in_pause for worker in self._rpc.workers.values()):
            raise CannotRegroup("A new process cannot join a running cell.")

    def _finish_starting(self) -> None:
        if ranks := sorted(self._unregistered.intersection(self._rpc.living)):
            status = f"Replacing {ranks_text(ranks)} …"
            startup.register(self._workers, ranks, lambda _: self._rpc.transcripts.refresh(status))
        self._unregistered.clear()

    def _abort_until_idle(self) -> None:
        rpc, next_abort = self._rpc, 0.0

        def busy() -> list[int]:
            return [r for r in rpc.living if rpc.workers[r].busy and r not in self._unregistered]

        def all_idle() -> bool:
            """One abort is not enough: a rank may only now be entering its wait."""
            nonlocal next_abort
            if busy() and time.monotonic() > next_abort:
                abort(rpc, -1, {}, silent=self._unregistered)
                next_abort = time.monotonic() + _ABORT_SECONDS
            return not busy()

        if not rpc.wait(all_idle, _UNBLOCK_SECONDS, whom=lambda: rpc.describe(busy())):
            raise ClusterError(
                f"No answer from {rpc.describe(busy())} while the group was being made."
            )


def _unprotected(left: Iterable[tuple[int, LeftGroups]]) -> list[str]:
    """A note if ranks have run work on an aborted collective's garbage, and could not undo it."""
    if not (ranks := [rank for rank, each in left if each.unprotected]):
        return []
    return [
        f"On {ranks_text(ranks)}, the GPU's state could not be saved before the abort. What was "
        "computed from the aborted collective there is suspect. Unless a peer's state has replaced "
        "it, %ddp sync from there would copy suspect values: load a checkpoint instead."
    ]


def whole_subgroups(by_rank: Mapping[int, Sequence[Subgroup]]) -> list[Subgroup]:
    """The subgroups that all their living members have, in one order for every rank."""
    held = {rank: {(s.name, s.ranks) for s in subgroups} for rank, subgroups in by_rank.items()}
    unique = {(s.name, s.ranks): s for subgroups in by_rank.values() for s in subgroups}
    return [
        subgroup
        for identity, subgroup in sorted(unique.items())
        if all(identity in held[rank] for rank in subgroup.ranks if rank in held)
    ]
