"""Small phrases that many views share."""

import difflib
import itertools
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from ddp_notebook.records.launch import HOST_LOST

K = TypeVar("K")
V = TypeVar("V")
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}  # of time, in seconds


def spans(numbers: Iterable[int]) -> str:
    """``0,2-4``, as `--ranks` reads it."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0]):
        run = [number for _, number in pairs]
        parts.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ",".join(parts)


def ranks_text(ranks: Iterable[int]) -> str:
    """``rank 1`` or ``ranks 0,2-4``."""
    ranks = set(ranks)
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"


def alike(values: Mapping[K, V]) -> dict[V, list[K]]:
    """The keys that have each value, such as the ranks that show each text."""
    groups: dict[V, list[K]] = {}
    for key, value in values.items():
        groups.setdefault(value, []).append(key)
    return groups


def count(n: int, noun: str) -> str:
    """``1 split`` or ``1,200 splits``."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def size(n: float) -> str:
    """Bytes in the binary units that DDP's caps use."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if n >= scale:
            return f"{n / scale:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{n:.0f} B"


def duration(seconds: float) -> str:
    """A time as `--keep` reads it, such as ``12h``."""
    unit, scale = next(pair for pair in UNITS.items() if pair[1] == 1 or seconds % pair[1] == 0)
    return f"{seconds / scale:.10g}{unit}"


def ending(code: int | None) -> str:
    """How a process ended, from its exit code."""
    if code == HOST_LOST:
        return "its host is gone, or out of reach"
    if code is None or code >= 0:
        return f"exit code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return names.get(-code, f"signal {-code}")


def cell_ending(outcome: str, if_running: str) -> str:
    """How a cell stands, such as ``was interrupted``, from the outcome of a `CellEnding`."""
    words = {"running": if_running, "finished": "finished", "interrupted": "was interrupted"}
    return words.get(outcome, "failed")


def unknown_name(name: str, known: Iterable[str]) -> str:
    """The message for a variable that does not exist, with a suggestion."""
    close = difflib.get_close_matches(name, list(known), n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "Run the cell that defines it."
    return f"there is no variable {name!r}. {advice}"


def listed(names: Iterable[str], most: int = 6) -> str:
    """Names with commas between them. A long list ends with how many more there are."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def not_kept(settings: Sequence[str]) -> list[str]:
    """A line that says what `check` or `tune` had to leave out, or no line."""
    return [f"The copies ran without {'; '.join(settings)}."] if settings else []


def too_large(n: int, limit: str) -> str:
    """The line that stands for a display of `n` bytes."""
    return f"… a display of {size(n)} is left out, since {limit}; save it to a file instead …"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns. The first row is the heading."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )
