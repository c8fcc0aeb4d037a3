"""Chooses a script's cells and their order: from a saved notebook, or from the latest runs."""

import contextlib
import functools
import math
import operator
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddp_notebook.export import python
from ddp_notebook.records.journal import Entry, Step

_OUT_OF_ORDER = (
    "since the save it ran before {}, which the file has above it. "
    "If you have moved either, save and export again."
)
_UNSAVED = "it is not in the saved notebook, so its place is a guess. Save, and export again."
_first_run = operator.attrgetter("first_run")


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

    recorded: Sequence[Entry]  # all that there were to choose from
    entries: list[Entry] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    cells: set[str] = field(default_factory=set)  # those that were taken, even if they raised

    def leave_out(self, entry: Entry, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(entry.label)

    def take(self, entry: Entry) -> None:
        """Add a cell at the end, unless it raised or was only a repair."""
        self.cells.add(entry.steps[0].cell)
        if entry.raised:
            self.leave_out(entry, "they raised")
        elif entry.is_from_control and self._was_undone(entry):
            self.leave_out(entry, "a later cell has made that model anew")
        elif not entry.replaced_only:
            self.entries.append(entry)
        elif self._is_repair(entry):
            self.leave_out(entry, "they only defined on a replaced rank what other cells define")
        else:
            note = "it ran on a replaced rank alone. If it was a repair, remove it."
            self.entries.append(_noted(entry, note))

    def _was_undone(self, entry: Entry) -> bool:
        """Whether later cells have assigned its variables before any has used their values."""
        own = names(entry)[0] & names(entry)[1]
        later = (each for each in self.recorded if each.last_run > entry.last_run)
        for each in sorted(later, key=lambda each: each.last_run):
            binds, needs = names(each)
            if not (each.raised or each.is_from_control) and own & (binds | needs):
                return not own & needs
        return False

    def _is_repair(self, entry: Entry) -> bool:
        """Whether it repeats another cell, or defines again what the replaced ranks lacked."""
        codes, bound, needed = self._others
        if all(step.code.strip() in codes for step in entry.steps):
            return True
        binds, needs = names(entry)
        extra = binds - bound
        return entry.unsynced_only and extra < binds and not (extra & needed or binds & needs)

    @functools.cached_property
    def _others(self) -> tuple[set[str], set[str], set[str]]:
        """The ordinary cells' codes, the names that they bind, and those that any cell needs."""
        codes, bound, needed = set[str](), set[str](), set[str]()
        for entry in self.recorded:
            binds, needs = names(entry)
            needed |= needs
            if not (entry.replaced_only or entry.raised):
                codes.update(step.code.strip() for step in entry.steps)
                bound |= binds
        return codes, bound, needed


def from_runs(entries: Sequence[Entry]) -> Selection:
    """The cells in the order of their latest runs, with each after the cells that it needs."""
    chosen = Selection(entries)
    for entry in entries:
        if entry.deleted is not None:
            chosen.leave_out(entry, "they were deleted or cut, and have not run since")
        else:
            chosen.take(entry)
    chosen.entries = _in_working_order(chosen.entries)
    return chosen


def matches(cells: Sequence[SavedCell], entries: Sequence[Entry]) -> dict[int, Entry]:
    """The entry of each cell that has run, by the cell's position. Ids decide, and then texts."""
    by_id = {entry.cell_id: entry for entry in entries if entry.cell_id}
    found = {n: by_id[cell.cell_id] for n, cell in enumerate(cells) if cell.cell_id in by_id}
    taken, by_text = set(found.values()), defaultdict[str, deque[Entry]](deque)
    for entry in reversed(entries):
        for text in () if entry in taken else _texts(entry):
            by_text[text].append(entry)
    latest = {text: same[0] for text, same in by_text.items()}
    for n, cell in enumerate(cells):
        if (text := cell.source.strip()) in latest and n not in found:
            same = by_text[text]
            while same and same[0] in taken:
                same.popleft()
            found[n] = same[0] if same else latest[text]
            taken.add(found[n])
    return found


def from_notebook(
    cells: Sequence[SavedCell], entries: Sequence[Entry], saved_at: float
) -> Selection:
    """The notebook's cells in its order. What ran after `saved_at` is newer than the file."""
    found, chosen = matches(cells, entries), Selection(entries)
    present, above = _on_the_present_ranks(cells, found), None
    places, on_present_ranks = Counter(found.values()), {found.get(n) for n in present}
    for ran in places:
        if ran not in on_present_ranks:
            chosen.leave_out(ran, "a cell that restarts or stops the ranks is below them")
    for n in present:
        cell, entry = cells[n], found.get(n)
        if entry is None or cell.source.strip() not in _texts(entry):
            entry = _with_other_text(cell, entry, saved_at)
        elif entry.deleted is not None and entry.deleted > saved_at:
            entry = _noted(entry, "it was deleted or moved after the notebook was saved.")
        elif places[entry] >= entry.runs:  # once for each cell with its text
            entry = replace(entry, runs=1)
        if entry and entry.time > saved_at:
            if above and above.last_run > entry.last_run:
                entry = _noted(entry, _OUT_OF_ORDER.format(above.label))
            above = entry
        if entry:
            chosen.take(entry)
    saved, texts = len(chosen.entries), {cell.source.strip() for cell in cells}
    for entry in reversed([entry for entry in entries if entry not in places]):
        if entry.is_from_control:
            chosen.take(entry)
        elif entry.deleted is None and entry.time > saved_at:
            chosen.take(_noted(entry, _UNSAVED))
        elif not _texts(entry) & texts:
            chosen.leave_out(entry, "they are not code cells of the notebook")
    chosen.entries = _merged(chosen.entries[:saved], chosen.entries[saved:])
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


def _texts(entry: Entry) -> set[str]:
    return {source.strip() for source in entry.sources}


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


def _merged(saved: list[Entry], unsaved: list[Entry]) -> list[Entry]:
    """The saved cells, with each that is newer than the file before the one that ran next."""
    runs = sorted((entry.last_run, n) for n, entry in enumerate(saved))
    places = [((n, math.inf), entry) for n, entry in enumerate(saved)]
    for entry in unsaved:
        following = bisect_right(runs, (entry.last_run, len(saved)))
        position = runs[following][1] if following < len(runs) else len(saved)
        if entry.is_from_control:  # no cell says where it belongs, so it follows what it needs
            needs = names(entry)[1]
            earlier = (n for n, each in enumerate(saved) if 0 <= each.first_run < entry.last_run)
            makers = [n for n in earlier if needs & (names(saved[n])[0] - names(saved[n])[1])]
            position = max([position, *(n + 1 for n in makers[-1:])])
        places.append(((position, entry.last_run), entry))
    return [entry for _, entry in sorted(places, key=lambda each: each[0])]


def names(entry: Entry) -> tuple[set[str], set[str]]:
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
    used = {entry: names(entry) for entry in entries}
    ordered, waiting, bound = list[Entry](), set(entries), set[str]()
    binders = defaultdict[str, list[Entry]](list)
    for entry in sorted(entries, key=_first_run):
        for name in used[entry][0]:
            binders[name].append(entry)

    def lacks(entry: Entry, other: Entry) -> bool:
        return bool((used[entry][1] - bound) & used[other][0])

    def place(entry: Entry) -> None:
        waiting.remove(entry)
        were_there = {
            other
            for name in used[entry][1] - bound
            for other in binders[name][: bisect_left(binders[name], entry.last_run, key=_first_run)]
        }
        for other in sorted(were_there, key=_first_run):
            mutual = lacks(other, entry) and other.first_run > entry.first_run
            if other in waiting and lacks(entry, other) and not mutual:
                place(other)
        ordered.append(entry)
        bound.update(used[entry][0])

    for entry in entries:
        if entry in waiting:
            place(entry)
    return ordered
