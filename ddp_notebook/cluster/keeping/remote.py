"""Reaches a coordinator on another host, through `ssh` and `protocol.relay`."""

import json
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from ddp_notebook import own_copy
from ddp_notebook.protocol import relay
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.launch import Settings
from ddp_notebook.views.words import ending

_LONGEST_LINE = 64 << 20


@dataclass
class Relay:
    """The way to one coordinator. With no `folder`, the first `dial` starts one.

    `on_ended` is given the text of its report if its ranks have ended. The host then removes it.
    """

    host: str
    command: list[str]
    folder: str | None
    on_ended: Callable[[str], None]
    peers: list[str] | None = None  # the addresses of all the hosts, for a new coordinator

    @classmethod
    def for_new(cls, settings: Settings, on_ended: Callable[[str], None]) -> "Relay":
        from ddp_notebook.coordinator.launch import launchers

        assert settings.hosts
        host, peers = settings.hosts[0][0], launchers.host_addresses(settings)
        # A broken link costs nothing here, so ssh may give it up sooner than an agent's.
        options = {
            "ServerAliveInterval": f"{relay.HEARTBEAT_SECONDS:g}"
        } | settings.launcher_options
        own = replace(settings, launcher_options=options)
        return cls(host, launchers.ssh_command(own, host, relay.PROGRAM), None, on_ended, peers)

    def dial(self) -> socket.socket:
        """A socket that leads to the coordinator. Raises OSError if the host is out of reach."""
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as said:
            # In a session of its own, the notebook's Interrupt does not reach it.
            ssh = subprocess.Popen(
                self.command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=said,
                start_new_session=True,
            )
            theirs.close()
            threading.Thread(target=ssh.wait, daemon=True).start()  # it ends once `ours` is closed
            answer = self._exchange(ours)
            if answer and "folder" in answer:
                self.folder = answer["folder"]
                return ours
            with ours:
                if answer:
                    self.on_ended(answer["report"])
                    ours.sendall(b"stored\n")
                    raise ClusterError(f"The ranks on {self.host} have ended.")
            code, _ = ssh.wait(), said.seek(0)
            text = said.read()[-3000:].decode(errors="replace").strip()
        raise ConnectionError(self._failure(f"ssh ended with {ending(code)}, and said:\n{text}"))

    def _exchange(self, connection: socket.socket) -> dict[str, str] | None:
        order = {"folder": self.folder, "home": own_copy.ROOT}
        try:
            connection.sendall(f"{json.dumps(order)}\n".encode())
            with connection.makefile("rb") as file:  # nothing follows the answer unasked
                while line := file.readline(_LONGEST_LINE).decode(errors="replace"):
                    if line.startswith(relay.MARK):
                        return dict(json.loads(line.removeprefix(relay.MARK)))
        except OSError:
            pass
        return None

    def _failure(self, why: str) -> str:
        from ddp_notebook.coordinator.launch import launchers

        if self.folder:
            return f"No answer from {self.host}. {why}"
        return f"The ranks could not start on {self.host}. {why}{launchers.advice(why)}"
