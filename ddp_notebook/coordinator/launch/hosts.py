"""Launches the agents, one for each host, and tracks whether they are still there."""

import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddp_notebook import logs, own_copy
from ddp_notebook.coordinator.launch import launchers
from ddp_notebook.coordinator.launch.kernel_launch import KernelLaunch
from ddp_notebook.coordinator.launch.launchers import Launch
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.protocol import home as homes
from ddp_notebook.protocol.home import Home
from ddp_notebook.records.launch import Machine, Settings
from ddp_notebook.records.messages import Heartbeat, Keep, Loaded, NannyExited, Quit

SILENT_SECONDS = 20  # after which a host counts as lost
_QUIT_SECONDS = 15.0


@dataclass(eq=False)
class Host:
    """The coordinator's record of one host's agent."""

    identity: str
    machine: Machine
    group: "AgentGroup"
    loaded: Loaded | None = None
    gone: set[str] = field(default_factory=set)  # the names of nannies that have ended
    silence: int = 0  # seconds since its last message
    given_up: bool = False
    ended: bool = False  # it is known to have ended, rather than merely lost

    @property
    def name(self) -> str:
        return self.group.host or self.machine.name

    @property
    def lost(self) -> bool:
        """Whether the agent has ended, or is out of reach. Once true, this stays true."""
        launch = self.group.launch
        if launch and not isinstance(launch, launchers.SlurmJob) and launch.failure():
            self.given_up = True
        return self.given_up


@dataclass(eq=False)
class AgentGroup:
    """The agents that one launch starts."""

    host: str  # if it is for one named host
    remote: bool
    launch: Launch | None = None  # None once they stand alone, or if they were taken over
    arrived: dict[int, Host] = field(default_factory=dict)

    @property
    def all_connected(self) -> bool:
        hosts = list(self.arrived.values())
        return bool(hosts) and len(hosts) == hosts[0].machine.peers

    @property
    def all_listening(self) -> bool:
        return self.all_connected and all(
            h.loaded and not h.given_up for h in self.arrived.values()
        )


class Hosts:
    """All of a session's agents."""

    def __init__(self, settings: Settings, home: Home, folder: Path, transport: Transport) -> None:
        self._settings, self._home = settings, home
        self._folder, self._transport = folder, transport
        self.groups: dict[str, AgentGroup] = {}

    def launch(self, launcher: str | None, host: str = "") -> AgentGroup:
        """Start agents: one here, one on an SSH host, or all that MPI or Slurm give."""
        name, settings = f"agent-{len(self.groups)}", self._settings
        group = self.groups[name] = AgentGroup(host, remote=bool(launcher))
        address = self._transport.public_address if launcher else self._transport.address
        boot = {
            "name": name,
            "launcher": launcher,
            "url": address.url,
            "key": address.key.decode(),
            "kept": bool(settings.keep),
            "home": own_copy.ROOT,  # for a host that shares our disk, but lacks the package
            "coordinator": None if launcher else str(self._home.path),
            "notebook_pid": None if launcher or settings.keep else os.getppid(),
            "folder": None if launcher else str(self._folder),
            "path": None if launcher else sys.path,
        }
        log = self._folder / f"{name}.log"
        start = {"mpi": launchers.through_mpi, "slurm": launchers.through_slurm}
        if launcher == "ssh" and settings.keep:
            group.launch = KernelLaunch(boot, host)
        elif launcher == "ssh":
            group.launch = launchers.over_ssh(boot, settings, host, log)
        else:
            group.launch = start.get(launcher or "", launchers.here)(boot, settings, log)
        return group

    def send(self, host: Host, message: object) -> None:
        self._transport.send(host.identity, message)

    def keep(self, host: Host, seconds: float) -> None:
        """Tell an agent to outlive its launch."""
        if isinstance(launch := host.group.launch, KernelLaunch):
            host.group.launch = None
        self.send(host, Keep(seconds))
        if isinstance(launch, KernelLaunch):
            launch.stop()  # it ends by itself, once the agent stands alone

    def receive(self, identity: str, message: Any) -> None:
        """Take an agent's message, on the transport's thread."""
        name, _, index = identity.partition("/")
        if (group := self.groups.get(name)) is None:
            return
        if isinstance(message, Machine):
            group.arrived[message.index] = Host(identity, message, group)
            self._transport.send(identity, Heartbeat())
        if host := group.arrived.get(int(index)):
            host.silence = 0
            if isinstance(message, Quit):
                host.given_up = host.ended = True
            elif host.given_up:
                self.send(host, Quit())  # it is back, but its ranks have been declared dead
            elif isinstance(message, Loaded):
                host.loaded = message
            elif isinstance(message, NannyExited):
                host.gone.add(message.name)
            elif isinstance(message, Heartbeat):
                host.gone |= message.gone
                if message.log:
                    logs.append(self._folder / logs.FILE_NAME, message.log)

    def tick(self) -> None:
        """Count a second of each remote host's silence. Time that we were frozen is skipped."""
        for host in (each for each in self.all() if not each.given_up):
            if host.group.remote and host.loaded:
                host.silence += 1
                host.given_up = host.silence > SILENT_SECONDS
            elif not (host.group.remote or host.group.launch):
                # A cleaner of /tmp may have removed the lock's file.
                host.given_up = host.ended = self._home.agent_lock.exists() and not homes.is_held(
                    self._home.agent_lock
                )

    def close(self) -> bool:
        """End every agent, and with it all that it has started. False if a kept one may live on."""
        groups = [group for group in self.groups.values() if group.launch]
        deaf = [group for group in groups if not (group.remote and group.all_listening)]
        alone = [host for host in self.all() if not (host.group.launch or host.given_up)]
        for host in self.all():
            self.send(host, Quit())
        for launch in filter(None, (group.launch for group in deaf)):
            launch.terminate()
        deadline = time.monotonic() + _QUIT_SECONDS
        while time.monotonic() < deadline and not all(host.given_up for host in alone):
            time.sleep(0.01)
        for launch in filter(None, (group.launch for group in groups)):
            launch.stop()
        return not self._settings.keep or all(host.ended for host in alone)

    def all(self) -> list[Host]:
        return [h for group in list(self.groups.values()) for h in list(group.arrived.values())]
