"""Routes widgets' messages between the ranks and the front end."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ddp_notebook.records.messages import WidgetMessage
from ddp_notebook.views.frontend import has_kernel

if TYPE_CHECKING:
    from ddp_notebook._compat.widget_proxy import WidgetProxy


class WidgetRelay:
    """The notebook's proxies of the ranks' widgets. A dead rank's stay on the page, inactive."""

    def __init__(self) -> None:
        self._proxies: dict[str, WidgetProxy] = {}

    def take(self, message: WidgetMessage, reply: Callable[[WidgetMessage], None]) -> None:
        """Take a rank's message, on the connection's thread."""
        if message.kind == "comm_open" and has_kernel():
            from ddp_notebook._compat.widget_proxy import WidgetProxy  # late: it loads ipywidgets

            self._proxies[message.id] = WidgetProxy(message, reply)
        elif message.id not in self._proxies:
            return
        elif message.kind == "comm_close":
            self._proxies.pop(message.id).close()
        else:
            self._proxies[message.id].relay(message)
