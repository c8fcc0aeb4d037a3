"""Builds the ranks' environment variables."""

import contextlib
import os
import site
import sys
from collections.abc import Mapping, Sequence

from ddp_notebook.config.placement import VISIBILITY
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Placement, Settings

_RECORDER_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
READ_AT_EXEC = ("LD_", "DYLD_", "PYTHON", "MALLOC_", "GLIBC_")
# The default, so that a set of strings has one order on every host, and in an exported script.
HASH_SEED = {"PYTHONHASHSEED": "0"}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun_variables(
    rank: int, hosts: Sequence[range], master: str, run_id: str
) -> dict[str, str]:
    """What torchrun gives a worker. The rank adds MASTER_PORT once the store has one.

    TORCHELASTIC_USE_AGENT_STORE is left out. With it, a rank's children could not form a group.
    """
    [(node, local)] = [(node, ranks) for node, ranks in enumerate(hosts) if rank in ranks]
    return {
        **dict.fromkeys(["RANK", "ROLE_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(hosts[-1].stop)),
        "LOCAL_RANK": str(local.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(local)),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(len(hosts)),
        "ROLE_NAME": "default",
        "MASTER_ADDR": master,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": run_id,
    }


def read_at_exec(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in `env` that take effect only if they are set before Python starts."""
    return {name: value for name, value in env.items() if name.startswith(READ_AT_EXEC)}


def refuse_reserved(env: Mapping[str, str]) -> None:
    """Refuse `--env` values that would contradict the placement."""
    for name in env:
        if any(name in names for names in VISIBILITY.values()):
            raise ArgumentError(f"--env {name}: choose devices with --gpus or --device.")
        if name == "MASTER_PORT" or name in torchrun_variables(0, [range(1)], "", ""):
            raise ArgumentError(f"--env {name}: each rank gets its own value. Leave it out.")


def import_variables(
    settings: Settings, environ: Mapping[str, str], cores: int, ranks: int | None
) -> dict[str, str]:
    """The variables that an agent sets before it imports torch. `ranks` is None if unknown."""
    threads = environ.get("OMP_NUM_THREADS") or str(max(1, cores // (ranks or cores)))
    return {"OMP_NUM_THREADS": threads, **settings.env}


def shared_variables(
    settings: Settings,
    placement: Placement,
    environ: Mapping[str, str],
    cores: int,
    interface: str | None = None,
) -> tuple[dict[str, str], list[str]]:
    """The environment that a host's ranks share, and a note for each inherited value it changes.

    `interface` is the network interface that reaches the other hosts, if there are any.
    """
    env = {**environ, **settings.env, **placement.env}
    notes = []
    # Otherwise each rank starts a thread for every core.
    env.setdefault("OMP_NUM_THREADS", str(max(1, cores // len(placement.devices))))
    # Figures must come back as displays, whatever window system the notebook draws with.
    if "MPLBACKEND" not in settings.env:
        env["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    # Hugging Face's Trainer and Accelerator would otherwise train each CPU rank alone.
    if all(device == "cpu" for device in placement.devices):
        env.setdefault("ACCELERATE_USE_CPU", "true")
    # Verdicts come from the flight recorder. A small buffer is quicker to read after each cell.
    sizes = [name for name in _RECORDER_SIZE if name in env]
    if not sizes or env[sizes[0]] == "0":
        if sizes:
            notes.append(f"{sizes[0]}=0 is overridden: deadlock verdicts need the flight recorder.")
        env[_RECORDER_SIZE[0]] = "512"
    if interface:
        # Gloo would go by the host's name, which often means loopback. NCCL chooses well by itself.
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
        return env, notes
    # Gloo does not authenticate its peers, so keep it off the network.
    name = "GLOO_SOCKET_IFNAME"
    if name not in settings.env:
        if env.get(name, _LOOPBACK) != _LOOPBACK:
            notes.append(
                f"{name}={env[name]} is {_LOOPBACK} on the ranks, since all are on one "
                f"machine. Keep yours with --env {name}={env[name]}."
            )
        env[name] = _LOOPBACK
    return env, notes


def cwd_and_path(*, remote: bool) -> tuple[str | None, tuple[str, ...]]:
    """The notebook's folder and `sys.path`. Another host gets none of Python's own entries."""
    cwd = None
    with contextlib.suppress(OSError):  # the folder may have been removed
        cwd = os.getcwd()
    path = tuple(map(str, sys.path))
    if remote:
        libraries = os.path.join(sys.base_prefix, "lib", "python"), site.getusersitepackages()
        path = tuple(p for p in path if not p.startswith(libraries) and not p.endswith("-packages"))
    return cwd, path
