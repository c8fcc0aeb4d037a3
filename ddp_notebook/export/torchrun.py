"""Writes the torchrun commands that start a script as the notebook's ranks were started."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_PORT = 29500  # torchrun's default


class Host(NamedTuple):
    name: str
    ranks: int | str  # a number, or one of torchrun's words, such as "auto"
    visible: Mapping[str, str]  # the variable that chooses its GPUs, if --gpus was given


def commands(
    script: str, hosts: Sequence[Host], address: str, *, has_flags: bool = False
) -> list[str]:
    """A line for each host. `address` is where the others reach the first."""
    lines = []
    for number, host in enumerate(hosts):
        words = ["torchrun", f"--nproc-per-node={host.ranks}"]
        if len(hosts) > 1:
            words += [f"--nnodes={len(hosts)}", f"--node-rank={number}"]
            words += [f"--master-addr={address}", f"--master-port={_PORT}"]
        if has_flags:  # or torchrun takes --n or --log for the start of one of its own
            words.append("--")
        variables = "".join(f"{name}={shlex.quote(v)} " for name, v in host.visible.items())
        where = f"  # on {' '.join(host.name.split())}" if host.name else ""
        lines.append(f"{variables}{shlex.join([*words, script])}{where}")
    return lines
