"""What `%ddp doctor` shows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from ddp_notebook.diagnosis import precision
from ddp_notebook.records.checkup import Check, RankInfo
from ddp_notebook.reports.base import Report
from ddp_notebook.reports.status import Status
from ddp_notebook.views.tables import Part, Table
from ddp_notebook.views.words import alike, ranks_text, table


@dataclass(repr=False, eq=False)
class Diagnosis(Report):
    """The report of `%ddp doctor`. It is plain text, so that it can be pasted into a bug report."""

    _notebook: Mapping[str, str]  # the versions there, by package
    _status: Status | None
    _ranks: Mapping[int, RankInfo]
    _checks: Sequence[Check]

    def to_dict(self) -> dict[str, Any]:
        return {
            "notebook": dict(self._notebook),
            "status": self._status and self._status.to_dict(),
            "ranks": {str(rank): asdict(found) for rank, found in self._ranks.items()},
            "checks": list(map(asdict, self._checks)),
        }

    def _repr_html_(self) -> str:
        return f'<pre style="user-select:all;white-space:pre-wrap">{escape(repr(self))}</pre>'

    def _parts(self) -> list[Part]:
        checks = (f"{'ok' if c.passed else 'FAILED':6}  {c.name}: {c.detail}" for c in self._checks)
        ranks = alike({rank: _described(found) for rank, found in self._ranks.items()})
        return [
            "\n".join(checks),
            *([repr(self._status)] if self._status else ()),
            *(f"On {ranks_text(members)}\n{text}" for text, members in ranks.items()),
            Table("In the notebook", list(self._notebook.items())),
        ]


def _described(found: RankInfo) -> str:
    rows = [
        *found.software.items(),
        ("device", found.hardware),
        ("/dev/shm", found.shared_memory),
        ("C++ compiler", found.compiler or "none: Inductor cannot compile for the CPU"),
        *found.settings.items(),
    ]
    notes = [*found.unavailable, *[precision.NO_BFLOAT16] * found.lacks_bfloat16]
    return "\n".join([table(rows), *notes])
