"""The thread that answers the notebook while the main thread is busy."""

import os
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.launch import RankSpec
from ddp_notebook.records.messages import Hello, Reply, Request


def serve(spec: RankSpec, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Start answering requests. Handlers must be quick, and must not use the process group."""

    def answer(request: Request) -> list[Any]:
        try:
            return channel.encode(Reply(request.id, handlers[request.handler](**request.arguments)))
        except Refusal as refusal:
            return channel.encode(Reply(request.id, error=str(refusal), refused=True))
        except Exception:
            return channel.encode(Reply(request.id, error=traceback.format_exc()))

    def run() -> None:
        # A context of its own that is never closed: ending one at exit would wait for us.
        socket = channel.connect(zmq.Context(), spec.address, spec.name)
        socket.send_multipart(channel.encode(Hello(os.getpid())))
        while True:
            socket.send_multipart(answer(channel.decode(socket.recv_multipart(copy=False))))

    threading.Thread(target=run, name="ddp_notebook-side", daemon=True).start()
