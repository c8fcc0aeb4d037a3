"""From settings to a working group."""

import os
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ddp_notebook.cluster import controller, environment, machine, nccl, processes
from ddp_notebook.cluster.fleet import CONTROLLER, Fleet, RanksGone
from ddp_notebook.cluster.placement import place
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.launch import DEVICE_VARIABLE, Placement, RankSpec, Settings
from ddp_notebook.views.words import ranks_text

Progress = Callable[[str], None]

# A cell has no limit unless it is given one, so a peer may keep the others waiting for days.
_COLLECTIVE_SECONDS = 7 * 24 * 3600.0
_NCCL_SECONDS = 600.0  # torch's own default, for the modes that rely on its timeout
_BOOT_SECONDS = 600.0  # importing torch from a network file system can take minutes
_JOIN_SECONDS = 120.0
_PING_SECONDS = 0.05


@dataclass(frozen=True)
class Plan:
    """Everything decided before a process is started."""

    settings: Settings
    placement: Placement
    env: dict[str, str]
    notes: tuple[str, ...]
    run_id: str
    nccl_errors: str
    collective_timeout: float


def plan(settings: Settings, running: int = 0) -> Plan:
    """Fit the settings to this machine, or refuse them. `running` ranks are about to stop."""
    environment.refuse_reserved(settings.env)
    machine.refuse_too_many(settings.n or 0, freed=running * machine.RANK_BYTES)
    placement = place(settings, machine.probe({**os.environ, **settings.env}), os.environ)
    env, notes = environment.shared_variables(settings, placement, os.environ, machine.cores())
    mode = settings.nccl_errors or "recover"
    if "nccl" in placement.backend:
        mode, env, more = nccl.configure(settings.nccl_errors, env)
        notes += more
    elif settings.nccl_errors:
        notes.append(f"--nccl-errors has no effect on {placement.backend}.")
    unlimited = mode == "recover" or "nccl" not in placement.backend
    timeout = settings.collective_timeout or (_COLLECTIVE_SECONDS if unlimited else _NCCL_SECONDS)
    return Plan(settings, placement, env, tuple(notes), secrets.token_hex(8), mode, timeout)


def launch(plan: Plan, fleet: Fleet, progress: Progress) -> None:
    """Start the controller and the ranks, and form the group."""
    ranks = range(len(plan.placement.devices))
    with controller.reserved_ports() as ports:
        argv = [
            *processes.python_running("ipyparallel.controller.app"),
            *controller.arguments(fleet.folder, ports),
        ]
        env = {name: value for name, value in plan.env.items() if not name.startswith("IPP_")}
        env["IPYTHONDIR"] = str(fleet.folder)
        fleet.spawn("controller", CONTROLLER, argv, None, env)
        spawn_ranks(plan, fleet, ranks)
        # The engines' file is written second.
        _wait(fleet, lambda: bool(controller.connection_info(fleet.folder, "engine")), ranks)
        fleet.switchboard.attach(controller.connection_info(fleet.folder, "client") or {})
        enlist(fleet, ranks, progress)
    progress(f"forming the {plan.placement.backend} group")
    form_group(fleet)


def spawn_ranks(plan: Plan, fleet: Fleet, ranks: Iterable[int]) -> None:
    """Start these ranks' processes."""
    devices = plan.placement.devices
    for rank in ranks:
        spec = RankSpec(
            name=f"rank-{rank}-{fleet.new_id()}",
            rank=rank,
            local_rank=rank,
            world_size=len(devices),
            device=devices[rank],
            backend=plan.placement.backend,
            collective_timeout=plan.collective_timeout,
            address=fleet.switchboard.address,
        )
        env = {
            **plan.env,
            **environment.torchrun_variables(rank, len(devices), plan.run_id),
            DEVICE_VARIABLE: spec.device,
        }
        fleet.spawn(
            spec.name, rank, processes.python_running("ddp_notebook.engine.main"), spec, env
        )


def enlist(fleet: Fleet, ranks: Iterable[int], progress: Progress) -> None:
    """Hand new ranks the controller's address, and wait until they take requests."""
    ranks = list(ranks)

    def listening() -> bool:
        up = sum(fleet.members[rank].listening for rank in ranks)
        progress(f"loading torch, {up} of {len(ranks)} ready")
        return up == len(ranks)

    _wait(fleet, listening, ranks)
    info = controller.connection_info(fleet.folder, "engine")
    fleet.collect({r: fleet.ask(r, "enlist", info=info, folder=str(fleet.folder)) for r in ranks})

    # The controller drops what it is sent before an engine has connected, so ask until answered.
    pings = {rank: [fleet.submit(rank, "ping")] for rank in ranks}
    asked = time.monotonic()

    def answered() -> bool:
        nonlocal asked
        silent = [rank for rank in ranks if not any(ping.done() for ping in pings[rank])]
        if time.monotonic() - asked > _PING_SECONDS:
            asked = time.monotonic()
            for rank in silent:
                pings[rank].append(fleet.submit(rank, "ping"))
        return not silent

    _wait(fleet, answered, ranks)


def form_group(fleet: Fleet, **arguments: Any) -> None:
    """Form the default group on a new store, and check an all-reduce."""
    port = fleet.call([0], "host_store")[0]
    joining = {rank: fleet.submit(rank, "join", port=port, **arguments) for rank in fleet.ranks}
    fleet.collect(joining, _JOIN_SECONDS)


def _wait(fleet: Fleet, ready: Callable[[], bool], ranks: Iterable[int]) -> None:
    def dead() -> list[int]:
        return [rank for rank in ranks if fleet.members[rank].dead]

    in_time = fleet.wait(lambda: bool(dead()) or ready(), _BOOT_SECONDS)
    if dead():
        raise RanksGone(f"The ranks could not start. {fleet.obituary(dead()[0])}")
    if not in_time:
        raise ClusterError(
            f"No answer from {ranks_text(ranks)} {_BOOT_SECONDS:g} s after the start. "
            f"Last output:\n{fleet.logs.tail(min(ranks), 20)}"
        )
