"""Saves the notebook's side of kept ranks, so that another notebook can go on from there.

A save comes before each request for the ranks' main threads, before an interrupt or an abort, after
each cell, and twice a minute during one. All that the ranks have sent since the last save is still
with their nannies.
"""

import io
import os
import pickle
import socket
from dataclasses import dataclass
from typing import Any

from ddp_notebook.cluster.keeping.kept import ClusterFolder, Connection
from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.jobs.runs import AnyRun
from ddp_notebook.coordinator.launch.hosts import AgentGroup, Host
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.coordinator.rpc.worker import Worker
from ddp_notebook.records.launch import software
from ddp_notebook.records.messages import Prompt
from ddp_notebook.reports.profile import Profile

SOFTWARE = software("**/*.py")  # only the very same code can load a save, and talk to its ranks
_CONNECTED = (WorkerGroup, RpcClient, ChangeTracker)  # each notebook has its own of these


@dataclass
class SavedState:
    """All that is saved besides the plan. `journal` is the magics' own."""

    groups: dict[str, AgentGroup]
    nodes: list[Host]
    workers: list[Worker]
    engine_info: dict[str, Any]
    prompts: dict[int, Prompt]
    log_sizes: dict[int, int]
    metrics: MetricStore
    followed: Any
    runner: Runner
    last: AnyRun | None
    profile: Profile | None
    journal: Any


def save(kept: ClusterFolder, plan: Plan, workers: WorkerGroup, state: SavedState) -> None:
    """Write the state and the connection file. The caller holds the transcripts' lock."""
    pickler = pickle.Pickler(data := io.BytesIO(), 5)
    pickler.dispatch_table = dict.fromkeys(_CONNECTED, lambda each: (_own, (type(each),)))
    pickle.dump(plan, data)
    pickler.dump(state)
    kept.replace(kept.state_file, data.getvalue())
    kept.write(_connection(plan, workers, state.last))
    for worker in state.workers:
        worker.saved = worker.received


def load_plan(kept: ClusterFolder) -> tuple[Plan, io.BytesIO]:
    """The plan, and the rest of the file for `load_state`."""
    data = io.BytesIO(kept.state_file.read_bytes())
    return pickle.load(data), data


def load_state(data: io.BytesIO, workers: WorkerGroup, follower: ChangeTracker) -> SavedState:
    """The state, with these objects in the places of the earlier notebook's."""
    ours = {type(each): each for each in (workers, workers.rpc, follower)}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return ours.__getitem__ if found is _own else found

    state: SavedState = Unpickler(data).load()
    return state


def _own(kind: type) -> None:
    """Marks where a pickle needs the loading notebook's own object of this kind."""
    raise TypeError(f"This needs a {kind.__name__}, which only load_state can give.")


def _connection(plan: Plan, workers: WorkerGroup, last: AnyRun | None) -> Connection:
    settings, endpoint = plan.settings, workers.transport.endpoint
    assert settings.name
    assert settings.keep
    ranks = [
        {"rank": rank, "host": plan.nodes[plan.node_of(rank)].name, "device": device}
        | {"pid": workers.rpc.workers[rank].pid}
        for rank, device in enumerate(plan.placement.devices)
    ]
    return Connection(
        name=settings.name,
        software=SOFTWARE,
        machine=socket.gethostname(),
        keep_seconds=settings.keep,
        headline=plan.headline,
        hosts=[node.name for node in plan.nodes] if settings.launcher else [],
        ranks=ranks,
        last_cell=f"{last.label} {last.ending}" if last else "",
        notebook_pid=os.getpid(),
        agent_pid=None if settings.launcher else workers.nodes[0].machine.pid,
        folder=str(workers.folder),
        endpoint=endpoint and list(endpoint),
    )
