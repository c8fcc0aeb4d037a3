"""The handler of a communication hook's state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.training import search
from ddp_notebook.training.state import nested
from ddp_notebook.training.state.handler import Saved, State, StateHandler
from ddp_notebook.training.state.stateful import HostGeneratorHandler
from ddp_notebook.training.wrapper.wrapper_settings import POWER_SGD_TENSORS


class HookHandler(StateHandler):
    """The state of a DDP model's communication hook, such as PowerSGD's count of iterations.

    Its fields are its numbers and flags. They usually decide which collectives the hook issues, so
    the ranks must agree on them. Its tensors, such as the errors that compression has left, are
    each rank's own.
    """

    kind = "hook"
    description = "its hook's state"
    tracked = False  # its numbers are put back and copied by rules of their own

    @classmethod
    def of(cls, ddp: Any) -> "HookHandler | None":
        """The handler of what was registered with a model's hook, unless that is just a group."""
        state = torch_ddp.hook_state(ddp)
        return None if state is None or isinstance(state, dist.ProcessGroup) else cls(state)

    def read(self, *, shared_only: bool = True) -> State:
        return {key: each for key, each in self._fields() if type(each) in (int, float, bool)}

    def write(self, state: State) -> None:
        present = self.read()
        for key, number in state.items():
            if number is not nested.LEFT and present.get(key) != number:
                self._set(key, number)

    def saved(self, names: Mapping[int, str]) -> Saved:
        """Its numbers, its random generators and its tensors."""
        kept = {key: each for key, each in self._fields() if _is_saved(each)}
        ranks, kind = dist.get_world_size(), type(self.value).__name__
        return {"class": kind, "ranks": ranks, "fields": kept}

    def fits(self, saved: Saved | None) -> bool:
        return saved is not None and saved["class"] == type(self.value).__name__

    def assign(self, saved: Saved, device: torch.device | None = None) -> None:
        own = dict(self._fields())
        for key, each in saved["fields"].items():
            if key in own:
                moved = nested.rebuilt(each, lambda m: m.to(device) if torch.is_tensor(m) else m)
                self._set(key, nested.updated(own[key], moved, set()))
        if saved["ranks"] != dist.get_world_size():
            self.drop_compression_memory()

    def inexact(self, saved: Saved) -> str:
        if saved["ranks"] == dist.get_world_size() or saved["class"] != "PowerSGDState":
            return ""
        return "PowerSGD's errors were each rank's own, so they start from zero."

    def has_own_tensors(self, state: State) -> bool:
        return any(map(torch.is_tensor, torch_nn.tree_leaves(dict(self._fields()))))

    def drop_compression_memory(self) -> bool:
        """Have PowerSGD start its tensors afresh. Returns whether there were any."""
        if not torch_nn.is_instance(self.value, "PowerSGDState"):
            return False
        had = self.has_own_tensors({})
        for name in POWER_SGD_TENSORS:
            getattr(self.value, name).clear()
        self.value.rng.seed(self.value.iter)  # the ranks must draw the same projections
        return had

    def _set(self, key: Any, value: Any) -> None:
        if isinstance(self.value, dict | list):
            self.value[key] = value
        else:
            setattr(self.value, key, value)

    def _fields(self) -> Iterable[tuple[Any, Any]]:
        plain = isinstance(self.value, dict | list)
        return nested.items(self.value if plain else search.attributes(self.value))


def _is_saved(field: Any) -> bool:
    """Whether it is a random generator, or numbers and tensors. A group or a function is not."""
    leaves = torch_nn.tree_leaves(field)
    plain = all(type(each) in (int, float, bool) or torch.is_tensor(each) for each in leaves)
    return plain or HostGeneratorHandler.accepts(field)
