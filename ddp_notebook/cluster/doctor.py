"""`%ddp doctor`: reports the notebook's packages, and has the coordinator check the ranks."""

import contextlib
import platform
from importlib import metadata

from ddp_notebook.cluster import api
from ddp_notebook.protocol import calls
from ddp_notebook.records.checkup import Check
from ddp_notebook.records.errors import Refusal
from ddp_notebook.reports.setup import Diagnosis

_PACKAGES = ("ddp-notebook", "torch", "ipython", "ipykernel", "ipyparallel", "ipywidgets", "pyzmq")


def diagnose(running: api.Cluster | None) -> Diagnosis:
    """Examine the `running` ranks, which keep their variables, or else ranks started for this."""
    notebook = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            notebook[package] = metadata.version(package)
    with contextlib.ExitStack() as stack:
        try:
            cluster = running or stack.enter_context(api.start())
            status = cluster.status()
            return Diagnosis(notebook, status, *cluster._session.call(calls.examine()))  # noqa: SLF001
        except Refusal as error:
            return Diagnosis(notebook, None, {}, [Check("start", False, str(error))])
