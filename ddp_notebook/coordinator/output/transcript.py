"""One cell's output, and the views that draw it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ddp_notebook.diagnosis.comparison import ReplicaComparison
from ddp_notebook.logs import contained
from ddp_notebook.records.messages import Display, Output
from ddp_notebook.records.series import Scalars, Series, StepNumber
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.views.chart.live_chart import LiveChart, Place
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.output.presenters import presenter_for
from ddp_notebook.views.output.screen import Rich, Screen
from ddp_notebook.views.words import ranks_text, too_large

_CELL_DISPLAY_BYTES = 32 << 20
_SMALL_DISPLAY_BYTES = 10_000


class Transcript:
    """A record of the ranks' output in one cell. Any number of views may draw it."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self.parts = [{rank: Screen() for rank in ranks}]  # each input box begins a new one
        self.views: list[View] = []
        self.shown: list[View] = []  # those of them that its job's driver draws
        self.status = self.progress = ""  # the latter is a map's
        self.label = self.origin = ""  # of a cell, as in its order
        self.charted = False
        self.last_output = 0.0
        self.replicas = ReplicaComparison()
        self._nonfinite: dict[
            int, tuple[StepNumber, str, float]
        ] = {}  # each rank's first such value

    @property
    def screens(self) -> dict[int, Screen]:
        return self.parts[-1]

    @property
    def updatable(self) -> bool:
        """Whether it has a display that a later cell may update."""
        return any(rich.display_id for s in self.screens.values() for rich in s.displays())

    @property
    def nonfinite_note(self) -> str:
        """The line that names the first logged value that is not finite, if there is one."""
        if not self._nonfinite:
            return ""
        step, name, value = min(self._nonfinite.values(), key=lambda each: each[0].order)
        ranks = (rank for rank, each in self._nonfinite.items() if each[0] == step)
        return f"The logged {name} was first {value} at {step}, on {ranks_text(ranks)}."

    @property
    def news(self) -> str:
        """The progress and the warnings to show while the cell runs."""
        return "\n".join(filter(None, [self.progress, *self.replicas.lines, self.nonfinite_note]))

    def note_scalars(self, rank: int, scalars: Scalars) -> None:
        self.charted = True
        for name, (step, value) in scalars.nonfinite.items():  # in the order they were logged
            self._nonfinite.setdefault(rank, (step, name, value))

    def note_chart(self) -> None:
        self.last_output = time.monotonic()
        for view in self.views:
            view.chart.stale = self.charted

    def note_output(self) -> None:
        for view in self.views:
            view.presenter.stale = True

    def break_off(self) -> None:
        """Finish the output so far, so that later output appears below an input box."""
        self.parts.append({rank: Screen() for rank in self.screens})
        for view in self.views:
            view.presenter.finish()
            view.presenter = presenter_for(self.screens, view.area)

    def outputs(self) -> list[RankOutput]:
        return [RankOutput.of(rank, [part[rank] for part in self.parts]) for rank in self.screens]


class View:
    """A transcript and its chart in one output area. `note` shows while there is no status."""

    def __init__(
        self,
        transcript: Transcript,
        area: OutputArea,
        read_chart: Callable[[], Sequence[Series]],
        place: Place,
        note: str = "",
    ) -> None:
        self.transcript, self.area, self._note = transcript, area, note
        for number, screens in enumerate(transcript.parts, 1):
            self.presenter = presenter_for(screens, area)
            self.presenter.stale = any(screen.items() for screen in screens.values())
            if number < len(transcript.parts):
                self.presenter.finish()
        self.chart = LiveChart(read_chart, area, place)
        self.chart.stale = transcript.charted
        transcript.views.append(self)
        if note and area.is_notebook:
            self.presenter.draw_now(note)

    @property
    def stale(self) -> bool:
        is_stale = self.presenter.stale or (self.chart.stale and self.area.is_notebook)
        return is_stale and not self.area.is_behind

    def refresh(self) -> None:
        self.presenter.refresh(
            self.transcript.status or (self._note if self.area.is_notebook else "")
        )
        with contained("draw the chart"):
            self.chart.refresh()


def within_limit(output: Output, screens: Iterable[Screen]) -> Output:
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
