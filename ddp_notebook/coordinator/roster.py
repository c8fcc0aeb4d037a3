"""Writes the files from which another coordinator can take over the ranks."""

import contextlib
import os
import threading
from dataclasses import replace
from typing import cast

from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.recovery.replacements import Replacements
from ddp_notebook.protocol import codec
from ddp_notebook.protocol.home import Home
from ddp_notebook.records.jobs import CatchUp
from ddp_notebook.records.roster import EndedCell, HostEntry, OpenCell, Roster, WorkerEntry


class RosterFiles:
    """The roster, and the note of the last cell."""

    def __init__(self, home: Home) -> None:
        self._home, self._lock = home, threading.Lock()
        self._saved: Roster | None = None

    def save(self, plan: Plan, workers: WorkerGroup, new: Replacements, changes: CatchUp) -> None:
        """Write the roster if it has changed, or if a cleaner of /tmp has removed it."""
        with self._lock:
            roster = _roster(plan, workers, new, changes)
            if roster != self._saved or not self._home.roster.exists():
                workers.restore_folder()
                self._home.write(self._home.roster, codec.dumps(roster))
                self._saved = roster

    def note_cell(self, cell: OpenCell | EndedCell | None) -> None:
        """A full disk must not stop the cell. A later coordinator then only waits for its end."""
        with contextlib.suppress(OSError):  # in place, since making a file would slow each cell
            descriptor = os.open(self._home.job, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, f"{codec.dumps(cell)}\n".encode())
            finally:
                os.close(descriptor)

    def noted_cell(self) -> OpenCell | EndedCell | None:
        with contextlib.suppress(OSError, ValueError), self._home.job.open() as file:
            return cast(OpenCell | EndedCell | None, codec.loads(file.readline()))
        return None


def _roster(plan: Plan, workers: WorkerGroup, new: Replacements, changes: CatchUp) -> Roster:
    hosts = (
        HostEntry(
            identity=host.identity,
            machine=replace(host.machine, environ={}),
            loaded=host.loaded,
            name=host.group.host,
            remote=host.group.remote,
            lost=host.given_up,
        )
        for host in workers.hosts.all()
    )
    members = list(workers.rpc.workers.values())
    endpoint = workers.transport.endpoint
    return Roster(
        plan=plan,
        folder=str(workers.folder),
        ip=workers.public_ip,
        endpoint=endpoint and tuple(endpoint),
        controller={"engine": workers.engine_info, "client": workers.client_info},
        cwd=workers.cwd,
        path=workers.path,
        changes=changes,
        hosts=tuple(hosts),
        nodes=tuple(host.identity for host in workers.nodes),
        workers=tuple(WorkerEntry(w.name, w.rank, w.host.identity, w.pid) for w in members),
        replaced=(frozenset(new.ever), frozenset(new.incomplete), frozenset(new.empty)),
    )
