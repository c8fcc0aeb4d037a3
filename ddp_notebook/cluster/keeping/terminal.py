"""Describes and ends kept ranks without attaching to them, for `python -m ddp_notebook`."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.messages import Heartbeat, Quit
from ddp_notebook.views.words import duration, listed, table

_ANSWER_SECONDS = 6.0
_STOP_SECONDS = 20.0


def status(kept: ClusterFolder) -> str:
    own = kept.connection
    heading = ["rank", "host", "pid", "device"]
    lines = [kept.summary(), table([heading, *([r[key] for key in heading] for r in own.ranks)])]
    lines += [f"When a kernel last saw it, {_was(own.last_cell)}."] * bool(own.last_cell)
    if kept.attached or not (own.hosts or own.machine == socket.gethostname()):
        return "\n".join(lines)
    with kept.visit(force=False, how=""), _listening(kept) as (_, heard):
        left = [each.seconds_left for each in list(heard.values())]
    if len(left) < max(len(own.hosts), 1):
        lines.append(_unanswered(kept, len(left)))
    elif None in left:
        lines.append("They are working now.")
    else:
        lines.append(f"They are idle or blocked, and end in {duration(_rounded(min(left)))}.")
    return "\n".join([*lines, f"Join them in a notebook with: %ddp attach {own.name}"])


def stop(kept: ClusterFolder, *, force: bool) -> str:
    """End the ranks. `force` takes them from a kernel, and forgets those that do not answer."""
    own = kept.connection
    with kept.visit(force=force, how=f"python -m ddp_notebook stop {own.name} --force"):
        if own.hosts:
            with _listening(kept) as (transport, heard):
                for identity in list(heard):
                    transport.send(identity, Quit())
                _until(lambda: all(isinstance(m, Quit) for m in heard.values()), _STOP_SECONDS)
            ends = sum(isinstance(each, Quit) for each in heard.values())
            doubt = _unanswered(kept, ends) if ends < len(own.hosts) else ""
        elif own.machine != socket.gethostname():
            doubt = f"{own.name} is on {own.machine}, so stop it there."
        else:
            if own.agent_pid and kept.agent_lives:  # and so that is still the agent's id
                os.kill(own.agent_pid, signal.SIGTERM)
            ended = _until(lambda: not kept.agent_lives, _STOP_SECONDS)
            doubt = "" if ended else f"Process {own.agent_pid}, which runs them, does not end."
        if doubt and not force:
            raise ClusterError(f"{doubt} To forget them, add --force.")
        kept.remove()
    return f"{doubt} Forgot {own.name}." if doubt else f"Stopped {own.name}."


@contextlib.contextmanager
def _listening(kept: ClusterFolder) -> Iterator[tuple[Transport, dict[str, Any]]]:
    """Listen where the notebook did. Yields each agent's last message, once all have sent one."""
    own, heard = kept.connection, dict[str, Any]()
    endpoint = channel.Endpoint(*own.endpoint) if own.endpoint else None

    def receive(identity: str, message: object) -> None:
        if isinstance(message, Heartbeat | Quit):
            heard[identity] = message

    with tempfile.TemporaryDirectory() as unused:
        try:
            folder = Path(unused if own.hosts else own.folder)
            transport = Transport(folder, None, receive, earlier=endpoint)
        except zmq.ZMQError:  # this machine no longer has that address
            transport = Transport(Path(unused), None, receive)
        transport.start()
        try:
            _until(lambda: len(heard) >= max(len(own.hosts), 1), _ANSWER_SECONDS)
            yield transport, heard
        finally:
            transport.close()


def _unanswered(kept: ClusterFolder, answers: int) -> str:
    hosts = listed(kept.connection.hosts) or "this machine"
    return (
        f"No answer from {'some of ' * bool(answers)}{hosts}: they have ended, or are out of reach."
    )


def _was(last_cell: str) -> str:
    label, _, ending = last_cell.rpartition(" ")
    return f"{label} {'was' if ending in ('running', 'interrupted') else 'had'} {ending}"


def _rounded(seconds: float) -> int:
    return max(0, round(seconds) if seconds < 300 else 60 * round(seconds / 60))


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met
