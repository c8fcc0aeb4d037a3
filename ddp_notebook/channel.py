"""The side channel: the ZeroMQ connection from the coordinator to each agent, nanny and rank.

Only our own processes' messages are ever unpickled. On the coordinator's machine the channel is a
Unix socket in a folder that only its user can enter. Over TCP, CurveZMQ encrypts every message, and
the handshake needs the server's public key, which only our processes are given.
"""

import contextlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import zmq
from zmq.utils.monitor import recv_monitor_message

from ddp_notebook import logs
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.launch import Address
from ddp_notebook.records.messages import Reply
from ddp_notebook.records.requests import Request, T

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"
Handlers: TypeAlias = Mapping[str, Callable[..., Any]]  # by the name of the request

# Short, so that a flood of output slows the rank that prints it instead of filling memory.
_QUEUE_LENGTH = 32
_LIFELINE_MS = 30_000


class Endpoint(NamedTuple):
    """Where the coordinator listens over TCP. One that replaces it listens there again."""

    url: str
    public_key: str
    secret_key: str


def listen(
    context: Context, folder: Path, ip: str | None, earlier: Endpoint | None = None
) -> tuple[Socket, Address, Endpoint | None]:
    """Open the coordinator's end. Returns its address for this machine, and its endpoint over TCP.

    It has such an endpoint for hosts that connect at `ip`, or if `folder` can hold no socket.
    """
    socket = context.socket(zmq.ROUTER)
    socket.linger = 0
    socket.rcvhwm = _QUEUE_LENGTH
    socket.router_handover = True  # a process that connects again replaces its broken connection
    local = endpoint = None
    url = f"ipc://{folder / 'side'}"
    with contextlib.suppress(zmq.ZMQError):  # the path is too long, or its disk takes no sockets
        socket.bind(url)
        local = Address(url, b"")
    if ip or earlier or not local:
        keys = (key.decode() for key in zmq.curve_keypair())
        endpoint = earlier or Endpoint(f"tcp://{ip or '127.0.0.1'}:*", *keys)
        # Each listener keeps the options that the socket had when it was bound.
        socket.curve_server = True
        socket.curve_secretkey = endpoint.secret_key.encode()
        socket.bind(endpoint.url)
        endpoint = endpoint._replace(url=socket.getsockopt_string(zmq.LAST_ENDPOINT))
        local = local or Address(endpoint.url, endpoint.public_key.encode())
    return socket, local, endpoint


def listen_again(socket: Socket, address: Address) -> None:
    """Bind a Unix socket's path anew if its file has been removed. Connections are kept."""
    path = address.url.removeprefix("ipc://")
    if path != address.url and not Path(path).exists():
        socket.curve_server = False
        socket.bind(address.url)


class Link:
    """A client's end of the side channel, which knows whether a coordinator is at the other one.

    Poll `events`, and call `take_event` when it is readable. The connection breaks if the peer
    stops acknowledging packets, provided that it is a `lifeline`.
    """

    def __init__(self, address: Address, identity: str, *, lifeline: bool = False) -> None:
        self.socket = _client(zmq.Context(), address, identity, lifeline=lifeline)
        watched = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self.events = self.socket.get_monitor_socket(watched)
        self.socket.connect(address.url)
        self.connected = False

    def take_event(self) -> None:
        self.connected = recv_monitor_message(self.events)["event"] != zmq.EVENT_DISCONNECTED

    def receive(self) -> Any:
        return decode(self.socket.recv_multipart(copy=False))


def connect(context: Context, address: Address, identity: str) -> Socket:
    """Open a client's end."""
    socket = _client(context, address, identity, lifeline=False)
    socket.connect(address.url)
    return socket


def _client(context: Context, address: Address, identity: str, *, lifeline: bool) -> Socket:
    socket = context.socket(zmq.DEALER)
    if address.key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = address.key
    socket.identity = identity.encode()
    socket.linger = 0
    socket.sndhwm = _QUEUE_LENGTH
    if lifeline:  # at the TCP level, so that a coordinator which is merely busy keeps its ranks
        socket.tcp_maxrt = _LIFELINE_MS
    return socket


def dumps(message: object, buffers: list[Any] | None = None) -> bytes:
    """Pickle a message. A reply's id is pickled first, so it survives if the rest will not load."""
    header = pickle.dumps(message.id if isinstance(message, Reply) else None)
    return header + pickle.dumps(message, 5, buffer_callback=buffers.append if buffers else None)


def encode(message: object) -> list[Any]:
    """A message's frames: its pickle, and each `PickleBuffer` in it, uncopied."""
    frames: list[Any] = [b""]
    frames[0] = dumps(message, frames)
    return frames


def decode(frames: Sequence[Any]) -> Any:
    """The message that was encoded. A reply that cannot be loaded becomes one with an error."""
    file = io.BytesIO(frames[0])
    reply_id = pickle.load(file)
    try:
        return pickle.load(file, buffers=frames[1:])
    except Exception as error:
        if reply_id is None:
            raise
        return failed(reply_id, error)


def call(handlers: Handlers, request: Request[Any, T]) -> T:
    return cast(T, handlers[request.name](*request.args, **request.kwargs))


def answer(handlers: Handlers, request: Request[Any, Any]) -> list[Any]:
    """Run a request's handler, and return the encoded reply."""
    try:
        return encode(Reply(request.id, call(handlers, request)))
    except Exception as error:
        return encode(failed(request.id, error))


def failed(request_id: int, error: BaseException) -> Reply[Any]:
    refused = isinstance(error, Refusal)
    return Reply(request_id, error=str(error) if refused else logs.describe(error), refused=refused)


def nanny_of(name: str) -> str:
    return f"{name}/nanny"
