"""Keeps the ranks up to date with the notebook between cells, and with each other's loaders."""

import secrets
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.records.jobs import Autoreload, CatchUp, Epoch


class ChangeTracker:
    """A tracker of what has changed in the notebook since each rank's last job.

    That covers the folder, `sys.path`, the environment, modules and the loaders' epochs. Only
    changes are sent, so a rank's own `chdir` lasts.
    """

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers, self._lock = workers, threading.Lock()
        self._since_start = CatchUp()
        self._unsent: dict[int, CatchUp] = {}
        self._epochs: dict[int, dict[str, Epoch]] = {}
        self._job, self._autoreload = "", Autoreload()
        self._unaware: set[int] = set()  # the ranks that have not heard of the last fault
        self.moved: dict[str, tuple[int | None, int | None]] = {}  # see `reconcile`
        self.started(workers.rpc.ranks)

    def started(self, ranks: Iterable[int]) -> None:
        """Note that these new processes have the notebook's directory and path, and no loaders."""
        with self._lock:
            for rank in ranks:
                self._unsent[rank] = replace(self._since_start, cwd=None, path=())
                self._epochs[rank] = {}

    def note(self, changes: CatchUp) -> None:
        """Take what the notebook says has changed."""
        workers = self._workers
        with self._lock:
            self._since_start = _merged(self._since_start, changes)
            self._unsent = {rank: _merged(own, changes) for rank, own in self._unsent.items()}
        self._autoreload = changes.autoreload or self._autoreload
        workers.cwd = changes.cwd or workers.cwd
        workers.path = tuple(dict.fromkeys([*changes.path, *workers.path]))

    @property
    def so_far(self) -> CatchUp:
        """All that has changed since the start, for `take_over`."""
        return replace(self._since_start, autoreload=self._autoreload)

    def take_over(self, so_far: CatchUp) -> None:
        """Go on from another coordinator's tracker. The present ranks have had those changes."""
        self._since_start, self._autoreload = so_far, so_far.autoreload or Autoreload()

    def begin(self) -> None:
        """Note that the user's code is about to run on the ranks."""
        self._job, self.moved = secrets.token_hex(6), {}

    def epochs(self) -> dict[int, dict[str, Epoch]]:
        """The loaders' next epochs on each rank, for `go_back`."""
        return {rank: dict(own) for rank, own in self._epochs.items()}

    def go_back(self, epochs: Mapping[int, dict[str, Epoch]]) -> None:
        """Note that a cell begins again, with the epochs that it first had."""
        self._job, self._epochs = secrets.token_hex(6), dict(epochs)
        self.moved.clear()

    def note_fault(self) -> None:
        """Have every rank reshard its FSDP models before it next uses one, so that all agree."""
        self._unaware = set(self._unsent)

    def changes(self, rank: int, *, reload: bool) -> CatchUp:
        """What has changed since this rank's last job. A repair must not `reload` modules."""
        with self._lock:
            unsent, self._unsent[rank] = self._unsent[rank], CatchUp()
        after_fault, self._unaware = rank in self._unaware, self._unaware - {rank}
        return replace(
            unsent,
            epochs=self._epochs[rank],
            autoreload=self._autoreload if reload else None,
            next_steps=self._workers.rpc.transcripts.next_steps(),
            run_models=self._workers.rpc.transcripts.run_models(),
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

    def changes(self, rank: int, *, reload: bool) -> CatchUp:
        return CatchUp()

    def reconcile(self, reported: Mapping[int, Mapping[str, Epoch]]) -> None:
        pass


def _merged(earlier: CatchUp, later: CatchUp) -> CatchUp:
    modules = earlier.sources.keys() | later.sources.keys()
    return CatchUp(
        cwd=later.cwd or earlier.cwd,
        path=tuple(dict.fromkeys([*later.path, *earlier.path])),
        env=earlier.env | later.env,
        sources={m: earlier.sources.get(m, {}) | later.sources.get(m, {}) for m in modules},
    )


def _precedence(item: tuple[str, Epoch]) -> tuple[bool, int]:
    return item[1].explicit, item[1].number
