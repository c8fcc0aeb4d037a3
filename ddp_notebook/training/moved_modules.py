"""Opens users' pickles, such as a `torch.save` of a loader, that name a module which has moved."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each module that a release has written into users' files, and where its contents are now.
MOVED = {
    "ddp_notebook.training.checking": "ddp_notebook.training.checks.check",
    "ddp_notebook.training.epochs": "ddp_notebook.training.data.epochs",
    "ddp_notebook.training.loading": "ddp_notebook.training.data.loaders",
    "ddp_notebook.training.passes": "ddp_notebook.training.data.passes",
    "ddp_notebook.training.samplers": "ddp_notebook.training.data.samplers",
    "ddp_notebook.training.scalars": "ddp_notebook.training.metrics",
    "ddp_notebook.training.streams": "ddp_notebook.training.data.streams",
    "ddp_notebook.training.tuning": "ddp_notebook.training.checks.tune",
}


class MovedModuleFinder(MetaPathFinder, Loader):
    """An import hook that answers an old name in `MOVED` with the module under its new name."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
