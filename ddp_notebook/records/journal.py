"""Remembers the latest version of each cell that has touched the ranks since they started."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ddp_notebook.records.effects import RankEffects

# The global generators, and the settings: the folder, sys.path, the environment and torch's modes.
PROCESS_STATES = frozenset(["random", "numpy", "torch", "settings"])
Checksum = tuple[int, float, float]
CONTROL = "control: "  # begins the `cell` of a step that a button has run, which is in no cell
_LITERAL_CHARS = 2000
_SCALARS = (type(None), bool, int, str, bytes)


@dataclass(frozen=True)
class Effects:
    """What a cell was seen to do to the notebook's process."""

    rebound: frozenset[str]  # the names that have another object after it
    constants: frozenset[str]  # of the names in it: those whose values cannot change in place
    moved: frozenset[str]  # of `PROCESS_STATES`
    seeds: tuple[tuple[str, int], ...]  # of the global generators, as far as they tell


@dataclass(frozen=True)
class PushedDefinition:
    """A function or a class in a pushed value, with the notebook's globals that it reads."""

    name: str
    reads: dict[str, Checksum]
    state: frozenset[str]  # of `reads`: if the ranks have one of these, it uses their globals


@dataclass(frozen=True)
class LocalCell:
    """One run of a cell in the notebook's own process."""

    label: str
    source: str
    failed_line: int | None = None
    effects: Effects | None = None  # None if its run was not observed
    may_move: frozenset[str] = PROCESS_STATES  # if it was not


@dataclass
class Step:
    """A record of one use of a magic that acts on the ranks."""

    label: str
    code: str = ""
    ranks: tuple[int, ...] | None = None
    rank0_first: bool = False
    pushed: dict[str, str | None] = field(default_factory=dict)  # each with its literal, if any
    wrapped: tuple[str, ...] = ()
    command: str = ""  # a %ddp line that a script has no equal of
    paused_for: "Step | None" = None  # what a command with --now ran or pushed
    ending: str = "raised"  # or "interrupted" or "finished"
    # For a push: the notebook's own cells, a list that steps share. Its place among them is how
    # many had begun, and how many pushes the last had made before this one.
    history: Sequence[LocalCell] = field(default=(), repr=False)
    place: tuple[int, int] = field(default=(0, 0), repr=False)
    # Of each pushed value that has no literal.
    checksums: dict[str, Checksum] = field(default_factory=dict, repr=False)
    unread: dict[str, set[str]] = field(default_factory=dict, repr=False)  # the types they skip
    definitions: dict[str, tuple[PushedDefinition, ...]] = field(default_factory=dict, repr=False)
    # The loaders that it used, each with its next epoch before and after, where those are known.
    epochs: dict[str, tuple[int | None, int | None]] = field(default_factory=dict, repr=False)
    effects: RankEffects | None = field(default=None, repr=False)  # once its code has ended
    number: int = field(default=0, repr=False)  # in the order of all runs, or 0 if it has not run
    cell: str = field(default="", repr=False)  # the same for all runs of a cell
    paused: int = field(default=0, repr=False)  # with --now: the number of the step that it paused
    replaced_only: bool = field(default=False, repr=False)  # as an `Entry`'s
    token: str = field(default="", repr=False)  # by which the coordinator knows its cell's run

    def end(self, ending: str, effects: RankEffects | None = None) -> None:
        self.ending, self.effects = ending, effects

    @property
    def text(self) -> str:
        """What identifies it when the front end gives no cell ids."""
        return repr(replace(self, label="", ending=""))


@dataclass(eq=False)
class Entry:
    """A record of one notebook cell: the steps of its latest run, and when it ran."""

    steps: list[Step]
    last_run: int
    first_run: int
    runs: int = 0  # that did not raise
    cell_id: str | None = None
    sources: tuple[str, ...] = ()  # the cell's text as it ran, and as it ran again for a repair
    time: float = 0.0  # of its last run, on the clock that files' times are on
    deleted: float | None = None  # when the front end said so
    replaced_only: bool = False  # it ran on none but ranks that had replaced dead ones
    unsynced_only: bool = False  # and none of them had been synced since
    notes: tuple[str, ...] = ()  # for the script's reader

    @property
    def label(self) -> str:
        return self.steps[0].label

    @property
    def is_from_control(self) -> bool:
        return self.steps[0].cell.startswith(CONTROL)

    @property
    def raised(self) -> bool:
        return all(step.ending == "raised" for step in self.steps)


class Journal:
    """A record of the cells that have acted on the ranks, from which a script is exported.

    Cells are told apart by the front end's ids, or else by their text.
    """

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._clock = 0
        self._cell_id: str | None = None
        self._source = ""
        self._earlier: Entry | None = None
        self._pushes = 0  # of the running cell
        self.running: Step | None = None  # of the running cell, until it is recorded
        self.pushed: dict[str, str | None] = {}  # the latest literal of each pushed name
        # Every step that had code or used --now, even if its cell has run again since.
        self.runs: list[Step] = []
        self.history: list[LocalCell] = []  # of the notebook's process, so a restart keeps it

    def begin_cell(
        self, cell_id: str | None, deleted: Iterable[str] = (), source: str = ""
    ) -> None:
        """Forget a cell that is about to run, until it records a step again."""
        for each in self._entries.keys() & deleted:
            self._entries[each].deleted = time.time()
        self._cell_id, self._source, self._pushes = cell_id, source, 0
        self._earlier = self._entries.pop(cell_id, None) if cell_id else None

    def keep_cell(self) -> None:
        """Restore the earlier version of a cell that was refused before it ran."""
        if self._cell_id and self._earlier:
            self._entries.setdefault(self._cell_id, self._earlier)

    def take_over(self, earlier: "Journal") -> None:
        """Go on from the journal of the notebook that had these ranks before."""
        if earlier.running:
            earlier.record(earlier.running)
        self._entries, self._earlier, self._clock = earlier._entries, None, earlier._clock  # noqa: SLF001
        self.runs = earlier.runs
        self.pushed = earlier.pushed  # its steps keep the history of their own process

    def clear(self) -> None:
        self._entries, self._earlier, self.pushed, self.runs = {}, None, {}, []

    def record(
        self, step: Step, replaced: Collection[int] = (), unsynced: Collection[int] = ()
    ) -> None:
        """Add a step of the running cell.

        The `replaced` ranks have taken dead ones' places. The `unsynced` ones still lack variables.
        """
        self._clock += 1
        now, key, self.running = self._clock, self._cell_id or step.text, None
        is_from_control = step.cell.startswith(CONTROL)
        step.number, step.cell = now, step.cell if is_from_control else key
        self._note_run(step)
        if is_from_control:
            if step.ending != "raised":  # else an earlier click's step still holds
                self._entries[step.cell] = Entry([step], now, now, 1, time=time.time())
            return
        self.pushed |= step.pushed
        if step.pushed:
            step.history, step.place = self.history, (len(self.history), self._pushes)
        self._pushes += bool(step.pushed)
        replaced_only = bool(step.ranks) and all(rank in replaced for rank in step.ranks or ())
        step.replaced_only = replaced_only
        earlier = self._earlier or self._entries.get(key)
        if self._cell_id and key in self._entries:  # one cell with several magics
            self._entries[key].steps.append(step)
        elif replaced_only and earlier and not earlier.raised and _is_wider(earlier, step):
            note = "it ran again on a replaced rank alone. Here it is as it ran before that."
            earlier.sources, earlier.notes = (earlier.sources[0], self._source), (note,)
            self._entries[key] = earlier
        else:
            first = earlier.first_run if earlier and earlier.runs else now
            runs = (earlier.runs if earlier else 0) + (step.ending != "raised")
            entry = Entry([step], now, first, runs, self._cell_id, (self._source,), time.time())
            entry.replaced_only = replaced_only
            entry.unsynced_only = replaced_only and set(step.ranks or ()) <= set(unsynced)
            self._entries[key] = entry

    def _note_run(self, step: Step) -> None:
        last = self.runs[-1] if self.runs else None
        if step.paused_for:
            step.paused = (last.paused if last.paused_for else last.number) if last else 0
        elif not step.code:
            return
        self.runs.append(step)

    def entries(self) -> list[Entry]:
        """The cells, in the order of their latest runs."""
        return sorted(self._entries.values(), key=lambda entry: entry.last_run)


def _is_wider(earlier: Entry, step: Step) -> bool:
    return any(s.ranks is None or set(s.ranks) > set(step.ranks or ()) for s in earlier.steps)


def literals(values: Mapping[str, Any]) -> dict[str, str | None]:
    """Each value as source code, if it is small and plain."""
    texts = {name: repr(v) if _is_plain(v, depth=3) else None for name, v in values.items()}
    return {name: t if t and len(t) <= _LITERAL_CHARS else None for name, t in texts.items()}


def _is_plain(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict):
        members = value.items() if kind is dict else value
        return depth > 0 and len(value) <= 50 and all(_is_plain(m, depth - 1) for m in members)
    if kind is float:
        return bool(value - value == 0)  # inf and nan have no literal
    length = value.bit_length() if kind is int else len(value) if kind in (str, bytes) else 0
    return kind in _SCALARS and length <= _LITERAL_CHARS
