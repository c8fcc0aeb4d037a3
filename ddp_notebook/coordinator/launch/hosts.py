"""Launches the agents, one for each host, and tracks whether they are still there."""

import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddp_notebook import logs
from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.coordinator.launch import launchers
from ddp_notebook.coordinator.launch.launchers import Launch
from ddp_notebook.coordinator.rpc.keyboard import delayed_interrupts
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.records.launch import Machine, Settings
from ddp_notebook.records.messages import Heartbeat, Keep, Loaded, NannyExited, Quit

SILENT_SECONDS = 20  # after which a host counts as lost
_QUIET_SECONDS = 3  # after which a host that sends a heartbeat each second may be out of reach
_QUIT_SECONDS = 15.0
_ROOT = str(Path(__file__).parents[3])  # the folder that contains the package


@dataclass(eq=False)
class Host:
    """The notebook's record of one host's agent."""

    identity: str
    machine: Machine
    group: "AgentGroup"
    loaded: Loaded | None = None
    gone: set[str] = field(default_factory=set)  # the names of nannies that have ended
    silence: int = 0  # seconds since its last message
    given_up: bool = False
    ended: bool = False  # it is kept, and known to have ended rather than merely lost
    out_of_reach: bool = False  # it is kept, and no host answers: the break is at our end

    @property
    def name(self) -> str:
        return self.group.host or self.machine.name

    @property
    def lost(self) -> bool:
        """Whether the agent has ended, or is out of reach. Once true, this stays true."""
        launch = None if self.group.detached else self.group.launch
        if isinstance(launch, launchers.Command) and launch.failure():
            self.given_up = True
        return self.given_up


@dataclass(eq=False)
class AgentGroup:
    """The agents that one launch starts."""

    host: str  # if it is for one named host
    remote: bool
    launch: Launch | None = None
    arrived: dict[int, Host] = field(default_factory=dict)
    kept: bool = False  # they have been told to outlive the notebook
    detached: bool = False  # and their launch has ended, as it is meant to

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "launch": None}

    @property
    def all_connected(self) -> bool:
        hosts = list(self.arrived.values())
        return bool(hosts) and len(hosts) == hosts[0].machine.peers


class Hosts:
    """All of a session's agents."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        transport: Transport,
        kept: ClusterFolder | None = None,
    ) -> None:
        self._settings, self._folder, self._transport = settings, folder, transport
        self._kept = kept
        self.groups: dict[str, AgentGroup] = {}

    def launch(self, launcher: str | None, host: str = "") -> AgentGroup:
        """Start agents: one here, one on an SSH host, or all that MPI or Slurm give."""
        name, settings = f"agent-{len(self.groups)}", self._settings
        # An agent that has only the controller is not kept: the next notebook starts its own.
        kept = self._kept if launcher == settings.launcher else None
        group = self.groups[name] = AgentGroup(host, remote=bool(launcher))
        address = self._transport.public_address if launcher else self._transport.address
        boot = {
            "name": name,
            "launcher": launcher,
            "url": address.url,
            "key": address.key.decode(),
            "kept": bool(kept),
            "lock": str(kept.agent_lock) if kept and not launcher else None,
            "home": _ROOT,  # for a host that shares our disk, but lacks the package
            "notebook_pid": None if launcher else os.getpid(),
            "folder": None if launcher else str(self._folder),
            "path": None if launcher else list(dict.fromkeys([*map(os.fspath, sys.path), _ROOT])),
        }
        log = self._folder / f"{name}.log"
        start = {"mpi": launchers.through_mpi, "slurm": launchers.through_slurm}
        with delayed_interrupts():  # or a process might start without being recorded
            if launcher == "ssh":
                group.launch = launchers.over_ssh(boot, settings, host, log)
            else:
                group.launch = start.get(launcher or "", launchers.here)(boot, settings, log)
        return group

    def send(self, host: Host, message: object) -> None:
        self._transport.send(host.identity, message)

    def keep(self, host: Host, seconds: float) -> None:
        """Tell an agent to outlive this notebook."""
        group = host.group
        group.detached = self._settings.launcher in (None, "ssh")
        self.send(host, Keep(seconds))
        if group.detached and group.launch:
            group.launch.stop()  # it ends by itself, once the agent stands alone
        group.kept = True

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
        """Count a second of each remote host's silence. Time the notebook was frozen is skipped."""
        living = [host for host in self.all() if not host.given_up]
        remote = [host for host in living if host.group.remote and host.loaded]
        cut_off = all(h.group.kept and h.silence >= _QUIET_SECONDS for h in remote)
        for host in remote:
            host.out_of_reach = cut_off
            host.silence = _QUIET_SECONDS if cut_off else host.silence + 1
            host.given_up |= host.silence > SILENT_SECONDS
        for host in (each for each in living if each.group.kept):
            self.send(host, Heartbeat())
            if self._kept and not host.group.remote:
                host.given_up = host.ended = host.ended or not self._kept.agent_lives

    def close(self) -> bool:
        """End every agent, and with it all that it has started. False if a kept one may live on."""
        for host in self.all():
            self.send(host, Quit())
        kept = [host for host in self.all() if host.group.kept]
        deadline = time.monotonic() + _QUIT_SECONDS
        while time.monotonic() < deadline and not all(h.given_up or h.out_of_reach for h in kept):
            time.sleep(0.01)
        launches = [(group, group.launch) for group in self.groups.values() if group.launch]
        for group, launch in launches:
            hosts = list(group.arrived.values())
            listening = group.all_connected and all(h.loaded and not h.given_up for h in hosts)
            if not (group.remote and listening):
                launch.terminate()
        for _, launch in launches:
            launch.stop()
        return all(host.ended for host in kept)

    def all(self) -> list[Host]:
        return [h for group in list(self.groups.values()) for h in list(group.arrived.values())]
