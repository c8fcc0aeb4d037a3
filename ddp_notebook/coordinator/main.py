"""The entry point of the coordinator's process."""

import gc
import json
import os
import socket
import sys
import threading
from pathlib import Path

from ddp_notebook import logs
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.server import Server
from ddp_notebook.coordinator.service import Service
from ddp_notebook.protocol import home as homes
from ddp_notebook.protocol.home import Home

_TURN_SECONDS = 1.0


def main(boot_file: str, descriptor: str) -> None:
    """Serve the process at the other end of this socket, and if the ranks are kept, later ones."""
    home, kept = Home(Path(boot_file).parent), json.loads(Path(boot_file).read_bytes())["kept"]
    if kept and os.fork():  # so that it is no descendant of the kernel, which an editor may kill
        os._exit(0)
    parent, first = os.getppid(), socket.socket(fileno=int(descriptor))
    first.set_inheritable(False)
    if homes.acquire(home.lock) is None:
        return
    listener = home.listen() if kept else None
    service = Service(home)
    if home.roster.exists() and not service.adopt():
        home.keep_only("connection.json", home.report.name)
        os._exit(0)
    gc.freeze()
    gc.enable()  # it was off for the imports, which make little garbage
    sys.stderr, server = callers.KernelStderr(), Server(service)
    server.serve(first)
    if listener:
        threading.Thread(target=server.accept, args=[listener], daemon=True).start()
    while not server.finished.wait(_TURN_SECONDS):
        with logs.contained("look after the ranks"):
            if not kept and os.getppid() != parent:  # a fork of the kernel may hold its socket
                server.end("The kernel has ended.")
            elif service.look_after():
                server.end("The ranks had been idle for as long as --keep allows.", expired=True)
    os._exit(0)
