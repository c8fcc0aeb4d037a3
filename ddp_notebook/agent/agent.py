"""The agent: the one process that is launched on each host. It starts and ends the nannies.

It imports torch once and forks, so that ranks, and later their replacements, start at once. It
never touches a device itself.

Ranks get interpreters of their own instead off Linux, on accelerators other than NVIDIA's, with
`--gpus`, and when `--env` sets something that is read at start-up, such as `LD_*`.
"""

import contextlib
import functools
import gc
import logging
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import zmq

from ddp_notebook import channel, logs
from ddp_notebook.agent import host_info, nanny, processes
from ddp_notebook.agent.daemon import Daemon
from ddp_notebook.agent.patience import Patience
from ddp_notebook.records.launch import Address, Hardware, ProcessSpec
from ddp_notebook.records.messages import (
    Heartbeat,
    Keep,
    Load,
    Loaded,
    NannyExited,
    Quit,
    StopNanny,
)

_log = logging.getLogger(__name__)
_TURN_SECONDS = 1.0
_FIRST_WORD_SECONDS = 60.0  # the coordinator may have died while a scheduler kept us waiting
_STOP_SECONDS = 10.0

Role = Callable[[], Any]  # returns the next role, in a process that it has forked


class Agent:
    """The agent's main loop. It serves until it is stopped, or its coordinator stays away."""

    def __init__(self, boot: Mapping[str, Any]) -> None:
        # Under MPI and Slurm, the end of the launched process would end the job.
        self._daemon = Daemon() if boot["kept"] and boot["launcher"] == "ssh" else None
        self._patience = Patience(boot["coordinator"], boot["notebook_pid"])
        self._pid, self._launcher = os.getpid(), boot["launcher"]
        self._address = Address(boot["url"], boot["key"].encode())
        self._gone: frozenset[str] = frozenset()
        self._folder = boot["folder"]
        self._log_sent = 0  # bytes
        self._beat_at = 0.0
        self._nannies: dict[str, processes.Child] = {}
        self._deadlines: dict[str, float] = {}
        self._signals = processes.listen_for_signals(self._exit_now)
        self._machine = host_info.describe(self._launcher, self._address, self._folder)
        name = f"{boot['name']}/{self._machine.index}"
        logs.write_to(self._folder, name)
        _log.info("Started on %s as process %d", self._machine.name, self._pid)
        self._link = channel.Link(self._address, name, lifeline=True)
        self._coordinator = self._link.socket

    def run(self) -> Role:
        """Serve the coordinator. This returns only in a newly forked nanny, with its `main`."""
        self._send(self._machine)
        if not self._coordinator.poll(int(_FIRST_WORD_SECONDS * 1000)):
            print(f"No answer from the notebook at {self._address.url}.", file=sys.stderr)
            self._exit_now()
        poller = zmq.Poller()
        for source in (self._coordinator, self._link.events, self._signals):
            poller.register(source, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(int(_TURN_SECONDS * 1000)))
            if self._link.events in ready:
                self._link.take_event()
            elif self._coordinator in ready and (role := self._handle(self._link.receive())):
                return role
            if self._signals in ready:
                os.read(self._signals, 4096)
            self._reap()
            if self._patience.is_over(connected=self._link.connected):
                self._exit_now()
            if self._launcher and self._link.connected and self._beat_is_due():
                self._send(Heartbeat(self._new_log(), self._gone))

    def _beat_is_due(self) -> bool:
        due = time.monotonic() - self._beat_at > _TURN_SECONDS / 2
        self._beat_at = time.monotonic() if due else self._beat_at
        return due

    def _new_log(self) -> str:
        with contextlib.suppress(OSError), Path(self._folder, logs.FILE_NAME).open("rb") as file:
            file.seek(self._log_sent)
            self._log_sent += len(data := file.read())
            return data.decode(errors="replace")
        return ""

    def _send(self, message: object) -> None:
        with contextlib.suppress(zmq.Again):
            self._coordinator.send(channel.dumps(message), zmq.NOBLOCK)

    def _handle(self, message: object) -> Role | None:
        match message:
            case Keep(seconds):
                self._patience.keep(seconds)
                if self._daemon:
                    self._daemon.detach()
            case Load() as order:
                self._send(_load(order))
            case ProcessSpec() as spec:
                if (child := processes.fork()) is None:
                    return functools.partial(nanny.main, spec, self._address, self._folder)
                self._nannies[spec.name] = child
            case StopNanny(name) if name in self._nannies:
                self._stop_nanny(name)
            case Quit():
                self._exit_now()
        return None

    def _stop_nanny(self, name: str) -> None:
        self._nannies[name].send_signal(signal.SIGTERM)
        self._deadlines.setdefault(name, time.monotonic() + _STOP_SECONDS)

    def _reap(self) -> None:
        for name, child in list(self._nannies.items()):
            code = child.poll()
            if code or time.monotonic() > self._deadlines.get(name, float("inf")):
                # It could not tidy up itself. Its id is also that of the process group it leads.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            if code is not None:
                del self._nannies[name]
                self._deadlines.pop(name, None)
                self._gone |= {name}
                self._send(NannyExited(name))

    def _exit_now(self, *_: object) -> NoReturn:
        if os.getpid() == self._pid:  # and not a fork that has yet to set its own handlers
            for number in processes.ENDING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            for name in self._nannies:
                self._stop_nanny(name)
            give_up = time.monotonic() + _STOP_SECONDS + 2
            while self._nannies and time.monotonic() < give_up:
                time.sleep(0.005)
                self._reap()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._send(Quit())
            self._coordinator.disable_monitor()
            self._coordinator.context.destroy(linger=500 if self._link.connected else 0)
        os._exit(0)


def _load(order: Load) -> Loaded:
    os.environ.update(order.env)
    processes.move_to(order.cwd, order.path)
    gc.disable()  # imports make little garbage, and collecting slows them
    try:
        import_module("ddp_notebook.engine.main")
        return Loaded(_probe())
    except Exception:
        return Loaded(None, traceback.format_exc())
    finally:
        gc.freeze()  # or each fork's collector would copy all these pages
        gc.enable()


def _probe() -> Hardware:
    """Look at the hardware in a fork. The forks of a process that has done so can use no GPU."""
    read, write = os.pipe()
    if (child := processes.fork()) is None:
        try:
            os.write(
                write,
                pickle.dumps(import_module("ddp_notebook.engine.runtime.hardware").hardware()),
            )
        except BaseException:
            os.write(write, pickle.dumps(traceback.format_exc()[-8000:]))
        os._exit(0)
    os.close(write)
    with open(read, "rb") as answer:
        found = pickle.loads(answer.read() or pickle.dumps("It crashed."))
    child.wait(_STOP_SECONDS)
    if isinstance(found, Hardware):
        return found
    raise RuntimeError(f"torch could not look at the hardware. {found}")


def main(boot: Mapping[str, Any]) -> None:
    """Run the agent. Each fork returns here to run, so that a rank exits as any program does."""
    agent = Agent(boot)
    role: Role | None = agent.run
    while role:
        role = role()
