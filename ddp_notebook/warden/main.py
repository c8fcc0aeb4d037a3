"""A small parent process that outlives whatever happens to its child.

It reads the child's output from outside, so a crash's last words arrive and a C library that
holds the GIL cannot block on a full pipe. It reports how the child ended. When the notebook stops
it or dies, it ends the child and all the child's descendants.
"""

import codecs
import contextlib
import itertools
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import zmq

from ddp_notebook import channel
from ddp_notebook.records.launch import Charge
from ddp_notebook.records.messages import (
    CRASH_FD,
    DROP_SOCKETS,
    HOLD_SOCKET,
    WARDEN_FD,
    Exited,
    Hello,
    Reply,
    Settle,
    Signal,
    Text,
)
from ddp_notebook.warden import family
from ddp_notebook.warden.estate import Estate

_NOTEBOOK_CHECK_MS = 1000
_GATHER_MS = 10  # text waits this long for more text
_MACHINERY = re.compile(r" in run_statement$|^Extension modules")
_READ_BYTES = 1 << 20


class Warden:
    """Runs one `Charge`."""

    def __init__(self, charge: Charge) -> None:
        self._charge = charge
        self._stopping = False
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, self._stop)

        self._output, child_output = family.roomy_pipe(_READ_BYTES)
        ours, theirs = socket.socketpair()
        self._crash = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = {WARDEN_FD: theirs.fileno(), CRASH_FD: self._crash.fileno()}
        self._child = subprocess.Popen(
            charge.argv,
            stdin=subprocess.PIPE,
            stdout=child_output,
            stderr=child_output,
            pass_fds=list(descriptors.values()),
            env={**os.environ, **{name: str(fd) for name, fd in descriptors.items()}},
            preexec_fn=family.die_with_parent,
        )
        theirs.close()
        os.close(child_output)
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._child.stdin as stdin:
            stdin.write(charge.stdin)

        self._link: Connection | None = Connection(ours.detach())
        self._output_open = True
        self._read_after = 0.0
        self._ended = False
        self._estate = Estate()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._outbox = deque([pickle.dumps(Hello(self._child.pid))])

    def run(self) -> None:
        """Relay until the notebook stops us or dies, then end the whole family."""
        try:
            charge = self._charge
            notebook = channel.connect(
                zmq.Context(), charge.address, channel.warden_of(charge.name)
            )
            while not self._stopping and not self._orphaned():
                self._turn(notebook)
        finally:
            os.close(self._output)  # nobody reads it now, and a full pipe would hold up the exit
            family.end(self._child)
            if self._charge.scratch and self._orphaned():
                shutil.rmtree(self._charge.scratch, ignore_errors=True)

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _orphaned(self) -> bool:
        return os.getppid() != self._charge.notebook_pid

    def _turn(self, notebook: channel.Socket) -> None:
        with contextlib.suppress(zmq.Again):
            while self._outbox:
                notebook.send(self._outbox[0], zmq.NOBLOCK, copy=False)
                self._outbox.popleft()

        poller = zmq.Poller()
        poller.register(self._signals, zmq.POLLIN)
        poller.register(notebook, zmq.POLLIN | (zmq.POLLOUT if self._outbox else 0))
        gathering = time.monotonic() < self._read_after
        # While the notebook is behind we read nothing, which slows the child down.
        if not self._outbox:
            if self._output_open and not gathering:
                poller.register(self._output, zmq.POLLIN)
            if self._link:
                poller.register(self._link.fileno(), zmq.POLLIN)
        ready = dict(poller.poll(_GATHER_MS if gathering else _NOTEBOOK_CHECK_MS))

        if self._output in ready:
            self._relay_text()
        if self._link and self._link.fileno() in ready:
            self._relay_message(self._link)
        if ready.get(notebook, 0) & zmq.POLLIN:
            self._obey(pickle.loads(notebook.recv()))
        if self._signals in ready:
            os.read(self._signals, 4096)
            self._reap()

    def _relay_text(self) -> None:
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return
        self._output_open = bool(data)
        if len(data) < _READ_BYTES // 32:
            self._read_after = time.monotonic() + _GATHER_MS / 1000
        if text := self._decoder.decode(data):
            self._outbox.append(pickle.dumps(Text(text)))

    def _relay_message(self, link: Connection) -> None:
        # The child waits for our answer, so the text in the pipe is what it wrote before this.
        try:
            message = link.recv_bytes()
            if message == HOLD_SOCKET:
                self._estate.add(recv_handle(link))
            elif message == DROP_SOCKETS:
                self._estate.clear()
            else:
                self._relay_text()
                self._outbox.append(message)
            link.send_bytes(b"")
        except (EOFError, OSError):
            link.close()
            self._link = None

    def _obey(self, order: Signal | Settle) -> None:
        if isinstance(order, Signal):
            self._child.send_signal(order.number)
        else:
            self._estate.settle()
            self._outbox.append(pickle.dumps(Reply(order.id)))

    def _reap(self) -> None:
        family.reap_orphans(self._child)
        if not self._ended and (code := self._child.poll()) is not None:
            self._ended = True
            family.end(self._child)
            self._relay_text()
            if stack := self._crash_stack():
                self._outbox.append(pickle.dumps(Text(stack)))
            self._outbox.append(pickle.dumps(Exited(code)))

    def _crash_stack(self) -> str:
        """What faulthandler wrote, down to the cell's own frame."""
        self._crash.seek(0)
        lines = self._crash.read().decode(errors="replace").splitlines(keepends=True)
        own = itertools.takewhile(lambda line: not _MACHINERY.search(line), lines)
        return "".join(line for line in own if line.strip())


def main() -> None:
    """Run the charge that the notebook wrote to our standard input."""
    family.adopt_orphans()
    Warden(pickle.load(sys.stdin.buffer)).run()
    os._exit(0)  # ZeroMQ's teardown has nothing to save
