"""Routing widgets' messages between the ranks and the front end."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ddp_notebook.records.messages import WidgetMessage
from ddp_notebook.views.live import has_kernel

if TYPE_CHECKING:
    from ddp_notebook.cluster.widgets import StandIn


class Relay:
    """A widget whose rank has gone stays on the page, and no longer answers."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, StandIn] = {}

    def take(self, message: WidgetMessage, reply: Callable[[WidgetMessage], None]) -> None:
        """Take a rank's message, on the switchboard's thread."""
        if message.kind == "comm_open" and has_kernel():
            from ddp_notebook.cluster.widgets import StandIn  # only now: it loads ipywidgets

            self._stand_ins[message.id] = StandIn(message, reply)
        elif message.id not in self._stand_ins:
            return
        elif message.kind == "comm_close":
            self._stand_ins.pop(message.id).close()
        else:
            self._stand_ins[message.id].relay(message)
