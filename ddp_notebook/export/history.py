"""Chooses the notebook's own cells that a script runs to make the pushed values.

It takes the cell that bound a pushed name, and every cell that read the value before the push,
since any of them may have changed it. It repeats that for the values that those cells read or
bound. A constant, such as a number or a module, brings only the cell that bound it. A cell that
moved a global generator brings the earlier cells that moved it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ddp_notebook.export import python
from ddp_notebook.export.local_cells import Part, parts
from ddp_notebook.records.journal import LocalCell, Step

_SETTINGS = "<settings>"  # the process's states count as variables, under names such as this


@dataclass(eq=False)
class _Value:
    """What a name was bound to, from one cell until the next that bound it."""

    part: int  # the position of the one that bound it
    imports: tuple[str, ...] = ()  # the statements that bind it without the rest of that part
    mutable: bool = False
    is_state: bool = False  # it is one of the process's, such as a generator
    unknown: str = ""  # why no script can make it
    later: frozenset[str] = frozenset()  # the globals that its functions may read
    readers: list[int] = field(default_factory=list)
    omitted: list[int] = field(default_factory=list)  # the readers that no script can run


@dataclass
class Push:
    """How a script makes the values of one push."""

    position: int  # how many parts had run
    names: list[str] = field(default_factory=list)  # those that it can make
    unknown: dict[str, str] = field(default_factory=dict)  # the others, each with the reason
    origins: dict[str, Part] = field(default_factory=dict)  # the part that last bound each
    shared: bool = False  # a later push or cell uses the values, so the ranks need a copy


class History:
    """The notebook's own cells, and which of them these steps' pushes need."""

    def __init__(self, cells: Sequence[LocalCell], steps: Sequence[Step]) -> None:
        self.parts: list[Part] = []
        self.pushes: dict[int, Push] = {}  # by the id of the step
        self.taken: dict[int, Push] = {}  # each part's position, with the last push that needs it
        self.imports: dict[int, dict[str, None]] = {}  # what is needed of each part's imports
        self.omitted: set[int] = set()  # the parts that may have changed a value, and cannot run
        self.seeds: dict[str, int] = {}  # that the global generators began with
        self._current: dict[str, _Value] = {}
        self._uses: list[list[_Value]] = []  # of each part: the values that it read or bound
        self._reached: dict[_Value, Push] = {}
        self._names: dict[_Value, str] = {}
        roots = list(self._follow(cells, steps))
        for push, values in reversed(roots):  # an earlier push needs less of the same value
            self._take(push, values)

    def binders(self, name: str) -> list[Part]:
        """The parts that give this name a value which the pushes may depend on."""
        reached = {value.part for value in self._reached if self._names.get(value) == name}
        own = (n for n in self.taken if name in self.parts[n].binds)
        reached.update(n for n in own if python.loads(self.parts[n].code, name))
        return [self.parts[n] for n in sorted(reached)]

    def _follow(
        self, cells: Sequence[LocalCell], steps: Sequence[Step]
    ) -> Iterator[tuple[Push, list[_Value]]]:
        """Go through the cells, and give each push with the values that it sent."""
        waiting = sorted(steps, key=lambda step: step.place, reverse=True)
        for length, cell in enumerate([LocalCell("", ""), *cells[: waiting[0].place[0]]]):
            self.seeds = dict(cell.effects.seeds if cell.effects else ()) | self.seeds
            own = parts(cell)
            for number, part in enumerate(own):
                self._run(part)
                reached = length, math.inf if part is own[-1] else number
                while waiting and waiting[-1].place <= reached:
                    yield self._push(waiting.pop())

    def _push(self, step: Step) -> tuple[Push, list[_Value]]:
        push = self.pushes[id(step)] = Push(len(self.parts))
        for name in (name for name, literal in step.pushed.items() if literal is None):
            if name in self._current:
                push.origins[name] = self.parts[self._current[name].part]
            if why := self._why_unknown([name]):
                push.unknown[name] = why
            else:
                push.names.append(name)
        return push, self._read([*push.names, _SETTINGS]) if push.names else []

    def _why_unknown(self, names: Iterable[str]) -> str:
        for name in sorted(names):
            value = self._current.get(name) or self._current.get("*")
            if value is None or value.unknown:
                return value.unknown if value else f"no cell that has run defines {name}"
        return ""

    def _read(self, names: Iterable[str]) -> list[_Value]:
        """The values that code reaches by these names, or through the functions among them."""
        queue, found = list(names), dict[_Value, None]()
        for name in queue:  # it grows
            value = self._current.get(name) or self._current.get("*")
            if value and not value.unknown and value not in found:
                found[value] = None
                queue += value.later
        return list(found)

    def _run(self, part: Part) -> None:
        n, states = len(self.parts), {f"<{state}>" for state in part.moved}
        self.parts.append(part)
        why = self._why_unknown(
            part.needs & self._current.keys() if "*" in part.binds else part.needs
        )
        unsure = part.binds - part.sure
        read = self._read(part.reads | unsure | states | {_SETTINGS})
        runs = bool(part.code) and not why
        for value in read if runs else ():
            value.readers.append(n)
        for value in self._read(part.omitted_reads | (set() if runs else part.reads | states)):
            value.omitted.append(n)
        later = frozenset(part.later.get("", ())).union(*(value.later for value in read))
        bound = {name: self._bound(name, n, why, later) for name in part.binds}
        if runs:
            bound |= {name: _Value(n, is_state=True) for name in states}
            for name in part.assigns_into - part.binds:
                earlier = self._current.get(name)
                if earlier and not (earlier.mutable or earlier.unknown):  # such as a module
                    bound[name] = _Value(n, later=later)
        self._uses.append([*read, *(value for value in bound.values() if value.mutable)])
        origin = f"the ranks, a magic or a statement that raised in {part.label}"
        bound |= {name: _Value(n, unknown=f"{name} came from {origin}") for name in part.unknown}
        self._current |= bound
        self._names |= {value: name for name, value in bound.items()}

    def _bound(self, name: str, n: int, unknown: str, later: frozenset[str]) -> _Value:
        """The value that the part at `n` gives a name."""
        part, earlier = self.parts[n], self._current.get(name, _Value(n))
        mutable = name not in part.constants and name != "*"
        if name in part.imports:
            # After `import a.b`, an `import a.c` leaves a.b in place.
            kept = [line for line in earlier.imports if f" {name}." in line]
            lines = tuple(dict.fromkeys([*kept, *part.imports[name]]))
            return _Value(n, imports=lines, mutable=mutable)
        unknown = unknown or ("" if name in part.sure else earlier.unknown)
        later = frozenset(part.later.get(name, later))
        return _Value(n, mutable=mutable, unknown=unknown, later=later)

    def _take(self, push: Push, values: list[_Value]) -> None:
        for value in values:  # it grows
            if first := self._reached.get(value):
                push.shared |= first is not push and value.mutable
                continue
            self._reached[value] = push
            wanted = [n for n in value.readers if n < push.position] if value.mutable else []
            if value.imports:
                self.imports.setdefault(value.part, {}).update(dict.fromkeys(value.imports))
            else:
                wanted.append(value.part)
            if value.mutable or value.is_state:
                self.omitted.update(n for n in value.omitted if n < push.position)
            for n in wanted:
                if n not in self.taken:
                    values += self._uses[n]
                push.shared |= self.taken.setdefault(n, push) is not push
