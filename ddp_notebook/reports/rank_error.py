"""The exception for a cell that failed on the ranks."""

from typing import Any

from ddp_notebook.records.verdicts import Verdict
from ddp_notebook.views.verdict.text import verdict_text


class RankError(Exception):
    """The error when a cell fails on the ranks. Its text says where, why, and what was repaired.

    Attributes:
        kind: "raised", "deadlock", "died", "timeout" or "nonfinite".
        culprits: The ranks at fault, as a sorted list.
        results: After `Cluster.map`, its results, with an exception for each item that failed.

    Example:
        >>> try: cluster.run("1 / rank")
        ... except RankError as error: print(error.kind, error.culprits)
        raised [0]
    """

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict_text(verdict))
        self.kind = verdict.kind
        self.culprits = list(verdict.culprits)
        self.results: list[Any] = []
        self._verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._verdict,)

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mRankError\x1b[0m: {self}"]
