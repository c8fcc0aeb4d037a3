"""What stays on disk of a run, for after its ranks or its coordinator have ended."""

import json
import time
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ddp_notebook.protocol import codec
from ddp_notebook.records.series import Series
from ddp_notebook.views.words import cell_ending, table

FORMAT = 1
TEXT_CHARS = 64_000  # of the report, and of the output
_METRICS_CHARS = 16 << 20
_SHOWN_LINES = 20


@dataclass(frozen=True)
class RunReport:
    """The content of report.json. docs/long-runs.md describes it."""

    time: float = 0.0
    expired: bool = False  # the ranks were ended because --keep ran out
    label: str = ""  # these four are of the last cell
    outcome: str = ""
    report: str = ""
    output: str = ""
    metrics: list[Series] = field(default_factory=list)

    @property
    def when(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.time))

    @property
    def ending(self) -> str:
        """How the last cell stood, as in "In[3] failed"."""
        return f"{self.label} {cell_ending(self.outcome, 'was running')}" if self.label else ""

    def sections(self, *, with_metrics: bool = True) -> list[str]:
        """As text: the end of the last cell's output, the logged values, and that cell's report."""
        from ddp_notebook.views.chart import panels

        lines = self.output.splitlines()[-_SHOWN_LINES:]
        parts = ["\n".join([f"The end of {self.label}'s output:", *lines])] * bool(lines)
        if with_metrics and self.metrics:
            parts.append(table(panels.rows(self.metrics)))
        if self.report:
            parts.append(
                f"{self.label if self.outcome == 'running' else self.ending}:\n{self.report}"
            )
        return parts

    def dumps(self) -> str:
        """The file's text. Where the metrics are too many, the runs logged first are left out."""
        kept, room = list[Any](), _METRICS_CHARS
        for series in reversed(self.metrics):
            if (room := room - len(text := codec.dumps(series))) < 0:
                break
            kept.insert(0, text)
        rest = {name: value for name, value in vars(self).items() if name != "metrics"}
        return f'{json.dumps({"format": FORMAT, **rest})[:-1]}, "metrics": [{",".join(kept)}]}}'

    @classmethod
    def read(cls, path: Path) -> "RunReport | None":
        """None if there is no such file, or it has another format."""
        try:
            found = codec.loads(path.read_text())
            own = {each.name: found[each.name] for each in fields(cls)}
            return cls(**own) if found["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError):
            return None
