"""Where a cell's outputs go: to the running cell, to an earlier one, or to a terminal."""

import builtins
import getpass
import shutil
import sys
from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

from ddp_notebook.views.frontend import is_headless, notebook_shell

Bundle = dict[str, Any]  # by MIME type


class OutputArea(ABC):
    """A cell's output area, or a terminal."""

    is_notebook: bool  # its displays can be updated
    is_headless = False  # it is a notebook's under a runner, whose log gets no updates
    rows = 0  # of the terminal, if it is one whose lines can be erased

    @property
    def is_behind(self) -> bool:
        """Whether it has yet to show much of what it was given, so that frames should wait."""
        return False

    @abstractmethod
    def publish(
        self, data: Bundle, metadata: Bundle, display_id: str | None, *, update: bool
    ) -> None:
        """Add a display, or update the one with this id. This needs a notebook."""

    @abstractmethod
    def write(self, text: str, *, stderr: bool = False) -> None: ...

    def read(self, prompt: str, *, secret: bool) -> str:
        """A line that the user types. It raises what `input` does."""
        return getpass.getpass(prompt) if secret else builtins.input(prompt)

    def show_error(self, error: BaseException) -> None:
        """Show an error as IPython would have, had the cell raised it."""
        self.warn(f"{type(error).__name__}: {error}")

    def show(self, data: Bundle) -> None:
        if self.is_notebook:
            self.publish(data, {}, None, update=False)
        else:
            self.say(data["text/plain"])

    def say(self, text: str) -> None:
        self.write(f"{text}\n")

    def warn(self, text: str) -> None:
        self.write(f"{text}\n", stderr=True)


# Where this thread's calls show their output, if not under the running cell.
redirected = ContextVar[OutputArea | None]("redirected", default=None)


@runtime_checkable
class HasCard(Protocol):
    """An error that draws itself in an area, and returns the lines for its traceback."""

    def _show_in(self, area: OutputArea) -> list[str]: ...


class RunningArea(OutputArea):
    """The output area of this process's running cell. Outside a notebook it is the terminal."""

    def __init__(self) -> None:
        self._shell = notebook_shell()
        self.is_notebook = bool(self._shell)
        self.is_headless = self.is_notebook and is_headless()
        if not self.is_notebook and sys.stdout and sys.stdout.isatty():
            self.rows = shutil.get_terminal_size().lines

    def publish(
        self, data: Bundle, metadata: Bundle, display_id: str | None, *, update: bool
    ) -> None:
        transient = {"display_id": display_id} if display_id else None
        if self._shell:  # under %%capture, an earlier cell's display stays as it is
            self._shell.display_pub.publish(data, metadata, transient=transient, update=update)

    def write(self, text: str, *, stderr: bool = False) -> None:
        print(text, end="", file=sys.stderr if stderr else sys.stdout, flush=True)


class EarlierArea(OutputArea):
    """The output area of the notebook's cell that made this object, whichever cell runs later."""

    is_notebook = True

    def __init__(self) -> None:
        from ddp_notebook._compat import ipython  # late, since the coordinator needs no IPython

        self._send, self._render = ipython.cell_sender(notebook_shell()), ipython.rendered
        self.is_headless = is_headless()

    def publish(
        self, data: Bundle, metadata: Bundle, display_id: str | None, *, update: bool
    ) -> None:
        transient = {"display_id": display_id} if display_id else {}
        content = {"data": data, "metadata": metadata, "transient": transient}
        self._send("update_display_data" if update else "display_data", content)

    def write(self, text: str, *, stderr: bool = False) -> None:
        self._send("stream", {"name": "stderr" if stderr else "stdout", "text": text})

    def show_error(self, error: BaseException) -> None:
        lines = error._show_in(self) if isinstance(error, HasCard) else self._render(error)  # noqa: SLF001
        content = {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
        self._send("error", content)
