"""The notebook's view of the stewards."""

import itertools
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddp_notebook.cluster import launchers
from ddp_notebook.cluster.keyboard import delayed_interrupts
from ddp_notebook.cluster.launchers import Launch
from ddp_notebook.cluster.switchboard import Switchboard
from ddp_notebook.records.launch import Machine, Settings
from ddp_notebook.records.messages import Beat, Gone, Loaded, Quit

SILENT_SECONDS = 20  # after which a host counts as lost
_HOME = str(Path(__file__).parents[2])


@dataclass(eq=False)
class Host:
    """One steward."""

    identity: str
    machine: Machine
    party: "Party"
    loaded: Loaded | None = None
    gone: set[str] = field(default_factory=set)  # the names of wardens that have ended
    silence: int = 0
    given_up: bool = False

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.party.host or self.machine.name

    @property
    def lost(self) -> bool:
        """Whether it has ended, or is out of reach. That is final."""
        if isinstance(launch := self.party.launch, launchers.Command) and launch.failure():
            self.given_up = True
        return self.given_up


@dataclass(eq=False)
class Party:
    """The stewards that one launch starts."""

    host: str  # if it is for one named host
    remote: bool
    launch: Launch | None = None
    arrived: dict[int, Host] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        """Whether all have connected."""
        hosts = list(self.arrived.values())
        return bool(hosts) and len(hosts) == hosts[0].machine.peers


class Hosts:
    """Launches stewards, and follows their comings and goings."""

    def __init__(self, settings: Settings, folder: Path, switchboard: Switchboard) -> None:
        self._settings, self._folder, self._switchboard = settings, folder, switchboard
        self._parties: dict[str, Party] = {}
        self._serial = itertools.count()

    def launch(self, launcher: str | None, host: str = "") -> Party:
        """Start stewards: one here, one on an SSH host, or all that MPI or Slurm give."""
        name, settings = f"steward-{next(self._serial)}", self._settings
        party = self._parties[name] = Party(host, remote=bool(launcher))
        address = self._switchboard.public_address if launcher else self._switchboard.address
        ticket = {
            "name": name,
            "launcher": launcher,
            "url": address.url,
            "key": address.key.decode(),
            "home": _HOME,  # serves a host that shares our disk, if it has no copy of its own
            "notebook_pid": None if launcher else os.getpid(),
            "folder": None if launcher else str(self._folder),
            "path": None if launcher else list(dict.fromkeys([*map(os.fspath, sys.path), _HOME])),
        }
        log = self._folder / f"{name}.log"
        start = {"mpi": launchers.through_mpi, "slurm": launchers.through_slurm}
        with delayed_interrupts():  # or a process might start that we know nothing of
            if launcher == "ssh":
                party.launch = launchers.over_ssh(ticket, settings, host, log)
            else:
                party.launch = start.get(launcher or "", launchers.here)(ticket, settings, log)
        return party

    def abandon(self, party: Party) -> None:
        """Give up on a launch whose host is out of reach."""
        if party.launch:
            party.launch.hang_up()

    def tell(self, host: Host, message: object) -> None:
        """Send to a steward."""
        self._switchboard.tell(host.identity, message)

    def receive(self, identity: str, message: Any) -> bool:
        """Take a message on the switchboard's thread. Returns whether it was a steward's."""
        name, _, index = identity.partition("/")
        if (party := self._parties.get(name)) is None:
            return False
        if isinstance(message, Machine):
            party.arrived[message.index] = Host(identity, message, party)
            self._switchboard.tell(identity, Beat())
        if host := party.arrived.get(int(index)):
            host.silence = 0
            if host.given_up:
                self.tell(host, Quit())  # it is back, but its ranks have been declared dead
            elif isinstance(message, Loaded):
                host.loaded = message
            elif isinstance(message, Gone):
                host.gone.add(message.name)
        return True

    def tick(self) -> None:
        """Count a second. Those in which the notebook itself was held up are not counted."""
        for host in self._all():
            if host.party.remote and host.loaded:
                host.silence += 1
                host.given_up |= host.silence > SILENT_SECONDS

    def close(self) -> None:
        """End every steward, and with it all that it has started."""
        for host in self._all():
            self.tell(host, Quit())
        launches = [(party, party.launch) for party in self._parties.values() if party.launch]
        for party, launch in launches:
            hosts = list(party.arrived.values())
            listening = party.complete and all(h.loaded and not h.given_up for h in hosts)
            if not (party.remote and listening):
                launch.hang_up()
        for _, launch in launches:
            launch.stop()

    def _all(self) -> list[Host]:
        return [h for party in list(self._parties.values()) for h in list(party.arrived.values())]
