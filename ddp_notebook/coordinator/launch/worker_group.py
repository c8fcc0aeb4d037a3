"""The cluster's processes: starting them, ending them, and routing their messages."""

import functools
import logging
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ddp_notebook import channel
from ddp_notebook.cluster.keeping.kept import ClusterFolder, Connection
from ddp_notebook.config import resources
from ddp_notebook.coordinator.launch import launchers
from ddp_notebook.coordinator.launch.hosts import Host, Hosts
from ddp_notebook.coordinator.output.log_files import Logs
from ddp_notebook.coordinator.output.routing import Transcripts
from ddp_notebook.coordinator.output.widget_relay import WidgetRelay
from ddp_notebook.coordinator.rpc.client import CONTROLLER, RpcClient
from ddp_notebook.coordinator.rpc.transport import Transport
from ddp_notebook.coordinator.rpc.waiting import QUIET_SECONDS
from ddp_notebook.coordinator.rpc.worker import Worker
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.launch import ProcessSpec, Settings
from ddp_notebook.records.messages import (
    Exited,
    Hello,
    Numbered,
    Paused,
    Prompt,
    Received,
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
        kept: ClusterFolder | None = None,
        earlier: Connection | None = None,
    ) -> None:
        """Nothing is received until `transport.start`. `earlier` is that of ranks to attach to."""
        endpoint = channel.Endpoint(*earlier.endpoint) if earlier and earlier.endpoint else None
        public = None
        if settings.launcher:
            public = (
                urlsplit(endpoint.url).hostname if endpoint else launchers.own_address(settings)
            )
        self.ip, self.kept = public or "127.0.0.1", kept
        self.folder = resources.scratch_folder() if public or not earlier else Path(earlier.folder)
        resources.restore_folder(self.folder)
        self.reservation = resources.PortReservation(self.ip)
        self.engine_info: dict[str, Any] = {}  # how an engine reaches the controller
        self.prompts: dict[int, Prompt] = {}  # by rank, the `input()` calls that await an answer
        self.nodes: list[Host] = []  # the hosts that have ranks, in rank order
        self._closed = self._controller_reported = False
        self._began_ns = time.time_ns()
        self._closing = threading.Lock()
        self._relay = WidgetRelay()
        self._by_identity: dict[str, Worker] = {}
        tick = self._tick if public or kept else None
        self.transport = Transport(
            self.folder, public, self._receive, tick, kept=bool(kept), earlier=endpoint
        )
        self.rpc = RpcClient(self.transport, Transcripts(), Logs(self.folder), kept=bool(kept))
        self.hosts: Hosts = Hosts(settings, self.folder, self.transport, kept)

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
        self.rpc.save_state()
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

    def close(self) -> None:
        """End all the processes."""
        with self._closing:
            if not self._closed:
                self._kill_the_busy(self.rpc.workers.values())
                ended = self.hosts.close()
                self._close_connections()
                shutil.rmtree(self.folder, ignore_errors=True)
                if self.kept:  # ranks that are out of reach must still be listed
                    self.kept.remove() if ended else self.kept.release()
                if self.kept and not ended:
                    print(
                        f"Some hosts did not answer, and may still run ranks. Once they can be "
                        f"reached, run: python -m ddp_notebook stop {self.kept.name}",
                        file=sys.stderr,
                    )

    def detach(self, why: str) -> None:
        """Leave kept ranks running, for another process to attach to."""
        with self.rpc.transcripts.lock:  # and so not within a save
            self.rpc.closed = self.rpc.closed or why
        self.rpc.wake()
        with self._closing:
            if self.kept and not self._closed:
                self._close_connections()
                self.kept.release()

    def _close_connections(self) -> None:
        self._closed = True
        for part in (self.reservation, self.transport, self.rpc.logs):
            part.close()

    def _tick(self) -> None:
        self.hosts.tick()
        if self.kept:
            for worker in list(self.rpc.workers.values()):
                progress = Received(worker.received, worker.saved, self._began_ns)
                self.transport.send(channel.nanny_of(worker.name), progress)
            if self.kept.is_wanted and not self.rpc.closed:
                why = (
                    f"Another process has taken the ranks that are kept as {self.kept.name}, "
                    "to attach to them or to stop them. If %ddp status still lists them, take them "
                    f"back with:\n    %ddp attach {self.kept.name} --force"
                )
                threading.Thread(target=self.detach, args=[why]).start()  # it ends this thread

    def _kill_the_busy(self, workers: Iterable[Worker]) -> None:
        busy = [worker.rank for worker in workers if worker.busy]  # they would not act on SIGTERM
        self.rpc.call_nanny(busy, requests.send_signal(signal.SIGKILL))

    def _send_to_widget(self, worker: Worker, message: WidgetMessage) -> None:
        if not self._closed and not worker.dead:
            self.rpc.call_main([worker.rank], requests.widget(message))
            self.rpc.send_queued(save=False)

    def _receive(self, identity: str, message: Any) -> None:
        """Route one message. This runs on the transport's thread."""
        rpc = self.rpc
        if (worker := self._by_identity.get(identity)) is None:
            self.hosts.receive(identity, message)
        elif isinstance(message, Numbered):
            with (
                rpc.transcripts.lock
            ):  # a save must have both its number and its effect, or neither
                if message.previous == worker.received:
                    worker.received = message.number
                    self._receive(identity, channel.decode([message.pickled]))
            return
        elif isinstance(message, Paused):
            worker.paused = message
        elif isinstance(message, Reply):
            worker.queued.pop(message.id, None)
            if call := worker.pending.pop(message.id, None):
                call.reply = message
        elif isinstance(message, Hello):
            worker.pid = message.pid
            if identity == worker.name:
                worker.listening = True
                rpc.repeat_unanswered(worker)
        elif isinstance(message, Exited):
            worker.exit_code = message.code
        elif isinstance(message, Prompt):
            self.prompts[worker.rank] = message
        elif isinstance(message, Scalars):
            rpc.transcripts.plot(worker.rank, message)
        elif isinstance(message, ReplicaSample):
            rpc.transcripts.compare(worker.rank, message)
        elif isinstance(message, WidgetMessage):
            self._relay.take(message, functools.partial(self._send_to_widget, worker))
        else:
            rpc.logs.write(worker.rank, message)
            if worker.rank == CONTROLLER or not rpc.transcripts.write(worker.rank, message):
                return  # a flood must not wake the waiting thread for every line
        rpc.wake()
