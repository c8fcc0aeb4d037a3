"""Works out which of the notebook's own cells made a value, from the names that they use."""

import ast
import builtins
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ddp_notebook.export import python
from ddp_notebook.export.journal import LocalCell

_PULLED = re.compile(r"^\s*%(?:ddp +pull|%ddp\b.*?--pull)[ =]([^#\n]*)", re.MULTILINE)
_OF_THE_NOTEBOOK = re.compile(
    r"^([ \t]*)%(ddp|(re)?load_ext|autoreload|aimport|matplotlib|config|pip|uv)\b.*", re.MULTILINE
)
_USES_RANKS = re.compile(r"\b(dn|ddp_notebook)\.(start|current)\(|get_ipython\(")
_SETTING = re.compile(r"[\w.]*(seed\w*|sys\.path\.\w+|chdir|set_default_\w+)\(|os\.environ[\[.]")
_ONLY_LOOKS = re.compile(
    r"print|display|len|type|help|head|tail|info|describe|show|plot|hist|save\w*"
)


@dataclass(frozen=True)
class Analysed:
    """A cell as plain Python, with the global names that it uses."""

    label: str
    code: str = ""
    futures: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    binds: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()  # those of `binds` that an import binds
    changes: frozenset[str] = frozenset()  # that it may change in place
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
    modules = frozenset().union(*(cell.imports for cell in cells))
    found: dict[int, Analysed] = {}

    def take(position: int, cell: Analysed) -> None:
        if position not in found or cell.is_whole > found[position].is_whole:
            found[position] = cell
            for each in sorted(cell.needs - vars(builtins).keys()):
                if not resolve(each, position) and each not in cell.needs_later:
                    raise CannotTell(f"no cell that has run defines {each}")
            for each in sorted(cell.needs_later):  # if none has it, it is the ranks'
                resolve(each, len(cells))

    def resolve(wanted: str, before: int) -> bool:
        earlier = [(n, cells[n]) for n in reversed(range(before))]
        binders = [n for n, c in earlier if wanted in c.binds | c.unknown]
        binders = binders or [n for n, c in earlier if "import *" in c.code]
        if not binders:
            return False
        if wanted in cells[binders[0]].unknown:
            raise CannotTell(f"{wanted} came from the ranks, or from a cell that raised")
        for n, cell in earlier[: before - binders[0]]:
            if n == binders[0] and wanted in cell.imports & _setup_of(cell).binds:
                take(n, _setup_of(cell))
            elif n == binders[0] or wanted in cell.changes - modules:
                take(n, cell)
        return True

    if not resolve(name, len(cells)):
        raise CannotTell(f"no cell that has run defines {name}")
    for n, cell in enumerate(cells[: max(found)]):
        if any(map(_SETTING.match, cell.setup.splitlines())):
            take(n, _setup_of(cell))
    return {n: found[n] for n in sorted(found) if not found[n].on_ranks}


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
        changes=frozenset(_changed(tree)) & (needs | binds),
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
        shows = node is body[-1] and isinstance(node, ast.Expr) and _only_looks(node.value)
        defines = isinstance(node, ast.FunctionDef | ast.ClassDef)
        if shows or _USES_RANKS.search(text) or (unknown & python.needs(text) and not defines):
            unknown.update(python.names(text)[0], () if shows else _changed(node))
            unknown -= vars(builtins).keys()
            dropped.append((node, "pass" if ";" in code.split("\n")[node.lineno - 1] else ""))
        elif isinstance(node, ast.Import | ast.ImportFrom) or _SETTING.match(text):
            setup.append(text)
    return python.with_replacements(code, dropped).strip("\n"), "\n".join(setup)


def _only_looks(value: ast.expr) -> bool:
    calls = (each.func for each in ast.walk(value) if isinstance(each, ast.Call))
    return all(_ONLY_LOOKS.fullmatch(ast.unparse(call).rpartition(".")[2]) for call in calls)


def _changed(tree: ast.AST) -> Iterator[str]:
    """The variables that code assigns into, or gives to a call whose result it does not use."""
    nodes = [tree]
    for node in nodes:  # it grows
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            nodes += ast.iter_child_nodes(node)
        match node:
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                yield _root(node)
            case ast.Expr(value=ast.Call(func=function, args=arguments)):
                last = ast.unparse(function).rpartition(".")[2]
                if last in ("backward", "step", "requires_grad_"):  # these act through aliases
                    yield from (each.id for each in ast.walk(tree) if isinstance(each, ast.Name))
                elif not _ONLY_LOOKS.fullmatch(last):
                    yield _root(function)
                    if isinstance(function, ast.Name) or last == "shuffle" or last.endswith("_"):
                        yield from map(_root, arguments)
            case ast.For(target=ast.Name(id=item), iter=source) if item in _changed_in(node.body):
                yield from (each.id for each in ast.walk(source) if isinstance(each, ast.Name))


def _changed_in(body: list[ast.stmt]) -> set[str]:
    return {name for statement in body for name in _changed(statement)}


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
