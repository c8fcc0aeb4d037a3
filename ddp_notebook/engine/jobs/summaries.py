"""Summarizes an object in a value that can be compared later, and that keeps nothing alive."""

import operator
import random
from collections import deque
from typing import Any

import torch

from ddp_notebook.training.state.checksums import Checksum

SCALARS = (bool, int, float, str, bytes, type(None))
LONGEST_SETTING = 8
CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, deque)
MEMBER_BYTES = 1024  # so many bytes of an array count as one member
_SAMPLE = 256  # values of an array that is over the budget


def is_a(value: Any, kind: Any) -> bool:
    return issubclass(type(value), kind)  # `isinstance` may run the object's code


def summary(value: Any) -> Any:
    """A plain value itself, or else the object's identity."""
    if type(value) in SCALARS:
        return repr(value) if type(value) is float else (value,)  # a NaN equals nothing
    if type(value) is tuple and len(value) <= LONGEST_SETTING:  # such as Adam's betas
        return tuple(map(summary, value))
    return id(value)


def size_of(value: Any) -> int:
    """How many members an object counts as."""
    if _is_array(value):
        return int(value.nbytes) // MEMBER_BYTES
    return next((kind.__len__(value) for kind in CONTAINERS if is_a(value, kind)), 0)


def hidden_state(value: Any, *, whole: bool) -> Any:
    """What neither attributes nor items show: a length, an array's values, or a position."""
    if _is_array(value):
        return int(Checksum(value if whole else value.flat[:: value.size // _SAMPLE + 1]))
    if is_a(value, set) and whole:
        return frozenset(map(summary, set.__iter__(value)))
    if is_a(value, CONTAINERS):
        return size_of(value)
    kind = type(value)
    if kind is torch.Generator:  # the pause puts the global ones back
        is_global = value in (torch.default_generator, *torch.cuda.default_generators)
        return None if is_global else hash(tuple(value.get_state().tolist()))
    if kind is random.Random:
        return None if value is getattr(random.seed, "__self__", None) else hash(value.getstate())
    if str(kind.__module__).startswith("numpy.random"):
        if kind.__name__ == "Generator":
            return int(Checksum(value.bit_generator.state))
        if kind.__name__ == "RandomState":
            return int(Checksum(value.get_state(legacy=False)))
    is_iterator = kind.__module__ == "builtins" and hasattr(kind, "__length_hint__")
    return operator.length_hint(value) if is_iterator else None


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and not value.dtype.hasobject
