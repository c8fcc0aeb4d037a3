"""Applies to this rank what has changed in the notebook since its last job."""

import contextlib
import os
import sys
from dataclasses import dataclass

from ddp_notebook.engine.features.transfer.mirror import Mirror
from ddp_notebook.engine.ipython.reloading import Reloader
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery.sharded_models import ShardedModels
from ddp_notebook.logs import observing
from ddp_notebook.records.jobs import CatchUp


@dataclass(eq=False)
class ChangeApplier:
    """The receiver of the notebook's working directory, path, environment, modules and epochs."""

    _variables: Variables
    _mirror: Mirror
    _reloader: Reloader
    _sharded: ShardedModels

    def apply(self, changes: CatchUp) -> list[str]:
        """Returns notes for the user. Reloading a module runs its code."""
        if changes.cwd is not None:
            with contextlib.suppress(OSError):
                os.chdir(changes.cwd)
        sys.path[:0] = [entry for entry in changes.path if entry not in sys.path]
        for name, value in changes.env.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._variables.set_epochs(changes.epochs, changes.job)
        if changes.after_fault:
            self._sharded.reshard()
        notes: list[str] = []
        with observing("the project's modules"):
            notes += self._mirror.update(changes.sources)
            notes += self._reloader.follow(changes.autoreload) if changes.autoreload else []
        return notes
