"""Copies and updates state that is tensors and plain values in nested dicts, lists and tuples."""

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook._compat import torch_nn

LEFT = ...  # in a state, stands for a member that stays as the receiver has it
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
SMALL_TENSOR = 1024  # elements. A tracked tensor on the CPU is rolled back if it has no more.


@dataclass
class Staged:
    """A tensor that waits in host memory to be copied into its place on `device`."""

    tensor: torch.Tensor
    device: torch.device


def contents(value: Any) -> Any:
    return value.tensor if isinstance(value, Staged) else value


def placed(state: Any) -> Any:
    """The state, with each staged tensor in it moved to its device."""
    if not any(isinstance(leaf, Staged) for leaf in torch_nn.tree_leaves(state)):
        return state
    return torch_nn.tree_map_only(Staged, lambda each: each.tensor.to(each.device), state)


def is_container(value: Any) -> bool:
    return isinstance(value, dict | list) or type(value) is tuple


def items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def rebuilt(state: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `change(member)` in each member's place, outermost first."""
    if not is_container(state := change(state)):
        return state
    made = list(state) if type(state) is tuple else copy.copy(state)
    for key, member in items(state):
        if type(member) not in ATOMS:
            made[key] = rebuilt(member, change)
    return tuple(made) if type(state) is tuple else made


def tensors_in(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif is_container(state):
        members = state.values() if isinstance(state, dict) else state
        for member in () if ATOMS.issuperset(map(type, members)) else members:
            yield from tensors_in(member)


def storage_of(value: Any) -> int | None:
    """The identity of a dense tensor's storage, which its views share."""
    dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if not dense or torch_nn.is_overwritten(value):
        return None
    return value.untyped_storage().data_ptr() or None


def unwritable(state: Any, foreign: Collection[int | None]) -> set[int]:
    """The ids of the tensors that a write must replace, since it would change more than them.

    Those are slices of something outside the state, such as a dataset, expanded tensors, and those
    in one of the `foreign` storages.
    """
    tensors = {id(each): each for each in tensors_in(state) if storage_of(each)}
    held = Counter[int | None]()
    for each in tensors.values():
        held[storage_of(each)] += each.nbytes
    return {
        key
        for key, each in tensors.items()
        if storage_of(each) in foreign
        or not each.nbytes <= len(each.untyped_storage()) <= held[storage_of(each)]
    }


def filled(state: Any, own: Any) -> Any:
    """A copy of the containers, with the member of `own` in each place that is `LEFT`."""
    if state is LEFT or not is_container(state):
        return own if state is LEFT else state
    present = dict(items(own)) if is_container(own) else {}
    kept = (key for key, each in items(state) if each is not LEFT or key in present)
    members = {key: filled(state[key], present.get(key)) for key in kept}
    return tuple(members.values()) if type(state) is tuple else refill(copy.copy(state), members)


def on_host(value: Any) -> Any:
    """For `rebuilt`: in a tensor's place, a copy that `placed` takes back to its device."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return value
    if value.is_cpu or value.is_meta or torch_nn.is_shard(value):
        return value.detach().clone()
    return Staged(value.detach().cpu(), value.device)


def copy_into(target: torch.Tensor, source: Any) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(contents(source))


def updated(
    old: Any, new: Any, written: set[int], stays: Callable[[Any], bool] = lambda _: False
) -> Any:
    """`old` with the values of `new`, changed in place where it can be.

    `written` collects the ids of what has been changed, since two members may be one object here
    and differ in `new`. A member for which `stays` is true is neither changed nor removed.
    """
    if new is LEFT or stays(old):
        return old
    if torch_nn.is_overwritten(old):
        old = None
    source, first = contents(new), id(old) not in written
    if torch.is_tensor(old) and torch.is_tensor(source) and old.shape == source.shape:
        if first and old.is_floating_point() == source.is_floating_point():
            written.add(id(old))
            copy_into(old, source)
            return old
        if old.dtype == source.dtype and torch.equal(old.cpu(), source.cpu()):
            return old
    if not is_container(new):
        return new if type(new) in ATOMS else placed(new)
    alike = is_container(old) and isinstance(old, dict) == isinstance(new, dict) and first
    present = dict(items(old)) if alike else {}
    if alike:
        written.add(id(old))
    # A member that was left out, and that is missing here, stays missing.
    kept = (key for key, each in items(new) if each is not LEFT or key in present)
    members = {key: updated(present.get(key), new[key], written, stays) for key in list(kept)}
    members |= {key: each for key, each in present.items() if stays(each)}
    if type(new) is tuple:
        return tuple(members.values())
    return refill(old if alike and type(old) is not tuple else new, members)


def refill(container: Any, members: dict[Any, Any]) -> Any:
    """Give a dict or a list exactly these members."""
    if isinstance(container, list):
        container[:] = members.values()
        return container
    for key in container.keys() - members.keys():
        del container[key]
    for key, member in members.items():
        container[key] = member
    return container


class _WeakTensor(weakref.ref[torch.Tensor]):
    """A weak reference of ours, as opposed to one that the state itself holds."""


class HostSnapshot:
    """What nested containers hold now, and the values of their small CPU tensors.

    Taking one never waits for a device. A tensor on a device is only referred to: weakly with
    `weak`, so that the snapshot keeps no memory alive there. Members under the key `skip` are not
    looked into.
    """

    def __init__(self, state: Any, *, elements: int, weak: bool, skip: str | None = None) -> None:
        self._elements, self._weak, self._skip = elements, weak, skip
        self._containers: list[tuple[Any, dict[Any, Any]]] = []
        self._values: list[tuple[torch.Tensor, Any]] = []
        self._visit(state)

    def put_back(self) -> None:
        """Raises LookupError if a tensor that was referred to weakly is gone."""
        for tensor, values in self._values:
            tensor.data.copy_(torch.tensor(values, dtype=tensor.dtype, device="cpu"))
        for container, members in self._containers:
            refill(container, {key: _strong(member) for key, member in members.items()})

    def _visit(self, state: Any) -> None:
        members = dict(items(state))
        for key, member in () if ATOMS.issuperset(map(type, members.values())) else items(state):
            if isinstance(member, torch.Tensor):
                small = member.is_cpu and 0 < member.numel() <= self._elements
                if small and member.layout == torch.strided and not torch_nn.is_shard(member):
                    self._values.append((member, member.tolist()))
                elif self._weak:
                    members[key] = _WeakTensor(member)
            elif is_container(member) and key != self._skip:
                self._visit(member)
        if type(state) is not tuple:
            self._containers.append((state, members))


def _strong(member: Any) -> Any:
    if type(member) is _WeakTensor and (member := member()) is None:
        raise LookupError("A tensor of the state has been replaced.")
    return member
