"""Sends a framework's metrics to `log`. Each name imports its framework when it is first used.

Under torchrun, importing this package also keeps a Hugging Face Trainer's `evaluate()` from turning
DDP off for its `train()`, as on a notebook's ranks.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddp_notebook._compat import trainers

if TYPE_CHECKING:
    from ddp_notebook.integrations.lightning import LightningLogger
    from ddp_notebook.integrations.transformers import TransformersCallback

__all__ = ["LightningLogger", "TransformersCallback"]

_HOMES = {"LightningLogger": "lightning", "TransformersCallback": "transformers"}

trainers.keep_ddp_after_evaluation()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
