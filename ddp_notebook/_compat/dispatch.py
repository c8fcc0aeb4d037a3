"""Adapters for torch's dispatcher, through which each operator of a forward and backward passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass
class Operation:
    """One call of an operator, which has not run yet."""

    _operator: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The operator's name without its namespace and overload, such as ``bernoulli_``."""
        return str(self._operator._schema.name).rpartition("::")[2]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._operator.tags

    @property
    def is_collective(self) -> bool:
        return "c10d" in self._operator.namespace

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name. Those at their defaults may be missing."""
        return dict(zip(self._names(), self._args, strict=False)) | self._kwargs

    @property
    def written(self) -> list[torch.Tensor]:
        """The tensors that it changes in place."""
        declared = self._operator._schema.arguments
        names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
        found = tree_leaves([self.arguments.get(name) for name in names])
        return list(filter(torch.is_tensor, found))

    def group_name(self) -> str | None:
        """The name of a collective's process group."""
        given = self.arguments
        group: Any = given.get("process_group", given.get("group_name"))
        if isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        return group if group is None or isinstance(group, str) else str(group.group_name)

    def run(self, **changes: Any) -> Any:
        """Run it, with other values for some of its `arguments`."""
        if not changes:
            return self._operator(*self._args, **self._kwargs)
        args = [changes.get(n, v) for n, v in zip(self._names(), self._args, strict=False)]
        return self._operator(*args, **{n: changes.get(n, v) for n, v in self._kwargs.items()})

    def _names(self) -> list[str]:
        return [each.name for each in self._operator._schema.arguments]


class Intercepted(TorchDispatchMode):
    """A context in which `handler` runs each operator and returns its result, also in backward."""

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Operation], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        return self._handler(Operation(func, args, kwargs or {}))
