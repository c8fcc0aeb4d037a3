"""ipyparallel's controller: its command line and its connection files."""

import contextlib
import json
import socket
import sys
from pathlib import Path
from typing import Any

_PORTS = 16


class Reservation(contextlib.ExitStack):
    """Ports that nothing else is handed while the controller binds them.

    ipyparallel picks free ports well before it binds them, which races with a second notebook.
    Linux lets it bind beside our idle sockets; elsewhere we must let go of them first.
    """

    def __init__(self, ip: str) -> None:
        super().__init__()
        self.ports: list[int] = []
        for _ in range(_PORTS):
            held = self.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind((ip, 0))
            self.ports.append(held.getsockname()[1])
        if sys.platform != "linux":
            self.close()


def arguments(folder: Path, ip: str, ports: list[int]) -> list[str]:
    """Options for the smallest controller that can relay requests."""
    return [
        f"--profile-dir={folder / 'controller'}",
        f"--ip={ip}",
        f"--location={ip}",
        *(f"--IPController.ports={port}" for port in ports),
        "--IPController.enable_curve=True",
        "--nodb",
        "--usethreads",
        "--scheme=none",
        "--IPController.broadcast_scheduler_depth=0",
        "--log-level=CRITICAL",
    ]


def connection_info(folder: Path, kind: str) -> dict[str, Any] | None:
    """The "client" or "engine" connection file, once it is whole."""
    try:
        text = (folder / "controller" / "security" / f"ipcontroller-{kind}.json").read_text()
        return dict(json.loads(text))
    except (OSError, ValueError):
        return None
