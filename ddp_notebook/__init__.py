"""Distributed PyTorch from a notebook. Begin with ``%load_ext ddp_notebook``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from ddp_notebook.cluster.api import Cluster, attach, current, start
    from ddp_notebook.reports.rank_error import RankError
    from ddp_notebook.training.checkpoints.restoring import load
    from ddp_notebook.training.checkpoints.saving import save
    from ddp_notebook.training.checks.batch_size import find_batch_size
    from ddp_notebook.training.checks.check import check
    from ddp_notebook.training.checks.tune import tune
    from ddp_notebook.training.collectives import all_gather, mean
    from ddp_notebook.training.data.loaders import loader
    from ddp_notebook.training.metrics import log
    from ddp_notebook.training.state.tracking import track
    from ddp_notebook.training.wrapping import unwrap, wrap

__all__ = ["Cluster", "RankError", "attach", "current", "start"]  # for the notebook
__all__ += ["check", "load", "loader", "log", "save", "track", "tune", "unwrap", "wrap"]
__all__ += ["all_gather", "mean"]
__all__ += ["find_batch_size"]

# Loaded on first use, so that the notebook does not import torch, nor a script IPython.
_HOMES = dict.fromkeys(["Cluster", "attach", "current", "start"], "cluster.api")
_HOMES |= dict.fromkeys(["unwrap", "wrap"], "training.wrapping")
_HOMES |= dict.fromkeys(["all_gather", "mean"], "training.collectives")
_HOMES |= {"RankError": "reports.rank_error", "loader": "training.data.loaders"}
_HOMES |= {
    "log": "training.metrics",
    "track": "training.state.tracking",
    "check": "training.checks.check",
    "tune": "training.checks.tune",
    "find_batch_size": "training.checks.batch_size",
}
_HOMES |= {"save": "training.checkpoints.saving", "load": "training.checkpoints.restoring"}


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Register ``%ddp``, ``%%ddp`` and ``%%local``."""
    import_module(f"{__name__}.magics.extension").load(shell)
