"""Finds the untracked whole numbers in and under the user's variables, such as counts of steps."""

import ast
import types
from collections.abc import Iterator, Mapping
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


def assign(variables: Mapping[str, Any], numbers: Mapping[str, int]) -> None:
    """Set the numbers that dicts, lists and objects hold, by the paths that `find` gives."""
    for path, holder, suffix, _ in list(_members(variables)):
        if (number := numbers.get(path + suffix)) is None:
            continue
        if suffix.startswith("["):
            holder[ast.literal_eval(suffix[1:-1])] = number
        elif type(holder) is types.FunctionType:
            position = holder.__code__.co_freevars.index(suffix[1:])
            (holder.__closure__ or ())[position].cell_contents = number
        else:
            object.__setattr__(holder, suffix[1:], number)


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
