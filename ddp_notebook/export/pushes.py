"""Writes what stands for a push in a script: a literal, or the cells that made the value."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from ddp_notebook.export import local_cells, python
from ddp_notebook.export.local_cells import AnalysedCell, History
from ddp_notebook.records.journal import Step

HELPER_NAME = "as_in_the_notebook"
HELPER = f'''class {HELPER_NAME}:
    """A block with the same random numbers on all ranks. It leaves theirs, and these variables."""

    generators = None

    def __init__(self, *names):
        self.kept = {{name: globals()[name] for name in names if name in globals()}}

    def __enter__(self):
        import random

        import numpy

        python, arrays, tensors = type(self).generators or (
            random.Random(0).getstate(),
            numpy.random.RandomState(0).get_state(),
            torch.Generator().manual_seed(0).get_state(),
        )
        type(self).generators = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        numpy.random.set_state(arrays)
        torch.set_rng_state(tensors)

    def __exit__(self, *error):
        self.__enter__()  # it swaps the generators back
        globals().update(self.kept)'''


@dataclass
class PushCode:
    """The script's code for one step's pushes, with its warnings for the reader."""

    cells: str = ""  # for every rank to run
    assignments: list[str] = field(default_factory=list)
    futures: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)


@dataclass
class _Recipe:
    """The cells and assignments that make one step's pushed values."""

    names: list[str] = field(default_factory=list)  # those that the cells make
    cells: list[AnalysedCell] = field(default_factory=list)
    assignments: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)

    @property
    def key(self) -> object:
        return tuple(self.names), tuple(self.cells)

    @classmethod
    def of(cls, step: Step, history: History) -> Self:
        recipe, cells = cls(), dict[int, AnalysedCell]()
        for name, literal in step.pushed.items():
            if literal:
                recipe.assignments.append(f"{name} = {literal}")
                advice = "It has the value that it had then."
            else:
                try:
                    own = history.making(name, step.history_length)
                    cells = own | cells | {n: cell for n, cell in own.items() if cell.is_whole}
                    recipe.names.append(name)
                    labels = ", ".join(dict.fromkeys(cell.label for cell in own.values()))
                    advice = f"Here every rank makes it, with {labels or 'its --local cell'}."
                except local_cells.UnknownOrigin as why:
                    recipe.assignments.append(f"# {name} = ...")
                    advice = f"Define it here, since {why}."
            recipe.flags.append(f"{name} was pushed from the notebook. {advice}")
        recipe.cells = [cells[n] for n in sorted(cells)]
        return recipe


class PushWriter:
    """The writer of a script's code for pushes. It knows which cells the script has already run."""

    def __init__(self, given: set[str], steps: Sequence[Step]) -> None:
        """`steps` are all those that `of` will be asked about."""
        self._ranks_own, self._pushed = set(given), set[str]()
        self._valid: set[AnalysedCell] = set()
        self._setting = defaultdict[str, set[AnalysedCell]](set)  # by each name that they change
        self._recipes = dict(_recipes(steps))
        self._repeats = Counter(self._recipes[id(step)].key for step in steps)
        self._copies: dict[object, str] = {}  # the variable that keeps each repeated push's values

    def ranks_bind(self, names: set[str]) -> None:
        """Note that the script has come past code of the ranks' that binds these names."""
        self._ranks_own |= names
        self._forget(names)

    def of(self, step: Step) -> PushCode:
        recipe, names = self._recipes[id(step)], set(step.pushed)
        pushed = PushCode(assignments=recipe.assignments, flags=list(recipe.flags))
        made = ", ".join(recipe.names)
        # The ranks may have changed what they were pushed before, and a push replaces that.
        if kept := self._copies.get(recipe.key):
            pushed.cells = f"{made} = deepcopy({kept})"
        else:
            self._forget(names & self._pushed)
            self._bring(recipe.cells, names, pushed)
            if made and self._repeats[recipe.key] > 1:
                kept = self._copies[recipe.key] = f"pushed_{len(self._copies) + 1}"
                copying = f"{kept} = deepcopy(({made}))  # since it is pushed again below"
                pushed.cells = f"{pushed.cells}\nfrom copy import deepcopy\n{copying}".lstrip()
        self._ranks_own |= names
        self._pushed |= names
        return pushed

    def _bring(self, cells: list[AnalysedCell], names: set[str], pushed: PushCode) -> None:
        parts, kept = [], set[str]()
        for cell in cells:
            if cell not in self._valid:
                self._forget(set(cell.binds - cell.imports))
                self._valid.add(cell)
                for name in (cell.binds | cell.changes) - cell.imports:
                    self._setting[name].add(cell)
                kept |= (cell.binds - cell.imports - names) & self._ranks_own
                parts.append(f"# From {cell.label}, which ran in the notebook.\n{cell.code}")
                pushed.futures += cell.futures
                pushed.flags += [f"in {cell.label}, {flag}" for flag in cell.flags]
        self._forget(kept)
        for name in sorted(kept - {"device"}):
            if any(name in cell.needs_later for cell in cells):
                pushed.flags.append(f"functions from the notebook see the ranks' {name} here.")
        pushed.cells = "\n".join(parts)
        if kept or not python.only_defines(pushed.cells):
            arguments = ", ".join(map(repr, sorted(kept)))
            pushed.cells = f"with {HELPER_NAME}({arguments}):\n{python.indent(pushed.cells)}"

    def _forget(self, names: set[str]) -> None:
        for name in names:
            self._valid.difference_update(self._setting.pop(name, ()))


def _recipes(steps: Sequence[Step]) -> Iterator[tuple[int, _Recipe]]:
    """Each step's id, with how its values are made. Steps that share a history analyse it once."""
    sharing = defaultdict[int, list[Step]](list)
    for step in steps:
        sharing[id(step.history)].append(step)
    for own in sharing.values():
        history = History(own[0].history, {step.history_length for step in own})
        yield from ((id(step), _Recipe.of(step, history)) for step in own)
