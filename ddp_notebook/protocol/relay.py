"""Connects a kernel to a coordinator on another host. `ssh` runs it there, and so admits the user.

It reads one line that names the coordinator's folder, answers with one, and then passes bytes.
"""

import contextlib
import json
import os
import select
import socket
import sys
import threading
from typing import Any

from ddp_notebook.protocol.home import Home
from ddp_notebook.records.errors import ClusterError

# Connection files hold this text, so it must work in every later version.
PROGRAM = (
    "import json, sys; order = json.loads(sys.stdin.readline()); sys.path.append(order['home']); "
    "from ddp_notebook.protocol.relay import main; main(order)"
)
MARK = "ddp_notebook relay: "  # begins the answer, which a login script's output may precede
HEARTBEAT_SECONDS = 5.0
_SILENT_SECONDS = 30.0  # after which the kernel counts as gone
_READ_BYTES = 1 << 20


def main(order: dict[str, Any]) -> None:
    """With no `folder` in the order, start a new coordinator."""
    if order["folder"]:
        connection = (home := Home(order["folder"])).reach()
    else:
        try:
            (home := Home.make("coordinator-")).prepare(kept=True)
        except ClusterError as error:
            sys.exit(str(error))
        connection = home.start()
    if connection is None:
        _hand_over_report(home)
        return
    _answer(folder=str(home.path))
    threading.Thread(target=_to_kernel, args=[connection], daemon=True).start()
    with contextlib.suppress(OSError):
        while select.select([0], [], [], _SILENT_SECONDS)[0] and (data := os.read(0, _READ_BYTES)):
            connection.sendall(data)
    os._exit(0)


def _answer(**fields: str) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


def _hand_over_report(home: Home) -> None:
    """The ranks have ended. Their folder is removed once the kernel has stored the report."""
    _answer(report=home.report.read_text() if home.report.exists() else "")
    if os.read(0, 1):
        home.remove()


def _to_kernel(connection: socket.socket) -> None:
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as kernel:
        while data := connection.recv(_READ_BYTES):
            kernel.write(data)
            kernel.flush()
    os._exit(0)
