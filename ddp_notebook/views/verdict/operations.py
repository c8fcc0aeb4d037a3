"""Describes collectives and transfers in words, and lines them up across ranks in a table."""

import math
import re
from collections.abc import Mapping, Sequence

from ddp_notebook.records.snapshots import Comm, Operation, Wait
from ddp_notebook.views.words import alike, ranks_text

_STAGES = {
    "backward": "backward",
    "buffers": "DDP's buffer sync",
    "buckets": "DDP's bucket rebuild",
    "constructor": "DDP's constructor",
    "stream": "the loader's check for the stream's end",
    "gather": "the loader's gather",
}
_HELPERS = ("mean", "all_gather")  # stages whose own operations would say nothing to the user
_PENDING = " (pending)"


def operation_text(operation: Operation, wait: Wait | None = None) -> str:
    """``all_reduce of float32[3]``, ``recv from rank 1`` and the like."""
    if route := operation.route:
        source = "any rank" if route.source is None else f"rank {route.source}"
        text = f"send to rank {route.target}" if operation.kind == "send" else f"recv from {source}"
        return text + (f" with tag {route.tag}" if route.tag else "")
    # On a GPU the wait may be at a later line, so the operation says where it came from.
    origin = operation if operation.issued_at and (operation.call or operation.stage) else wait
    if origin and origin.stage in _HELPERS:
        return f"ddp_notebook.{origin.stage}"
    # One call may be several operations, or go by another name in the backend.
    text = origin.call if origin and origin.call else operation.kind
    whole_call = re.sub("_(single|into_tensor|tensor)$", "", text) == operation.kind
    text += f" of {operation.payload}" if operation.payload and whole_call else ""
    if origin and origin.root is not None and whole_call:
        text += f" rooted at rank {origin.root}"
    if origin and origin.stage in _STAGES:
        text += f" ({_STAGES[origin.stage]})"
    return text


def lined_up(operations: Mapping[int, Sequence[Operation]], first: int) -> list[list[str]]:
    """A table of the last operations, a column for each set of ranks that agree.

    Rank `first` is in the first column.
    """
    cells: dict[int, dict[tuple[Comm, str, int], str]] = {}
    for rank, own in sorted(operations.items(), key=lambda item: (item[0] != first, item[0])):
        cells[rank] = {
            (op.comm, "", op.number): operation_text(op) + ("" if op.done else _PENDING)
            for op in own
            if not op.route
        }
        for index, op in enumerate(op for op in own if op.route and not op.done):
            cells[rank][op.comm, "transfer", index + 1] = operation_text(op) + _PENDING
    # Round the first operation that is stuck, or else the last few.
    keys = sorted({key for own in cells.values() for key in own})
    stuck = sorted({k for own in cells.values() for k, text in own.items() if _PENDING in text})
    pivots = {key[:2]: key[2] for key in (reversed(stuck) if stuck else keys)}
    keys = [key for key in keys if -3 <= key[2] - pivots.get(key[:2], math.inf) <= 2]
    columns = alike({rank: tuple(own.get(key, "-") for key in keys) for rank, own in cells.items()})
    rows = [["", *map(ranks_text, columns.values())]] if keys else []
    for row, (comm, what, n) in enumerate(keys):
        group = "world" if comm.name == "0" else f"group of {ranks_text(comm.members)}"
        rows.append([f"{group} {what + ' ' if what else '#'}{n}", *(c[row] for c in columns)])
    return rows
