"""Keeps track of the live models, optimizers, schedulers and scalers, wherever they are held."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import c10d, patches
from ddp_notebook._compat.patching import attributes_kept, never_compile
from ddp_notebook.training import model_records
from ddp_notebook.training.state import declarations


class ObjectRegistry:
    """The record of the training objects that this process makes. It keeps none of them alive.

    Each gets a key: the job, its class, and how many like it that job had made. Ranks that run the
    same code give the same keys. With `modules`, plain modules are noted too, but get no key.
    """

    def __init__(self, *, modules: bool) -> None:
        self._all: Any = WeakIdKeyDictionary()
        self._new: Any = WeakIdKeyDictionary()
        self._keys: Any = WeakIdKeyDictionary()
        self.on_optimizer: Callable[[], None] = lambda: None
        self.begin_job(-1)
        model_records.on_new.append(self._on_wrapper)
        declarations.on_new.append(self._on_tracked)
        if modules:
            register_module_parameter_registration_hook(self._on_parameter)
            patches.module_copy.wrap(self._noting)  # deepcopy and pickle
        patches.constructors.wrap(self._noting)

    def begin_job(self, job: int) -> None:
        self._job, self._counts = job, Counter[str]()

    @property
    def made_any(self) -> bool:
        """Whether the job has given any object a key."""
        return bool(self._counts)

    def job_kept(self) -> AbstractContextManager[None]:
        """Other jobs may run within the block, and then this one goes on."""
        return attributes_kept(self, "_job", "_counts")

    def key(self, value: Any) -> str | None:
        key: str | None = self._keys.get(value) if type(value).__weakrefoffset__ else None
        return key or (declared.key if (declared := declarations.of(value)) else None)

    def with_keys(self) -> list[Any]:
        """The objects that have a key, oldest first."""
        return list(self._keys)

    def give_key(self, value: Any, scope: str = "") -> None:
        """Give an object the next key, unless it has one."""
        if value not in self._keys:
            self._keys[value] = self._next_key(f"{type(value).__name__}{scope}")

    def take_key(self, value: Any, key: str) -> None:
        """Give an object the key that its counterpart has on another rank."""
        for other in [other for other, own in self._keys.items() if own == key]:
            del self._keys[other]
        for each in filter(None, map(declarations.of, declarations.live())):
            each.key = None if each.key == key else each.key
        weak = type(value).__weakrefoffset__
        if (declared := declarations.of(value)) and not (weak and value in self._keys):
            declared.key = key
        elif weak:
            self._keys[value] = key

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    def everything(self) -> list[Any]:
        return list(self._all)

    def take_new(self) -> list[Any]:
        """The objects that were made, or given a parameter, since the last call."""
        new, self._new = self._new, WeakIdKeyDictionary()
        return list(new)

    def _next_key(self, scope: str) -> str:
        self._counts[scope] += 1
        return f"job {self._job} {scope} {self._counts[scope]}"

    def _on_tracked(self, declaration: declarations.Declaration, origin: str) -> None:
        declaration.key, self._new[declaration] = self._next_key(origin), None

    def _on_wrapper(self, record: model_records.DDPRecord, copied: bool) -> None:
        # Wrapping is a collective of its group. A copy may be made by one rank alone.
        members = c10d.members(record.ddp.process_group)
        self.give_key(record.ddp, f" {'copied' if copied else 'wrapped'} on {members}")

    @never_compile
    def _on_parameter(self, module: torch.nn.Module, *_: object) -> None:
        self._all[module] = self._new[module] = None

    def _noting(self, original: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        self._all[made] = self._new[made] = None
        if not isinstance(made, torch.nn.Module):
            self.give_key(made)
        if isinstance(made, Optimizer):
            self.on_optimizer()
