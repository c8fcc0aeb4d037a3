"""Stops ranks whose connection file has format 1. They have no coordinator."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.protocol import home as homes
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.messages import Heartbeat, Quit
from ddp_notebook.views.words import listed

_ANSWER_SECONDS = 6.0
_STOP_SECONDS = 20.0


def stop(folder: ClusterFolder, *, force: bool) -> str:
    """End the ranks. Returns why that is in doubt, or nothing."""
    own, lock = folder.document, folder.path / "notebook.lock"
    if homes.is_held(lock):
        if not force:
            raise ClusterError(
                f"{folder.name} is attached to another kernel, process {own['notebook_pid']}. To "
                "go ahead all the same, run:\n"
                f"    python -m ddp_notebook stop {folder.name} --force"
            )
        (folder.path / "wanted").touch()  # which asks that kernel to let go
        _until(lambda: not homes.is_held(lock), _STOP_SECONDS)
    if own["hosts"]:
        unanswered = _stop_hosts(channel.Endpoint(*own["endpoint"]), len(own["hosts"]))
        return f"No answer from {listed(own['hosts'])}." * unanswered
    if homes.is_held(folder.home.agent_lock):  # and so that is still the agent's id
        os.kill(own["agent_pid"], signal.SIGTERM)
    ended = _until(lambda: not homes.is_held(folder.home.agent_lock), _STOP_SECONDS)
    return "" if ended else f"Process {own['agent_pid']}, which runs them, does not end."


def _stop_hosts(endpoint: channel.Endpoint, hosts: int) -> bool:
    """Listen where their notebook did, and tell each agent to quit. True if some did not."""
    heard: dict[str, Any] = {}

    def receive(identity: str, message: object) -> None:
        if isinstance(message, Heartbeat | Quit):
            heard[identity] = message

    def ends() -> int:
        return sum(isinstance(each, Quit) for each in list(heard.values()))

    # ZMQError: this machine no longer has that address.
    with tempfile.TemporaryDirectory() as unused, contextlib.suppress(zmq.ZMQError):
        transport = Transport(Path(unused), None, receive, earlier=endpoint)
        with contextlib.closing(transport):
            transport.start()
            _until(lambda: len(heard) >= hosts, _ANSWER_SECONDS)
            for identity in list(heard):
                transport.send(identity, Quit())
            _until(lambda: ends() == len(heard), _STOP_SECONDS)
    return ends() < hosts


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met
