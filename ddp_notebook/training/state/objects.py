"""Finds this rank's training objects, under keys that are the same on the other ranks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_nn
from ddp_notebook.logs import observing
from ddp_notebook.training import search
from ddp_notebook.training.model_records import DDPRecord
from ddp_notebook.training.state import declarations, nested, relations
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.training.state.hooks import HookHandler
from ddp_notebook.training.state.modules import ModuleHandler, live_models
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.state.tracking import handler_by_type, handler_for


class TrainingObjects:
    """A view of all training state: what the registry has seen made, and what `variables` lead to.

    An object's key says when it was made or tracked, where we saw that happen. Otherwise it is its
    path from the outermost variable: `runs[0].ema`, and not `run.ema`, which changes in a loop.
    """

    def __init__(
        self, variables: Callable[[], Mapping[str, Any]], registry: ObjectRegistry
    ) -> None:
        self._variables, self.registry = variables, registry

    def key(self, record: DDPRecord) -> str:
        return self.registry.key(record.ddp) or f"model {record.made}"

    def models(self) -> dict[str, tuple[DDPRecord, DistributedDataParallel]]:
        """Each DDP model's record, and the wrapper, which so stays alive."""
        return {self.key(record): (record, ddp) for record, ddp in live_models().items()}

    def everything(self) -> dict[str, StateHandler]:
        """All the objects, DDP models first. None is collected while the result is held."""
        variables, inside = dict(sorted(self._variables().items())), set[int]()
        held = list(search.walk(variables, inside))
        paths = _paths(held)
        outer = {name: value for name, value in variables.items() if id(value) not in inside}
        places = paths | (_paths(search.walk(outer)) if len(outer) < len(variables) else {})
        objects: dict[str, StateHandler] = {
            k: ModuleHandler(m) for k, (_, m) in self.models().items()
        }
        for key, model in list(objects.items()):
            inner = torch_nn.uncompiled(model.value.module)
            model.name = paths.get(id(model.value)) or paths.get(id(inner), "")
            if hook := HookHandler.of(model.value):
                objects[f"{key} hook"], hook.name = hook, paths.get(id(hook.value), "")
        tracked = declarations.live()
        owners = {paths[id(t)] + sign: t for t in tracked if id(t) in paths for sign in ".["}
        loose = (value for path, value in held if not _is_part(value, path, owners))
        values = [*self.registry.with_keys(), *tracked, *map(torch_nn.uncompiled, loose)]
        known = {id(each.value) for each in objects.values()}
        known |= {id(inner) for value in values for inner in torch_nn.inner_objects(value)}
        for value in values:
            if id(value) in known:
                continue
            known.add(id(value))
            path, place = paths.get(id(value), ""), places.get(id(value), "")
            with observing(path):
                handler = (handler_for if declarations.of(value) else handler_by_type)(value, path)
                if handler.kind == "value" and not handler.tracked:
                    if (weights := relations.WeightsHandler(value, path)).tensors():
                        objects[place] = weights
                elif handler.kind != "model":
                    objects[self.registry.key(value) or place] = handler
        return objects


def _is_part(value: Any, path: str, owners: Mapping[str, Any]) -> bool:
    """Whether a tracked object, which is under one of these paths, reads and writes this value."""
    above = [owner for prefix, owner in owners.items() if path.startswith(prefix)]
    if above and isinstance(handler := handler_by_type(value), ModuleHandler):
        with observing(path):
            read = {nested.storage_of(t) for each in above for t in handler_for(each).tensors()}
            return read.issuperset(map(nested.storage_of, torch_nn.parameters_in(handler.value)))
    return bool(above)


def _paths(held: Iterable[tuple[str, Any]]) -> dict[int, str]:
    return {id(torch_nn.uncompiled(value)): path for path, value in reversed(list(held))}
