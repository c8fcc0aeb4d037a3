"""The notebook's side of ipyparallel: the controller's options and files, and its direct queue."""

import json
from pathlib import Path
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook.records.launch import Address

REQUEST_TYPE = "ddp_request"  # our message type on an engine's shell channel


def arguments(folder: Path, ip: str, ports: list[int]) -> list[str]:
    """Options for the smallest controller that can relay requests."""
    options = [f"--profile-dir={folder / 'controller'}", f"--ip={ip}", f"--location={ip}"]
    options += [f"--IPController.ports={port}" for port in ports]
    options += ["--IPController.enable_curve=True", "--log-level=CRITICAL", "--usethreads"]
    return [*options, "--nodb", "--scheme=none", "--IPController.broadcast_scheduler_depth=0"]


def connection_info(folder: Path, kind: str) -> dict[str, Any] | None:
    """The "client" or "engine" connection file, once it is whole."""
    try:
        text = (folder / "controller" / "security" / f"ipcontroller-{kind}.json").read_text()
        return dict(json.loads(text))
    except (OSError, ValueError):
        return None


class DirectQueue:
    """The controller's queue to each engine, on which `Client`'s direct views also send."""

    def __init__(self, context: channel.Context, client_info: dict[str, Any]) -> None:
        from jupyter_client.session import Session  # late, since it takes long to load

        url = f"{client_info['interface']}:{client_info['mux']}"
        address = Address(url, client_info["curve_serverkey"].encode())
        self._socket = channel.connect(context, address, "notebook")
        self._socket.sndhwm = 0  # a send must never block
        session = Session()  # for framing only: CurveZMQ takes the place of signatures
        self._frames = session.serialize(session.msg(REQUEST_TYPE, {}))  # ours have their own ids

    def send(self, engine: str, payload: bytes) -> None:
        self._socket.send_multipart([engine.encode(), *self._frames, payload])


def retry_slowly() -> None:
    """Keep ipyparallel's sockets from trying ten times a second for the scheduler we leave out."""
    zmq.Context.instance().setsockopt(zmq.RECONNECT_IVL_MAX, 60_000)
