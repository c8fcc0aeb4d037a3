"""The handlers of a tensor, of a dict, list or namespace, and of a communication hook's state."""

import argparse
import dataclasses
import numbers
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook.training import search
from ddp_notebook.training.state import declarations, nested, placeholders
from ddp_notebook.training.state.handler import Saved, State, StateHandler
from ddp_notebook.training.wrapper.wrapper_settings import POWER_SGD_TENSORS


class TensorHandler(StateHandler):
    """A tensor, which is its own one field. A checkpoint stores it as a plain value."""

    types = (torch.Tensor,)

    @property
    def kind(self) -> str:
        return "sharded" if self.tracked and torch_nn.is_shard(self.value) else "value"

    def read(self, *, shared_only: bool) -> State:
        return {} if torch_nn.is_shard(self.value) else {"state": self.value.detach()}

    def check(self, state: State) -> None:
        sent = nested.contents(state["state"])
        if sent is not nested.LEFT and sent.shape != self.value.shape:
            raise self._misfit()

    def write(self, state: State) -> None:
        if state["state"] is not nested.LEFT:
            nested.copy_into(self.value, state["state"])

    def tensors(self) -> Iterable[Any]:
        return [self.value]

    def host_state(self) -> Callable[[], None]:
        return nested.HostSnapshot((self.value,), elements=nested.SMALL_TENSOR, weak=False).put_back

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        return {self.name: self.value}

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        if not placeholders.is_placeholder(own["state"]):
            raise ValueError(f"{self.name} was not saved as a tensor. Take it from the result.")
        if (then := own["state"]["dtype"]) != self.value.dtype:
            raise ValueError(f"{self.name} is {self.value.dtype}, and was saved as {then}.")
        return own

    def assign(self, saved: Saved) -> None:
        self.write(saved)


class ContainerHandler(StateHandler):
    """A dict, list, namespace or dataclass of tensors and plain values, which may be nested.

    All that is one field, so a copy also adds and removes members. Those that are a rank's own,
    or of another type, are left as they are.
    """

    types = (dict, list, types.SimpleNamespace, argparse.Namespace)

    @classmethod
    def accepts(cls, value: Any) -> bool:
        kind = type(value)
        return super().accepts(value) or bool(
            kind.__dictoffset__ and dataclasses.is_dataclass(kind)
        )

    def require_trackable(self) -> None:
        def require(member: Any) -> Any:
            if not (_is_plain(member) or declarations.of(member)):
                raise TypeError(
                    f"track was given a {type(self.value).__name__} that holds a value of type "
                    f"{type(member).__name__}. It may hold tensors, numbers, strings, and dicts, "
                    "lists and tuples of those. Take that value out, or track it first."
                )
            return member

        nested.rebuilt(_members(self.value), require)

    def read(self, *, shared_only: bool) -> State:
        stays = self._staying()

        def shared(member: Any) -> Any:
            if stays(member):
                return nested.LEFT
            return member.detach() if isinstance(member, torch.Tensor) else member

        return {"state": nested.rebuilt(_members(self.value), shared)}

    def write(self, state: State) -> None:
        members = _members(self.value)
        nested.updated(members, state["state"], _unwritable(members), self._staying())

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        if not all(map(_is_plain, torch_nn.tree_leaves(_members(self.value)))):
            # A module in it would be replaced, and not loaded.
            return super().choose(own, everyones, names)
        if type(own["state"]) is not type(self.value):
            raise ValueError(
                f"{self.name} is a {type(self.value).__name__}, and was saved as a "
                f"{type(own['state']).__name__}. Leave it out, and take it from the result."
            )
        return own

    def assign(self, saved: Saved) -> None:
        members = _members(self.value)
        nested.updated(members, _members(saved["state"]), _unwritable(members))

    def _staying(self) -> Callable[[Any], bool]:
        """A test for the members that no other rank's are copied to."""
        is_own = declarations.per_rank_test()
        return lambda member: is_own(member) or not _is_plain(member) or torch_nn.is_shard(member)

    def tensors(self) -> Iterable[Any]:
        return nested.tensors_in(_members(self.value))

    def host_state(self) -> Callable[[], None]:
        return nested.HostSnapshot(
            _members(self.value), elements=nested.SMALL_TENSOR, weak=False
        ).put_back


def _unwritable(members: Any) -> set[int]:
    """What `nested.updated` is to take as written already, and so replace."""
    held = map(_members, filter(ContainerHandler.accepts, declarations.per_rank_objects().values()))
    foreign = {
        nested.storage_of(t)
        for each in held
        if each is not members
        for t in nested.tensors_in(each)
    }
    return nested.unwritable(members, foreign)


def _members(value: Any) -> Any:
    return value if nested.is_container(value) else vars(value)


def _is_plain(value: Any) -> bool:
    plain = type(value) in nested.ATOMS or isinstance(value, torch.Tensor | numbers.Number)
    return plain or nested.is_container(value)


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
            if number is nested.LEFT or present.get(key) == number:
                continue
            if isinstance(self.value, dict | list):
                self.value[key] = number
            else:
                setattr(self.value, key, number)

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

    def _fields(self) -> Iterable[tuple[Any, Any]]:
        plain = isinstance(self.value, dict | list)
        return nested.items(self.value if plain else search.attributes(self.value))
