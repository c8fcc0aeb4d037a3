"""ipyparallel's controller: its command line and its connection files."""

import contextlib
import json
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PORTS = 16


@contextlib.contextmanager
def reserved_ports() -> Iterator[list[int]]:
    """Loopback ports that nothing else is handed while the controller binds them.

    ipyparallel picks free ports well before it binds them, which races with a second notebook.
    Linux lets it bind beside our idle sockets; elsewhere we must let go of them first.
    """
    with contextlib.ExitStack() as held:
        ports = []
        for _ in range(_PORTS):
            reservation = held.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            ports.append(reservation.getsockname()[1])
        if sys.platform != "linux":
            held.close()
        yield ports


def arguments(folder: Path, ports: list[int]) -> list[str]:
    """Options for the smallest controller that can relay requests."""
    return [
        f"--profile-dir={folder / 'controller'}",
        "--ip=127.0.0.1",
        "--location=127.0.0.1",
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
