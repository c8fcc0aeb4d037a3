"""What `%ddp status` shows."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ddp_notebook.records.launch import Memory, RankStatus
from ddp_notebook.records.verdicts import CellEnding
from ddp_notebook.reports.base import Report
from ddp_notebook.views.tables import Part, Table, Verbatim
from ddp_notebook.views.words import cell_ending, count, size


class Status(Report):
    """The ranks, their backend and why it was chosen, and how the last cell ended."""

    def __init__(
        self,
        ranks: Sequence[RankStatus],
        backend: str,
        reason: str,
        notes: Sequence[str],
        last_cell: CellEnding | None = None,
        unsynced: Sequence[int] = (),
    ) -> None:
        self._ranks, self._backend, self._reason, self._notes = ranks, backend, reason, notes
        self._last_cell, self._unsynced = last_cell, unsynced

    def to_dict(self) -> dict[str, Any]:
        """`backend`, `reason`, `notes`, `ranks`, `last_cell` and `unsynced`: `r.to_dict()`."""
        return {
            "backend": self._backend,
            "reason": self._reason,
            "notes": list(self._notes),
            "ranks": [asdict(rank) for rank in self._ranks],
            "last_cell": asdict(self._last_cell) if self._last_cell else None,
            "unsynced": list(self._unsynced),
        }

    def _parts(self) -> list[Part]:
        rows = [[r.rank, r.host, r.pid, r.device, _memory(r.memory), r.state] for r in self._ranks]
        for rank in self._unsynced:
            rows[rank][-1] = f"{rows[rank][-1]}, replaced and not synced"
        heading = ["rank", "host", "pid", "device", "memory", "state"]
        devices, hosts = [r.device for r in self._ranks], len({r.host for r in self._ranks})
        title = headline(devices, hosts, self._backend, self._reason)
        parts: list[Part] = [Table(title, [heading, *rows]), *self._notes]
        if last := self._last_cell:
            ended = cell_ending(last.outcome, "is running in the background")
            parts.append(f"The last cell, {last.label}, {ended}.{' It said:' * bool(last.report)}")
            parts += [Verbatim(last.report)] * bool(last.report)
        return parts


def headline(devices: Sequence[str], hosts: int, backend: str, reason: str) -> str:
    """A cluster in one line."""
    where = ", ".join(dict.fromkeys(devices)) + (f" of {hosts} hosts" if hosts > 1 else "")
    return f"{count(len(devices), 'rank')} on {where}, over {backend} ({reason})"


def _memory(memory: Memory | None) -> str:
    if memory is None:
        return "-"
    host = f"{size(round(memory.resident / 2**20) * 2**20)} RAM"
    if memory.device_total is None:
        return host
    return f"{size(memory.device_reserved or 0)} of {size(memory.device_total)}, and {host}"
