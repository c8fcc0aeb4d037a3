"""What `%%ddp --profile` shows."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from ddp_notebook.diagnosis.overlap import offsets
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.reports.base import ChartReport
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.tables import Part, Table, as_html
from ddp_notebook.views.timeline import timeline
from ddp_notebook.views.words import count

_DIFFERENT = 0.1  # of a step
_FEW_STEPS = 12
_CUPTI = (
    "CUPTI, which traced the kernels, stays attached to the ranks, so later cells may be slower. "
    "Before you time anything or start a long run, save what you need and run %ddp restart."
)
_COLUMNS = {
    "step": "step_ms",
    "compute": "compute_ms",
    "waiting": "waiting_ms",
    "outside the model": "outside_ms",
    "all-reduce hidden": "hidden_comm_ms",
    "all-reduce exposed": "exposed_comm_ms",
}


class Profile(ChartReport):
    """A report of where a cell's training steps spent their time. Each figure is their mean."""

    def __init__(self, overlap: Overlap) -> None:
        self._overlap = overlap
        self._sent = "all-gather and reduce-scatter" if overlap.sharded else "all-reduce"
        typical = {rank: steps[overlap.typical] for rank, steps in overlap.steps.items()}
        self._chart = timeline.chart(typical, offsets(typical), overlap.parameters)

    def to_dict(self) -> dict[str, Any]:
        """The model's and each rank's times in ms, with the advice: `r.to_dict()["step_ms"]`."""
        overlap = self._overlap
        return {
            "model": overlap.model,
            "steps": len(overlap.steps[min(overlap.steps)]),
            **asdict(overlap.whole),
            "straggler": overlap.straggler,
            "stalls": [
                {"rank": each.rank, "steps": len(each.positions), "extra_ms": each.extra_ms}
                for each in overlap.stalls
            ],
            "advice": overlap.advice,
            "ranks": {str(rank): asdict(times) for rank, times in overlap.by_rank.items()},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `ChartReport.save`, but `r.save("steps.json")` writes a trace for Perfetto."""
        if Path(path).suffix.lower() == ".json":
            Path(path).write_text(json.dumps({"traceEvents": [*self._trace()]}), encoding="utf-8")
        else:
            super().save(path)

    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        return [self._chart], self._headline(), ""

    def _repr_html_(self) -> str:
        notes = "".join(f"<br>{escape(line)}" for line in self._notes())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self._headline())}</b>'
            f"{notes}</p>{timeline.html(self._overlap, self._chart)}"
            f"<details><summary>By rank</summary>{as_html([self._table()])}</details></div>"
        )

    def _parts(self) -> list[Part]:
        return ["\n".join([self._headline(), *self._notes()]), self._table()]

    def _headline(self) -> str:
        overlap, whole = self._overlap, self._overlap.whole
        least, times = min(overlap.by_rank.items(), key=lambda item: item[1].exposed_comm_ms)
        where = ""
        if whole.exposed_comm_ms - times.exposed_comm_ms > _DIFFERENT * whole.step_ms:
            where = f" on rank {overlap.most_exposed}"
            where += f", and {times.exposed_comm_ms:.1f} ms on rank {least}"
        text = (
            f"{overlap.model}: {whole.step_ms:.1f} ms a step. {self._sent.capitalize()}: "
            f"{whole.hidden_comm_ms:.1f} ms hidden, {whole.exposed_comm_ms:.1f} ms exposed{where}."
        )
        others = {rank: t.waiting_ms - t.exposed_comm_ms for rank, t in overlap.by_rank.items()}
        rank = max(others, key=others.__getitem__)
        if others[rank] > _DIFFERENT * whole.step_ms:
            text += f" Rank {rank} waits {others[rank]:.1f} ms in other collectives."
        return text

    def _notes(self) -> Iterator[str]:
        overlap, measured = self._overlap, self._overlap.whole.step_ms
        steps, later = overlap.later_steps, overlap.later_step_ms
        differs = steps >= _FEW_STEPS and abs(later - measured) > _DIFFERENT * later
        timed = f"The cell's next {count(steps, 'step')} took {later:.1f} ms each"
        timed += ", with CUPTI still attached." if overlap.cupti_attached else "."
        if differs and later > measured:
            yield f"{timed} Something that is rare, or starts later, slows them."
            yield f"In the steps that were measured: {overlap.advice}"
        else:
            yield overlap.advice
            if differs:
                yield f"{timed} The profiler slows short steps."
        if overlap.cupti_attached:
            yield _CUPTI

    def _table(self) -> Table:
        sent = "communication" if self._overlap.sharded else "all-reduce"
        rows: list[list[object]] = [["rank", *(c.replace("all-reduce", sent) for c in _COLUMNS)]]
        for rank, times in self._overlap.by_rank.items():
            rows.append([rank, *(f"{getattr(times, name):.1f}" for name in _COLUMNS.values())])
        return Table(f"Means of {count(self.to_dict()['steps'], 'optimizer step')}, in ms", rows)

    def _trace(self) -> Iterator[dict[str, Any]]:
        """The steps in Chrome's trace event format, with a process for each rank."""
        shifts = offsets({rank: own[0] for rank, own in self._overlap.steps.items()})
        for rank, own in self._overlap.steps.items():
            label = {"ph": "M", "pid": rank}
            yield {**label, "name": "process_name", "args": {"name": f"rank {rank}"}}
            for track, name in enumerate(("compute", "communication", "communication")):
                yield {**label, "name": "thread_name", "tid": track, "args": {"name": name}}
            for step in own:
                common = {"ph": "X", "pid": rank, "args": {"step": step.number}}
                for span, track in timeline.tracks(step):
                    what = {"name": timeline.label(span), "cat": span.kind, "tid": track}
                    when = {"ts": (span.start - shifts[rank]) * 1000, "dur": span.length * 1000}
                    yield {**common, **what, **when}
