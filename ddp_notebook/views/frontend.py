"""Finds out what kind of front end this process has, and shows reports on it."""

import contextlib
import os
import sys
from collections.abc import Collection
from typing import Any


def any_shell() -> Any:
    """IPython's shell, if there is one."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def notebook_shell() -> Any:
    """IPython's shell, if its front end can update a display."""
    # %%capture swaps the publisher for one that only appends.
    return any_shell() if hasattr(getattr(any_shell(), "display_pub", None), "session") else None


def has_kernel() -> bool:
    """Whether there is a Jupyter front end, which widgets need."""
    return hasattr(any_shell(), "kernel")


def is_headless() -> bool:
    """Whether a runner such as papermill or nbconvert sent the running cell. It takes no input."""
    if os.environ.get("SERVER_SOFTWARE", "").startswith("voila"):  # it has a reader, and lives on
        return False
    with contextlib.suppress(AttributeError, KeyError):  # a terminal has no kernel
        return any_shell().kernel.get_parent()["content"]["allow_stdin"] is False
    return False


def request_id() -> str:
    """What tells this run of the notebook's cell from any other. Without a kernel, nothing."""
    with contextlib.suppress(AttributeError, KeyError):
        return str(any_shell().kernel.get_parent()["header"]["msg_id"])
    return ""


def prompt_number() -> int | None:
    """The number of the running cell, under IPython."""
    return len(any_shell().history_manager.input_hist_raw) - 1 if any_shell() else None


def show(report: object) -> None:
    """Display a report richly in a notebook, and as text anywhere else."""
    if notebook_shell():
        from IPython.display import display

        display(report)
    else:
        print(report)


def enable_figures() -> None:
    """Teach IPython to show a matplotlib figure. It otherwise learns that only from pyplot."""
    if shell := notebook_shell():
        from IPython.core.pylabtools import select_figure_formats
        from matplotlib.figure import Figure

        if not any(Figure in each for each in shell.display_formatter.formatters.values()):
            select_figure_formats(shell, {"png"})


def notebook_names() -> Collection[str]:
    return set(any_shell().user_ns) - set(any_shell().user_ns_hidden) if any_shell() else ()
