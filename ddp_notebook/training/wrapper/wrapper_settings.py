"""Reads a DDP wrapper's settings and hooks, so that a new wrapper of its module can have them."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import c10d, dynamo, torch_ddp, torch_nn
from ddp_notebook.training import model_records
from ddp_notebook.training.compile.capture import is_ours

POWER_SGD_TENSORS = ("error_dict", "p_memory_dict", "q_memory_dict")


@dataclass(frozen=True)
class WrapperSettings:
    """The settings with which a model is wrapped. For one that is not, `wrap`'s defaults."""

    ddp: DistributedDataParallel | None
    compile_options: dict[str, Any]

    @classmethod
    def of(cls, model: torch.nn.Module) -> "WrapperSettings":
        """The settings of a wrapper, or of the wrapper that this module is in."""
        watched = model_records.find(model)
        ddp = watched.ddp if watched else torch_nn.uncompiled(model)
        ddp = ddp if isinstance(ddp, DistributedDataParallel) else None
        if is_ours(ddp):
            return cls(ddp, dict(vars(ddp)["_compile_options"]))
        layers = (m for m in (model, ddp, getattr(ddp, "module", None)) if m is not None)
        return cls(ddp, next(map(dynamo.options_of, filter(dynamo.is_compiled, layers)), {}))

    @property
    def switches(self) -> dict[str, Any]:
        """DDP's keywords that are not at their defaults, apart from the caps and the group."""
        return torch_ddp.changed_keywords(self.ddp) if self.ddp else {}

    @property
    def caps(self) -> dict[str, Any]:
        """The keywords that give the wrapper's caps."""
        if self.ddp is None or self.ddp.bucket_bytes_cap_default:
            return {}
        caps = [cap / 2**20 for cap in torch_ddp.bucket_caps(self.ddp)]
        return {"bucket_cap_mb_list": caps} if len(caps) > 1 else {"bucket_cap_mb": caps[0]}

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The wrapper's group, unless it is the default one."""
        own = self.ddp.process_group if self.ddp else None
        return None if own is dist.group.WORLD else own

    @property
    def has_hooks(self) -> bool:
        return bool(self.ddp and torch_ddp.has_hooks(self.ddp))

    def give_hooks(self, new: DistributedDataParallel, *, trial: bool) -> list[str]:
        """Register the wrapper's hooks on `new`, and return what could not be kept.

        For a `trial` a hook gets a copy of its state, so that the user's is not advanced.
        """
        if self.ddp is None:
            return []
        lost = torch_ddp.unportable_settings(self.ddp)
        torch_ddp.copy_plain_hooks(self.ddp, new)
        for hook, state in torch_ddp.comm_hooks(self.ddp):
            name = f"the communication hook {getattr(hook, '__name__', hook)}"
            if trial and torch_ddp.steps_an_optimizer(hook):
                lost.append(f"{name}, which would step your optimizer")
                continue
            try:
                state = _copied(state) if trial else state
            except Exception as error:  # the state is the user's, and may hold anything
                lost.append(f"{name}, whose state cannot be copied ({error})")
                continue
            _fit_to_new_buckets(state)
            new.register_comm_hook(state, hook)
        return lost


def _copied(state: Any) -> Any:
    shared = {id(group): group for group in c10d.live_groups()}
    if torch_nn.is_instance(state, "PowerSGDState"):  # its own copy drops the group, and logs so
        made = object.__new__(type(state))
        empty: dict[str, Any] = {name: {} for name in POWER_SGD_TENSORS}
        vars(made).update(copy.deepcopy({**vars(state), **empty}, shared))
        return made
    return copy.deepcopy(state, shared)


def _fit_to_new_buckets(state: Any) -> None:
    """PowerSGD keeps tensors for each bucket, and must not compress until the buckets are final."""
    if torch_nn.is_instance(state, "PowerSGDState"):
        for name in POWER_SGD_TENSORS:
            getattr(state, name).clear()
        state.iter = min(state.iter, max(0, state.start_powerSGD_iter - 2))
