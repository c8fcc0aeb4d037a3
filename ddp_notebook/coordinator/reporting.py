"""Says what the ranks are doing, to a terminal and in the report on disk."""

import math
import time

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.session import Session
from ddp_notebook.protocol.home import Home
from ddp_notebook.protocol.report import TEXT_CHARS, RunReport
from ddp_notebook.records.verdicts import CellEnding
from ddp_notebook.views.output.merge import blocks, merge
from ddp_notebook.views.output.screen import without_colour
from ddp_notebook.views.words import cell_ending, duration, table

_SAVE_SECONDS = 30.0  # between saves, unless a cell of kept ranks has ended


class Reporter:
    """The writer of a session's `RunReport`."""

    def __init__(self, session: Session, home: Home) -> None:
        self._session, self._home = session, home
        self._saved: object = self._version()
        self._saved_at = time.monotonic() if not session.plan.settings.keep else -math.inf

    def save_if_due(self) -> None:
        has_ended = self._session.plan.settings.keep and not self._session.cells.running
        is_due = has_ended or time.monotonic() - self._saved_at > _SAVE_SECONDS
        if is_due and self._version() != self._saved:
            self.save()

    def save(self, *, expired: bool = False) -> None:
        self._saved, self._saved_at = self._version(), time.monotonic()
        self._home.write(self._home.report, self._report(expired=expired).dumps())

    def summary(self) -> str:
        """Who has the ranks, and how their last cell stands."""
        client, last = callers.attached, self._session.last_cell()
        who = f"attached to process {client.pid}" if client and client.present else "not attached"
        return f"{who}; {last.label} {cell_ending(last.outcome, 'is running')}" if last else who

    def status(self, seconds_left: float) -> str:
        """A first line as `summary`, the ranks, the last cell, and when they will end."""
        session, client = self._session, callers.attached
        rows = [[r.rank, r.host, r.pid, r.device, r.state] for r in session.overview().ranks]
        parts = [table([["rank", "host", "pid", "device", "state"], *rows])]
        parts += self._report().sections()
        last = session.cells.last
        parts += session.reminders()
        if last and last.ended:
            session.cells.join()  # it is only being summed up
        if session.is_working():
            parts += ["A thread of yours is training."] * (not session.cells.running)
        elif not (client and client.present):
            parts.append(f"The ranks are idle, and end in {duration(_rounded(seconds_left))}.")
        return "\n".join([self.summary(), "\n\n".join(parts)])

    def _version(self) -> object:
        run = self._session.cells.last
        return run and (id(run), run.transcript.last_output), self._session.last_cell()

    def _report(self, *, expired: bool = False) -> RunReport:
        session, output = self._session, ""
        last = session.last_cell() or CellEnding("", "", "")
        report = last.report
        if run := session.cells.last:
            with session.rpc.transcripts.lock:
                screens, status = run.transcript.screens, run.transcript.status
                ends = {r: s.excerpt(0, TEXT_CHARS // len(screens)) for r, s in screens.items()}
            pieces = blocks(merge(ends), len(ends))
            output = "\n".join(each for each in pieces if isinstance(each, str))
            report = "\n".join(filter(None, [report or status, *dict.fromkeys(run.warnings)]))
        return RunReport(
            time=time.time(),
            expired=expired,
            label=last.label,
            outcome=last.outcome,
            report=_shortened(without_colour(report)),
            output=without_colour(output)[-TEXT_CHARS:],
            metrics=session.rpc.transcripts.metrics(),
        )


def _shortened(text: str) -> str:
    half = TEXT_CHARS // 2
    return text if len(text) <= TEXT_CHARS else f"{text[:half]}\n…\n{text[-half:]}"


def _rounded(seconds: float) -> int:
    return max(0, round(seconds) if seconds < 300 else 60 * round(seconds / 60))
