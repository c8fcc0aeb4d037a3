"""The thread that answers the notebook while the main thread is busy."""

import os
import pickle
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook.records.launch import RankSpec
from ddp_notebook.records.messages import Hello, Reply, Request


def serve(spec: RankSpec, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Start answering requests. Handlers must be quick, and must not use the process group."""

    def run() -> None:
        # A context of its own that is never closed: ending one at exit would wait for us.
        socket = channel.connect(zmq.Context(), spec.address, spec.name)
        socket.send(pickle.dumps(Hello(os.getpid())))
        while True:
            request: Request = pickle.loads(socket.recv())
            try:
                value = handlers[request.handler](**request.arguments)
                reply = pickle.dumps(Reply(request.id, value))
            except Exception:
                reply = pickle.dumps(Reply(request.id, error=traceback.format_exc()))
            socket.send(reply)

    threading.Thread(target=run, name="ddp_notebook-side", daemon=True).start()
