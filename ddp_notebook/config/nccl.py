"""The settings of NCCL and Inductor that the ranks get, and what to try when a start hangs."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ddp_notebook.records.errors import ArgumentError

_ASYNC = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"

_MEANINGS = {
    "recover": "stuck collectives are aborted and the ranks live on",
    "crash": "torch's watchdog ends a rank whose collective fails or times out",
    "block": "collectives block, and raise when they time out",
}


class Setting(NamedTuple):
    """An environment variable that we give a value, unless the user has."""

    name: str
    value: str
    reason: str
    cost: str


def policy(mode: str | None, torch: str, *, one_machine: bool) -> list[Setting]:
    """Every setting of NCCL and Inductor that we change. `mode` is None on another backend."""
    settings = []

    def add(name: str, value: str, reason: str, cost: str = "None") -> None:
        settings.append(Setting(name, value, reason, cost))

    if one_machine:
        reason = "NCCL does not authenticate its peers, so on one machine it stays off the network"
        add("NCCL_SOCKET_IFNAME", "lo", reason)
    if mode is None:
        return settings
    add(
        _ASYNC,
        "1" if mode == "crash" else "0",
        "At 0 torch's watchdog neither aborts nor ends the rank; at 1 it does both",
        "At 0 nothing frees a rank but ddp_notebook",
    )
    add(
        _BLOCKING,
        "1" if mode == "block" else "0",
        "At 1 a wait blocks the CPU",
        "At 1 the CPU cannot run ahead of a collective",
    )
    add(
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER",
        "0",
        "That launcher holds the GIL while the launch queue is full, so no abort could run",
        "Triton's own launcher takes more CPU time for each kernel",
    )
    add(
        "CUDA_MODULE_LOADING",
        "EAGER",
        "Otherwise a kernel's first launch waits for the GPU with the driver's lock held, so no "
        "thread could save the weights",
        "A slower start, and memory for kernels that are never used",
    )
    add(
        "NCCL_RUNTIME_CONNECT",
        "0",
        "Otherwise an algorithm's first use blocks inside NCCL, where DDP's wait is not seen",
        "A slower start, and GPU memory for algorithms that are never used",
    )
    add(
        "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING",
        "0",
        "A repair and `%ddp sync` send tensors one by one, on purpose",
        "Your own unbatched sends get no warning",
    )
    add(
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
        "1000" if mode == "crash" else "100",
        "After a failure the watchdog sleeps four times this long, by default a minute",
        "Less time for torch's own dump of the flight recorder",
    )
    if mode == "crash":
        return settings
    add(
        "NCCL_NVLS_ENABLE",
        "0",
        "NVIDIA's guide to restarting in the same process requires it",
        "Slower large all-reduces on NVSwitch machines with Hopper or later",
    )
    add(
        "TORCH_NCCL_ENABLE_MONITORING",
        "0",
        "The heartbeat monitor would end the rank",
        "A watchdog that hangs goes unnoticed",
    )
    add(
        "TORCH_NCCL_RETHROW_CUDA_ERRORS",
        "0",
        "A device-side assert would end the rank, and the variables on its CPU",
    )
    add(
        "TORCH_FR_DUMP_ON_TIMEOUT" if _version(torch) >= (2, 16) else "TORCH_NCCL_DUMP_ON_TIMEOUT",
        "0",
        "ddp_notebook reads the flight recorder itself",
        "No trace file after a failure",
    )
    return settings


def configure(
    asked: str | None, inherited: Mapping[str, str], torch: str = "", *, one_machine: bool = False
) -> tuple[str, dict[str, str], list[str]]:
    """Choose the `--nccl-errors` mode. Returns it, the environment for it, and notes for the user.

    The user's own values win, except that `--nccl-errors` wins over the two that choose a mode.
    """
    env = dict(inherited)
    given = {name: found for name in (_ASYNC, _BLOCKING) if (found := _users_value(name, env))}
    handling = given.get(_ASYNC, ("", "0"))[1]
    if handling not in ("0", "1", "2", "3"):
        raise ArgumentError(f"{given[_ASYNC][0]}={handling}: torch takes 0, 1, 2 or 3. Unset it.")

    if _is_on(given.get(_BLOCKING, ("", "0"))[1]):
        implied, cause = "block", given[_BLOCKING]
    elif handling in ("1", "3"):
        implied, cause = "crash", given[_ASYNC]
    else:
        implied, cause = "recover", None
    mode = asked or implied
    chosen_by = f", because {'='.join(cause)} is set" if cause and not asked else ""
    notes = [f"NCCL errors: {mode} ({_MEANINGS[mode]}){chosen_by}."]

    wanted = {each.name: each.value for each in policy(mode, torch, one_machine=one_machine)}
    if mode == "recover" and (
        env.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
        or _is_on(env.get("TORCH_NCCL_DESYNC_DEBUG", "0"))
    ):
        wanted[_ASYNC] = "2"  # torch would turn 0 into 3, which ends the process
    for name, value in wanted.items():
        users = _users_value(name, env)
        if users is None or users[1] == value:
            env[name] = value
        elif asked not in (None, implied) and name in given:
            env.pop(users[0])
            env[name] = value
            notes.append(
                f"{'='.join(users)} became {value} on the ranks, for --nccl-errors {mode}."
            )
        elif users != cause:
            notes.append(f"{'='.join(users)} is kept, though {mode} would set {value}.")
    return mode, env, notes


def without_nccl(inherited: Mapping[str, str], *, one_machine: bool) -> dict[str, str]:
    """The environment on another backend, where a cell may still make an NCCL subgroup."""
    wanted = {each.name: each.value for each in policy(None, "", one_machine=one_machine)}
    return {**wanted, **inherited}


def recorder_notes(backend: str, env: Mapping[str, str], torch: str) -> list[str]:
    """A warning where the chosen backend has no flight recorder."""
    chosen = "nccl2" in backend or env.get("TORCH_DIST_USE_NCCL2") == "1"
    return [
        f"nccl2 has no flight recorder in torch {torch}, so a deadlock gets no verdict until you "
        "Interrupt. For verdicts, leave out --backend nccl2 and TORCH_DIST_USE_NCCL2."
    ] * (chosen and _version(torch) == (2, 14))


def hang_advice(flags: str, backend: str, hosts: int) -> str:
    """The usual causes of a first collective that hangs, each with the line to retry with."""
    library = "NCCL" if "nccl" in backend else "GLOO"
    causes = {}
    if hosts > 1:
        causes["The hosts cannot reach each other on the interface chosen"] = (
            f"{library}_SOCKET_IFNAME=eth0"
        )
    if library == "NCCL":
        causes |= {
            "ACS or the IOMMU blocks copies between GPUs, as in many VMs": "NCCL_P2P_DISABLE=1",
            "/dev/shm is too small, as in a default container": "NCCL_SHM_DISABLE=1",
            "InfiniBand is present, but not working": "NCCL_IB_DISABLE=1",
            "Something else, which NCCL's log will show": "NCCL_DEBUG=INFO",
        }
    else:
        causes["Something else, which torch's log will show"] = "TORCH_CPP_LOG_LEVEL=INFO"
    start = f"%ddp start {flags}".rstrip()
    return "\n".join(f"{cause}. Try:\n    {start} --env {fix}" for cause, fix in causes.items())


def _users_value(name: str, env: Mapping[str, str]) -> tuple[str, str] | None:
    """The name and value that the user has set. torch falls back on names without `TORCH_`."""
    spellings = (name, name.removeprefix("TORCH_")) if name in (_ASYNC, _BLOCKING) else (name,)
    return next(((each, env[each]) for each in spellings if env.get(each)), None)


def _version(torch: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch)[:2]))


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "y", "yes", "t", "true")
