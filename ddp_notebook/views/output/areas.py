"""Where a cell's outputs go: to the running cell, to an earlier one, or to a terminal."""

import sys
from typing import Any

from ddp_notebook._compat import ipython
from ddp_notebook.views.frontend import notebook_shell

Bundle = dict[str, Any]  # by MIME type


class OutputArea:
    """The output area of the cell that is running. Outside a notebook it is the terminal."""

    def __init__(self) -> None:
        self.shell = notebook_shell()

    def publish(self, data: Bundle, metadata: Bundle, display_id: str, *, update: bool) -> None:
        """Add a display that can be updated, or update it. This needs a notebook."""
        transient = {"display_id": display_id}
        self.shell.display_pub.publish(data, metadata, transient=transient, update=update)

    def show(self, data: Bundle) -> None:
        if self.shell:
            self.shell.display_pub.publish(data, {})
        else:
            print(data["text/plain"])

    def warn(self, text: str) -> None:
        print(text, file=sys.stderr)


class EarlierArea(OutputArea):
    """The output area of the notebook's cell that made this object, whichever cell runs later."""

    def __init__(self) -> None:
        super().__init__()
        self._send = ipython.cell_sender(self.shell)

    def publish(self, data: Bundle, metadata: Bundle, display_id: str, *, update: bool) -> None:
        content = {"data": data, "metadata": metadata, "transient": {"display_id": display_id}}
        self._send("update_display_data" if update else "display_data", content)

    def show(self, data: Bundle) -> None:
        self._send("display_data", {"data": data, "metadata": {}, "transient": {}})

    def warn(self, text: str) -> None:
        self._send("stream", {"name": "stderr", "text": f"{text}\n"})

    def show_error(self, error: BaseException) -> None:
        """Show an error as IPython would have, had the cell raised it."""
        lines = ipython.rendered(error)
        content = {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
        self._send("error", content)
