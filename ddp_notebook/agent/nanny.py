"""The nanny: the parent process of one rank, or of the controller, as in ipyparallel.

It reads the child's output from outside, so nothing is lost in a crash, and a C library that holds
the GIL cannot block on a full pipe. It reports the exit code. When the agent stops it or dies, it
ends the child and all the child's descendants.
"""

import codecs
import itertools
import logging
import os
import pickle
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import IO, NoReturn

import zmq

from ddp_notebook import channel, logs
from ddp_notebook.agent import processes
from ddp_notebook.agent.held_sockets import HeldSockets
from ddp_notebook.records import messages, requests
from ddp_notebook.records.launch import Address, ProcessSpec
from ddp_notebook.records.messages import CRASH_FD, NANNY_FD, Exited, Hello, Text

_log = logging.getLogger(__name__)
_AGENT_CHECK_MS = 5000  # on Linux a signal tells us at once
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from ddp_notebook import logs; logs.write_to(*pickle.load(sys.stdin.buffer)); "
    "from ddp_notebook.agent import processes; processes.freeze_in_forks(); "
    "from {} import main; main(pickle.load(sys.stdin.buffer))"
)
_GATHER_MS = 10  # text waits this long for more text
_MACHINERY = re.compile(r" in run_statement$|^Extension modules")
_READ_BYTES = 1 << 20


@dataclass
class _Ends:
    """One process's ends of the pipe, the socket and the file that a nanny and its child share."""

    output: int
    link: socket.socket
    crash: IO[bytes]


class Nanny:
    """The parent of one rank or controller. It passes on its output, and reports its end."""

    def __init__(self, child: processes.Child, ends: _Ends, signals: int, stop: "_Stop") -> None:
        self._child, self._signals, self._stop = child, signals, stop
        self._output, self._crash = ends.output, ends.crash
        self._link: Connection | None = Connection(ends.link.detach())
        self._output_open = True
        self._read_after = 0.0
        self._ended = False
        self._sockets = HeldSockets()
        self._handlers = dict([requests.send_signal.handled_by(child.send_signal)])
        self._handlers.update([requests.list_sockets.handled_by(self._sockets.ends)])
        self._handlers.update([requests.finish_messages.handled_by(self._sockets.finish_messages)])
        self._handlers.update([requests.flush_output.handled_by(self._flush_output)])
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._outbox = deque([channel.dumps(Hello(self._child.pid))])

    def run(self, address: Address, name: str) -> None:
        """Relay messages until told to stop, then end the child and its descendants."""
        try:
            coordinator = channel.connect(zmq.Context(), address, channel.nanny_of(name))
            while not self._stop.due:
                self._turn(coordinator)
        finally:
            os.close(self._output)  # nobody reads it now, and a full pipe would hold up the exit
            processes.end(self._child)

    def _send(self, coordinator: channel.Socket) -> bool:
        """Send what the socket will take. Returns whether that was everything."""
        try:
            while self._outbox:
                coordinator.send(self._outbox[0], zmq.NOBLOCK, copy=False)
                self._outbox.popleft()
        except zmq.Again:
            return False
        return True

    def _turn(self, coordinator: channel.Socket) -> None:
        all_sent = self._send(coordinator)
        poller = zmq.Poller()
        poller.register(self._signals, zmq.POLLIN)
        poller.register(coordinator, zmq.POLLIN | (0 if all_sent else zmq.POLLOUT))
        gathering = time.monotonic() < self._read_after
        # While the coordinator is behind we read nothing, which slows the child down.
        if not self._outbox:
            if self._output_open and not gathering:
                poller.register(self._output, zmq.POLLIN)
            if self._link:
                poller.register(self._link.fileno(), zmq.POLLIN)
        ready = dict(poller.poll(_GATHER_MS if gathering else _AGENT_CHECK_MS))

        if self._output in ready:
            self._relay_text()
        if self._link and self._link.fileno() in ready:
            self._relay_message(self._link)
        if ready.get(coordinator, 0) & zmq.POLLIN:
            reply = channel.answer(self._handlers, channel.decode([coordinator.recv()]))
            self._outbox += reply
        if self._signals in ready:
            os.read(self._signals, 4096)
            self._reap()

    def _flush_output(self) -> int | None:
        self._relay_text()
        return self._child.poll()

    def _relay_text(self) -> None:
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return
        self._output_open = bool(data)
        if len(data) < _READ_BYTES // 32:
            self._read_after = time.monotonic() + _GATHER_MS / 1000
        if text := self._decoder.decode(data):
            self._outbox.append(channel.dumps(Text(text)))

    def _relay_message(self, link: Connection) -> None:
        # The child waits for our answer, so the text in the pipe is what it wrote before this.
        try:
            message = link.recv_bytes()
            if message == messages.HOLD_SOCKET:
                self._sockets.add(recv_handle(link))
            elif message == messages.DROP_SOCKETS:
                self._sockets.clear()
            else:
                self._relay_text()
                self._outbox.append(message)
            link.send_bytes(b"")
        except (EOFError, OSError):
            link.close()
            self._link = None

    def _reap(self) -> None:
        processes.reap_orphans(self._child)
        if not self._ended and (code := self._child.poll()) is not None:
            self._ended = True
            _log.warning("Process %d ended with code %d", self._child.pid, code)
            processes.end(self._child)
            self._relay_text()
            if stack := self._crash_stack():
                self._outbox.append(channel.dumps(Text(stack)))
            self._outbox.append(channel.dumps(Exited(code)))

    def _crash_stack(self) -> str:
        """What faulthandler wrote, down to the cell's own frame."""
        self._crash.seek(0)
        lines = self._crash.read().decode(errors="replace").splitlines(keepends=True)
        own = itertools.takewhile(lambda line: not _MACHINERY.search(line), lines)
        return "".join(line for line in own if line.strip())


class _Stop:
    def __init__(self) -> None:
        self._agent, self._asked = os.getppid(), False

    def ask(self, *_: object) -> None:
        self._asked = True

    @property
    def orphaned(self) -> bool:
        return os.getppid() != self._agent

    @property
    def due(self) -> bool:
        return self._asked or self.orphaned


def main(spec: ProcessSpec, address: Address, folder: str) -> Callable[[], None]:
    """Become a nanny, in a fork of the agent. It returns only in the child, with its work."""
    os.setsid()
    stop = _Stop()
    try:
        signals = processes.listen_for_signals(stop.ask)
        processes.die_with_parent(signal.SIGTERM)
        processes.adopt_orphans()
        output, child_output = processes.large_pipe(_READ_BYTES)
        link, child_link = socket.socketpair()
        crash = tempfile.TemporaryFile()  # noqa: SIM115
        child = processes.fork()
    except Exception:
        _report_failure(address, spec.name)
    if child is None:
        processes.forget_signals()
        processes.die_with_parent(signal.SIGKILL)
        for descriptor in (output, link.detach()):
            os.close(descriptor)
        return _become(spec, folder, _Ends(child_output, child_link, crash))
    os.close(child_output)
    child_link.close()
    logs.write_to(folder, channel.nanny_of(spec.name))
    _log.info("Started process %d", child.pid)
    try:
        Nanny(child, _Ends(output, link, crash), signals, stop).run(address, spec.name)
        if stop.orphaned:
            shutil.rmtree(folder, ignore_errors=True)
    except BaseException:
        _log.exception("Internal error")
        os._exit(1)
    os._exit(0)  # ZeroMQ's teardown has nothing to save, and the exit handlers are not ours


def _report_failure(address: Address, name: str) -> NoReturn:
    """Send the error that is being handled as the child's last output, and exit."""
    coordinator = channel.connect(zmq.Context(), address, channel.nanny_of(name))
    for message in (Text(traceback.format_exc()), Exited(1)):
        coordinator.send(channel.dumps(message))
    coordinator.context.destroy(linger=_AGENT_CHECK_MS)
    os._exit(1)


def _become(spec: ProcessSpec, folder: str, ends: _Ends) -> Callable[[], None]:
    descriptors = {NANNY_FD: ends.link.detach(), CRASH_FD: os.dup(ends.crash.fileno())}
    os.environ.clear()
    os.environ.update(spec.env, **{name: str(fd) for name, fd in descriptors.items()})
    processes.move_to(spec.cwd, spec.path)
    with tempfile.TemporaryFile() as stdin:
        if spec.fresh:
            stdin.write(b"".join(map(pickle.dumps, [sys.path, (folder, spec.name), spec.argument])))
            stdin.seek(0)
        for source, target in ((stdin.fileno(), 0), (ends.output, 1), (ends.output, 2)):
            os.dup2(source, target)
    os.close(ends.output)
    if spec.fresh:
        for descriptor in descriptors.values():
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [sys.executable, "-P", "-u", "-c", _BOOT.format(spec.module)])
    logs.write_to(folder, spec.name)
    processes.freeze_in_forks()
    return lambda: import_module(spec.module).main(spec.argument)
