"""The handler of optimizers."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import torch_nn
from ddp_notebook.training.model_records import managed, optimized
from ddp_notebook.training.state import nested, placeholders
from ddp_notebook.training.state.handler import Saved, State, StateHandler
from ddp_notebook.training.state.modules import live_models, not_private

_SAME_ORDER = "Make it from the same parameters, in the same order."


class OptimizerHandler(StateHandler):
    """An optimizer. Its fields are the "settings" of each group and the "state" of each parameter.

    Each rank of a ZeroRedundancyOptimizer saves and loads its own part.
    """

    types = (Optimizer,)
    stored_as = "optimizer"

    @property
    def kind(self) -> str:
        groups = getattr(self.value, "param_groups", ())
        shards = (torch_nn.is_shard(p) for group in groups for p in group["params"])
        return "sharded" if self._is_zero or any(shards) else "optimizer"

    @property
    def optimizer(self) -> Any:
        return self.value

    @property
    def may_refuse(self) -> bool:
        return torch_nn.optimizer_has_own_loading(self._holder)

    def read(self, *, shared_only: bool) -> State:
        """`shared_only` omits what it keeps for parameters outside its DDP models."""
        if self.kind == "sharded":
            return {}
        parameters = optimized(self.value)
        wanted = set(map(id, filter(not_private(), parameters)))
        if shared_only and not self.tracked:
            wanted = wanted & {id(p) for m in live_models() for p in managed(m).values()} or wanted
        settings = [
            {} if wanted.isdisjoint(map(id, group["params"])) else _settings(group)
            for group in self.value.param_groups
        ]
        state = [self.value.state.get(p, {}) if id(p) in wanted else None for p in parameters]
        return {"settings": settings, "state": state}

    def check(self, state: State) -> None:
        sizes = {"settings": len(self.value.param_groups), "state": len(optimized(self.value))}
        if any(each is not nested.LEFT and sizes[n] != len(each) for n, each in state.items()):
            raise self._misfit()

    def write(self, state: State) -> None:
        fields = {name: each for name, each in state.items() if each is not nested.LEFT}
        own, written = self.value.state, set[int]()
        for group, new in zip(self.value.param_groups, fields.get("settings", ()), strict=False):
            nested.updated(group, dict.fromkeys(group, nested.LEFT) | new, written)
        for parameter, entry in zip(optimized(self.value), fields.get("state", ()), strict=False):
            if entry:
                nested.updated(own[parameter], entry, written)
            elif entry is not None:
                own.pop(parameter, None)

    def has_own_tensors(self, state: State) -> bool:
        return None in state.get("state", ())

    def tensors(self) -> Iterable[Any]:
        """Its tensors, apart from the parameters. Some optimizers keep lists of them."""
        own = vars(self.value)
        entries = [*map(_settings, own.get("param_groups", ())), *own.get("state", {}).values()]
        return [leaf for leaf in torch_nn.tree_leaves(entries) if isinstance(leaf, torch.Tensor)]

    def host_state(self) -> Callable[[], None]:
        """The function raises LookupError if the optimizer has since replaced a device's tensor."""
        optimizer, stateful = self.value, list(self.value.state)
        entries = (*optimizer.param_groups, *optimizer.state.values())
        snapshot = nested.HostSnapshot(entries, elements=1, weak=True, skip="params")

        def put_back() -> None:
            for parameter in optimizer.state.keys() - stateful:
                del optimizer.state[parameter]
            snapshot.put_back()

        return put_back

    def saved(self, names: Mapping[int, str]) -> Saved:
        parameters = optimized(self.value)
        state = Optimizer.state_dict(self.value) if self._is_zero else self.value.state_dict()
        if self._is_zero:
            own = self._holder.state
            state["state"] = {n: own[p] for n, p in enumerate(parameters) if p in own}
        return {
            "state": state,
            "class": type(self._holder).__name__,
            "zero": self._is_zero,
            "shapes": self._shapes(),
            "names": [names.get(id(each)) for each in parameters],
        }

    def replicated(self, parameters: set[int]) -> Iterable[torch.Tensor]:
        for parameter, state in self._holder.state.items():
            whole = torch.is_tensor(parameter) and not torch_nn.is_dtensor(parameter)
            if whole and parameter.data_ptr() in parameters:
                yield from nested.tensors_in(state)

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        found, parameters = {}, optimized(self.value)
        for n, state in saved["state"].get("state", {}).items():
            held = placeholders.leaves(state, f"{self.name}.state.{n}", placeholders.is_placeholder)
            for path, leaf in held.items() if type(n) is int else ():
                if leaf["shape"] == tuple(parameters[n].shape):
                    found[path] = parameters[n]
        return found

    def places(self, saved: Saved) -> dict[str, torch.Tensor]:
        """The state that it has already, as when a run goes back to its last checkpoint."""
        found, parameters = {}, optimized(self.value)
        held = (*parameters, *nested.tensors_in(list(self._holder.state.values())))
        users = Counter(nested.storage_of(torch_nn.local_part(each.detach())) for each in held)
        for n, state in saved["state"].get("state", {}).items():
            own = self._holder.state.get(parameters[n]) if type(n) is int else None
            for key, tensor in own.items() if type(own) is dict and type(state) is dict else ():
                leaf = state.get(key)
                if placeholders.is_placeholder(leaf) and placeholders.is_stored_apart(tensor):
                    alone = users[nested.storage_of(torch_nn.local_part(tensor))] == 1
                    if alone and (tensor.shape, tensor.dtype) == (leaf["shape"], leaf["dtype"]):
                        found[f"{self.name}.state.{n}.{key}"] = tensor
        return found

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        """Compares its class, and its parameters' shapes and names."""
        self._require_class(own, self._holder)
        self._require_shapes(own["shapes"])
        parameters = optimized(self.value)
        for n, (parameter, then) in enumerate(zip(parameters, own["names"], strict=True)):
            if (now := names.get(id(parameter))) and then and now != then:
                raise ValueError(
                    f"{self.name}'s parameter {n} is {now}, and was {then} when it was saved. "
                    + _SAME_ORDER
                )
        if not (own["zero"] or self._is_zero):
            return own
        parts, held = everyones() if own["zero"] else [own], set(map(id, optimized(self._holder)))
        states = (item for part in parts for item in part["state"]["state"].items())
        mine = {n: state for n, state in states if id(parameters[n]) in held}
        return own | {"state": own["state"] | {"state": mine}}

    def assign(self, saved: Saved) -> None:
        groups = zip(self.value.param_groups, saved["state"]["param_groups"], strict=False)
        for own, group in groups:
            if torch.is_tensor(own.get("lr")) and torch.is_tensor(group.get("lr")):
                group["lr"] = group["lr"].to(own["lr"].device)
        self._holder.state.clear()
        self.value.load_state_dict(saved["state"])
        if self._is_zero:
            self.value.state.clear()  # a second copy, which it never uses

    @property
    def _is_zero(self) -> bool:
        return torch_nn.is_instance(self.value, "ZeroRedundancyOptimizer")

    @property
    def _holder(self) -> Any:
        return self.value.optim if self._is_zero else self.value

    def _shapes(self) -> list[list[tuple[int, ...]]]:
        return [[tuple(p.shape) for p in group["params"]] for group in self.value.param_groups]

    def _require_shapes(self, saved: list[list[tuple[int, ...]]]) -> None:
        ours = self._shapes()
        if (now := list(map(len, ours))) != (then := list(map(len, saved))):
            raise ValueError(
                f"{self.name}'s groups have {now} parameters, and were saved with {then}. "
                + _SAME_ORDER
            )
        for group, pair in enumerate(zip(ours, saved, strict=True)):
            for n, (shape, before) in enumerate(zip(*pair, strict=True)):
                if shape != before:
                    raise ValueError(
                        f"{self.name}.param_groups[{group}]['params'][{n}] has the shape "
                        f"{list(shape)}, and was saved with {list(before)}. {_SAME_ORDER}"
                    )


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in group.items() if key != "params"}
