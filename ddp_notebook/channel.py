"""The side channel's sockets, shared by the notebook, the wardens and the ranks.

CurveZMQ encrypts every message. A peer cannot finish the handshake without the server's public
key, which is handed out only through pipes, so nothing from a stranger is ever unpickled.
"""

from typing import TypeAlias

import zmq

from ddp_notebook.records.launch import Address

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"

# Few enough queued messages that a flood slows the rank that prints it and fills nobody's memory.
_QUEUE_LENGTH = 32


def listen(context: Context) -> tuple[Socket, Address]:
    """Open the notebook's end on a free loopback port."""
    public, secret = zmq.curve_keypair()
    socket = context.socket(zmq.ROUTER)
    socket.curve_server = True
    socket.curve_secretkey = secret
    socket.linger = 0
    socket.rcvhwm = _QUEUE_LENGTH
    socket.bind("tcp://127.0.0.1:*")
    return socket, Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), public)


def connect(context: Context, address: Address, identity: str) -> Socket:
    """Open a client's end."""
    socket = context.socket(zmq.DEALER)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = address.key
    socket.identity = identity.encode()
    socket.linger = 0
    socket.sndhwm = _QUEUE_LENGTH
    socket.connect(address.url)
    return socket


def warden_of(name: str) -> str:
    """The identity of the warden of the process called `name`."""
    return f"{name}/warden"
