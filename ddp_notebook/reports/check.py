"""What `check` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_notebook.records.trials import Difference, OneProcess
from ddp_notebook.reports.base import Report
from ddp_notebook.views import one_process
from ddp_notebook.views.tables import Part, Table
from ddp_notebook.views.words import count, not_kept, spans

_LISTED = 20
_WITHOUT_BATCH = (
    "The ranks were not compared with one process. For that, call check(model, step, batch=batch), "
    "with a step(model, batch)."
)


@dataclass(repr=False, eq=False)
class Check(Report):
    """A comparison of compiled with eager DDP, and given a batch, of the ranks with one process.

    `ok`, or its truth value, is whether all agree.
    """

    _compared: Sequence[Difference]  # none, if the model trains uncompiled
    _compiled: bool
    _repeatable: bool | None
    _unsplit_ok: bool | None
    _not_kept: Sequence[str] = ()
    _one_process: OneProcess | None = None

    def __post_init__(self) -> None:
        self._failed = [each for each in self._compared if each.too_large]
        compiler_ok = (self._compiled and not self._failed) or not self._compared
        self.ok = compiler_ok and (self._one_process is None or self._one_process.ok)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """`ok`, the compiler's `differences`, and `one_process`: `r.to_dict()["ok"]`."""
        found = self._one_process
        return {
            "ok": self.ok,
            "differences": _too_large(self._compared),
            "repeatable": self._repeatable,
            "ok_without_ddp_optimizer": self._unsplit_ok,
            "one_process": found
            and {
                "ok": found.ok,
                "causes": [each.kind for each in found.causes],
                "differences": _too_large(found.compared),
                "rows": list(found.rows),
                "not_compared": found.obstacle or None,
            },
        }

    def _parts(self) -> list[Part]:
        compiler = self._result() if self._compared else []
        if self._one_process is None:
            parts = [*compiler, _WITHOUT_BATCH]
        elif self._one_process.ok and not self.ok:  # what is wrong comes first
            parts = [*compiler, *one_process.parts(self._one_process)]
        else:
            parts = [*one_process.parts(self._one_process), *compiler]
        return [*parts, *not_kept(self._not_kept)]

    def _result(self) -> list[Part]:
        gradients = count(len(self._compared) - 1, "gradient")
        if not self._compiled:
            return ["Not checked: Dynamo compiled none of the model. %ddp splits says why."]
        if not self._failed:
            worst = max(self._compared, key=lambda each: each.error)
            return [
                f"OK: compiled and eager DDP agree on the loss and {gradients}. The largest "
                f"relative error is {worst.error:.1e}, in {worst.name}, and "
                f"{worst.tolerance:.0e} is allowed."
            ]
        splits = {each.split for each in self._failed if each.split is not None}
        where = f" They are in split{'s' * (len(splits) > 1)} {spans(splits)}." if splits else ""
        rows = [
            [d.name, "-" if d.split is None else d.split, f"{d.error:.1e}", f"{d.tolerance:.0e}"]
            for d in self._failed[:_LISTED]
        ]
        more = f", the first {_LISTED}" if len(self._failed) > _LISTED else ""
        return [
            f"DIFFERENT: of the loss and {gradients}, {len(self._failed)} do not agree.{where}",
            self._cause(),
            Table(f"Differences{more}", [["name", "split", "relative error", "allowed"], *rows]),
        ]

    def _cause(self) -> str:
        if not self._repeatable:
            return (
                "Two eager runs differ too, so this says nothing about the compiler. Make step use "
                "the same batch each time, and check that its loss is finite."
            )
        if self._unsplit_ok:
            return (
                "The difference goes away with DDPOptimizer off. Set "
                "torch._dynamo.config.optimize_ddp = False, and wrap again."
            )
        return (
            "The difference stays with DDPOptimizer off, so it comes from the compiler. Try "
            "compile={'backend': 'aot_eager'}, or compile=False."
        )


def _too_large(compared: Sequence[Difference]) -> list[dict[str, Any]]:
    return [
        {**vars(each), "error": each.error if math.isfinite(each.error) else None}
        for each in compared
        if each.too_large
    ]
