"""The handlers of a tensor, and of a dict, list or namespace."""

import argparse
import copy
import dataclasses
import numbers
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import search
from ddp_notebook.training.state import declarations, nested, placeholders
from ddp_notebook.training.state.handler import Saved, State, StateHandler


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
            if stays(member) or torch_nn.is_overwritten(member):
                return nested.LEFT
            return member.detach() if isinstance(member, torch.Tensor) else member

        return {"state": nested.rebuilt(_members(self.value), shared)}

    def write(self, state: State) -> None:
        members = _members(self.value)
        nested.updated(members, state["state"], _unwritable(members), self._staying())

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        held = (each for _, each in search.walk({self.name: self.value}))
        if any(isinstance(m, torch.nn.Module) and torch_nn.parameters_in(m) for m in held):
            # It would be replaced, and not loaded.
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

    def without(self, saved: Saved, taken: Callable[[str, Any, Any], bool]) -> Saved:
        """The saved state, with `LEFT` for each object in it that is assigned in another way.

        `taken` gets the path of each such member, the member, and a saved one of the same type.
        """

        def rest(path: str, own: Any, new: Any) -> Any:
            if type(own) is not type(new) or own is new:
                return new
            if not nested.is_container(new):
                return nested.LEFT if not _is_plain(new) and taken(path, own, new) else new
            present, made = (
                dict(nested.items(own)),
                list(new) if type(new) is tuple else copy.copy(new),
            )
            for key, member in nested.items(new):
                if type(member) not in nested.ATOMS and key in present:
                    made[key] = rest(f"{path}[{key!r}]", present[key], member)
            return tuple(made) if type(new) is tuple else made

        return saved | {"state": rest(self.name, _members(self.value), _members(saved["state"]))}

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
