"""The one thread that owns the sockets to the agents, the nannies and the ranks."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook._compat.ipp_client import DirectQueue
from ddp_notebook.logs import contained
from ddp_notebook.records.launch import Address
from ddp_notebook.records.requests import Request

Receive = Callable[[str, Any], None]  # takes the sender's identity and the message


class Transport:
    """The thread that owns the sockets. It sends by side channel or controller, and receives."""

    _engines: DirectQueue

    def __init__(
        self,
        folder: Path,
        ip: str | None,
        receive: Receive,
        tick: Callable[[], None] | None = None,
        *,
        earlier: channel.Endpoint | None = None,
    ) -> None:
        """Other hosts connect at `ip`, or at an `earlier` coordinator's endpoint.

        Nothing is received until `start`. Then `tick` is called at most once a second.
        """
        self._receive, self._tick, self._closed = receive, tick, False
        self._context: channel.Context = zmq.Context()
        try:
            self._side, local, self.endpoint = channel.listen(self._context, folder, ip, earlier)
        except zmq.ZMQError:
            self._context.destroy(linger=0)
            raise
        tcp = self.endpoint and Address(self.endpoint.url, self.endpoint.public_key.encode())
        self.address, self.public_address = local, tcp or local
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe()
        self._thread = threading.Thread(target=self._run, name="ddp_notebook", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def attach(self, info: dict[str, Any]) -> None:
        """Connect to the controller that wrote this client connection file."""
        self._submit(lambda: setattr(self, "_engines", DirectQueue(self._context, info)))

    def listen_again(self) -> None:
        """Let new processes connect, even if the socket's file has been removed."""
        self._submit(lambda: channel.listen_again(self._side, self.address))

    def send(self, identity: str, message: object) -> None:
        """Send to an agent, a nanny or a rank's side thread."""
        frames = [identity.encode(), *channel.encode(message)]
        self._send(identity, message, lambda: self._side.send_multipart(frames, copy=False))

    def send_to_engine(self, name: str, message: object) -> None:
        """Send to a rank's main thread, through the controller."""
        payload = channel.dumps(message)
        self._send(name, message, lambda: self._engines.send(name, payload))

    def close(self) -> None:
        self._submit(None)
        self._closed = True
        self._thread.join() if self._thread.ident else self._context.destroy(linger=0)
        os.close(self._woken)
        os.close(self._wake)

    def _send(self, identity: str, message: object, send: Callable[[], object]) -> None:
        def task() -> None:
            try:
                send()
            except Exception as error:  # a request gets it as its reply, so that nobody waits
                if not isinstance(message, Request):
                    raise
                self._receive(identity, channel.failed(message.id, error))

        self._submit(task)

    def _submit(self, task: Callable[[], object] | None) -> None:
        if not self._closed:
            self._tasks.put(task)
            os.write(self._wake, b".")

    def _dispatch(self, identity: zmq.Frame, *frames: zmq.Frame) -> None:
        self._receive(identity.bytes.decode(), channel.decode(frames))

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._side, zmq.POLLIN)
        poller.register(self._woken, zmq.POLLIN)
        ticked = time.monotonic()
        while True:
            ready = dict(poller.poll(1000 if self._tick else None))
            if self._tick and time.monotonic() - ticked >= 1:
                ticked = time.monotonic()
                with contained("look after the hosts"):
                    self._tick()
            if self._side in ready:
                with contained("handle a message from the ranks"):
                    self._dispatch(*self._side.recv_multipart(copy=False))
            if self._woken in ready:
                os.read(self._woken, 4096)
                if not self._run_tasks():
                    self._context.destroy(linger=0)
                    return

    def _run_tasks(self) -> bool:
        """Run the queued tasks, and keep none: one may hold a tensor. False means close."""
        with contextlib.suppress(queue.Empty):
            while task := self._tasks.get_nowait():
                with contained("reach the ranks"):
                    task()
            return False
        return True
