"""What `%ddp status` shows."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ddp_notebook.records.launch import RankStatus
from ddp_notebook.reports.base import Report
from ddp_notebook.views.tables import Part, Table
from ddp_notebook.views.words import count


class Status(Report):
    """The ranks, their backend, and why it was chosen."""

    def __init__(
        self, ranks: Sequence[RankStatus], backend: str, reason: str, notes: Sequence[str]
    ) -> None:
        self._ranks, self._backend, self._reason, self._notes = ranks, backend, reason, notes

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data."""
        return {
            "backend": self._backend,
            "reason": self._reason,
            "notes": list(self._notes),
            "ranks": [asdict(rank) for rank in self._ranks],
        }

    def _headline(self) -> str:
        devices = ", ".join(dict.fromkeys(rank.device for rank in self._ranks))
        return (
            f"{count(len(self._ranks), 'rank')} on {devices}, over {self._backend} ({self._reason})"
        )

    def _parts(self) -> list[Part]:
        rows = [[r.rank, r.host, r.pid, r.device, r.state] for r in self._ranks]
        heading = ["rank", "host", "pid", "device", "state"]
        return [Table(self._headline(), [heading, *rows]), *self._notes]
