"""A place under a cell that shows a widget only while the widget can act.

A front end saves a widget's output as it is, and shows an error for it once the kernel has gone.
So a slot stays empty until a widget manager has answered, becomes text when its widget is done,
and meanwhile has a style before it that hides it unless the widget is connected.
"""

import threading
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

from ddp_notebook.views.output.areas import Bundle, EarlierArea, OutputArea

_VIEW = "application/vnd.jupyter.widget-view+json"
_CLASS = "ddpn-controls"
_GUARD = ":is(.jp-OutputArea-child,.output_area):has(.ddpn-guard)"
_STYLE = (
    f"<style>{_GUARD},{_GUARD}+:not(:has(.{_CLASS}:not(.jupyter-widgets-disconnected)))"
    '{display:none!important}</style><span class="ddpn-guard"></span>'
)


class Slot:
    """Two empty displays, added to this area: one for the style, and one for the widget."""

    def __init__(self, area: OutputArea) -> None:
        self._area = area if isinstance(area, EarlierArea) else EarlierArea()
        self._ids = uuid.uuid4().hex, uuid.uuid4().hex
        for display_id in self._ids:
            area.publish({"text/plain": ""}, {}, display_id, update=False)

    def show(self, widget: Any) -> None:
        widget.add_class(_CLASS)
        view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
        self._fill({"text/plain": "", "text/html": _STYLE}, {"text/plain": "", _VIEW: view})

    def leave(self, text: str) -> None:
        """Put this text in the widget's place."""
        self._fill({"text/plain": ""}, {"text/plain": text})

    def _fill(self, *bundles: Bundle) -> None:
        for display_id, bundle in zip(self._ids, bundles, strict=True):
            self._area.publish(bundle, {}, display_id, update=True)


class Probe:
    """A test for a widget manager, which shows nothing.

    It links two unequal checkboxes. A manager makes them equal, and tells the kernel.
    """

    def __init__(self) -> None:
        self._lock, self._widgets = threading.Lock(), list[Any]()
        self._waiting = deque[Callable[[], None]](maxlen=8)

    def when_answered(self, then: Callable[[], None]) -> None:
        """Call `then` if the front end answers, which a busy kernel may hear only later."""
        import ipywidgets  # late: it is slow to load

        with self._lock:
            self._close()
            self._waiting.append(then)
            source, target = ipywidgets.Checkbox(True), ipywidgets.Checkbox(False)
            target.observe(self._answered, "value")
            link = ipywidgets.jsdlink((source, "value"), (target, "value"))
            self._widgets = [link, source, target]

    def _answered(self, _: object) -> None:
        with self._lock:
            waiting = list(self._waiting)
            self._waiting.clear()
        for then in waiting:
            then()

    def _close(self) -> None:
        for widget in self._widgets:
            close(widget)


def close(widget: Any) -> None:
    """Close a widget with its children, layout and style, which would otherwise stay in memory."""
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    widget.close()
    for part in filter(None, [*getattr(widget, "children", ()), *parts]):
        close(part)
