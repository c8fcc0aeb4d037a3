"""Chooses a script's cells and their order: from a saved notebook, or from the latest runs."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddp_notebook.export import python
from ddp_notebook.export.journal import Entry, Step

_OUT_OF_ORDER = (
    "since the save it ran before {}, which the file has above it. "
    "If you have moved either, save and export again."
)


@dataclass(frozen=True)
class SavedCell:
    """A code cell of a notebook's file."""

    cell_id: str | None
    source: str
    steps: list[Step]  # what its text would do on the ranks
    restarts: bool = False  # it ends the ranks, so their earlier cells no longer count


@dataclass
class Selection:
    """The cells to write, in order, and the labels of those left out, by the reason."""

    entries: list[Entry] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)

    def leave_out(self, entry: Entry, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(entry.label)


def from_runs(entries: Sequence[Entry]) -> Selection:
    """The cells in the order of their latest runs, with each after the cells that it needs."""
    chosen = Selection()
    for entry in entries:
        if entry.deleted is not None:
            chosen.leave_out(entry, "they were deleted or cut, and have not run since")
        else:
            _take(chosen, entry, entries)
    chosen.entries = _in_working_order(chosen.entries)
    return chosen


def matches(cells: Sequence[SavedCell], entries: Sequence[Entry]) -> dict[int, Entry]:
    """The entry of each cell that has run, by the cell's position. Ids decide, and then texts."""
    by_id = {entry.cell_id: entry for entry in entries if entry.cell_id}
    found = {n: by_id[cell.cell_id] for n, cell in enumerate(cells) if cell.cell_id in by_id}
    others = [entry for entry in reversed(entries) if entry not in found.values()]
    for n, cell in enumerate(cells):
        same = [entry for entry in others if _ran_as(entry, cell)]
        if same and n not in found:
            found[n] = next((entry for entry in same if entry not in found.values()), same[0])
    return found


def from_notebook(
    cells: Sequence[SavedCell], entries: Sequence[Entry], saved_at: float
) -> Selection:
    """The notebook's cells in its order. What ran after `saved_at` is newer than the file."""
    found, chosen = matches(cells, entries), Selection()
    present, above = _on_the_present_ranks(cells, found), None
    for ran in dict.fromkeys(found.values()):
        if all(found.get(n) is not ran for n in present):
            chosen.leave_out(ran, "a cell that restarts or stops the ranks is below them")
    for n in present:
        cell, entry = cells[n], found.get(n)
        if entry is None or not _ran_as(entry, cell):
            entry = _with_other_text(cell, entry, saved_at)
        elif entry.deleted is not None and entry.deleted > saved_at:
            entry = _noted(entry, "it was deleted or moved after the notebook was saved.")
        elif list(found.values()).count(entry) >= entry.runs:  # once for each cell with its text
            entry = replace(entry, runs=1)
        if entry and entry.time > saved_at:
            if above and above.last_run > entry.last_run:
                entry = _noted(entry, _OUT_OF_ORDER.format(above.label))
            above = entry
        if entry:
            _take(chosen, entry, entries)
    for entry in reversed([entry for entry in entries if entry not in found.values()]):
        if entry.deleted is None and entry.time > saved_at:
            _insert_unsaved(chosen, entry, entries)
        elif not any(_ran_as(entry, cell) for cell in cells):
            chosen.leave_out(entry, "they are not code cells of the notebook")
    return chosen


def _on_the_present_ranks(cells: Sequence[SavedCell], found: dict[int, Entry]) -> list[int]:
    """The positions of the cells between two restarts: the last ones that have run, if any has."""
    parts: list[list[int]] = [[]]
    for n, cell in enumerate(cells):
        if cell.restarts:
            parts.append([])
        parts[-1].append(n)
    return max(
        reversed(parts),
        key=lambda part: (any(n in found for n in part), any(cells[n].steps for n in part)),
    )


def _ran_as(entry: Entry, cell: SavedCell) -> bool:
    return cell.source.strip() in (source.strip() for source in entry.sources)


def _noted(entry: Entry, note: str) -> Entry:
    return replace(entry, notes=(*entry.notes, note))


def _with_other_text(cell: SavedCell, entry: Entry | None, saved_at: float) -> Entry | None:
    """The entry for a cell whose saved text has not run, or None if it is not for the ranks."""
    if entry and entry.time > saved_at:
        return _noted(entry, "its saved text is not what ran. This is what ran, which is newer.")
    if not cell.steps:
        return None
    if entry is None:
        return Entry(cell.steps, -1, -1, notes=("this text has not run on the ranks.",))
    note = f"its text is not what ran as {entry.label}. This is the saved text."
    return Entry(cell.steps, entry.last_run, entry.first_run, notes=(note,))


def _insert_unsaved(chosen: Selection, entry: Entry, entries: Sequence[Entry]) -> None:
    """Put a cell that is newer than the file before the one that ran next."""
    later = [each for each in chosen.entries if each.last_run > entry.last_run]
    following = min(later, key=lambda each: each.last_run, default=None)
    position = chosen.entries.index(following) if following else len(chosen.entries)
    note = "it is not in the saved notebook, so its place is a guess. Save, and export again."
    _take(chosen, _noted(entry, note), entries, position)


def _take(
    chosen: Selection, entry: Entry, entries: Sequence[Entry], position: int | None = None
) -> None:
    if entry.raised:
        chosen.leave_out(entry, "they raised")
    elif _is_repair(entry, entries):
        chosen.leave_out(entry, "they only defined on a replaced rank what other cells define")
    else:
        if entry.replaced_only:
            entry = _noted(entry, "it ran on a replaced rank alone. If it was a repair, remove it.")
        chosen.entries.insert(len(chosen.entries) if position is None else position, entry)


def _is_repair(entry: Entry, entries: Sequence[Entry]) -> bool:
    """Whether it repeats another cell on replaced ranks, or defines again what they lacked."""
    if not entry.replaced_only:
        return False
    others = [each for each in entries if not (each.replaced_only or each.raised)]
    codes = {step.code.strip() for each in others for step in each.steps}
    if all(step.code.strip() in codes for step in entry.steps):
        return True
    binds, needs = _names(entry)
    extra = binds.difference(*(_names(other)[0] for other in others))
    used = any(extra & _names(other)[1] for other in entries if other is not entry)
    return entry.unsynced_only and extra < binds and not (used or binds & needs)


def _names(entry: Entry) -> tuple[set[str], set[str]]:
    """The globals that a cell assigns, and those that it needs before it has assigned them."""
    binds, needs = set[str](), set[str]()
    for step in entry.steps:
        binds.update(step.pushed)
        needs |= set(step.wrapped) - binds
        with contextlib.suppress(SyntaxError):  # the script marks it
            code = python.translate(step.code).code
            needs |= python.needs(code) - binds
            binds |= python.names(code)[0]
    return binds, needs


def _in_working_order(entries: Sequence[Entry]) -> list[Entry]:
    """The entries, with one that ran again moved up to before the first that needs its names."""
    names = {entry: _names(entry) for entry in entries}
    ordered, waiting, bound = list[Entry](), list(entries), set[str]()

    def lacks(entry: Entry, other: Entry) -> bool:
        return bool((names[entry][1] - bound) & names[other][0])

    def place(entry: Entry) -> None:
        waiting.remove(entry)
        for other in sorted(waiting, key=lambda each: each.first_run):
            was_there = other.first_run < entry.last_run
            mutual = lacks(other, entry) and other.first_run > entry.first_run
            if other in waiting and was_there and lacks(entry, other) and not mutual:
                place(other)
        ordered.append(entry)
        bound.update(names[entry][0])

    while waiting:
        place(waiting[0])
    return ordered
