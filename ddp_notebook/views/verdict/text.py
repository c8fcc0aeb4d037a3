"""Formats verdicts, and a running job's status, as text."""

import textwrap
import time
from collections.abc import Callable, Collection, Mapping

from ddp_notebook.records.jobs import Failure
from ddp_notebook.records.usage import Pace
from ddp_notebook.records.verdicts import RankVerdict, Verdict
from ddp_notebook.views.verdict.advice import kept_and_steps
from ddp_notebook.views.verdict.operations import lined_up
from ddp_notebook.views.words import alike, ranks_text, size, table

_MOSTLY, _BUSY_PERCENT = 0.5, 80


def verdict_text(verdict: Verdict) -> str:
    """All of a verdict: the cause first, then the other ranks, what was kept and what to do."""

    def sections(state: str, title: str, body: Callable[[RankVerdict], str]) -> list[str]:
        texts = {part.rank: body(part) for part in verdict.ranks if part.state == state}
        return [f"{title} {ranks_text(r)}:\n{text}" for text, r in alike(texts).items() if text]

    parts = [verdict.headline]
    parts += sections("died", "Last output of", lambda part: part.output)
    parts += sections("raised", "On", lambda part: part.detail)
    others = {p.rank: p.summary for p in verdict.ranks if p.state not in ("died", "raised")}
    parts.append(by_rank(others))
    if verdict.kind == "timeout":
        for state in ("running", "waiting"):
            parts += sections(state, "Stack of", lambda part: part.detail)
    if verdict.kind == "deadlock":
        rows = lined_up({p.rank: p.operations for p in verdict.ranks}, verdict.culprits[0])
        parts += [f"Last operations:\n{_indented(table(rows))}"] if rows else []
    kept, steps = kept_and_steps(verdict) if verdict.hints else (verdict.repairs, ())
    parts += ["\n".join(kept), *(f"Hint: {hint}" for hint in verdict.hints), "\n".join(steps)]
    return "\n\n".join(part for part in parts if part)


def earlier_fault_text(verdict: Verdict, dead: Collection[int]) -> str:
    """The fault that was being repaired when these ranks died, with the errors they had raised."""
    errors = {p.detail: None for p in verdict.ranks if p.state == "raised" and p.rank in dead}
    return "\n".join([f"That was during the repair of this fault: {verdict.headline}", *errors])


def status_text(
    seconds: float,
    failures: Mapping[int, Failure],
    where: Mapping[int, str],
    advice: str,
    has_failed: bool = False,
) -> str:
    """Errors so far, and where the other ranks are."""
    errors = alike({rank: failure.traceback for rank, failure in sorted(failures.items())})
    state = "Failed, and waiting for the other ranks, after" if has_failed else "Running for"
    # The time shows that this is old, where a kernel's end has left it under a cell.
    lines = [
        f"{state} {seconds:.0f} s, as of {time.strftime('%b %d %H:%M')}. {advice}",
        by_rank(where),
    ]
    return "\n".join([*(f"On {ranks_text(r)}:\n{text}\n" for text, r in errors.items()), *lines])


def pace_text(paces: Mapping[int, Pace]) -> str:
    """Each rank's rate, memory and GPU use, and a line if ranks mostly wait for data."""
    rows = [
        [
            f"rank {rank}",
            f"{each.steps_per_second:.3g} steps/s",
            size(round(each.memory / 2**20) * 2**20),
            "" if each.gpu_percent is None else f"GPU {each.gpu_percent}%",
        ]
        for rank, each in sorted(paces.items())
    ]
    lines = [_indented(table(rows))] if rows else []
    # On a GPU that is busy, the wait for the next batch is hidden behind the last one's work.
    starved = {
        rank: each.data_share
        for rank, each in paces.items()
        if each.data_share > _MOSTLY and (each.gpu_percent or 0) < _BUSY_PERCENT
    }
    if starved:
        lines.append(
            f"On {ranks_text(starved)}, {max(starved.values()):.0%} of a step is a wait for data. "
            "Give the loader more num_workers, or make the dataset quicker."
        )
    return "\n".join(lines)


def by_rank(texts: Mapping[int, str]) -> str:
    rows = [
        ("" if number else ranks_text(ranks), line)
        for text, ranks in alike(texts).items()
        for number, line in enumerate(text.split("\n"))
    ]
    return _indented(table(rows))


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")
