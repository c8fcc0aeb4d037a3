"""The kernel's connection to its coordinator: a thread that reads, and that reconnects."""

import contextlib
import itertools
import os
import queue
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ddp_notebook.cluster.keyboard import held_interrupts
from ddp_notebook.logs import contained
from ddp_notebook.protocol import events, greeting
from ddp_notebook.protocol.greeting import Hello, Welcome
from ddp_notebook.protocol.link import Link
from ddp_notebook.protocol.relay import HEARTBEAT_SECONDS
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.requests import Request

# Opens a socket to the coordinator. It raises OSError if that may work later, else ClusterError.
Dial = Callable[[], socket.socket]
Inbox = queue.SimpleQueue[Any]  # a call's events, and last its result

_ATTEMPTS = 5  # in a row that reach a coordinator which then says nothing
_RETRY_SECONDS = 0.2
_REDIAL_SECONDS = 2.0
_REPLACED = (
    "The coordinator was killed, and another has taken over. The ranks have kept their variables. "
    "A cell that was running goes on in the background, where %ddp wait follows it. So does a "
    "--now cell, with its output there: do not run it again. Run any other command again."
)

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Lost:
    """The event that the connection has broken, and that a new one is being tried."""


class Replaced:
    """The event that another coordinator has answered, which knows nothing of this kernel."""


class Connection:
    """A link to the coordinator. Events for no waiting call go to `on_event`, on its own thread.

    `host` is the coordinator's, if that is another.
    """

    def __init__(
        self, dial: Dial, on_event: Callable[[Any], None], *, host: str = "", force: bool = False
    ) -> None:
        self.host, self.closed = host, ""  # the latter says why
        self.standing = events.Standing()
        self._dial, self._on_event, self._force = dial, on_event, force
        self._name, self._link = secrets.token_hex(8), self._new_link()
        self._inboxes: dict[int, Inbox] = {}
        self._new_id = itertools.count(1).__next__
        self._lock = threading.Lock()
        self._greeted = False
        self._socket: socket.socket | None = None
        self._thread = threading.Thread(target=self._run, name="ddp_notebook", daemon=True)

    @property
    def is_lost(self) -> bool:
        """Whether it was made, has broken, and may be made again."""
        return self._greeted and not (self._link.connected or self.closed)

    def open(self) -> None:
        self._thread.start()

    def send(
        self,
        request: Request[Any, Any],
        inbox: Inbox,
        numbered: Callable[[int], None] | None = None,
        **how: Any,
    ) -> int:
        """Send a call, and return its id, which `numbered` is told first.

        `how` has more fields of `events.Call`.
        """
        number = self._new_id()
        if numbered:
            numbered(number)
        with held_interrupts(), self._lock:
            if self.closed:
                raise ClusterError(self.closed)
            self._link.send(events.Call(number, request.name, request.args, **how))
            self._inboxes[number] = inbox
        return number

    def notify(self, request: Request[Any, Any]) -> None:
        """Send a call whose result does not matter."""
        with held_interrupts(), contextlib.suppress(ClusterError):
            self.forget(self.send(request, Inbox()))

    def forget(self, call: int) -> None:
        self._inboxes.pop(call, None)

    def inbox(self, call: int | None = None) -> Inbox | None:
        """That of a call which has not ended, or of the oldest."""
        with self._lock:
            inboxes = self._inboxes.copy()
        return next(iter(inboxes.values()), None) if call is None else inboxes.get(call)

    def close(self, why: str) -> None:
        """End the connection. Calls, now and later, raise `why`."""
        with self._lock:
            self.closed = self.closed or why
            self._fail_calls(self.closed)
        self._link.unplug()
        if connection := self._socket:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def join(self, seconds: float) -> None:
        if self._thread.ident:
            self._thread.join(seconds)

    def _new_link(self) -> Link:
        return Link(HEARTBEAT_SECONDS if self.host else None)

    def _fail_calls(self, why: str) -> None:
        while self._inboxes:
            number, inbox = self._inboxes.popitem()
            inbox.put(events.Result(number, error=events.Raised("cluster", why)))

    def _run(self) -> None:
        silences = 0
        while not self.closed:
            try:
                with self._dial() as self._socket, self._socket.makefile("rb") as file:
                    _open.add(self._socket)
                    silences = 0 if self._attend(self._socket, file) else silences + 1
            except ClusterError as error:
                self.close(str(error))
            except OSError as error:
                if not (self.host and self._greeted):
                    self.close(str(error))
                time.sleep(_REDIAL_SECONDS * (not self.closed))
            if silences == _ATTEMPTS:
                self.close("The coordinator ends as soon as it is started.")
            time.sleep(_RETRY_SECONDS * (silences and not self.closed))
        self._deliver(events.Closed(self.closed))

    def _attend(self, connection: socket.socket, file: Any) -> bool:
        """Read one socket to its end. Returns whether a coordinator has answered on it."""
        force = self._force and not self._greeted
        try:
            hello = Hello("attach", force, self._name, self._link.received, os.getpid())
            greeting.send(connection, hello)
            welcome = Welcome() if self.closed else greeting.read(file, Welcome)
        except OSError:
            return False
        if welcome.refused or self.closed:
            raise ClusterError(welcome.text)
        is_new = self._greeted and welcome.received is None
        with self._lock:
            if is_new:
                self._fail_calls(_REPLACED)
                self._link, self.standing = self._new_link(), events.Standing(must_wait=True)
        if is_new:
            self._deliver(Replaced())
        self._link.plug(connection, welcome.received or 0)
        self._greeted = True
        for event in self._link.messages(connection, file):
            self._take(event)
            del event  # it may hold a chunk of a pull
        if not self.closed:
            self._deliver(Lost())
        return True

    def _take(self, event: Any) -> None:
        if isinstance(event, events.Result | events.Closed) and event.standing:
            self.standing = event.standing
            self._deliver(event.standing)
        if isinstance(event, events.Result):
            with self._lock:
                if inbox := self._inboxes.pop(event.call, None):
                    inbox.put(event)
        elif isinstance(event, Exception):  # it may have been a result
            with self._lock:
                self._fail_calls(f"A message from the coordinator could not be read: {event}")
        else:
            self._deliver(event)
            if isinstance(event, events.Closed):
                self.close(event.why)

    def _deliver(self, event: object) -> None:
        with contained("handle a message from the coordinator"):
            self._on_event(event)


def _leave_to_the_parent() -> None:
    """A fork that kept a socket open would hide the kernel's end from the coordinator."""
    for connection in list(_open):
        if (descriptor := connection.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_leave_to_the_parent)
