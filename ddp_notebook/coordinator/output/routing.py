"""Routes the ranks' output to the cell that it belongs to."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.coordinator.output.transcript import Transcript, View, within_limit
from ddp_notebook.logs import contained
from ddp_notebook.records.jobs import Failure
from ddp_notebook.records.messages import Display, Output, ReplicaSample
from ddp_notebook.records.series import Event, Scalars, Series
from ddp_notebook.views.chart.live_chart import Place
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.output.presenters import presenter_for

_UPDATABLE_CELLS = 32  # how many finished cells keep displays that a later cell may update


class _Driven(threading.local):
    """The transcript of the job that this thread drives."""

    transcript: Transcript | None = None


class Transcripts:
    """The router of the ranks' output to the running cells, and to earlier cells' displays.

    A cell that runs in a pause of another gets the output. The chart stays the other's.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.store = MetricStore()
        self._open: list[Transcript] = []
        self._earlier: deque[View] = deque(maxlen=_UPDATABLE_CELLS)
        self._driven = _Driven()
        self._place = Place()  # of the last chart

    @property
    def driven(self) -> Transcript:
        """The transcript of the job that the calling thread drives, or else an empty one."""
        return self._driven.transcript or Transcript([])

    @property
    def has_undrawn_output(self) -> bool:
        """Whether `refresh` has something to draw on the calling thread."""
        return any(view.stale for view in (*self.driven.shown, *self._earlier.copy()))

    def receive_into(self, transcript: Transcript) -> None:
        with self.lock:
            self._open += [transcript] * (transcript not in self._open)

    def view(self, transcript: Transcript, area: OutputArea, note: str = "") -> View:
        """Begin to show a transcript, from its start. Call `draw` and `finish` with the view."""
        with self.lock:
            is_shown_again = transcript.charted or transcript.views
            if is_shown_again or not transcript.origin:
                place = Place()
            elif (place := self._place).key != transcript.origin:
                place = self._place = Place(transcript.origin)
            read = functools.partial(self._read_chart, with_others=area.is_notebook)
            return View(transcript, area, read, place, note)

    def show(self, transcript: Transcript, area: OutputArea, note: str = "") -> None:
        """As `view`, but the thread that drives the transcript's job draws it."""
        with self.lock:
            transcript.shown.append(self.view(transcript, area, note))

    def stop_showing(self, transcript: Transcript) -> None:
        with self.lock:
            while transcript.shown:
                (view := transcript.shown.pop()).presenter.finish()
                transcript.views.remove(view)

    def draw(self, view: View) -> None:
        with self.lock:
            view.refresh()

    def finish(self, view: View, *, updatable: bool = False) -> None:
        """Draw a view in its final form. If it is `updatable`, later cells may still change it."""
        with self.lock:
            view.presenter.finish()
            if updatable and view.transcript.updatable:
                self._earlier.append(view)
            else:
                view.transcript.views.remove(view)
        if view.transcript.charted:
            view.chart.stale = False
            with contained("draw the chart"):
                view.chart.finish()

    @contextlib.contextmanager
    def driving(self, transcript: Transcript) -> Iterator[None]:
        """Within the block the transcript gets its ranks' output, and this thread draws it."""
        self.receive_into(transcript)
        outer, self._driven.transcript = self._driven.transcript, transcript
        try:
            yield
        finally:
            self._driven.transcript = outer
            with self.lock:
                self._open.remove(transcript)
                shown, transcript.shown, transcript.status = transcript.shown, [], ""
                for earlier in self._earlier:
                    earlier.presenter.finish()
            for view in shown:
                self.finish(view, updatable=True)

    def write(self, rank: int, output: Output) -> bool:
        """Take output on the transport's thread. Between cells, text goes only to the log.

        Returns whether all earlier output has been drawn.
        """
        with self.lock:
            cells = [view.transcript for view in self._earlier] + self._open
            drawn = not any(view.stale for cell in cells for view in cell.views)
            current = next((each for each in reversed(self._open) if rank in each.screens), None)
            if current:
                current.last_output = time.monotonic()
                output = within_limit(output, current.screens.values())
            if isinstance(output, Display) and output.update:
                for cell in cells:
                    if rank in cell.screens and cell.screens[rank].update(output):
                        cell.note_output()
            elif current:
                current.screens[rank].write(output)
                current.note_output()
            return drawn

    def plot(self, rank: int, scalars: Scalars) -> None:
        """Take logged values on the transport's thread. Between cells they are dropped."""
        with self.lock:
            if any(rank in each.screens for each in self._open):
                cell = self._open[0]
                if scalars.series and not cell.charted:
                    self.store.begin_cell(cell.label, cell.origin)
                if scalars.series:
                    cell.note_scalars(rank, scalars)
                if cell.charted or (scalars.event and scalars.event.kind == "load"):
                    self.store.add(rank, scalars)
                    cell.note_chart()

    def mark(self, event: Event, ranks: Iterable[int] | None = None) -> None:
        """Mark the running cell's chart, where these ranks or any have last logged."""
        with self.lock:
            if self._open and self._open[0].charted:
                self.store.mark(event, ranks)
                self._open[0].note_chart()

    def end_item(self, rank: int, failure: Failure | None) -> None:
        """Note that a rank has ended an item of a map."""
        with self.lock:
            if failure:
                self.mark(Event("fault", f"rank {rank} raised {failure.type}"), [rank])
            self.store.end_item(rank)

    def compare(self, rank: int, sample: ReplicaSample) -> None:
        """Take a sample of a model on the transport's thread. Between cells it is dropped."""
        with self.lock:
            if cell := next((each for each in reversed(self._open) if rank in each.screens), None):
                cell.replicas.add(rank, sample)

    def metrics(self) -> list[Series]:
        with self.lock:
            return self.store.read()

    def next_steps(self) -> dict[str, dict[str, int]]:
        with self.lock:
            return self.store.next_steps()

    def run_models(self) -> dict[str, frozenset[str]]:
        with self.lock:
            return self.store.run_models()

    def refresh(self, status: str = "") -> None:
        """Set the status of the job that the calling thread drives, and draw what is new."""
        with self.lock:
            for earlier in self._earlier:
                earlier.presenter.refresh()
            self.driven.status = status
            for view in self.driven.shown:
                view.refresh()

    def break_off(self, transcript: Transcript) -> None:
        with self.lock:
            transcript.break_off()

    @contextlib.contextmanager
    def passing_status(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that shows a status: below the cell's output, or else by itself."""
        own = functools.cache(lambda: presenter_for({}, callers.current().area))

        def show(status: str) -> None:
            if self._driven.transcript:
                self.refresh(status)
            else:
                own().refresh(status)

        try:
            yield show
        finally:
            if own.cache_info().currsize:
                own().finish()

    def _read_chart(self, *, with_others: bool) -> list[Series]:
        with self.lock:
            return self.store.read_cell(with_others=with_others)
