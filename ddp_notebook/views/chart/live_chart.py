"""The chart under a running cell."""

import base64
import functools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from ddp_notebook.records.series import Series
from ddp_notebook.views.chart import panels
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.words import table

_FRAME_SECONDS = (0.5, 5.0)  # at first, and in a long run


class LiveChart:
    """The chart of logged values under a cell. It is SVG while values come, and ends as a PNG."""

    def __init__(self, read: Callable[[int], Sequence[Series]], area: OutputArea) -> None:
        """`read` is told how many named runs to give at most."""
        self._read = functools.partial(read, panels.RUNS + 1)  # the caption tells of the others
        self._area = area
        self._id: str | None = None
        self._began = self._next_frame = time.monotonic()
        self.stale = False

    def refresh(self) -> None:
        """Draw a frame, if there is something new and it is time for one."""
        now = time.monotonic()
        is_due = now >= self._next_frame and not self._area.is_behind
        if self._area.is_notebook and self.stale and is_due:
            shortest, longest = _FRAME_SECONDS
            self._next_frame = now + min(max((now - self._began) / 60, shortest), longest)
            self.stale, metrics = False, self._read()
            self._publish(metrics, {"text/html": panels.html(metrics)}, {})

    def finish(self) -> None:
        """Leave what a saved notebook will show, or in a terminal a table."""
        if not (metrics := self._read()):
            return
        if not self._area.is_notebook:
            self._area.say(table(panels.rows(metrics)))
            return
        from ddp_notebook.views.drawing import figures  # late, since matplotlib is slow to load

        try:
            made = figures.figure(panels.charts(metrics), caption=panels.caption(metrics))
            png = figures.png_for_any_theme(made)
        except (ValueError, OverflowError):  # values too far apart for matplotlib's ticks
            self._publish(metrics, {"text/html": panels.html(metrics)}, {})
        else:
            image = {"image/png": base64.b64encode(png).decode()}
            width = round(made.get_figwidth() * figures.PIXELS_PER_INCH)
            self._publish(metrics, image, {"image/png": {"width": width}})

    def _publish(self, metrics: Sequence[Series], data: dict[str, str], metadata: Any) -> None:
        update, self._id = self._id is not None, self._id or uuid.uuid4().hex
        data["text/plain"] = table(panels.rows(metrics))
        self._area.publish(data, metadata, self._id, update=update)
