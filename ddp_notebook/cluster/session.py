"""Starts a set of ranks, and holds the objects that serve them until they stop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ddp_notebook import logs
from ddp_notebook.cluster.config import container, environment, resources
from ddp_notebook.cluster.config.settings import completed
from ddp_notebook.cluster.execution.following import Follower
from ddp_notebook.cluster.execution.runner import Runner
from ddp_notebook.cluster.launch import startup
from ddp_notebook.cluster.launch.worker_group import WorkerGroup
from ddp_notebook.cluster.rpc.client import RpcClient
from ddp_notebook.cluster.rpc.waiting import WaitLimit
from ddp_notebook.cluster.transfer import push_pull
from ddp_notebook.records import requests
from ddp_notebook.records.launch import RankStatus, Settings
from ddp_notebook.records.requests import MainRequest, T
from ddp_notebook.reports.status import Status
from ddp_notebook.views.words import ending

_log = logging.getLogger(__name__)
_ANSWER_SECONDS = 2.0


class Session:
    """One set of running ranks, which the constructor starts. `Cluster.restart` makes a new one.

    `stop_others` ends the previous session's ranks, of which there are `others`. It is called as
    late as possible, so that bad settings leave them running.
    """

    def __init__(
        self,
        settings: Settings,
        limit: WaitLimit,
        progress: startup.Progress,
        others: int,
        stop_others: Callable[[], None],
    ) -> None:
        settings = completed(settings)
        environment.refuse_reserved(settings.env)
        freed = others * container.RANK_BYTES
        if not settings.launcher:
            resources.refuse_too_many(settings.n or 0, freed)
        resources.refuse_too_few_descriptors(settings.n or 2)
        if settings.launcher == "slurm":
            stop_others()  # or the new job might queue behind the old one
        workers = self.workers = WorkerGroup(settings)
        rpc = self.rpc = workers.rpc
        try:
            with rpc.limited(limit):
                plan = startup.make_plan(settings, workers, progress, freed)
                stop_others()
                logs.write_to(workers.folder, "notebook")
                _log.info("Starting %s", plan.headline)
                follower = self.follower = Follower(settings, rpc.transcripts.next_steps)
                follower.started(range(len(plan.placement.devices)))
                startup.launch(plan, workers, progress)
                missing = rpc.call_main(rpc.ranks, requests.missing_features()).results().values()
        except BaseException:
            workers.close()
            raise
        self.plan = replace(plan, notes=(*plan.notes, *sorted(set().union(*missing))))
        self.runner = Runner(plan, workers, follower)

    def ready(self) -> RpcClient:
        """The client, once any earlier job and its recovery have ended. Raises if they cannot."""
        self.runner.prepare()
        return self.rpc

    def call_if_free(self, rank: int, request: MainRequest[T]) -> T | None:
        """A rank's answer, or None if it cannot give one soon."""
        free = [rank] if rank in self.rpc.living and not self.rpc.workers[rank].busy else []
        return self.rpc.call_main(free, request).results_within(_ANSWER_SECONDS).get(rank)

    def describe(self, code: str, cursor: int, rank: int, detail: int) -> dict[str, str] | None:
        """Shift+Tab's help at `code[cursor]` by MIME type, or None on a busy rank."""
        return self.call_if_free(rank, requests.describe(code, cursor, detail))

    def push(self, values: Mapping[str, Any], ranks: Sequence[int], *, say: bool = False) -> None:
        rpc = self.ready()
        self.runner.update(ranks)
        push_pull.push(rpc, values, ranks, say=say)

    def status(self) -> Status:
        rpc, plan, new, rows = self.rpc, self.plan, self.runner.replacements, []
        memory = rpc.call_side(rpc.living, requests.memory()).results_within(_ANSWER_SECONDS)
        for rank, device in enumerate(plan.placement.devices):
            worker, host = rpc.workers[rank], plan.nodes[plan.node_of(rank)].name
            state = "busy" if worker.busy else "idle"
            state = f"died: {ending(worker.exit_code)}" if worker.dead else state
            rows.append(RankStatus(rank, host, worker.pid, device, state, memory.get(rank)))
        notes, last = [*plan.notes, *new.reminder()], self.runner.last_cell
        backend, reason = plan.placement.backend, plan.placement.reason
        return Status(rows, backend, reason, notes, last, sorted(new.incomplete))
