"""The chart under a running cell."""

import base64
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook.records.series import Series
from ddp_notebook.views.chart import interactive, panels, still
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.words import table

_FRAME_SECONDS = (0.5, 5.0)  # at first, and in a long run, if frames are small
_BYTES_PER_SECOND = (100_000, 2_500)  # likewise, at most
_FRAME_POINTS = 1500
_STILL_POINTS = (200, 3000)  # in a frame, and at the end
_STILL_NAMES = 3  # in a frame
_PNG_RUNS = 8  # matplotlib would slow each trial of a sweep that has more


@dataclass
class Place:
    """A notebook cell's one chart. Each job of a sweep there takes the last one's away."""

    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    display_id: str | None = None
    began: float = field(default_factory=time.monotonic)


class LiveChart:
    """The chart of logged values under a cell. Each frame is whole, so it can be the last."""

    def __init__(
        self, read: Callable[[], Sequence[Series]], area: OutputArea, place: Place
    ) -> None:
        self._read, self._area, self._place = read, area, place
        self._id: str | None = None
        self._follows = place.display_id is not None
        # A quick job of a sweep leaves the last one's chart until it has ended.
        self._next_frame = time.monotonic() + (_FRAME_SECONDS[0] if self._follows else 0)
        self.stale = False

    def refresh(self) -> None:
        """Draw a frame, if there is something new and it is time for one."""
        now = time.monotonic()
        is_due = now >= self._next_frame and not self._area.is_behind
        if self._area.is_notebook and self.stale and is_due:
            self.stale, metrics = False, self._read()
            picture = still.html(panels.of(metrics, points=_STILL_POINTS[0], names=_STILL_NAMES))
            whole = panels.of(metrics, points=_FRAME_POINTS, fewest=64)
            html = interactive.html(whole, picture, self._place.key)
            size = self._publish(metrics, {"text/html": html}, {})
            self._next_frame = now + pause(now - self._place.began, size)

    def finish(self) -> None:
        """Leave what a saved notebook will show, or in a terminal a table."""
        if not (metrics := self._read()):
            return
        if not self._area.is_notebook:
            self._area.say(table(panels.rows(metrics)))
            return
        few, data, metadata = panels.of(metrics, points=_STILL_POINTS[1]), {}, {}
        if self._follows and len(few.runs) > _PNG_RUNS:
            picture = still.html(few)
        else:
            png, width = _png(few)
            data["image/png"], metadata["image/png"] = png, {"width": width}
            picture = f'<img src="data:image/png;base64,{png}" width="{width}" alt="A chart">'
        whole = panels.of(metrics, points=interactive.POINTS, names=interactive.NAMES, fewest=64)
        data["text/html"] = interactive.html(whole, picture, self._place.key)
        self._publish(metrics, data, metadata)

    def _publish(self, metrics: Sequence[Series], data: dict[str, str], metadata: Any) -> int:
        """Returns the size of what was sent."""
        update, place = self._id is not None, self._place
        if not update:
            if place.display_id:
                self._area.publish({"text/plain": ""}, {}, place.display_id, update=True)
            self._id = place.display_id = uuid.uuid4().hex
        data["text/plain"] = table(panels.rows(metrics))
        self._area.publish(data, metadata, self._id, update=update)
        return sum(map(len, data.values()))


def _png(whole: panels.Panels) -> tuple[str, int]:
    """The picture in base64, and its width on a page."""
    from ddp_notebook.views.drawing import figures  # late, since matplotlib is slow to load

    charts, caption = still.charts(whole)
    made = figures.figure(charts, caption=caption)
    png = base64.b64encode(figures.png_for_any_theme(made)).decode()
    return png, round(made.get_figwidth() * figures.PIXELS_PER_INCH)


def pause(elapsed: float, size: int) -> float:
    """The seconds after a frame of this size. A server keeps them all while no browser is there."""
    shortest, longest = map(max, _FRAME_SECONDS, (size / rate for rate in _BYTES_PER_SECOND))
    return min(max(elapsed / 60, shortest), longest)
