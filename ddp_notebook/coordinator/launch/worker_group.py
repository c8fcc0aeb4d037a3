"""The cluster's processes: starting them, ending them, and routing their messages."""

import functools
import logging
import shutil
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ddp_notebook import channel
from ddp_notebook.config import resources
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.launch import launchers
from ddp_notebook.coordinator.launch.hosts import Host, Hosts
from ddp_notebook.coordinator.output.log_files import Logs
from ddp_notebook.coordinator.output.routing import Transcripts
from ddp_notebook.coordinator.rpc.client import CONTROLLER, RpcClient
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.coordinator.rpc.waiting import QUIET_SECONDS
from ddp_notebook.coordinator.rpc.worker import Worker
from ddp_notebook.protocol.events import Widget
from ddp_notebook.protocol.home import Home
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.functions import Free
from ddp_notebook.records.launch import ProcessSpec, Settings
from ddp_notebook.records.messages import (
    Exited,
    Hello,
    Paused,
    Prompt,
    ReplicaSample,
    Reply,
    StopNanny,
    WidgetMessage,
)
from ddp_notebook.records.series import Scalars
from ddp_notebook.views.words import ending, ranks_text

_log = logging.getLogger(__name__)
_KILL_SECONDS = 30.0


class WorkerGroup:
    """The owner of the ranks, the controller, their scratch folder and the connections to them."""

    def __init__(
        self,
        settings: Settings,
        home: Home,
        folder: Path,
        public_ip: str | None,
        earlier: channel.Endpoint | None = None,
    ) -> None:
        """Nothing is received until `transport.start`. `earlier` is where the ranks connect."""
        self.folder, self.public_ip, self.ip = folder, public_ip, public_ip or "127.0.0.1"
        resources.restore_folder(self.folder)
        self.reservation = resources.PortReservation(self.ip)
        self.engine_info: dict[str, Any] = {}  # how an engine reaches the controller
        self.client_info: dict[str, Any] = {}
        self.cwd: str | None = None  # these two are the notebook's, for new processes
        self.path: tuple[str, ...] = ()
        self.prompts: dict[int, Prompt] = {}  # by rank, the `input()` calls that await an answer
        self.nodes: list[Host] = []  # the hosts that have ranks, in rank order
        self.on_spawn: Callable[[], None] = lambda: None
        self.on_free: Callable[[int, Free], None] = lambda *_: None
        self._closed = self._controller_reported = False
        self._by_identity: dict[str, Worker] = {}
        self.transport = Transport(folder, public_ip, self._receive, self._tick, earlier=earlier)
        self.rpc = RpcClient(self.transport, Transcripts(), Logs(self.folder))
        self.hosts: Hosts = Hosts(settings, home, self.folder, self.transport)

    @classmethod
    def new(cls, settings: Settings, home: Home, peers: Sequence[str] | None) -> "WorkerGroup":
        """A group with no processes yet, which receives already."""
        public_ip = launchers.own_address(settings, peers) if settings.launcher else None
        folder = resources.scratch_folder() if settings.keep else home.path
        (workers := cls(settings, home, folder, public_ip)).transport.start()
        return workers

    def use_controller(self, engine_info: dict[str, Any], client_info: dict[str, Any]) -> None:
        self.engine_info, self.client_info = engine_info, client_info
        self.transport.attach(client_info)

    def require_controller(self) -> None:
        """Raise if the controller has died, since no rank can be started then."""
        if self.rpc.controller_died:
            raise ClusterError(
                f"{self.rpc.exit_report(CONTROLLER)}\nNo rank can be started without it. Save what "
                "you need with %ddp pull NAME --rank R, and then run %ddp restart."
            )

    def controller_warning(self) -> str:
        """A warning, the first time that the controller is found dead."""
        if self._controller_reported or not self.rpc.controller_died or not self.rpc.living:
            return ""
        self._controller_reported = True
        return (
            f"ipyparallel's controller died: {ending(self.rpc.workers[CONTROLLER].exit_code)}. The "
            "ranks work on, but one that dies cannot be replaced until %ddp restart."
        )

    def restore_folder(self) -> None:
        """Recreate the scratch folder and its socket, in case a /tmp cleaner has removed them."""
        resources.restore_folder(self.folder)
        self.rpc.logs.close()  # they are opened again by name
        self.transport.listen_again()

    def spawn(self, rank: int, host: Host, spec: ProcessSpec) -> None:
        """Have a host's agent start a process, under a nanny."""
        self.add(Worker(spec.name, rank, host))
        self.on_spawn()
        self.hosts.send(host, spec)

    def add(self, worker: Worker) -> None:
        self.rpc.workers[worker.rank] = worker
        self._by_identity[worker.name] = self._by_identity[channel.nanny_of(worker.name)] = worker

    def kill(self, ranks: Sequence[int]) -> None:
        """Kill these ranks. Their nannies stay, since they must unblock the peers' Gloo calls."""
        rpc = self.rpc
        rpc.call_nanny(ranks, requests.send_signal(signal.SIGKILL))
        whom = functools.partial(ranks_text, ranks)
        if not rpc.wait(lambda: set(ranks) <= set(rpc.dead), _KILL_SECONDS, whom=whom):
            self.retire(ranks)

    def retire(self, ranks: Sequence[int], meanwhile: Callable[[], None] = lambda: None) -> None:
        """End these ranks and their nannies. They count as dead until others are spawned."""
        _log.info("Retiring %s", ranks_text(ranks))
        workers, began = [self.rpc.workers[rank] for rank in ranks], time.monotonic()
        self._kill_the_busy(workers)
        for worker in workers:
            self.hosts.send(worker.host, StopNanny(worker.name))

        def ended() -> bool:
            if time.monotonic() - began < QUIET_SECONDS:
                meanwhile()
            return all(worker.nanny_gone for worker in workers)

        self.rpc.wait(ended, _KILL_SECONDS, whom=lambda: f"the host of {ranks_text(ranks)}")
        for worker in workers:
            self._by_identity.pop(worker.name, None)
            self._by_identity.pop(channel.nanny_of(worker.name), None)

    def close(self) -> bool:
        """End all the processes. False if kept ones may live on, since their host is silent."""
        if self._closed:
            return True
        self._closed = True
        self._kill_the_busy(self.rpc.workers.values())
        ended = self.hosts.close()
        for part in (self.reservation, self.transport, self.rpc.logs):
            part.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        return ended

    def send_to_widget(self, rank: int, message: WidgetMessage) -> None:
        if not self._closed and rank in self.rpc.living:
            self.rpc.call_main([rank], requests.widget(message))

    def _tick(self) -> None:
        self.hosts.tick()

    def _kill_the_busy(self, workers: Iterable[Worker]) -> None:
        busy = [worker.rank for worker in workers if worker.busy]  # they would not act on SIGTERM
        self.rpc.call_nanny(busy, requests.send_signal(signal.SIGKILL))

    def _receive(self, identity: str, message: Any) -> None:
        """Route one message. This runs on the transport's thread."""
        rpc = self.rpc
        if (worker := self._by_identity.get(identity)) is None:
            self.hosts.receive(identity, message)
        elif isinstance(message, Paused):
            worker.paused = message
        elif isinstance(message, Reply):
            worker.queued.pop(message.id, None)
            if call := worker.pending.pop(message.id, None):
                call.reply = message
        elif isinstance(message, Hello):
            worker.pid = message.pid
            worker.listening |= identity == worker.name
        elif isinstance(message, Exited):
            worker.exit_code = message.code
        elif isinstance(message, Prompt):
            self.prompts[worker.rank] = message
        elif isinstance(message, Free):
            self.on_free(worker.rank, message)
        elif isinstance(message, Scalars):
            rpc.transcripts.plot(worker.rank, message)
        elif isinstance(message, ReplicaSample):
            rpc.transcripts.compare(worker.rank, message)
        elif isinstance(message, WidgetMessage):
            if (client := callers.attached) and client.present:
                client.send(Widget(worker.rank, message))
        else:
            rpc.logs.write(worker.rank, message)
            if worker.rank == CONTROLLER or not rpc.transcripts.write(worker.rank, message):
                return  # a flood must not wake the waiting thread for every line
        rpc.wake()
