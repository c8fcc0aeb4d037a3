"""Passes on to `log` those of a framework's metrics that it can chart."""

import warnings
from collections.abc import Mapping
from typing import Any

from ddp_notebook.training.metrics import log

_MOST_NAMES = 48  # which leaves room under `log`'s limit for losses that come later
_MAIN_ENDINGS = ("loss", "learning_rate")


class MetricForwarder:
    """One callback's calls of `log`. No metric that it cannot chart stops the training."""

    def __init__(self, run: str | None) -> None:
        if not isinstance(run, str | None):
            raise TypeError(f"run={run!r:.60} is not a string. Give a name, such as 'fold 1'.")
        self._run, self._names, self._warned = run, set[str](), False

    def send(self, metrics: Mapping[str, Any], step: int | None) -> None:
        for name, value in metrics.items():
            has_room = len(self._names) < _MOST_NAMES or str(name).endswith(_MAIN_ENDINGS)
            if not (has_room or name in self._names):
                self._leave_out(name)
                continue
            try:
                log({name: value}, step=step, run=self._run)
            except TypeError:  # a text or a list
                continue
            except ValueError:
                self._leave_out(name)
            else:
                self._names.add(name)

    def _leave_out(self, name: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The chart is full, so metrics such as {name!r} are left out.", stacklevel=1
            )
