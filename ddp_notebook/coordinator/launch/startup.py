"""The steps of a start: launch the agents, plan, spawn the ranks and form the process group."""

import math
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ddp_notebook._compat import ipp_client
from ddp_notebook.config import environment, nccl, planning
from ddp_notebook.config.planning import Plan
from ddp_notebook.config.settings import as_flags
from ddp_notebook.coordinator.launch import launchers
from ddp_notebook.coordinator.launch.hosts import AgentGroup, Host
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.rpc.client import CONTROLLER, Calls, NoAnswer, RanksGone, RpcClient
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.launch import DEVICE_VARIABLE, ProcessSpec, RankSpec, Settings, software
from ddp_notebook.records.messages import Load
from ddp_notebook.records.snapshots import Subgroup
from ddp_notebook.views.words import ranks_text

Progress = Callable[[str], None]

_BOOT_SECONDS = 600.0  # importing torch from a network file system can take minutes
_JOIN_SECONDS = 120.0
_PING_SECONDS = 0.02


def launch_agents(settings: Settings, workers: WorkerGroup) -> list[AgentGroup]:
    """Start the agent on this machine, which comes first, and those on the hosts."""
    groups = [workers.hosts.launch(None)]
    if settings.launcher == "ssh":
        groups += [workers.hosts.launch("ssh", name) for name, _ in settings.hosts or ()]
    elif settings.launcher:
        groups.append(workers.hosts.launch(settings.launcher))
    return groups


def make_plan(
    settings: Settings,
    workers: WorkerGroup,
    groups: Sequence[AgentGroup],
    progress: Progress,
    freed: int,
) -> Plan:
    """Start the controller, and plan for what these agents find.

    `freed` is the memory of the ranks that these will replace.
    """
    progress("loading torch and looking at the hardware")
    local = _start_controller(workers, groups[0], progress)
    hosts = _wait_for_agents(workers, groups[1:], progress) or [local]
    if settings.launcher == "slurm" and settings.hosts:  # Slurm has an order of its own
        wanted = {name: position for position, (name, _) in enumerate(settings.hosts)}
        hosts.sort(key=lambda host: wanted.get(host.machine.name, len(wanted)))
    workers.nodes = hosts
    _load_torch(settings, workers, hosts, planning.counts(settings, len(hosts)))
    names = [name for name, _ in settings.hosts] if settings.hosts else [h.name for h in hosts]
    found = [
        (name, host.machine, host.loaded.hardware)
        for name, host in zip(names, hosts, strict=True)
        if host.loaded and host.loaded.hardware
    ]
    return planning.plan(settings, found, secrets.token_hex(8), freed)


def _start_controller(workers: WorkerGroup, group: AgentGroup, progress: Progress) -> Host:
    """Have the agent on this machine start ipyparallel's controller. Returns its host."""
    [local] = _wait_for_agents(workers, [group], progress)
    env = {k: v for k, v in local.machine.environ.items() if not k.startswith("IPP_")}
    arguments = ipp_client.arguments(workers.folder, workers.ip, workers.reservation.ports)
    env["IPYTHONDIR"], fresh = str(workers.folder), sys.platform != "linux"
    module = "ddp_notebook._compat.ipp_controller"
    spec = ProcessSpec("controller", module, arguments, env, cwd=None, path=(), fresh=fresh)
    workers.spawn(CONTROLLER, local, spec)
    return local


def _wait_for_controller(workers: WorkerGroup, ranks: Iterable[int] = ()) -> None:
    # The controller writes the engines' connection file after the client's.
    _wait(workers, lambda: bool(ipp_client.connection_info(workers.folder, "engine")), ranks)
    kinds = ("engine", "client")
    workers.use_controller(*(ipp_client.connection_info(workers.folder, k) or {} for k in kinds))


def launch(plan: Plan, workers: WorkerGroup, progress: Progress) -> Plan:
    """Start the ranks. Returns the plan, with notes on the features that their torch lacks."""
    ranks = range(len(plan.placement.devices))
    spawn_ranks(plan, workers, ranks)
    _wait_for_controller(workers, ranks)
    register(workers, ranks, progress)
    workers.reservation.close()
    progress(f"forming the {plan.placement.backend} group")
    try:
        form_group(workers.rpc)
    except NoAnswer as error:
        advice = nccl.hang_advice(as_flags(plan.settings), plan.placement.backend, len(plan.nodes))
        raise ClusterError(f"The first collective hangs. {error}\n{advice}") from None
    missing = workers.rpc.call_main(ranks, requests.missing_features()).results()
    return replace(plan, notes=(*plan.notes, *sorted(set().union(*missing.values()))))


def revive_hosts(plan: Plan, workers: WorkerGroup, progress: Progress) -> None:
    """Start new agents on the hosts that were lost."""
    for node, host in enumerate(workers.nodes):
        name = plan.nodes[node].name
        if not host.lost:
            continue
        if plan.settings.launcher != "ssh":
            raise ClusterError(
                f"Host {name} is lost, and {plan.settings.launcher} cannot replace it."
            )
        progress(f"Reconnecting to {name} …")
        if host.group.launch:
            host.group.launch.terminate()
        [new] = _wait_for_agents(workers, [workers.hosts.launch("ssh", name)], lambda _: None)
        _load_torch(plan.settings, workers, [new], [len(plan.nodes[node].ranks)])
        workers.nodes[node] = new
        if plan.settings.keep:
            workers.hosts.keep(new, plan.settings.keep)


def spawn_ranks(plan: Plan, workers: WorkerGroup, ranks: Iterable[int]) -> None:
    devices, transport = plan.placement.devices, workers.transport
    for rank in ranks:
        node = plan.node_of(rank)
        site, host = plan.nodes[node], workers.nodes[node]
        spec = RankSpec(
            name=f"rank-{rank}-{workers.rpc.new_id()}",
            rank=rank,
            local_rank=site.ranks.index(rank),
            world_size=len(devices),
            device=devices[rank],
            backend=plan.placement.backend,
            collective_timeout=plan.collective_timeout,
            address=transport.public_address if host.group.remote else transport.address,
            store_host=plan.store_host,
            folder=host.machine.folder,
        )
        layout = [each.ranks for each in plan.nodes]
        own = environment.torchrun_variables(rank, layout, plan.store_host, plan.run_id)
        env = {**site.env, **own, DEVICE_VARIABLE: spec.device}
        cwd, path = workers.cwd, workers.path
        module = "ddp_notebook.engine.main"
        workers.spawn(rank, host, ProcessSpec(spec.name, module, spec, env, cwd, path, site.fresh))


def register(workers: WorkerGroup, ranks: Iterable[int], progress: Progress) -> None:
    """Hand new ranks the controller's address, and wait until they take requests."""
    rpc, ranks = workers.rpc, list(ranks)

    def listening() -> bool:
        up = sum(rpc.workers[rank].listening for rank in ranks)
        progress(f"{up} of {len(ranks)} are up")
        return up == len(ranks)

    _wait(workers, listening, ranks)
    rpc.call_side(ranks, requests.register(workers.engine_info)).results()

    # The controller drops what it is sent before an engine has connected, so ask until answered.
    silent, pings, asked = set(ranks), list[Calls[None]](), -math.inf

    def answered() -> bool:
        nonlocal asked
        silent.difference_update(*(each.replies for each in pings))
        if time.monotonic() - asked > _PING_SECONDS:
            asked = time.monotonic()
            pings.append(rpc.call_main(silent, requests.ping()))
        return not silent

    _wait(workers, answered, ranks)


def form_group(rpc: RpcClient, subgroups: Sequence[Subgroup] = (), count: int = 1) -> None:
    """Form the default group on a new store, and check an all-reduce."""
    port = rpc.call_main([0], requests.host_store()).results()[0]
    rpc.call_main(rpc.ranks, requests.join_group(port, subgroups, count)).results(_JOIN_SECONDS)


def _wait_for_agents(
    workers: WorkerGroup, groups: Sequence[AgentGroup], progress: Progress
) -> list[Host]:
    """Wait until all these agents have connected. A scheduler's queue has no time limit."""
    deadline = time.monotonic() + _BOOT_SECONDS

    def ready() -> bool:
        nonlocal deadline
        for group in (group for group in groups if not group.all_connected):
            assert group.launch is not None
            where = f" on {group.host}" if group.host else ""
            if failure := group.launch.failure():
                raise ClusterError(
                    f"The ranks could not start{where}. {failure}{launchers.advice(failure)}"
                )
            if queued := group.launch.queued():
                deadline = time.monotonic() + _BOOT_SECONDS
            elif time.monotonic() > deadline:
                raise ClusterError(f"Nothing has started{where} in {_BOOT_SECONDS:g} s.")
            if group.remote:
                progress(queued or f"waiting for {group.host or 'the hosts'}")
            return False
        return True

    workers.rpc.wait(ready)
    hosts = [host for group in groups for _, host in sorted(group.arrived.items())]
    for host in hosts:
        if host.group.remote and host.machine.software != software():
            raise ClusterError(
                f"{host.name} has {host.machine.software}, but the notebook has {software()}. "
                "Install the same there, and name its interpreter with --python PATH."
            )
    return hosts


def _load_torch(
    settings: Settings, workers: WorkerGroup, hosts: Sequence[Host], counts: Sequence[int | None]
) -> None:
    """Have these hosts import torch and look at their hardware."""
    for host, n in zip(hosts, counts, strict=True):
        env = environment.import_variables(settings, host.machine.environ, host.machine.cores, n)
        workers.hosts.send(host, Load(env, workers.cwd, workers.path))
    workers.rpc.wait(
        lambda: all(h.loaded for h in hosts) or any(h.lost for h in hosts), _BOOT_SECONDS
    )
    for host in sorted(hosts, key=lambda each: not each.lost):
        if not (host.loaded and host.loaded.hardware):
            assert host.group.launch is not None
            why = host.loaded.error if host.loaded else host.group.launch.failure() or "No answer."
            raise ClusterError(f"torch could not be loaded on {host.name}.\n{why.rstrip()}")


def _wait(workers: WorkerGroup, ready: Callable[[], bool], ranks: Iterable[int]) -> None:
    rpc = workers.rpc

    def dead() -> list[int]:
        return [rank for rank in ranks if rpc.workers[rank].dead]

    in_time = rpc.wait(lambda: bool(dead()) or rpc.controller_died or ready(), _BOOT_SECONDS)
    if rpc.controller_died and not workers.engine_info:
        raise ClusterError(f"The ranks could not start. {rpc.exit_report(CONTROLLER)}")
    workers.require_controller()
    if dead():
        raise RanksGone(f"The ranks could not start. {rpc.exit_report(dead()[0])}")
    if not in_time:
        raise ClusterError(
            f"No answer from {ranks_text(ranks)} {_BOOT_SECONDS:g} s after the start. "
            f"Last output:\n{rpc.logs.tail(min(ranks, default=CONTROLLER), 20)}"
        )
