"""The side channel's sockets, shared by the notebook, the wardens and the ranks.

Nothing from a stranger is ever unpickled. On the notebook's machine the channel is a Unix socket
in a folder that only its user can enter. Over TCP, CurveZMQ encrypts every message, and a peer
cannot finish the handshake without the server's public key, which is handed out only through pipes.
"""

import contextlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import zmq

from ddp_notebook.records.launch import Address

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"

# Few enough queued messages that a flood slows the rank that prints it and fills nobody's memory.
_QUEUE_LENGTH = 32


def listen(context: Context, folder: Path) -> tuple[Socket, Address]:
    """Open the notebook's end, in a private folder or else on a free loopback port."""
    socket = context.socket(zmq.ROUTER)
    socket.linger = 0
    socket.rcvhwm = _QUEUE_LENGTH
    url = f"ipc://{folder / 'side'}"
    with contextlib.suppress(zmq.ZMQError):  # the path is too long, or its disk takes no sockets
        socket.bind(url)
        return socket, Address(url, b"")
    public, secret = zmq.curve_keypair()
    socket.curve_server = True
    socket.curve_secretkey = secret
    socket.bind("tcp://127.0.0.1:*")
    return socket, Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), public)


def connect(context: Context, address: Address, identity: str) -> Socket:
    """Open a client's end."""
    socket = context.socket(zmq.DEALER)
    if address.key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = address.key
    socket.identity = identity.encode()
    socket.linger = 0
    socket.sndhwm = _QUEUE_LENGTH
    socket.connect(address.url)
    return socket


def encode(message: object) -> list[Any]:
    """A message's frames: its pickle, and each `PickleBuffer` in it, uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    return [pickle.dumps(message, 5, buffer_callback=buffers.append), *buffers]


def decode(frames: Sequence[Any]) -> Any:
    """The message that `encode` was given."""
    return pickle.loads(frames[0], buffers=frames[1:])


def warden_of(name: str) -> str:
    """The identity of the warden of the process called `name`."""
    return f"{name}/warden"
