"""Lets a script that was written for torchrun run in a cell, whose group exists already."""

import functools
import inspect
import os
import re
import sys
from typing import Any

import torch.distributed as dist

from ddp_notebook._compat import patches

_MAIN_GUARD = re.compile(r"""^if +__name__ *== *["']__main__["']""", re.MULTILINE)
FORKED = (
    "This process is a fork of a rank. It cannot use that rank's process group, nor start another. "
    "%%ddp has made the ranks already, so call your function directly, with `rank` and "
    "`world_size`. For processes of your own, use the start method 'spawn'."
)


def install() -> None:
    """Make the user's calls that form or destroy the default group leave ours as it is."""
    pid = os.getpid()
    patches.init_group.wrap(functools.partial(_init, pid))
    patches.destroy_group.wrap(_destroy)
    patches.start_method.wrap(lambda choose, method, force=True: choose(method, True))
    # torchrun says with a variable that the store exists. Child processes would inherit that, and
    # then none would host the store for a group of their own.
    patches.store_exists.wrap(lambda ask: ask() or os.getpid() == pid)


def ended_well(code: str, error: BaseException) -> bool:
    """Whether a pasted script has only said that it is done, as ``sys.exit(main())`` does."""
    clean = isinstance(error, SystemExit) and error.code in (None, 0)
    return clean and bool(_MAIN_GUARD.search(code))


def _init(pid: int, original: Any, /, *args: Any, **kwargs: Any) -> None:
    if not dist.is_initialized():
        original(*args, **kwargs)
        return
    if os.getpid() != pid:
        raise RuntimeError(FORKED)
    asked = inspect.signature(original).bind(*args, **kwargs).arguments
    for name, actual in (("world_size", dist.get_world_size()), ("rank", dist.get_rank())):
        if asked.get(name, -1) not in (-1, None, actual):
            raise ValueError(
                f"init_process_group was given {name}={asked[name]!r}, but here it is {actual}. "
                "Leave the argument out, or change the number of ranks with %ddp restart -n N."
            )
    ours, theirs = str(dist.get_backend()), str(asked.get("backend") or "").lower()
    if theirs not in ("", ours):
        print(
            f"init_process_group asked for {theirs}. The ranks keep their {ours} group; "
            f"to change it, use %ddp restart --backend {theirs}",
            file=sys.stderr,
        )


def _destroy(original: Any, group: Any = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        original(group)
