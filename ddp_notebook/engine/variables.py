"""Finding things among the user's variables."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.jobs import Epoch
from ddp_notebook.records.splits import ModelSplits
from ddp_notebook.training import loading, splits, watching


class Variables:
    """The rank's namespace."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self.namespace: dict[str, Any] = shell.user_ns

    def public(self) -> dict[str, Any]:
        """The names that the user made, without IPython's own."""
        hidden = self._shell.user_ns_hidden
        return {
            name: value
            for name, value in self.namespace.items()
            if not name.startswith("_") and (name not in hidden or hidden[name] is not value)
        }

    def get(self, name: str) -> Any:
        """A variable's value."""
        if name not in self.namespace:
            close = difflib.get_close_matches(name, self.public(), n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "Define it in a %%ddp cell."
            raise ArgumentError(f"there is no variable {name!r}. {advice}")
        return self.namespace[name]

    def name_of(self, watched: watching.Watched) -> str | None:
        """The variable that holds this DDP model, or failing that, the module inside it."""
        holders = {
            name: value
            for name, value in self.public().items()
            if issubclass(type(value), torch.nn.Module) and watching.find(value) is watched
        }
        return min(holders, key=lambda name: holders[name] is watched.ddp.module, default=None)

    def splits(self, name: str | None) -> ModelSplits:
        """What was done to the named model, or to the one compiled last."""
        if name is None:
            watched = max(watching.live(), key=lambda each: each.recency, default=None)
            if watched is None:
                raise ArgumentError(
                    "there is no DDP model yet. Make one with ddp_notebook.wrap in a %%ddp cell."
                )
        else:
            value = self.get(name)
            watched = watching.find(value)
            if watched is None:
                raise ArgumentError(
                    f"{name!r} is a {type(value).__name__}, not a DDP model. "
                    "Wrap a module with ddp_notebook.wrap first."
                )
        return splits.record(watched, name or self.name_of(watched))

    def epochs(self) -> dict[str, Epoch]:
        """Each live loader's next epoch."""
        return {key: sampler.next_epoch for key, sampler in self._samplers().items()}

    def set_epochs(self, epochs: Mapping[str, Epoch]) -> None:
        """Take the epochs that the ranks have agreed on."""
        for key, sampler in self._samplers().items() if epochs else ():
            sampler.next_epoch = epochs.get(key, sampler.next_epoch)

    def _samplers(self) -> dict[str, loading.ShardSampler]:
        """Samplers by a key that means the same on all ranks: the variable, else the origin."""
        if not loading.samplers:
            return {}
        names = {
            value.sampler: name
            for name, value in sorted(self.public().items(), key=lambda item: item[0])
            if type(value) is loading.ShardedLoader
        }
        return {names.get(sampler, sampler.origin): sampler for sampler in loading.samplers}
