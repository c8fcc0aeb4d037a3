"""Admits one kernel at a time, and answers each of its calls on a thread."""

import contextlib
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from ddp_notebook import logs, protocol
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.callers import Caller, Client
from ddp_notebook.coordinator.service import Service
from ddp_notebook.protocol import calls, errors, events, greeting
from ddp_notebook.protocol.greeting import Hello, Welcome
from ddp_notebook.records.errors import ClusterError

_log = logging.getLogger(__name__)
_THREADS = 64
_FLUSH_SECONDS = 5.0
_LEAVING_SECONDS = 0.5  # for a kernel that was just killed to be noticed
_ONLY_WAIT = (calls.wait.name, calls.wait_for_turn.name, calls.interrupt.name)
_TAKEN = (
    "Another process has taken the ranks that are kept as {0}. To take them back, run:\n"
    "    %ddp attach {0} --force"
)


class Server:
    """The coordinator's connections. Only its owner can open the folder that holds its socket."""

    def __init__(self, service: Service) -> None:
        self._service, self._pool = service, ThreadPoolExecutor(_THREADS, "call")
        self._admission = threading.Condition(threading.RLock())
        self._results = threading.Lock()
        self.finished = threading.Event()  # the ranks have ended, and the kernel has been told

    def accept(self, listener: socket.socket) -> None:
        while True:
            with logs.contained("admit a kernel"):
                self.serve(listener.accept()[0])

    def serve(self, connection: socket.socket) -> None:
        threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def end(self, why: str, *, expired: bool = False) -> bool:
        """End the ranks, and then this process. Returns whether all hosts have answered."""
        try:
            return self._service.stop(why, expired=expired)
        finally:
            if not callers.current().client:
                self._close_client(why)
                self.finished.set()

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as file, contextlib.suppress(OSError):
            hello = greeting.read(file, Hello)
            if hello.purpose == "attach":
                self._attend(hello, connection, file)
            elif hello.purpose != "stop":
                text = self._service.describe(whole=hello.purpose == "status")
                greeting.send(connection, Welcome(text))
            elif refusal := self._taken(hello, "python -m ddp_notebook stop {} --force"):
                greeting.send(connection, Welcome(refusal, refused=True))
            else:
                self._stop_for_terminal(connection)

    def _stop_for_terminal(self, connection: socket.socket) -> None:
        why = "The ranks were stopped from a terminal."
        try:
            doubt = "" if self._service.stop(why) else "Some hosts did not answer."
            self._close_client(why)
            greeting.send(connection, Welcome(doubt))
        finally:
            self.finished.set()

    def _taken(self, hello: Hello, command: str) -> str:
        """The refusal if another kernel is attached, or nothing."""

        def other() -> Client | None:
            client = callers.attached
            return client if client and client.present and client.name != hello.client else None

        with self._admission:
            if hello.force or self._admission.wait_for(lambda: not other(), _LEAVING_SECONDS):
                return ""
            name, client = self._service.name, other()
        return (
            f"{name} is attached to another kernel, process {client and client.pid}. To go ahead "
            f"all the same, run:\n    {command.format(name)}"
        )

    def _attend(self, hello: Hello, connection: socket.socket, file: BinaryIO) -> None:
        with self._admission:
            if refusal := self._misfit(hello) or self._taken(hello, "%ddp attach {} --force"):
                greeting.send(connection, Welcome(refusal, refused=True))
                return
            if (client := callers.attached) and client.name == hello.client:
                client.link.unplug()
                greeting.send(connection, Welcome(received=client.link.received))
                client.link.plug(connection, hello.received)
                while client.on_return:
                    client.on_return.pop()()
            else:
                self._close_client(_TAKEN.format(self._service.name))
                greeting.send(connection, Welcome())
                client = callers.attached = Client(hello.client, hello.pid)
                client.link.plug(connection, 0)
        _log.info("Process %d has attached", hello.pid)
        for call in client.link.messages(connection, file):
            with logs.contained("take a call"):
                self._take(client, call)
            del call  # it may hold a chunk of a push
        with self._admission:
            if client is callers.attached and not client.present:
                self._note_absence(client)
            self._admission.notify_all()
        if not (callers.attached and callers.attached.present) and not self._service.is_kept:
            self.end("The kernel has ended.")

    def _misfit(self, hello: Hello) -> str:
        if (hello.protocol, hello.python) == (protocol.VERSION, greeting.PYTHON):
            return ""
        name = self._service.name
        ending = (
            " Or end the ranks, which loses their variables:\n"
            f"    python -m ddp_notebook stop {name}"
        )
        return (
            f"{name or 'The first host'} runs Python {greeting.PYTHON} with protocol "
            f"{protocol.VERSION} of ddp_notebook, and this kernel has Python {hello.python} with "
            f"protocol {hello.protocol}. Use a kernel that has the former.{ending * bool(name)}"
        )

    def _note_absence(self, client: Client) -> None:
        """End the kernel's pause and transfer. Its calls go on, since it may come back for them."""
        _log.info("Process %d has gone", client.pid)
        client.drop_questions()
        left = [c for c in list(client.callers.values()) if c.call.name not in _ONLY_WAIT]
        for caller in left:
            caller.is_orphan = True
        self._service.tidy_up_after(lambda: [c for c in left if c.call.id in client.callers])

    def _close_client(self, why: str) -> None:
        with self._admission:
            if (client := callers.attached) is None:
                return
            was_present = client.present
            client.send(self._service.last_message(why))
            client.closed, callers.attached = True, None
            client.link.flush(_FLUSH_SECONDS)
            client.link.unplug()
            for caller in list(client.callers.values()):
                if not caller.outlives_kernel:
                    caller.interrupt()
            self._service.wake()
            if was_present:
                self._note_absence(client)

    def _take(self, client: Client, call: events.Call | Exception) -> None:
        if isinstance(call, Exception):
            raise call
        caller = Caller(client, call)
        if call.changes:
            self._service.note_changes(call.changes)
        if getattr(getattr(calls, call.name, None), "where", None) == "coordinator":
            client.callers[call.id] = caller
            self._pool.submit(self._answer, client, caller)
        else:
            self._answer(client, caller)

    def _answer(self, client: Client, caller: Caller) -> None:
        call, value, error = caller.call, None, None
        with callers.answering(caller):
            try:
                value = self._handle(client, call)
            except BaseException as raised:
                error = errors.as_message(raised)
        client.callers.pop(call.id, None)
        if call.name in (calls.stop.name, calls.detach.name):
            self._end_with(client, events.Result(call.id, value, error))
            return
        with self._results:  # so that an older standing never follows a newer one
            standing = self._service.standing()
            news = None if standing == client.standing else standing
            try:
                client.send(events.Result(call.id, value, error, news))
                client.standing = standing
            except Exception as raised:
                client.send(events.Result(call.id, error=errors.as_message(raised)))

    def _end_with(self, client: Client, result: events.Result) -> None:
        client.send(result)
        self._close_client(self._service.stopped or result.value or "")
        if self._service.stopped:
            self.finished.set()

    def _handle(self, client: Client, call: events.Call) -> Any:
        def interrupt_call(call: int) -> None:
            if caller := client.callers.get(call):
                caller.interrupt()
                _log.info("The user has interrupted call %d", call)
                self._service.wake()

        own = [
            calls.interrupt_call.handled_by(interrupt_call),
            calls.answer.handled_by(client.answer),
            calls.detach.handled_by(lambda why: why),
            calls.stop.handled_by(lambda: self.end("The ranks were stopped.")),
        ]
        if not (handler := dict(own).get(call.name) or self._service.handlers.get(call.name)):
            raise ClusterError(
                f"These ranks run another version of ddp_notebook, which has no {call.name}. Use "
                "that version, or start new ranks with %ddp restart, which loses their variables."
            )
        return handler(*call.args)
