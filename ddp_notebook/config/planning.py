"""Combines the user's settings and the hosts' hardware into a `Plan`. Pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_notebook.config import container, environment, nccl
from ddp_notebook.config.placement import place
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Hardware, Machine, Placement, Settings
from ddp_notebook.reports.status import headline
from ddp_notebook.views.words import count, duration

# A cell has no limit unless it is given one, so a peer may keep the others waiting for days.
_COLLECTIVE_SECONDS = 7 * 24 * 3600.0
_NCCL_SECONDS = 600.0  # torch's own default, for the modes that rely on its timeout


@dataclass(frozen=True)
class Node:
    """One host's ranks and their environment."""

    name: str
    ranks: range
    env: dict[str, str]
    fresh: bool  # its ranks need new interpreters, and cannot be forked from the agent


@dataclass(frozen=True)
class Plan:
    """Everything decided before a rank is started."""

    settings: Settings
    placement: Placement
    nodes: tuple[Node, ...]
    store_host: str
    notes: tuple[str, ...]
    run_id: str
    nccl_errors: str
    collective_timeout: float

    def node_of(self, rank: int) -> int:
        return next(node for node, own in enumerate(self.nodes) if rank in own.ranks)

    @property
    def headline(self) -> str:
        """The ranks, their devices and their backend in one line: `print(plan.headline)`."""
        placement = self.placement
        return headline(placement.devices, len(self.nodes), placement.backend, placement.reason)

    def require_fit(self, asked: Settings) -> None:
        """Raise unless running ranks with this plan have every setting that is asked for."""
        devices, backend = self.placement.devices, self.placement.backend
        kind, mode = devices[0].partition(":")[0], self.nccl_errors
        own = replace(self.settings, n=len(devices), device=kind, backend=backend, nccl_errors=mode)
        for name, value in vars(asked).items():
            if value and value != getattr(own, name):
                pair = getattr(own, name), value
                had, wanted = (duration(v) if name == "keep" and v else repr(v) for v in pair)
                raise ArgumentError(
                    f"Ranks are running with {name}={had}, not {wanted}. To "
                    "change that use %ddp restart with the same flags; the ranks' variables will "
                    "be lost."
                )


def counts(settings: Settings, hosts: int) -> list[int | None]:
    """How many ranks each host is asked to run. None leaves it to the hardware."""
    given: list[int | None] = [n for _, n in settings.hosts] if settings.hosts else [None] * hosts
    if settings.n is None:
        return given
    left, unset = settings.n - sum(n or 0 for n in given), given.count(None)
    if (left < unset or left % unset) if unset else left:
        raise ArgumentError(
            f"-n {settings.n} does not fit {count(hosts, 'host')}. Leave it out, and give each "
            "host its number, as in --hosts a:2,b:1."
        )
    return [n or left // unset for n in given]


def plan(
    settings: Settings, hosts: Sequence[tuple[str, Machine, Hardware]], run_id: str, freed: int = 0
) -> Plan:
    """The plan for these named hosts. Raises ArgumentError if the settings do not fit them.

    `freed` is memory that a host will get back before its ranks start.
    """
    placements, notes = [], []
    for (name, machine, hardware), n in zip(hosts, counts(settings, len(hosts)), strict=True):
        try:
            own = place(replace(settings, n=n), hardware, machine.environ)
        except ArgumentError as error:
            raise ArgumentError(f"On {name}: {error}") if settings.launcher else error from None
        if n is None and settings.gpus is None:  # the user has left the number to us
            fit, more = container.fewer_ranks(machine, len(own.devices), freed)
            own = replace(own, devices=own.devices[:fit])
            notes += _about(name, more, len(hosts))
        placements.append(own)
    names = [name for name, _, _ in hosts]
    whole = _combine_placements(names, placements)
    nodes, mode = list[Node](), settings.nccl_errors or "recover"
    for (name, machine, hardware), own in zip(hosts, placements, strict=True):
        interface = machine.interface if len(hosts) > 1 else None
        env, more = environment.shared_variables(
            settings, own, machine.environ, machine.cores, interface
        )
        notes += more
        env, more = container.variables(machine, replace(own, backend=whole.backend), env)
        more += container.too_few_cores(machine, own, settings.launcher)
        notes += _about(name, more, len(hosts))
        if "nccl" in whole.backend:
            # The first host's environment chooses the mode for all.
            asked = mode if nodes else settings.nccl_errors
            mode, env, more = nccl.configure(asked, env, hardware.torch, one_machine=not interface)
            notes += more[bool(nodes) :] + nccl.recorder_notes(whole.backend, env, hardware.torch)
        else:
            env = nccl.without_nccl(env, one_machine=not interface)
        first = nodes[-1].ranks.stop if nodes else 0
        at_exec = bool(environment.read_at_exec(settings.env))
        fresh = at_exec or bool(own.env) or not hardware.forkable
        nodes.append(Node(name, range(first, first + len(own.devices)), env, fresh))
    if settings.nccl_errors and "nccl" not in whole.backend:
        notes.append(f"--nccl-errors has no effect on {whole.backend}.")
    if len({hardware.torch for _, _, hardware in hosts}) > 1:
        versions = ", ".join(f"{hardware.torch} on {name}" for name, _, hardware in hosts)
        notes.append(f"The hosts' versions of torch differ: {versions}.")
    unlimited = mode == "recover" or "nccl" not in whole.backend
    timeout = settings.collective_timeout or (_COLLECTIVE_SECONDS if unlimited else _NCCL_SECONDS)
    store_host = hosts[0][1].ip if len(hosts) > 1 else "127.0.0.1"
    unique = tuple(dict.fromkeys(notes))
    return Plan(settings, whole, tuple(nodes), store_host, unique, run_id, mode, timeout)


def _about(name: str, notes: list[str], hosts: int) -> list[str]:
    return [f"On {name}: {note}" for note in notes] if hosts > 1 else notes


def _combine_placements(names: Sequence[str], placements: Sequence[Placement]) -> Placement:
    kinds = [placement.devices[0].partition(":")[0] for placement in placements]
    if len(set(kinds)) > 1:
        found = ", ".join(f"{kind} on {name}" for name, kind in zip(names, kinds, strict=True))
        raise ArgumentError(
            f"The hosts' devices differ: {found}. Leave some out, or add --device cpu."
        )
    # One host whose ranks share a GPU puts all on Gloo.
    leader = next((each for each in placements if each.backend == "gloo"), placements[0])
    devices = tuple(device for placement in placements for device in placement.devices)
    return Placement(devices, leader.backend, leader.reason)
