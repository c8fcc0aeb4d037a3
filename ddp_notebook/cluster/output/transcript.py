"""Routes the ranks' output to the cell that it belongs to."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from ddp_notebook.cluster.output.metric_store import MetricStore
from ddp_notebook.logs import contained
from ddp_notebook.records.messages import Display, Output
from ddp_notebook.records.series import Scalars, Series
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.views.chart.live_chart import LiveChart
from ddp_notebook.views.output.presenters import Presenter, presenter_for
from ddp_notebook.views.output.screen import Rich, Screen
from ddp_notebook.views.words import too_large

_UPDATABLE_CELLS = 32  # how many finished cells keep displays that a later cell may update
_CELL_DISPLAY_BYTES = 32 << 20
_SMALL_DISPLAY_BYTES = 10_000


class Transcripts:
    """The running cell's output and chart, and earlier cells' displays that may yet be updated."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.last_output = 0.0
        self.muted = False
        self._metrics = MetricStore()
        self._chart: LiveChart | None = None
        self._current: Presenter | None = None
        self._parts: list[Mapping[int, Screen]] = []  # each input box begins a new one
        self._earlier: deque[Presenter] = deque(maxlen=_UPDATABLE_CELLS)

    @property
    def has_undrawn_output(self) -> bool:
        views = (self._current, self._chart, *self._earlier.copy())
        return any(each and each.stale for each in views)

    def begin(self, ranks: Iterable[int]) -> None:
        with self._lock:
            self.muted, self._parts = False, []
            self._open(ranks)

    def write(self, rank: int, output: Output) -> bool:
        """Take output on the transport's thread. Between cells, text goes only to the log.

        Returns whether all earlier output has been drawn.
        """
        with self._lock:
            drawn = not self.has_undrawn_output
            current = [self._current] if self._current else []
            if self._current and rank in self._current.screens:
                self.last_output = time.monotonic()
                output = _within_limit(output, self._current.screens.values())
            if isinstance(output, Display) and output.update:
                for cell in (*self._earlier, *current):
                    if rank in cell.screens and cell.screens[rank].update(output):
                        cell.stale = True
            elif self._current and rank in self._current.screens and not self.muted:
                self._current.screens[rank].write(output)
                self._current.stale = True
            return drawn

    def plot(self, rank: int, scalars: Scalars) -> None:
        """Take logged values on the transport's thread. Between cells they are dropped."""
        with self._lock:
            if self._current and rank in self._current.screens:
                if self._chart is None:
                    self._metrics.begin_cell()
                    self._chart = LiveChart(self._metrics.read_cell)
                self._metrics.add(rank, scalars)
                self._chart.stale, self.last_output = True, time.monotonic()

    def metrics(self) -> list[Series]:
        with self._lock:
            return self._metrics.read()

    def next_steps(self) -> dict[str, dict[str, int]]:
        with self._lock:
            return self._metrics.next_steps()

    def refresh(self, status: str = "") -> None:
        with self._lock:
            for cell in self._earlier:
                cell.refresh()
            if self._current:
                self._current.refresh(status)
            if self._chart:
                with contained("draw the chart"):
                    self._chart.refresh()

    @contextlib.contextmanager
    def passing_status(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that shows a status: below the cell's output, or else by itself."""
        own = functools.cache(lambda: presenter_for({}))
        try:
            yield lambda status: (self if self._current else own()).refresh(status)
        finally:
            if own.cache_info().currsize:
                own().finish()

    def break_off(self) -> None:
        """Finish the output so far, so that later output appears below an input box."""
        with self._lock:
            if self._current:
                self._open(self._close())

    def end(self) -> list[RankOutput]:
        """Show the cell's output in its final form, and return it."""
        with self._lock:
            ranks = self._close()
            chart, self._chart = self._chart, None
            parts, self._parts = self._parts, []
        if chart:
            with contained("draw the chart"):
                chart.finish()
        return [RankOutput.of(rank, [part[rank] for part in parts]) for rank in ranks]

    def _open(self, ranks: Iterable[int]) -> None:
        self._current = presenter_for({rank: Screen() for rank in ranks})
        self._parts.append(self._current.screens)

    def _close(self) -> list[int]:
        cell, self._current = self._current, None
        for earlier in self._earlier:
            earlier.finish()
        if cell is None:
            return []
        cell.finish()
        if any(rich.display_id for s in cell.screens.values() for rich in s.displays()):
            self._earlier.append(cell)
        return list(cell.screens)


def _within_limit(output: Output, screens: Iterable[Screen]) -> Output:
    """The output, or a line in its place if a display would make the cell too large to open."""
    if not isinstance(output, Display):
        return output
    new = Rich()
    new.fill(output)
    if new.size < _SMALL_DISPLAY_BYTES:
        return output
    sizes = {
        rich.key: rich.size  # what several ranks show is shown once
        for screen in screens
        if not screen.clears_next
        for rich in screen.displays()
        if not (output.update and rich.display_id == output.display_id)
    }
    if sum((sizes | {new.key: new.size}).values()) <= _CELL_DISPLAY_BYTES:
        return output
    line = too_large(new.size, f"a cell's may have {_CELL_DISPLAY_BYTES >> 20} MiB in all")
    return replace(output, data={"text/plain": line}, metadata={})
