"""The lines that `save` and `load` print on rank 0."""

import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import search
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.containers import ContainerHandler
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.views.words import alike, listed, ranks_text, size

_MOST_MEMBERS = 64  # a larger dict holds data, and not counts
_said: set[tuple[Any, ...]] = set()


def summary(what: str, names: Iterable[str], place: str, nbytes: int, seconds: float) -> None:
    """In a notebook, say in one line what was written or read."""
    ipython = sys.modules.get("IPython")
    if dist.get_rank() == 0 and ipython and ipython.get_ipython():
        objects = listed(list(names), 8) or "the random generators"
        print(f"{what} {objects} {place} ({size(nbytes)}, {seconds:.2f} s).")


def warn(verb: str, text: str, *, once_for: tuple[Any, ...] = ()) -> None:
    """Print a note. With `once_for`, a loop that saves does not repeat it."""
    if text and dist.get_rank() == 0 and once_for not in _said:
        print(f"{verb}: {text}", file=sys.stderr)
        _said.update([once_for] if once_for else ())


def counts_of(handlers: Iterable[StateHandler]) -> dict[str, int]:
    """By path, the whole numbers that may count steps, apart from those declared a rank's own."""
    found: dict[str, Any] = {}
    for each in (handler for handler in handlers if not handler.per_rank):
        value = each.value
        if isinstance(value, torch.optim.Optimizer):
            step: Any = next(iter(value.state.values()), {})
            step = step.get("step") if isinstance(step, dict) else None
            found[f"{each.name}'s step"] = (
                step.item() if torch.is_tensor(step) and not step.ndim else step
            )
        elif each.kind == "scheduler":
            found[f"{each.name}.last_epoch"] = vars(value).get("last_epoch")
        elif isinstance(each, ContainerHandler) and not isinstance(value, list):
            members = list(search.members(value))[:_MOST_MEMBERS]
            found |= {each.name + at: member for at, member in members if type(member) is int}
        elif type(value) is int:
            found[each.name] = value
    return {path: int(n) for path, n in found.items() if type(n) in (int, float) and n % 1 == 0}


def warn_of_unequal(counts: Sequence[Mapping[str, int]], folder: Path) -> None:
    """Name the numbers in which the ranks differ, given each rank's `counts_of`."""
    unequal = {}
    for path in counts[0]:
        groups = alike({rank: own[path] for rank, own in enumerate(counts) if path in own})
        if len(groups) > 1:
            places = [f"{n} on {ranks_text(ranks)}" for n, ranks in groups.items()]
            unequal[path] = f"{path} is {listed(places, 4)}"
    if unequal:
        warn(
            "save",
            f"the ranks' counts differ: {'; '.join(list(unequal.values())[:4])}. Each rank will "
            "resume with its own. If they should agree, give all ranks one rank's state, as "
            "`%ddp sync` does, and save again.",
            once_for=(folder, *unequal),
        )
    else:  # a later difference is news
        _said.difference_update([each for each in _said if each[0] == folder])


def warn_of_metrics(models: Iterable[StateHandler]) -> None:
    """Name a metric of torchmetrics' whose state is not in its `state_dict`, as by default."""
    for each in models:
        if hasattr(type(each.value), "persistent") and not each.saved({})["state"]:
            warn(
                "save",
                f"{each.name}'s state_dict is empty, so none of it was saved. Call "
                f"`{each.name}.persistent(True)` where you make it.",
                once_for=("empty", each.name),
            )


def warn_of_tracked(handlers: Sequence[StateHandler]) -> None:
    """Name the caller's tracked variables that a checkpoint with an optimizer lacks."""
    if not (declarations.live() and any(each.stored_as == "optimizer" for each in handlers)):
        return
    values = {each.name: torch_nn.uncompiled(each.value) for each in handlers}
    saved = {id(torch_nn.uncompiled(each)) for _, each in search.walk(values)}
    left = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "__main__":
            for name, value in list(frame.f_locals.items()):
                if declarations.of(value) and id(value) not in saved and name[0] != "_":
                    left[id(value)] = name
    if names := sorted(left.values()):
        arguments = ", ".join(f"{name}={name}" for name in names)
        warn(
            "save",
            f"the checkpoint lacks {listed(names)}, which you track. To resume with all of your "
            f"state, add `{arguments}` to save and to load.",
            once_for=("tracked", *names),
        )
