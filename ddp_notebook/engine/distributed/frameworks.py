"""Makes Accelerate use the ranks' group: on the CPU, and after a Trainer has evaluated.

`Trainer` and `Accelerator` read ACCELERATE_USE_CPU, which CPU ranks have. `PartialState` does not,
and the first that is made decides for all later ones.
"""

import os
from typing import Any

from ddp_notebook._compat import patches, patching, trainers


def install() -> None:
    trainers.keep_ddp_after_evaluation()
    if _uses_cpu():
        patching.after_import(
            "accelerate.state", lambda: patches.accelerate_state.wrap(_make_state)
        )


def _uses_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "y", "yes", "t", "true", "on")


def _make_state(original: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    original(state, cpu or _uses_cpu(), **kwargs)
