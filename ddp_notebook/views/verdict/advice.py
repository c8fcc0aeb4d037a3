"""Sorts a verdict's notes into what was kept and what to do next."""

import re

from ddp_notebook.records.verdicts import Verdict

_SYNC = re.compile(r"%ddp sync [^%\n]*--from \d+$", re.MULTILINE)
_WITHOUT_FRAMES = re.compile(r"raised (Syntax|Indentation|Tab|Usage|Internal)Error$")


def kept_and_steps(verdict: Verdict) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The notes before the first that names a command, and the rest, which may depend on it."""
    notes = verdict.repairs
    first = next((n for n, note in enumerate(notes) if "%ddp " in note), len(notes))
    return notes[:first], notes[first:]


def sync_line(verdict: Verdict) -> str:
    """The `%ddp sync` line that is the next step, or nothing if there is none or a choice."""
    first = next(iter(kept_and_steps(verdict)[1] or verdict.hints), "") if verdict.ranks else ""
    found = _SYNC.search(first)
    return found[0] if found and first.count("%ddp sync") == 1 else ""


def debuggable(verdict: Verdict) -> list[int]:
    """The ranks that hold an error's frames, with the culprits first."""
    held = [
        part.rank
        for part in verdict.ranks
        if part.consequence
        or (part.state == "raised" and not _WITHOUT_FRAMES.match(part.summary))
        or (part.state == "stopped" and verdict.kind == "nonfinite")
    ]
    return sorted(held, key=lambda rank: rank not in verdict.culprits)


def debug_line(rank: int) -> str:
    return f"%ddp debug --rank {rank}"
