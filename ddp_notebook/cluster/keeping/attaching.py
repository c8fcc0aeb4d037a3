"""Connects this notebook to kept ranks, and takes in what they have sent since the last save."""

import math
import pickle
import socket
import time

import zmq

from ddp_notebook import logs
from ddp_notebook.cluster.keeping import saved_state
from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.cluster.keeping.saved_state import SavedState
from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker
from ddp_notebook.coordinator.launch import startup
from ddp_notebook.coordinator.launch.hosts import SILENT_SECONDS
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.rpc.client import CONTROLLER, Calls
from ddp_notebook.coordinator.rpc.waiting import WaitLimit
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.views.words import listed

_ASK_SECONDS = 0.25


def attach(
    kept: ClusterFolder, limit: WaitLimit, progress: startup.Progress, *, force: bool
) -> tuple[Plan, WorkerGroup, ChangeTracker, SavedState]:
    """Take the ranks. If that fails or is interrupted, they are left as they were."""
    _require_fit(kept)
    kept.take(force=force, how=f"%ddp attach {kept.name} --force")
    try:
        plan, rest = saved_state.load_plan(kept)
        workers = WorkerGroup(plan.settings, kept, kept.connection)
    except BaseException as error:
        kept.release()
        if isinstance(error, OSError | zmq.ZMQError | EOFError | pickle.UnpicklingError):
            raise ClusterError(_cannot_connect(kept, error)) from None
        raise
    try:
        logs.write_to(workers.folder, "notebook")
        follower = ChangeTracker(plan.settings, workers.rpc.transcripts.next_steps)
        follower.started(range(len(plan.placement.devices)))
        state = saved_state.load_state(rest, workers, follower)
        _restore(state, workers, follower, with_controller=not plan.settings.launcher)
        workers.transport.start()
        with workers.rpc.limited(limit):
            progress("reading what they have sent meanwhile")
            _catch_up(kept, workers)
            if plan.settings.launcher:
                startup.start_controller(workers, workers.hosts.launch(None), progress)
                startup.wait_for_controller(workers)
        workers.reservation.close()
    except BaseException:
        workers.detach("The attach has failed.")
        raise
    return plan, workers, follower, state


def _require_fit(kept: ClusterFolder) -> None:
    own = kept.connection
    if own.software != saved_state.SOFTWARE:
        raise ClusterError(
            f"{own.name} was started with {own.software}, and this kernel has "
            f"{saved_state.SOFTWARE}. Attach from a kernel that has the former. Or end the ranks, "
            f"which loses their variables:\n    python -m ddp_notebook stop {own.name}"
        )
    if not own.hosts and own.machine != socket.gethostname():
        raise ClusterError(f"{own.name} is on {own.machine}. Attach from a kernel there.")


def _cannot_connect(kept: ClusterFolder, error: Exception) -> str:
    if not ((endpoint := kept.connection.endpoint) and isinstance(error, OSError | zmq.ZMQError)):
        return f"{kept.name} cannot be attached to, with what is in {kept.path}: {error!r}"
    return (
        f"The ranks of {kept.name} look for the notebook at {endpoint[0]}, where this kernel "
        f"cannot listen: {error}. Attach once this machine has that address again."
    )


def _restore(
    state: SavedState, workers: WorkerGroup, follower: ChangeTracker, *, with_controller: bool
) -> None:
    workers.hosts.groups, workers.nodes = state.groups, state.nodes
    workers.prompts, follower.known_of_ranks = state.prompts, state.followed
    workers.engine_info = state.engine_info if with_controller else {}
    for host in workers.hosts.all():
        host.silence, host.out_of_reach = 0, False
        host.given_up |= not host.group.kept
    for worker in state.workers:
        if worker.rank != CONTROLLER or with_controller:
            worker.saved, worker.paused = worker.received, None
            for call in worker.pending.values():  # the others would now be out of their order
                if call.to_repeat and call.to_repeat.name != requests.resend.name:
                    call.to_repeat = None
            workers.add(worker)
    workers.rpc.logs.cut_back(state.log_sizes)
    workers.rpc.transcripts.store = state.metrics
    if state.last and not state.last.ended:
        workers.rpc.transcripts.receive_into(state.last.transcript)
    state.runner.poll_afresh()


def _catch_up(kept: ClusterFolder, workers: WorkerGroup) -> None:
    """Wait until each nanny has sent its backlog. One that stays silent is left to supervision."""
    rpc, asked = workers.rpc, list[Calls[None]]()
    asked_at, heard_at, count = -math.inf, time.monotonic(), -1

    def behind() -> list[int]:
        answered = set[int]().union(*(each.replies for each in asked))
        return [r for r in rpc.ranks if r not in answered and not rpc.workers[r].nanny_gone]

    def over() -> bool:
        nonlocal asked_at, heard_at, count
        now, before = time.monotonic(), count
        if (count := sum(worker.received for worker in rpc.workers.values())) != before:
            heard_at = now
        if now - asked_at > _ASK_SECONDS:  # what is sent before a nanny has connected is lost
            asked_at = now
            asked.append(rpc.call_nanny(behind(), requests.flush_messages()))
        return not behind() or now - heard_at > SILENT_SECONDS

    rpc.wait(over)
    if behind() and not any(each.replies for each in asked):
        where = listed(kept.connection.hosts) or "this machine"
        raise ClusterError(
            f"No answer from {where} in {SILENT_SECONDS} s. The ranks of {kept.name} have ended, "
            f"or are out of reach. If they have ended, forget them with:\n"
            f"    python -m ddp_notebook stop {kept.name} --force"
        )
