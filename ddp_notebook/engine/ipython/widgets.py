"""ipywidgets on a rank. Their messages go to the notebook, which passes them to the front end."""

import contextlib
import functools
import io
import json
import sys
from typing import Any

from jupyter_client.jsonutil import json_default

from ddp_notebook._compat import comms
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records.messages import Clear, Display, WidgetMessage

_OUTPUT_CHARS = 64_000  # an Output widget is sent whole on each change

_captures: list["_Capture"] = []


def install() -> None:
    comms.divert(_publish)


def receive(message: WidgetMessage) -> None:
    comms.deliver(message.id, message.data, [memoryview(each) for each in message.buffers])


def capturing() -> bool:
    return bool(_captures)


def show(output: Display | Clear) -> None:
    """Send a display to the Output widget that is capturing, or else to the cell."""
    _captures[-1].take(output) if _captures else nanny.send(output)


def plain(value: Any) -> Any:
    """A value converted to JSON and back, so that the notebook unpickles no type of the user's."""
    return json.loads(json.dumps(value, default=json_default))


def _publish(target: str, comm_id: str, kind: str, data: Any, buffers: Any) -> None:
    if target == "jupyter.widget" and not sys.is_finalizing():
        _adapt_output_widget()
        copies = tuple(map(bytes, buffers or ()))
        nanny.send(WidgetMessage(kind, comm_id, plain(data or {}), copies))


@functools.cache
def _adapt_output_widget() -> None:
    """Make `with Output():` capture on the rank. The front end can do so only for its kernel."""
    from ipywidgets import Output

    def enter(widget: Any) -> None:
        _captures.append(_Capture(widget))

    def leave(widget: Any, kind: object, error: BaseException | None, traceback: object) -> bool:
        if shown := isinstance(error, Exception):
            print(tracebacks.describe(error).traceback, file=sys.stderr)
        _captures.pop().streams.close()
        return shown

    Output.__enter__, Output.__exit__ = enter, leave


class _Capture:
    def __init__(self, widget: Any) -> None:
        self._widget = widget
        self.streams = contextlib.ExitStack()
        self.streams.enter_context(contextlib.redirect_stdout(_Stream(self, "stdout")))
        self.streams.enter_context(contextlib.redirect_stderr(_Stream(self, "stderr")))

    def take(self, output: Display | Clear) -> None:
        if isinstance(output, Clear):
            vars(self._widget)["_clear_next"] = output.wait
            self._widget.outputs = self._widget.outputs if output.wait else ()
        else:
            new = {"output_type": "display_data", "data": output.data, "metadata": output.metadata}
            self._widget.outputs = (*self._earlier(), new)

    def write(self, name: str, text: str) -> None:
        outputs = self._earlier()
        if outputs and outputs[-1].get("name") == name:
            text = outputs.pop()["text"] + text
        new = {"output_type": "stream", "name": name, "text": text[-_OUTPUT_CHARS:]}
        self._widget.outputs = (*outputs, new)

    def _earlier(self) -> list[dict[str, Any]]:
        return [] if vars(self._widget).pop("_clear_next", False) else list(self._widget.outputs)


class _Stream(io.StringIO):
    def __init__(self, capture: _Capture, name: str) -> None:
        super().__init__()
        self._capture, self._name = capture, name

    def write(self, text: str) -> int:
        if text:
            self._capture.write(self._name, text)
        return len(text)
