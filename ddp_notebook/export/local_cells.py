"""Works out which of the notebook's own cells made a value, from the names that they use."""

import ast
import builtins
import functools
import itertools
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from ddp_notebook.export import effects, python
from ddp_notebook.records.journal import LocalCell

_PULLED = re.compile(r"^\s*%(?:ddp +pull|%ddp\b.*?--pull)[ =]([^#\n]*)", re.MULTILINE)
_OF_THE_NOTEBOOK = re.compile(
    r"^([ \t]*)%(ddp|(re)?load_ext|autoreload|aimport|matplotlib|config|pip|uv)\b.*", re.MULTILINE
)
_USES_RANKS = re.compile(r"\b(dn|ddp_notebook)\.(start|current)\(|get_ipython\(")
_SETTING = re.compile(r"[\w.]*(seed\w*|sys\.path\.\w+|chdir|set_default_\w+)\(|os\.environ[\[.]")
_DEFINITIONS = ast.FunctionDef | ast.ClassDef
_SEEDS = re.compile(r"seed\w*\(")
_DRAWS = re.compile(r"\brand\w*|shuffle|sample\(|permutation|_split\(|\bnn\.[A-Z]|normal_?\(")


@dataclass(frozen=True)
class AnalysedCell:
    """A cell as plain Python, with the global names that it uses."""

    label: str
    code: str = ""
    futures: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    binds: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()  # those of `binds` that an import binds
    sure: frozenset[str] = frozenset()  # those of `binds` that it binds on every path
    changes: frozenset[str] = frozenset()  # that it may change in place
    calls: tuple[tuple[str, frozenset[str]], ...] = ()  # as `effects` gives these two
    changed_by: frozenset[tuple[str, str]] = frozenset()
    needs: frozenset[str] = frozenset()  # as it runs
    needs_later: frozenset[str] = frozenset()  # when its functions are called
    unknown: frozenset[str] = frozenset()  # that it binds to what no script can make
    setup: str = ""  # its imports, seeds and the like, by themselves
    is_whole: bool = True  # and not only another's `setup`
    on_ranks: bool = False  # it only defines things, and has done so on the ranks too


class UnknownOrigin(Exception):
    """The error when no cells can be found that make the value."""


Fact = tuple[str, ...]  # about a cell, such as ("binds", "x") or ("seeds",)


class History:
    """The notebook's own cells, analysed once, with an index of what each does.

    `lengths` are how many of them had run at each push.
    """

    def __init__(self, cells: Sequence[LocalCell], lengths: Collection[int]) -> None:
        self.cells = [_analysed(each) for each in cells[: max(lengths)]]
        self.pushing = {
            n - 1: _analysed(replace(cells[n - 1], failed=False), True) for n in lengths if n
        }
        everything = [*self.cells, *self.pushing.values()]
        self._makers = {name for cell in everything for name in _makers(cell)}
        self._changed = defaultdict[str, set[str]](set)  # by each function, in any of its versions
        for function, name in (pair for cell in everything for pair in cell.changed_by):
            self._changed[function].add(name)
        self.positions = defaultdict[Fact, list[int]](list)
        for n, cell in enumerate(self.cells):
            for fact in self._facts(cell):
                self.positions[fact].append(n)
        self.pushing_facts = {n: self._facts(cell) for n, cell in self.pushing.items()}

    def making(self, name: str, length: int) -> dict[int, AnalysedCell]:
        """The cells that gave a variable its value after the first `length`, by their positions."""
        return _Search(self, length).making(name)

    def _facts(self, cell: AnalysedCell) -> set[Fact]:
        binds, changes = cell.binds | cell.unknown, set(cell.changes)
        for function, arguments in cell.calls:
            changes |= self._changed[function] | (
                arguments if "" in self._changed[function] else set()
            )
        names = {
            "binds": binds,
            "surely binds": binds & (cell.sure | cell.unknown),
            "imports": cell.imports,
            "may change": changes,
            "defines a maker": _makers(cell),
        }
        traits = {
            "imports all": "import *" in cell.code,
            "sets": any(map(_SETTING.match, cell.setup.splitlines())),
            "seeds": _SEEDS.search(cell.setup),
            "draws": (draws := _draws(cell)),
            "may draw": draws or any(function in self._makers for function, _ in cell.calls),
        }
        return {
            *((kind, name) for kind, own in names.items() for name in own),
            *((kind,) for kind, holds in traits.items() if holds),
            *(("defines a changer", *pair) for pair in cell.changed_by),
        }


_Wanted = tuple[int, AnalysedCell]  # a cell or its setup, with its position


class _Search:
    """A walk back through the first `length` cells of a history, for those that made a value."""

    def __init__(self, history: History, length: int) -> None:
        self._history, self._length, self._found = history, length, dict[int, AnalysedCell]()

    def making(self, name: str) -> dict[int, AnalysedCell]:
        self._take(self._needed(AnalysedCell("", needs=frozenset([name])), self._length, given=()))
        for n in sorted(self._where(("sets",), max(self._found))):
            self._take(iter([(n, _setup_of(self._cell(n)))]))
        self._take(self._earlier_draws())
        return {n: cell for n, cell in sorted(self._found.items()) if not cell.on_ranks}

    def _cell(self, n: int) -> AnalysedCell:
        return self._history.pushing[n] if n == self._length - 1 else self._history.cells[n]

    def _where(self, fact: Fact, before: int, start: int = 0) -> Iterator[int]:
        """The positions of the cells of which this is true, the latest first."""
        last, positions = self._length - 1, self._history.positions.get(fact, ())
        if start <= last < before and fact in self._history.pushing_facts[last]:
            yield last
        within = range(bisect_left(positions, start), bisect_left(positions, min(before, last)))
        yield from (positions[each] for each in reversed(within))

    def _any(self, *fact: str) -> bool:
        return next(self._where(fact, self._length), None) is not None

    def _take(self, wanted: Iterator[_Wanted]) -> None:
        """Take these cells, and those that they need. A chain may be too long for recursion."""
        stack = [wanted]
        while stack:
            if (each := next(stack[-1], None)) is None:
                stack.pop()
                continue
            position, cell = each
            if position not in self._found or cell.is_whole > self._found[position].is_whole:
                self._found[position] = cell
                stack.append(self._needed(cell, position, given=vars(builtins)))

    def _needed(
        self, cell: AnalysedCell, position: int, given: Collection[str]
    ) -> Iterator[_Wanted]:
        for name in sorted(name for name in cell.needs if name not in given):
            if not (yield from self._giving(name, position)) and name not in cell.needs_later:
                raise UnknownOrigin(f"no cell that has run defines {name}")
        for name in sorted(cell.needs_later):  # if none has it, it is the ranks'
            yield from self._giving(name, self._length)

    def _giving(self, name: str, before: int) -> Generator[_Wanted, None, bool]:
        """The cells that gave a name its value before this position. Returns whether any did."""
        sure = next(self._where(("surely binds", name), before), 0)
        binders = set(self._where(("binds", name), before, sure))
        binders = binders or set(itertools.islice(self._where(("imports all",), before), 1))
        if not binders:
            return False
        is_module = self._any("imports", name)
        changers = () if is_module else self._where(("may change", name), before, min(binders))
        for n in sorted(binders.union(changers)):
            if name in (cell := self._cell(n)).unknown:
                raise UnknownOrigin(f"{name} came from the ranks, or from a cell that raised")
            if name in cell.imports and name in _setup_of(cell).binds:
                yield n, _setup_of(cell)
            elif n in binders or self._changes(cell, name):
                yield n, cell
        return True

    def _earlier_draws(self) -> Iterator[_Wanted]:
        """The cells that drew random numbers between a seed and a found cell that draws."""
        reached: dict[int, int] = {}  # from each seed
        for last in [n for n, cell in self._found.items() if cell.is_whole and self._draws(n)]:
            seed = next(self._where(("seeds",), last + 1), last)
            start = reached.get(seed, seed)
            reached[seed] = max(start, last)
            for n in filter(self._draws, sorted(self._where(("may draw",), last, start))):
                yield n, self._cell(n)

    def _draws(self, n: int) -> bool:
        called = (self._any("defines a maker", function) for function, _ in self._cell(n).calls)
        return n in self._where(("draws",), n + 1, n) or any(called)

    def _changes(self, cell: AnalysedCell, name: str) -> bool:
        return name in cell.changes or any(
            self._any("defines a changer", function, name)
            or (name in arguments and self._any("defines a changer", function, ""))
            for function, arguments in cell.calls
        )


def _makers(cell: AnalysedCell) -> list[str]:
    """The functions and classes of a cell that may draw random numbers when they are called."""
    body = ast.parse(cell.code).body if _DRAWS.search(cell.code) else []
    return [node.name for node in body if isinstance(node, _DEFINITIONS)]


def _draws(cell: AnalysedCell) -> bool:
    """Whether a cell's own statements seem to draw random numbers."""
    body = (node for node in ast.parse(cell.code).body if not isinstance(node, _DEFINITIONS))
    return any(_DRAWS.search(text) for text in map(ast.unparse, body) if text not in cell.setup)


def _setup_of(cell: AnalysedCell) -> AnalysedCell:
    """Only a cell's imports and settings, unless they need the rest."""
    part = _analysed(LocalCell(cell.label, cell.setup))
    return cell if part.needs & cell.binds else replace(part, is_whole=False)


@functools.lru_cache(1024)
def _analysed(cell: LocalCell, pushes: bool = False) -> AnalysedCell:
    """With `pushes`, it is the cell that pushed, and what follows its last push is left out."""
    source, unknown = cell.source, set[str]()
    for line in _PULLED.findall(source):
        unknown.update(re.findall(r"(?<![-\w])[^\W\d]\w*", line))
    head, _, rest = source.lstrip().partition("\n")
    if is_ddp := head.startswith("%%ddp"):
        source = rest if "--local" in head.split() and not pushes else ""
    elif pushes and (lines := list(re.finditer(r"(?m)^%ddp +push\b", source))):
        source = source[: lines[-1].start()]
    source = re.sub(r"\A\s*%%local\b.*", "", source)
    try:
        whole = python.translate(_OF_THE_NOTEBOOK.sub(lambda m: m[1] and f"{m[1]}pass", source))
        code, setup = _without(whole.code, unknown)
        (binds, _), tree = python.names(code), ast.parse(code)
        needs, later = python.needs(code), python.needs_later(code)
    except SyntaxError:
        return AnalysedCell(cell.label)
    imported = (n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom))
    imports = frozenset((a.asname or a.name).partition(".")[0] for n in imported for a in n.names)
    if cell.failed:
        return AnalysedCell(cell.label, unknown=frozenset(unknown | (binds - imports)))
    return AnalysedCell(
        label=cell.label,
        code=code,
        futures=tuple(whole.futures),
        flags=tuple(whole.flags),
        binds=frozenset(binds),
        imports=imports,
        sure=frozenset(effects.surely_bound(tree.body)),
        changes=frozenset(effects.changed(tree.body)) & (needs | binds),
        calls=tuple(effects.calls(tree.body)),
        changed_by=frozenset(effects.changed_by_functions(tree.body)),
        needs=frozenset(needs),
        needs_later=frozenset(later),
        unknown=frozenset(unknown),
        setup=setup,
        on_ranks=is_ddp and python.only_defines(code),
    )


def _without(code: str, unknown: set[str]) -> tuple[str, str]:
    """The code without what uses the ranks or only shows a value, and its setup by itself.

    What such statements bind joins `unknown`.
    """
    body, dropped, setup = ast.parse(code).body, [], []
    for node in body:
        text = ast.unparse(node)
        shows = node is body[-1] and isinstance(node, ast.Expr) and effects.only_looks(node.value)
        defines = isinstance(node, _DEFINITIONS)
        if shows or _USES_RANKS.search(text) or (unknown & python.needs(text) and not defines):
            unknown.update(python.names(text)[0], () if shows else effects.changed([node]))
            unknown -= vars(builtins).keys()
            dropped.append((node, "pass" if ";" in code.split("\n")[node.lineno - 1] else ""))
        elif isinstance(node, ast.Import | ast.ImportFrom) or _SETTING.match(text):
            setup.append(text)
    return python.with_replacements(code, dropped).strip("\n"), "\n".join(setup)
