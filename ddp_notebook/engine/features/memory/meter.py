"""Divides a rank's memory among what holds it. Nothing here waits for the device."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from keyword import iskeyword
from types import FrameType
from typing import Any

import torch

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.engine.features.memory.ownership import freed_by_deleting
from ddp_notebook.engine.features.memory.storages import Search, Storages
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.runtime import memory_totals
from ddp_notebook.engine.runtime.tracebacks import is_hidden
from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import DDPRecord, optimized
from ddp_notebook.views.frontend import any_shell

_MOST_VARIABLES = 20
_MOST_SPARE = 3
_OUTPUTS = ("_", "__", "___", "_oh")


@dataclass(eq=False)
class Meter:
    """The maker of `MemoryUse`. `peak` gives that of the last step."""

    _variables: Variables
    _device: torch.device
    _peak: Callable[[], int | None]

    def measure(self, error: BaseException | None, *, running: bool = False) -> MemoryUse:
        """`error` is the one whose frames are kept. A `running` cell's frames may hold models."""
        use = self._divide(error, running=running)  # its references are gone once it returns
        typeable = (n for n in use.spare_variables if n.isidentifier() and not iskeyword(n))
        namespace, frames = self._variables.namespace, _frames_of(error)
        freed = {
            name: freed_by_deleting(name, namespace, self._device, frames)
            for name in list(typeable)[:_MOST_SPARE]
        }
        return replace(use, spare_variables=_largest(freed))

    def _divide(self, error: BaseException | None, *, running: bool) -> MemoryUse:
        """Its `spare_variables` are all those that hold nothing of the training's."""
        namespace, own = self._variables.namespace, self._variables.own()
        hosts = [namespace, any_shell(), getattr(any_shell(), "kernel", None)]
        search, counted = Search(self._device, hosts), set[int]()
        # Models first, so that their parameters count for them and not for their optimizers.
        names = sorted(own, key=lambda name: not issubclass(type(own[name]), torch.nn.Module))
        by_name = {name: search.under(own[name]) for name in names}
        held = set(map(id, search.modules))
        in_use = [w for w in model_records.live() if id(w.ddp) in held or (running and w.forwards)]
        search.under(*(watched.ddp for watched in in_use))

        def take(storages: Storages) -> int:
            new = storages.keys() - counted
            counted.update(new)
            return sum(storages[address] for address in new)

        parameters = [p for m in search.modules for p in torch_nn.own_parameters(m)]
        parameters += [p for each in search.optimizers for p in _parameters_of(each)]
        views = {id(p) for w in in_use if w.ddp.gradient_as_bucket_view for p in w.parameters}
        gradients = [(id(p) in views, p.grad) for p in parameters if p.is_leaf]
        states = torch_nn.tree_leaves(
            [list(vars(o).get("state", {}).values()) for o in search.optimizers]
        )
        take(search.of_tensors(grad for is_view, grad in gradients if is_view))
        training: dict[str, Any] = {
            "parameters": take(search.of_tensors(parameters)),
            "gradients": take(search.of_tensors(grad for _, grad in gradients)),
            "optimizer": take(search.of_tensors(states)),
            "buckets": sum(map(self._buckets, in_use)),
        }
        spare = {name: take(storages) for name, storages in by_name.items()}
        tensors = sum(spare.values())
        stale = self._stale(lambda *roots: take(search.under(*roots)), in_use, error)
        counted.clear()
        variables = _largest({name: take(storages) for name, storages in by_name.items()})
        whole = memory_totals.of(self._device)
        other = max(0, whole.in_use - sum(training.values()) - tensors - sum(stale.values()))
        return MemoryUse(
            device=str(self._device),
            **training,
            tensors=tensors,
            stale=stale,
            other=other,
            cache=whole.cache,
            capacity=whole.capacity,
            peak=self._peak(),
            variables=variables,
            spare_variables={
                n: size for n, size in _largest(spare).items() if size == variables.get(n)
            },
            copied_gradients=sum(
                self._buckets(w) for w in in_use if not w.ddp.gradient_as_bucket_view
            ),
            other_processes=whole.other_processes,
            device_id=whole.device_id,
        )

    def _stale(
        self,
        take: Callable[..., int],
        in_use: list[DDPRecord],
        error: BaseException | None,
    ) -> dict[str, int]:
        namespace = self._variables.namespace
        old = [watched for watched in model_records.everything() if watched not in in_use]
        numbered = [v for name, v in namespace.items() if name[:1] == "_" and name[1:].isdecimal()]
        found = {
            "output": take(*(namespace.get(name) for name in _OUTPUTS), *numbered),
            "traceback": take(*_locals_of(error), *_locals_of(getattr(sys, "last_value", None))),
            "wrapper": take(*(watched.ddp for watched in old)) + sum(map(self._buckets, old)),
        }
        return {holder: size for holder, size in found.items() if size}

    def _buckets(self, watched: DDPRecord) -> int:
        here = (p for p in watched.parameters if p.device == self._device)
        return sum(p.nbytes for p in here) if torch_ddp.has_reducer(watched.ddp) else 0


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return optimized(optimizer) if "param_groups" in vars(optimizer) else []


def _frames_of(error: BaseException | None) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))
    own = (f for f in frames if f.f_code.co_name != "<module>")
    return list(dict.fromkeys(f for f in own if not is_hidden(f.f_code.co_filename)))


def _locals_of(error: BaseException | None) -> Iterable[Any]:
    for frame in _frames_of(error):
        with contextlib.suppress(RuntimeError):
            yield from list(frame.f_locals.values())


def _largest(sizes: dict[str, int]) -> dict[str, int]:
    ordered = sorted(sizes.items(), key=lambda item: -item[1])[:_MOST_VARIABLES]
    return {name: size for name, size in ordered if size}
