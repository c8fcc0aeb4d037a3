"""Finds models, loaders and other objects among the user's variables."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook import variable_paths
from ddp_notebook._compat import features, torch_nn
from ddp_notebook.engine.ipython import paths
from ddp_notebook.engine.ipython.rank_dependence import RankDependence
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.graphs import ModelSplits
from ddp_notebook.records.jobs import Epoch
from ddp_notebook.training import model_records, search, wrapping
from ddp_notebook.training.data import epochs, loaders
from ddp_notebook.training.state.tracking import kind_of
from ddp_notebook.training.wrapper import split_records, wrap_snippet
from ddp_notebook.views.words import unknown_name

_IPYTHONS = re.compile(r"_+|_i*\d*|_[iod]h|__\w+__|_exit_code")


class Variables:
    """The user's variables on this rank, and the look-ups that requests make in them."""

    def __init__(self, shell: InteractiveShell, dependence: RankDependence) -> None:
        self._shell, self.dependence = shell, dependence
        self.namespace: dict[str, Any] = shell.user_ns

    def own(self) -> dict[str, Any]:
        """The names that the user made, without IPython's own."""
        hidden = self._shell.user_ns_hidden
        return {
            name: value
            for name, value in list(self.namespace.items())
            if not _IPYTHONS.fullmatch(name) and (name not in hidden or hidden[name] is not value)
        }

    def public(self) -> dict[str, Any]:
        """Those of `own` that do not begin with an underscore."""
        return {name: value for name, value in self.own().items() if not name.startswith("_")}

    def get(self, name: str) -> Any:
        """A variable, or what a path such as `run.losses[0]` leads to."""
        return self.along(name)[-1]

    def along(self, path: str) -> list[Any]:
        """Each object on a path, from its variable to its end."""
        if path in self.namespace:
            return [self.namespace[path]]
        if parts := variable_paths.parts(path):
            if parts[0] not in self.namespace:
                raise ArgumentError(unknown_name(parts[0], self.public()))
            return paths.follow(self.namespace[parts[0]], parts)
        if path in (found := self.trainers()):  # a report may name one that Python cannot
            return [found[path]]
        raise ArgumentError(
            f"{path!r} is not a variable's name, or a path such as runs[0].scores['loss']. "
            "Assign its value to a variable in a %%ddp cell, and name that."
        )

    def wrap(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.namespace:
                raise ArgumentError(
                    f"--wrap {name}: {unknown_name(name, self.public())} If it is the "
                    f"notebook's, add --push {name}."
                )
            if not isinstance(value := self.namespace[name], torch.nn.Module):
                raise ArgumentError(
                    f"--wrap {name}: it is a {type(value).__name__}. Name a torch.nn.Module."
                )
        for name in names:
            self.namespace[name] = wrapping.wrap(self.namespace[name])

    def trainers(self) -> dict[str, Any]:
        """The modules, optimizers, schedulers and scalers in or under variables, by path."""
        return {path: v for path, v in search.walk(self.public()) if kind_of(v) != "value"}

    def name_of(self, watched: model_records.DDPRecord) -> str | None:
        """The path to this DDP model, or failing that, to the module inside it."""
        inner, found = torch_nn.uncompiled(watched.ddp.module), None
        for path, value in search.walk(dict(sorted(self.public().items()))):
            if torch_nn.uncompiled(value) is watched.ddp:
                return path
            if found is None and torch_nn.uncompiled(value) is inner:
                found = path
        return found

    def splits(self, name: str | None, unnamed_too: bool = False) -> ModelSplits:
        if lack := features.unavailable("splits"):
            raise ClusterError(lack)
        if name is None:
            # A wrapper that nothing holds any more lives on until it is collected.
            newest = sorted(model_records.live(), key=lambda each: each.recency, reverse=True)
            held = (each for each in newest if unnamed_too or self.name_of(each))
            watched = next(held, newest[0] if newest else None)
            if watched is None:
                raise ArgumentError(
                    "there is no DDP model yet. Make one with ddp_notebook.wrap in a %%ddp cell."
                )
        else:
            value = self.get(name)
            watched = model_records.find(value)
            if watched is None:
                raise ArgumentError(
                    f"{name!r} is a {type(value).__name__}, not a DDP model. "
                    "Wrap a module with ddp_notebook.wrap first."
                )
        # A compiled module that is not itself the wrapper's module has the wrapper inside it.
        others = (value for value in self.trainers().values() if value is not watched.ddp)
        outside = any(torch_nn.uncompiled(value) is watched.ddp for value in others)
        line = wrap_snippet.wrap_line(watched.ddp, self.public())
        return split_records.record(watched, name or self.name_of(watched), outside, line)

    def epochs(self) -> dict[str, Epoch]:
        return {key: counter.between_cells() for key, counter in _epoch_counters(self).items()}

    def set_epochs(self, agreed: Mapping[str, Epoch], job: str) -> None:
        """Take the epochs that the ranks have agreed on."""
        epochs.begin_cell(job)
        for key, counter in _epoch_counters(self).items() if agreed else ():
            counter.take(agreed.get(key, counter.next_epoch))


def _epoch_counters(variables: Variables) -> dict[str, epochs.EpochCounter]:
    """Loaders' counters by a key that means the same on all ranks: the variable, or the origin."""
    if not (counters := [each for each in epochs.counters if each.varies]):
        return {}
    named = sorted(variables.public().items(), key=lambda item: item[0])
    held = ((name, v) for name, v in named if issubclass(type(v), loaders.ShardedLoader))
    names = {loaders.counter_of(value): name for name, value in held}
    return {names.get(counter, counter.origin): counter for counter in counters}
