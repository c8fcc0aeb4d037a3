"""Finishes a cell in the background before papermill or nbconvert shuts the kernel down."""

import atexit
import contextlib
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

import ddp_notebook as dn
from ddp_notebook.cluster import magic_api
from ddp_notebook.views.frontend import is_headless

if TYPE_CHECKING:
    from ddp_notebook.magics.batch_notebook import BatchNotebook

_IN_BACKGROUND = re.compile(r"%%ddp\b.*--background|\bbackground\s*=\s*True")
_WAITING = "The notebook ends here, so this cell waits for {}, which runs in the background."
_NOT_FOUND = (
    "If this notebook ends before {} does, the run is lost, and no error is raised. Its file was "
    "not found, so make sure that a later cell has: %ddp wait"
)
_LOST = "ddp_notebook: the notebook has ended, so {} was stopped unfinished. End with %ddp wait.\n"


class BatchGuard:
    """Makes a notebook's last cell end as `%ddp wait` would, where the front end takes no input.

    It acts only after a cell that started a run in the background, on ranks that are not kept.
    """

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell, self._pid = shell, os.getpid()
        self._notebook: BatchNotebook | None = None

    def is_in_last_cell(self) -> bool:
        """Whether a run that begins now would be waited for at once, and so be shown twice."""
        if not is_headless() or (magic_api.running() and not _mortal_cluster()):
            return False
        return bool(self._find().has_ended(self._history()))

    def end_cell(self, result: ExecutionResult | None) -> None:
        """IPython's `post_run_cell` event. The kernel reads `result` afterwards, for its reply."""
        if not (result and result.info and result.info.store_history and is_headless()):
            return
        starts = bool(_IN_BACKGROUND.search(result.info.raw_cell or "")) and result.success
        if not (starts or self._notebook) or not (cluster := _mortal_cluster()):
            return
        if starts:
            self._notebook = self._find()
            atexit.unregister(self._report_loss)
            atexit.register(self._report_loss)  # so it comes before the ranks are stopped
        assert self._notebook
        has_ended = self._notebook.has_ended(self._history())
        if has_ended and result.success:  # a failure has ended the notebook already
            try:
                _finish(cluster)
            except (Exception, KeyboardInterrupt) as error:
                result.error_in_exec = error
                self._shell.showtraceback()
        elif has_ended is None and starts and (label := _running_label(cluster)):
            print(_NOT_FOUND.format(label), file=sys.stderr)

    def _find(self) -> "BatchNotebook":
        from ddp_notebook.magics.batch_notebook import BatchNotebook

        return BatchNotebook(Path(self._shell.starting_dir), self._history())

    def _history(self) -> list[str]:
        manager = self._shell.history_manager
        return list(manager.input_hist_raw) if manager else []

    def _report_loss(self) -> None:
        """Write to the runner's terminal, since no cell takes output any more."""
        with contextlib.suppress(Exception):
            cluster = _mortal_cluster() if os.getpid() == self._pid else None
            if cluster and (label := _running_label(cluster)):
                os.write(2, _LOST.format(label).encode())


def _mortal_cluster() -> "dn.Cluster | None":
    """The running ranks, if they end with this kernel."""
    cluster = magic_api.running()
    return cluster if cluster and not cluster.plan.settings.keep else None


def _last_cell(cluster: "dn.Cluster") -> dict[str, Any]:
    return cluster.status().to_dict()["last_cell"] or {"outcome": "finished"}


def _running_label(cluster: "dn.Cluster") -> str:
    last = _last_cell(cluster)
    return str(last["label"]) if last["outcome"] == "running" else ""


def _finish(cluster: "dn.Cluster") -> None:
    last = _last_cell(cluster)
    if last["outcome"] == "running":
        print(_WAITING.format(last["label"]), flush=True)
        cluster.wait()
    elif last["outcome"] not in ("finished", "interrupted") and _error_is_new(cluster):
        cluster.wait()


def _error_is_new(cluster: "dn.Cluster") -> bool:
    """Whether no cell has raised the last run's error. The next use of the ranks then does."""
    try:
        cluster.run("")
    except dn.RankError:
        return True
    return False
