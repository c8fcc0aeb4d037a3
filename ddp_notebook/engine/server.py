"""Answers the coordinator's requests, on the main thread and on a side thread."""

import asyncio
import contextlib
import inspect
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

import zmq

from ddp_notebook import channel
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records import requests
from ddp_notebook.records.launch import RankSpec
from ddp_notebook.records.messages import Hello, Reply
from ddp_notebook.records.requests import MainRequest

_REMEMBERED_REQUESTS = 256


class Server:
    """The dispatcher of requests. It starts the side thread, which answers even during a cell.

    A handler on that thread must be quick, and must not use the process group.
    """

    def __init__(self, spec: RankSpec) -> None:
        self.connection_info: Future[dict[str, Any]] = Future()  # of the controller
        self.handlers = dict([requests.register.handled_by(self._register)])
        self._turn = asyncio.Lock()
        self._answered: deque[int] = deque(maxlen=_REMEMBERED_REQUESTS)
        self.handlers.update([requests.resend.handled_by(self._resend)])
        self.schedule: Future[Callable[[bytes], object]] = Future()  # once the engine runs
        self.on_disconnect: list[Callable[[], None]] = []
        # Its context is never closed: ending one at exit would wait for the side thread.
        self.link = channel.Link(spec.address, spec.name)
        Thread(target=self._serve, name="ddp_notebook-side", daemon=True).start()

    async def answer_on_main_thread(self, payload: bytes) -> None:
        """Run a request. The reply goes through the nanny, and so follows the request's output."""
        request = channel.decode([payload])
        if request.id in self._answered:  # sent again, since the controller may have lost it
            return
        self._answered.append(request.id)
        async with self._turn:
            try:
                value = channel.call(self.handlers, request)
                nanny.send(Reply(request.id, await value if inspect.isawaitable(value) else value))
            except BaseException as error:
                nanny.send(channel.failed(request.id, error))

    def _register(self, connection_info: dict[str, Any]) -> None:
        if not self.connection_info.done():
            self.connection_info.set_result(connection_info)

    def _resend(self, request: MainRequest[Any]) -> None:
        self.schedule.add_done_callback(lambda ready: ready.result()(channel.dumps(request)))

    def _serve(self) -> None:
        link, poller = self.link, zmq.Poller()
        poller.register(link.events, zmq.POLLIN)
        poller.register(link.socket, zmq.POLLIN)
        while True:
            if link.events not in dict(poller.poll()):
                link.socket.send_multipart(channel.answer(self.handlers, link.receive()))
                continue
            link.take_event()
            if link.connected:
                with contextlib.suppress(zmq.Again):
                    link.socket.send(channel.dumps(Hello(os.getpid())), zmq.NOBLOCK)
            else:
                for listener in self.on_disconnect:
                    listener()
