"""The first line that each end of a connection sends. Its form is the same in every version.

So any version can ask a coordinator for its status, and stop it.
"""

import json
import socket
import sys
from dataclasses import asdict, dataclass, fields
from typing import BinaryIO, TypeVar

from ddp_notebook import protocol

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_LONGEST_LINE = 64 << 20


@dataclass(frozen=True)
class Hello:
    """What a client wants. `purpose` is "attach", "summary", "status" or "stop"."""

    purpose: str
    force: bool = False  # go ahead though another kernel is attached
    client: str = ""  # the same when it connects again
    received: int = 0  # the number of the last message that it has
    pid: int = 0
    protocol: int = protocol.VERSION
    python: str = PYTHON


@dataclass(frozen=True)
class Welcome:
    """The coordinator's answer."""

    text: str = ""
    refused: bool = False  # the text says why
    received: int | None = None  # as the client's, if this coordinator knows that client


Line = TypeVar("Line", Hello, Welcome)


def send(connection: socket.socket, line: Hello | Welcome) -> None:
    connection.sendall(f"{json.dumps(asdict(line))}\n".encode())


def read(file: BinaryIO, kind: type[Line]) -> Line:
    """Raises ConnectionError if the other end has gone, or has sent something else."""
    try:
        found = json.loads(file.readline(_LONGEST_LINE))
        return kind(**{each.name: found[each.name] for each in fields(kind) if each.name in found})
    except (ValueError, TypeError) as error:
        raise ConnectionError("The connection has ended.") from error
