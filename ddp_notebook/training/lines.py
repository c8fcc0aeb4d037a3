"""Writes the line that wraps a user's model again, in the user's own names."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import torch_nn
from ddp_notebook.records.graphs import WrapLine
from ddp_notebook.training import search, watching

_PACKAGE = "ddp_notebook"


def wrap_line(model: torch.nn.Module, variables: Mapping[str, Any]) -> WrapLine:
    """The line for a wrapper or a module. It assigns every name through which a loop calls it."""
    watched = watching.find(model)
    wrapper = watched.ddp if watched else torch_nn.uncompiled(model)
    wrapped = isinstance(wrapper, DistributedDataParallel)
    own = {name: value for name, value in variables.items() if not name.startswith("_")}
    holders = [
        (path, assignable, value)
        for path, assignable, value in search.holders(own)
        if (torch_nn.uncompiled(value) is wrapper if wrapped else value is model)
    ]
    # One that is compiled from outside comes first, since only it knows its compile options.
    holders.sort(key=lambda each: (each[2] is wrapper, len(each[0])))
    targets = [path for path, assignable, _ in holders if assignable][: None if wrapped else 1]
    fixed = [path for path, assignable, _ in holders if wrapped and not assignable]
    package = sys.modules[_PACKAGE]
    aliases = sorted((name for name, value in own.items() if value is package), key=len)
    return WrapLine(tuple(targets), next(iter(aliases), ""), wrapped, tuple(fixed))
