"""Keeps the ranks up to date with the notebook between cells, and with each other's loaders."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ddp_notebook._compat import ipython
from ddp_notebook.cluster.transfer.environment_changes import EnvironmentChanges
from ddp_notebook.cluster.transfer.project_files import ProjectFiles
from ddp_notebook.config.environment import cwd_and_path
from ddp_notebook.records.jobs import Autoreload, CatchUp, Epoch, NextSteps
from ddp_notebook.records.launch import Settings
from ddp_notebook.views.frontend import any_shell


class ChangeTracker:
    """A tracker of what has changed in the notebook since each rank's last job.

    That covers the folder, `sys.path`, the environment, modules and the loaders' epochs. Only
    changes are sent, so a rank's own `chdir` lasts.
    """

    def __init__(self, settings: Settings, next_steps: Callable[[], NextSteps]) -> None:
        self._remote, self._next_steps = bool(settings.launcher), next_steps
        self.environment, self._files = EnvironmentChanges(settings), ProjectFiles()
        self._sent: dict[int, tuple[str | None, tuple[str, ...]]] = {}
        self._epochs: dict[int, dict[str, Epoch]] = {}
        self._job = ""
        self._unaware: set[int] = set()  # the ranks that have not heard of the last fault
        self._autoreload, self._times = Autoreload(), dict[str, float]()
        self.moved: dict[str, tuple[int | None, int | None]] = {}  # see `reconcile`

    def started(self, ranks: Iterable[int]) -> None:
        """Note that these new processes have the notebook's directory and path, and no loaders."""
        for rank in ranks:
            self._sent[rank] = cwd_and_path(remote=self._remote)
            self._epochs[rank] = {}
            self.environment.started(rank)
            self._files.started(rank)

    @property
    def known_of_ranks(self) -> Any:
        """What a later notebook's follower has to be told."""
        return self._epochs, self._unaware, self.moved

    @known_of_ranks.setter
    def known_of_ranks(self, known: Any) -> None:
        self._epochs, self._unaware, self.moved = known

    def look(self, code: str = "") -> list[str]:
        """Look at the notebook before the user's code runs on the ranks. Returns notes."""
        self._job = secrets.token_hex(6)
        self._autoreload = ipython.autoreload_of(any_shell(), self._times, self._autoreload)
        if self._remote:
            self._files.scan(code)
        return list(self.environment.notes())

    def epochs(self) -> dict[int, dict[str, Epoch]]:
        """The loaders' next epochs on each rank, for `go_back`."""
        return {rank: dict(own) for rank, own in self._epochs.items()}

    def go_back(self, epochs: Mapping[int, dict[str, Epoch]]) -> None:
        """Note that a cell begins again, with the epochs that it first had."""
        self._job, self._epochs = secrets.token_hex(6), dict(epochs)
        self.moved.clear()

    def note_fault(self) -> None:
        """Have every rank reshard its FSDP models before it next uses one, so that all agree."""
        self._unaware = set(self._sent)

    def changes(self, rank: int, *, reload: bool) -> CatchUp:
        """What has changed since this rank's last job. A repair must not `reload` modules."""
        old_cwd, old_path = self._sent[rank]
        cwd, path = self._sent[rank] = cwd_and_path(remote=self._remote)
        after_fault, self._unaware = rank in self._unaware, self._unaware - {rank}
        return CatchUp(
            cwd=None if cwd == old_cwd else cwd,
            path=tuple(entry for entry in path if entry not in old_path),
            epochs=self._epochs[rank],
            env=self.environment.for_rank(rank),
            sources=self._files.for_rank(rank),
            autoreload=self._autoreload if reload else None,
            next_steps=self._next_steps(),
            after_fault=after_fault,
            job=self._job,
        )

    def reconcile(self, reported: Mapping[int, Mapping[str, Epoch]]) -> None:
        """Agree on each loader's next epoch: one that was set explicitly, else the furthest.

        `moved` gets the loaders that the job has used, each with its next epoch before and after.
        That is None before it existed, and after if the ranks disagreed or it ended in a peek.
        """
        fresh = [
            (key, epoch)
            for rank, epochs in reported.items()
            for key, epoch in epochs.items()
            if epoch.explicit and epoch != self._epochs[rank].get(key)
        ]
        held = {**self._epochs, **reported}
        everything = [item for epochs in held.values() for item in epochs.items()]
        before = {key: e.number for epochs in self._epochs.values() for key, e in epochs.items()}
        for key in {key for key, _ in everything}:
            numbers = {epoch.number for other, epoch in everything if other == key}
            if any(epoch.after_peek for other, epoch in everything if other == key):
                self.moved[key] = before.get(key), None
            elif numbers != {before.get(key)}:
                self.moved[key] = before.get(key), numbers.pop() if len(numbers) == 1 else None
        # Later entries win: an epoch set in this job beats one that was set before it.
        agreed = dict(sorted(everything, key=_precedence) + sorted(fresh, key=_precedence))
        agreed = {key: Epoch(epoch.explicit, epoch.number) for key, epoch in agreed.items()}
        self._epochs = {rank: {key: agreed[key] for key in epochs} for rank, epochs in held.items()}


class PauseTracker(ChangeTracker):
    """The tracker for a pause. Nothing may change under the paused job, so it sends nothing."""

    def look(self, code: str = "") -> list[str]:
        return []

    def changes(self, rank: int, *, reload: bool) -> CatchUp:
        return CatchUp()

    def reconcile(self, reported: Mapping[int, Mapping[str, Epoch]]) -> None:
        pass


def _precedence(item: tuple[str, Epoch]) -> tuple[bool, int]:
    return item[1].explicit, item[1].number
