"""Finds the untracked whole numbers in and under the user's variables, such as counts of steps."""

import ast
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import search
from ddp_notebook.training.state import declarations

# Their objects' numbers are repaired with them, or are no part of training.
_LIBRARIES = ("torch", "ddp_notebook", "tqdm", "ipywidgets", "logging", "threading")
_LONGEST_LIST = 2  # a longer list of numbers is data


def find(variables: Mapping[str, Any]) -> dict[str, int]:
    """Each number by its path, as `step`, `state['micro']` or `trainer.step`."""
    inner = {path + suffix: number for path, _, suffix, number in _members(variables)}
    return {name: value for name, value in variables.items() if type(value) is int} | inner


def readers(variables: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """For each number in a dict, a list or an object, a function that reads what is there then."""
    places = (
        (path + suffix, _place(holder, suffix)) for path, holder, suffix, _ in _members(variables)
    )
    return {path: read for path, (read, _) in places}


def assign(variables: Mapping[str, Any], numbers: Mapping[str, int]) -> None:
    """Set the numbers that dicts, lists and objects hold, by the paths that `find` gives."""
    for path, holder, suffix, _ in list(_members(variables)):
        if path + suffix in numbers:
            _place(holder, suffix)[1](numbers[path + suffix])


def _place(holder: Any, suffix: str) -> tuple[Callable[[], Any], Callable[[int], None]]:
    """The functions that read and set one member."""
    if suffix.startswith("["):
        key = ast.literal_eval(suffix[1:-1])
        read = dict.get if issubclass(type(holder), dict) else list.__getitem__
        return partial(read, holder, key), partial(operator.setitem, holder, key)
    name = suffix[1:]
    if type(holder) is types.FunctionType:
        cell = (holder.__closure__ or ())[holder.__code__.co_freevars.index(name)]
        holder, name = cell, "cell_contents"
    return partial(object.__getattribute__, holder, name), partial(object.__setattr__, holder, name)


def _members(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, int]]:
    """Each holder's path, the holder, what a member adds to that path, and its value."""
    closed: tuple[str, ...] = ()
    for path, holder in search.walk({n: v for n, v in variables.items() if type(v) is not int}):
        if path.startswith(closed):
            continue
        holder = torch_nn.uncompiled(holder)
        if issubclass(type(holder), DistributedDataParallel):
            path, holder = f"{path}.module", torch_nn.uncompiled(holder.module)
        kind = type(holder)
        if declarations.of(holder) or str(kind.__module__).partition(".")[0] in _LIBRARIES:
            closed += (f"{path}.", f"{path}[")
            continue
        is_short = issubclass(kind, list) and list.__len__(holder) <= _LONGEST_LIST
        for suffix, value in search.members(holder):
            if type(value) is int and (
                suffix[0] == "." or is_short or (issubclass(kind, dict) and suffix[1] != "#")
            ):
                yield path, holder, suffix, value
