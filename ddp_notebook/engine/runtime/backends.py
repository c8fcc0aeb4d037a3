"""Refuses a cell's process group if recovery could not abort its backend."""

from typing import Any

from ddp_notebook._compat import c10d, patches
from ddp_notebook.records.launch import backend_refusal


def install() -> None:
    """Call this after the other patches of `new_group`, so that no rank waits before it raises."""
    patches.new_group.wrap(_new_group)


def _new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    _, _, _, backend, _, _ = c10d.new_group_arguments(args, kwargs)
    if why := backend_refusal(backend):
        raise ValueError(f"backend={backend!r}: {why}")
    return original(*args, **kwargs)
