"""Makes Accelerate use the ranks' group on the CPU.

`Trainer` and `Accelerator` read ACCELERATE_USE_CPU, which CPU ranks have. `PartialState` does not,
and the first that is made decides for all later ones.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ddp_notebook._compat import patches


def install() -> None:
    if _uses_cpu():
        sys.meta_path.insert(0, _AfterImport())


def _uses_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "y", "yes", "t", "true", "on")


def _make_state(original: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    original(state, cpu or _uses_cpu(), **kwargs)


class _AfterImport:
    """A finder that applies the patch if the user imports Accelerate, which takes seconds."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "accelerate.state" else None
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                run(module)
                patches.accelerate_state.wrap(_make_state)

            vars(spec.loader)["exec_module"] = exec_module
        return spec
