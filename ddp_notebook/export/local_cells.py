"""Works out which of the notebook's own cells made a value, from the names that they use."""

import ast
import builtins
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_notebook.export import effects, python
from ddp_notebook.export.journal import LocalCell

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
class Analysed:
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


class CannotTell(Exception):
    """No cells can be found that make the value."""


def making(name: str, history: Sequence[LocalCell]) -> dict[int, Analysed]:
    """The cells that gave a variable the value it had after `history`, by their positions."""
    cells = [_analysed(each) for each in history[:-1]]
    cells += [_analysed(replace(last, failed=False), True) for last in history[-1:]]
    search = _Search(cells)
    if not search.resolve(name, len(cells)):
        raise CannotTell(f"no cell that has run defines {name}")
    for n, cell in enumerate(cells[: max(search.found)]):
        if any(map(_SETTING.match, cell.setup.splitlines())):
            search.take(n, _setup_of(cell))
    search.take_earlier_draws()
    return {n: cell for n, cell in sorted(search.found.items()) if not cell.on_ranks}


class _Search:
    """A walk back through the cells. What it has `found` is by their positions."""

    def __init__(self, cells: Sequence[Analysed]) -> None:
        self._cells, self.found = cells, dict[int, Analysed]()
        self._modules = frozenset().union(*(cell.imports for cell in cells))
        self._changed_by = frozenset().union(*(cell.changed_by for cell in cells))

    def take(self, position: int, cell: Analysed) -> None:
        if position not in self.found or cell.is_whole > self.found[position].is_whole:
            self.found[position] = cell
            for each in sorted(cell.needs - vars(builtins).keys()):
                if not self.resolve(each, position) and each not in cell.needs_later:
                    raise CannotTell(f"no cell that has run defines {each}")
            for each in sorted(cell.needs_later):  # if none has it, it is the ranks'
                self.resolve(each, len(self._cells))

    def resolve(self, name: str, before: int) -> bool:
        """Take the cells that gave a name its value before this position, if any did."""
        earlier = list(enumerate(self._cells[:before]))
        binders = [n for n, cell in earlier if name in cell.binds | cell.unknown]
        binders = binders or [n for n, cell in earlier if "import *" in cell.code][-1:]
        if not binders:
            return False
        sure = [n for n in binders if name in earlier[n][1].sure | earlier[n][1].unknown]
        for n, cell in earlier[max(sure, default=binders[0]) :]:
            if name in cell.unknown:
                raise CannotTell(f"{name} came from the ranks, or from a cell that raised")
            if name in cell.imports & _setup_of(cell).binds:
                self.take(n, _setup_of(cell))
            elif n in binders or (name not in self._modules and self._changes(cell, name)):
                self.take(n, cell)
        return True

    def take_earlier_draws(self) -> None:
        """Take the cells that drew random numbers between a seed and a found cell that draws."""
        makers = {n for cell in self._cells if _DRAWS.search(cell.code) for n in _defined(cell)}
        drawing = [n for n, cell in enumerate(self._cells) if _draws(cell, makers)]
        for last in [n for n, cell in self.found.items() if n in drawing and cell.is_whole]:
            seeds = [
                n for n, cell in enumerate(self._cells[: last + 1]) if _SEEDS.search(cell.setup)
            ]
            for n in (n for n in drawing if max(seeds, default=last) <= n < last):
                self.take(n, self._cells[n])

    def _changes(self, cell: Analysed, name: str) -> bool:
        return name in cell.changes or any(
            (function, name) in self._changed_by
            or (name in arguments and (function, "") in self._changed_by)
            for function, arguments in cell.calls
        )


def _defined(cell: Analysed) -> list[str]:
    return [node.name for node in ast.parse(cell.code).body if isinstance(node, _DEFINITIONS)]


def _draws(cell: Analysed, makers: set[str]) -> bool:
    """Whether a cell seems to draw random numbers, itself or by calling one of the `makers`."""
    body = (node for node in ast.parse(cell.code).body if not isinstance(node, _DEFINITIONS))
    texts = (text for text in map(ast.unparse, body) if text not in cell.setup)
    return any(map(_DRAWS.search, texts)) or any(function in makers for function, _ in cell.calls)


def _setup_of(cell: Analysed) -> Analysed:
    """Only a cell's imports and settings, unless they need the rest."""
    part = _analysed(LocalCell(cell.label, cell.setup))
    return cell if part.needs & cell.binds else replace(part, is_whole=False)


@functools.lru_cache(1024)
def _analysed(cell: LocalCell, pushes: bool = False) -> Analysed:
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
        return Analysed(cell.label)
    imported = (n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom))
    imports = frozenset((a.asname or a.name).partition(".")[0] for n in imported for a in n.names)
    if cell.failed:
        return Analysed(cell.label, unknown=frozenset(unknown | (binds - imports)))
    return Analysed(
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
