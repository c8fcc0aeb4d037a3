"""The logger for Lightning, under either of its package's names."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ddp_notebook.integrations.forwarding import MetricForwarder

if TYPE_CHECKING:
    Logger = object
elif "lightning" in sys.modules or not find_spec("pytorch_lightning"):
    from lightning.pytorch.loggers import Logger
else:
    from pytorch_lightning.loggers import Logger


class LightningLogger(Logger):
    """Charts what a LightningModule gives `self.log`, at Lightning's step. It writes no files.

    Every rank sends its own values, so the chart has their mean without `sync_dist`. Lightning
    logs every `log_every_n_steps`.

    Args:
        run: A name for this training's lines on the chart, as in `log`.

    Example:
        >>> Trainer(devices=world_size, logger=LightningLogger())
    """

    # With these empty, checkpoints go where they do without a logger.
    name = ""
    version = ""

    def __init__(self, *, run: str | None = None) -> None:
        super().__init__()
        self._forwarder = MetricForwarder(run)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._forwarder.send({k: v for k, v in metrics.items() if k != "epoch"}, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Ignore them, since the chart has no place for settings."""
