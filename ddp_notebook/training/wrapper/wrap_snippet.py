"""Writes the line that wraps a user's model again, in the user's own names."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_nn
from ddp_notebook.records.graphs import WrapLine
from ddp_notebook.training import model_records, search

_PACKAGE = "ddp_notebook"


def as_called(model: torch.nn.Module, variables: Mapping[str, Any]) -> torch.nn.Module:
    """The `torch.compile` of this model's wrapper if a variable holds one, and else the model."""
    if not isinstance(model, torch.nn.Module) or torch_nn.uncompiled(model) is not model:
        return model
    held: list[torch.nn.Module] = [value for _, _, value in _holders(model, variables)[1]]
    return next((value for value in held if torch_nn.uncompiled(value) is not value), model)


def _holders(
    model: torch.nn.Module, variables: Mapping[str, Any]
) -> tuple[bool, list[tuple[str, bool, Any]]]:
    """Whether the model is wrapped, and the paths to its wrapper, or else to the model itself."""
    watched = model_records.find(model)
    wrapper = watched.ddp if watched else torch_nn.uncompiled(model)
    wrapped = isinstance(wrapper, DistributedDataParallel)
    holders = [
        (path, assignable, value)
        for path, assignable, value in search.holders(_own(variables))
        if (torch_nn.uncompiled(value) is wrapper if wrapped else value is model)
    ]
    # One that is compiled from outside comes first, since only it knows its compile options.
    return wrapped, sorted(holders, key=lambda each: (each[2] is wrapper, len(each[0])))


def _own(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in variables.items() if name[:1] != "_" and name != "Out"}


def wrap_line(model: torch.nn.Module, variables: Mapping[str, Any]) -> WrapLine:
    """The line for a wrapper or a module. It assigns every name through which a loop calls it."""
    wrapped, holders = _holders(model, variables)
    targets = [path for path, assignable, _ in holders if assignable][: None if wrapped else 1]
    fixed = [path for path, assignable, _ in holders if wrapped and not assignable]
    package = sys.modules[_PACKAGE]
    aliases = sorted((name for name, v in _own(variables).items() if v is package), key=len)
    held = [layer for _, _, value in holders for layer in (value, getattr(value, "module", None))]
    renames = any(torch_nn.uncompiled(layer) is not layer for layer in held)
    return WrapLine(tuple(targets), next(iter(aliases), ""), wrapped, tuple(fixed), renames)
