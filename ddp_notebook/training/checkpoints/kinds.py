"""What is saved of each kind of object, whether a saved state fits one, and how it is assigned."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.training import model_records, search
from ddp_notebook.training.checkpoints import placeholders
from ddp_notebook.training.data import loaders, resuming
from ddp_notebook.training.wrapped_parameters import parameters_of
from ddp_notebook.training.wrapping import unwrap
from ddp_notebook.views.words import listed

Saved = dict[str, Any]  # "state", with whatever else its kind adds


class Value:
    """A plain value, which `load` returns. This is also the base of the other kinds."""

    kind = "value"

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        self.parameter_names: Mapping[int, str] = {}  # by id, in the models that come with it

    def saved(self) -> Saved:
        for path, held in search.walk({self.name: self.value}):
            if _is_trained(held):
                raise TypeError(
                    f"{path} ({type(held).__name__}) would come back as a copy that is "
                    "tied to nothing. Give it a name of its own, as in save(path, opt0=opts[0])."
                )
        return {"state": self.value}

    def replicated(self, parameters: set[int]) -> Iterator[torch.Tensor]:
        """Its tensors that are equal on all ranks, if the parameters at these addresses are."""
        yield from ()

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        """By their paths, the tensors whose shapes and sharding the loaded ones must have."""
        return {self.name: self.value} if torch.is_tensor(self.value) else {}

    def choose(self, own: Saved, everyones: Callable[[], list[Saved]]) -> Saved:
        """What this rank is to load. Raises ValueError if that does not fit the object."""
        if not torch.is_tensor(self.value):
            raise TypeError(
                f"{self.name} is a plain value, which cannot be filled. Leave it out, and take it "
                f"from the result, as load(...)[{self.name!r}]."
            )
        if not placeholders.is_placeholder(own["state"]):
            raise ValueError(f"{self.name} was not saved as a tensor. Take it from the result.")
        if (then := own["state"]["dtype"]) != self.value.dtype:
            raise ValueError(f"{self.name} is {self.value.dtype}, and was saved as {then}.")
        return own

    def assign(self, saved: Saved) -> None:
        self.value.detach().copy_(saved["state"])

    def inexact(self, saved: Saved) -> str:
        """What keeps the run from going on exactly as it would have, if anything."""
        return ""


class Stateful(Value):
    """A scheduler, a scaler, or anything else with `state_dict` and `load_state_dict`."""

    kind = "stateful"

    def saved(self) -> Saved:
        return {"state": self.value.state_dict(), "class": type(self.value).__name__}

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        return placeholders.leaves(self.saved()["state"], self.name, torch_nn.is_dtensor)

    def choose(self, own: Saved, everyones: Callable[[], list[Saved]]) -> Saved:
        _require_class(self.name, own, self.value)
        scales = isinstance(self.value, torch.amp.GradScaler) and self.value.is_enabled()
        if scales and not own["state"]:
            raise ValueError(f"{self.name} was saved while disabled. Leave it out.")
        return own

    def assign(self, saved: Saved) -> None:
        self.value.load_state_dict(saved["state"])


class Generator(Stateful):
    kind = "generator"

    def saved(self) -> Saved:
        return {"state": self.value.get_state(), "class": "Generator"}

    def assign(self, saved: Saved) -> None:
        self.value.set_state(saved["state"])


class Model(Value):
    """A module, saved under the keys that it has without DDP and `torch.compile`."""

    kind = "model"

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        self.module, outer = unwrap(value), torch_nn.uncompiled(value)
        is_ddp = isinstance(outer, DistributedDataParallel)
        self._watched = model_records.of_any(outer) if is_ddp else model_records.find(outer)

    @property
    def averaged(self) -> set[int]:
        """The addresses of the parameters that DDP keeps equal on all ranks."""
        ddp = self._watched.ddp if self._watched else None
        if ddp is None or dist.get_world_size(ddp.process_group) < dist.get_world_size():
            return set()
        return {
            p.data_ptr() for p in parameters_of(ddp).values() if placeholders.is_stored_apart(p)
        }

    def first_nan(self) -> str | None:
        """The first parameter that has a NaN. A sum is the quickest way to one."""
        for name, parameter in self.module.named_parameters(self.name):
            local = torch_nn.local_part(parameter.detach())
            plain = placeholders.is_stored_apart(local) and local.itemsize > 1
            if plain and local.sum().isnan() and local.isnan().any():
                return torch_nn.plain_name(name)
        return None

    def settle_buckets(self) -> None:
        """Have DDP choose its final buckets now. This is a collective."""
        if self._watched and dist.get_world_size() > 2:
            torch_ddp.rebuild_buckets(self._watched.ddp)

    def saved(self) -> Saved:
        # Where a gradient lies in its bucket decides the order in which three or more are summed.
        many = self._watched and dist.get_world_size() > 2
        buckets = self._watched.rebuilt_layout() if self._watched and many else None
        return {"state": self._state(), "buckets": buckets}

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        found = placeholders.leaves(self._state(), self.name, torch.is_tensor)
        lazy = torch.nn.parameter.is_lazy
        # Extra state, and the buffers of a module that loads in its own way, may change shape.
        fixed = {name for name, _ in self.module.named_parameters(remove_duplicate=False)}
        for prefix, module in self.module.named_modules(remove_duplicate=False):
            if torch_nn.loads_as_usual(module):
                fixed.update(name for name, _ in module.named_buffers(prefix, recurse=False))
        keys = (f"{self.name}.{torch_nn.plain_name(name)}" for name in fixed)
        renamed = {key: each for key, each in found.items() if torch_nn.is_dtensor(each)}
        return renamed | {key: found[key] for key in keys if key in found and not lazy(found[key])}

    def choose(self, own: Saved, everyones: Callable[[], list[Saved]]) -> Saved:
        ours, theirs = self._state(), own["state"]
        lacking, extra = [k for k in ours if k not in theirs], [k for k in theirs if k not in ours]
        if lacking or extra:
            parts = [f"it lacks {listed(lacking)}"] * bool(lacking)
            parts += [f"it has {listed(extra)}, and the model does not"] * bool(extra)
            raise ValueError(
                f"The checkpoint does not fit {self.name}: {'; '.join(parts)}. Build the model as "
                "it was when it was saved."
            )
        return own

    def assign(self, saved: Saved) -> None:
        state = self.module.state_dict()  # which has the modules' versions
        state.update({key: saved["state"][torch_nn.plain_name(key)] for key in state})
        self.module.load_state_dict(state)
        watched, layout = self._watched, saved["buckets"] or [[]]
        positions = sorted(position for bucket in layout for position in bucket)
        if watched and positions == list(range(len(watched.parameters))):
            watched.layout = layout
            watched.renew_reducer()

    def _state(self) -> dict[str, Any]:
        return {torch_nn.plain_name(key): v for key, v in self.module.state_dict().items()}


class Optimizing(Value):
    """An optimizer. Each rank of a ZeroRedundancyOptimizer saves and loads its own part."""

    kind = "optimizer"

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        self._parameters = [p for group in value.param_groups for p in group["params"]]
        self._is_zero = torch_nn.is_instance(value, "ZeroRedundancyOptimizer")
        self._holder = value.optim if self._is_zero else value

    def saved(self) -> Saved:
        state = Optimizer.state_dict(self.value) if self._is_zero else self.value.state_dict()
        if self._is_zero:
            own = self._holder.state
            state["state"] = {n: own[p] for n, p in enumerate(self._parameters) if p in own}
        kind = type(self._holder).__name__
        return {"state": state, "class": kind, "zero": self._is_zero} | {
            "shapes": self._shapes(),
            "names": self._names(),
        }

    def replicated(self, parameters: set[int]) -> Iterator[torch.Tensor]:
        for parameter, state in self._holder.state.items():
            if torch.is_tensor(parameter) and _address(parameter) in parameters:
                yield from placeholders.leaves(state, "", torch.is_tensor).values()

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        found = {}
        for n, state in saved["state"].get("state", {}).items():
            held = placeholders.leaves(state, f"{self.name}.state.{n}", placeholders.is_placeholder)
            for path, leaf in held.items() if type(n) is int else ():
                if leaf["shape"] == tuple(self._parameters[n].shape):
                    found[path] = self._parameters[n]
        return found

    def choose(self, own: Saved, everyones: Callable[[], list[Saved]]) -> Saved:
        _require_class(self.name, own, self._holder)
        self._require_shapes(own["shapes"])
        for n, (now, then) in enumerate(zip(self._names(), own["names"], strict=True)):
            if now and then and now != then:
                raise ValueError(
                    f"{self.name}'s parameter {n} is {now}, and was {then} when it was saved. Make "
                    "it from the same parameters, in the same order."
                )
        if not (own["zero"] or self._is_zero):
            return own
        parts = everyones() if own["zero"] else [own]
        held = {id(p) for group in self._holder.param_groups for p in group["params"]}
        states = (item for part in parts for item in part["state"]["state"].items())
        mine = {n: state for n, state in states if id(self._parameters[n]) in held}
        return own | {"state": own["state"] | {"state": mine}}

    def assign(self, saved: Saved) -> None:
        for own, group in zip(
            self.value.param_groups, saved["state"]["param_groups"], strict=False
        ):
            if torch.is_tensor(own.get("lr")) and torch.is_tensor(group.get("lr")):
                group["lr"] = group["lr"].to(own["lr"].device)
        self._holder.state.clear()
        self.value.load_state_dict(saved["state"])
        if self._is_zero:
            self.value.state.clear()  # a second copy, which it never uses

    def _names(self) -> list[str | None]:
        return [self.parameter_names.get(id(each)) for each in self._parameters]

    def _shapes(self) -> list[list[tuple[int, ...]]]:
        return [[tuple(p.shape) for p in group["params"]] for group in self.value.param_groups]

    def _require_shapes(self, saved: list[list[tuple[int, ...]]]) -> None:
        ours, advice = self._shapes(), "Make it from the same parameters, in the same order."
        if (now := list(map(len, ours))) != (then := list(map(len, saved))):
            raise ValueError(
                f"{self.name}'s groups have {now} parameters, and were saved with {then}. {advice}"
            )
        for group, pair in enumerate(zip(ours, saved, strict=True)):
            for n, (shape, before) in enumerate(zip(*pair, strict=True)):
                if shape != before:
                    raise ValueError(
                        f"{self.name}.param_groups[{group}]['params'][{n}] has the shape "
                        f"{list(shape)}, and was saved with {list(before)}. {advice}"
                    )


class Loader(Value):
    kind = "loader"

    def saved(self) -> Saved:
        return {"state": None, "position": loaders.position_of(self.value)}

    def choose(self, own: Saved, everyones: Callable[[], list[Saved]]) -> Saved:
        now, then = resuming.length_of(self.value), own["position"]["length"]
        if own["position"]["batches"] is not None and now != then:
            raise ValueError(
                f"{self.name} has {now} samples, and was saved within a pass over {then}. Leave it "
                f"out, and call {self.name}.set_epoch({own['position']['next_epoch']}) instead."
            )
        seed = own["position"]["seed"]
        if isinstance(self.value, loaders.StreamLoader) and self.value.counter.seed != seed:
            raise ValueError(f"{self.name} had another seed. Make it again with seed={seed}.")
        positions = [each["position"] for each in everyones()]
        return own | {"position": resuming.agreed(own["position"], positions)}

    def assign(self, saved: Saved) -> None:
        loaders.resume_at(self.value, saved["position"])

    def inexact(self, saved: Saved) -> str:
        position = saved["position"]
        then, now = position["shape"], resuming.shape_of(self.value)
        if position["batches"] and isinstance(self.value, loaders.StreamLoader):
            taken = position["batches"]
            return f"{self.name} is a stream, so it reads and drops its first {taken:,} batches."
        if position["batches"] and (changed := [k for k in now if then[k] != dict(now)[k]]):
            return (
                f"{self.name} has another {' and '.join(changed)}. It goes on after the samples "
                "that were used, but its batches or its workers' random numbers differ."
            )
        return ""


def of_all(objects: Mapping[str, Any]) -> dict[str, Value]:
    """The handler of each object, by its name."""
    handlers = {name: of(name, value) for name, value in objects.items()}
    names = {
        id(parameter): torch_nn.plain_name(key)
        for model in handlers.values()
        if isinstance(model, Model)
        for key, parameter in model.module.named_parameters(model.name)
    }
    for each in handlers.values():
        each.parameter_names = names
    return handlers


def of(name: str, value: Any) -> Value:
    if isinstance(value, torch.nn.Module):
        return Model(name, value)
    if isinstance(value, Optimizer):
        return Optimizing(name, value)
    if isinstance(value, loaders.ShardedLoader) and loaders.counter_of(value) is not None:
        return Loader(name, value)
    if isinstance(value, torch.Generator):
        return Generator(name, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(name, value)
    if isinstance(value, DataLoader):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which does not know where it is in a pass. Make "
            "it with ddp_notebook.loader(dataset, ...), or leave it out."
        )
    return Value(name, value)


def _is_trained(value: Any) -> bool:
    if issubclass(type(value), torch.nn.Module):
        return bool(torch_nn.parameters_in(value))
    return issubclass(type(value), Optimizer | LRScheduler | DataLoader)


def _address(tensor: torch.Tensor) -> int:
    return 0 if torch_nn.is_dtensor(tensor) else tensor.data_ptr()


def _require_class(name: str, saved: Saved, value: Any) -> None:
    if saved["class"] != (kind := type(value).__name__):
        raise ValueError(
            f"{name}'s class is {kind}, and was {saved['class']} when it was saved. Leave it out."
        )
