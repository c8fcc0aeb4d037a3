"""Turns one of the notebook's own cells into plain Python, with the names that it uses."""

import ast
import builtins
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from ddp_notebook import variable_paths
from ddp_notebook._compat import ipython
from ddp_notebook.export import python
from ddp_notebook.records.journal import PROCESS_STATES, Effects, LocalCell

_PULL_LINE = re.compile(r"^\s*%ddp +pull ([^#\n]*)", re.MULTILINE)
_PULL_FLAG = re.compile(r"^\s*%%ddp\b.*?--pull[ =]((?:(?! -)[^#\n])*)", re.MULTILINE)
_PUSH = re.compile(r"^%ddp +push\b.*", re.MULTILINE)
_OF_THE_NOTEBOOK = re.compile(
    r"^([ \t]*)%(ddp|(re)?load_ext|autoreload|aimport|matplotlib|config|pip|uv)\b.*", re.MULTILINE
)
_USES_RANKS = re.compile(r"\b(_?dn|ddp_notebook)\.(start|current|attach)\(|get_ipython\(")
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_OWN_SETTINGS = {"os", "sys", "torch"}  # the modules that have the process's settings


@dataclass(eq=False)
class Part:
    """A local cell, or a piece of one between its pushes."""

    label: str
    code: str = ""
    futures: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    on_ranks: bool = False  # it ran there too, with --local
    needs: set[str] = field(default_factory=set)  # it cannot run without these
    reads: set[str] = field(default_factory=set)  # it uses these, if they exist
    binds: set[str] = field(default_factory=set)
    sure: set[str] = field(default_factory=set)  # of `binds`: the earlier value is gone
    constants: set[str] = field(default_factory=set)  # of `binds`: nothing changes them in place
    assigns_into: set[str] = field(default_factory=set)  # as `name.a = 1` and `name[0] = 1` do
    imports: Mapping[str, list[str]] = field(default_factory=dict)  # each name's statements
    # The globals that each of its definitions reads when it is called. "" has those of all.
    later: Mapping[str, set[str]] = field(default_factory=dict)
    moved: frozenset[str] = frozenset()  # of `PROCESS_STATES`
    # Of the statements that no script can run: the names that they bind, and those that they read.
    unknown: set[str] = field(default_factory=set)
    omitted_reads: set[str] = field(default_factory=set)


def parts(cell: LocalCell) -> list[Part]:
    """A cell's code before its first push, and after each push."""
    source, failed = _until_error(cell)
    head, _, rest = source.lstrip().partition("\n")
    if on_ranks := head.startswith("%%ddp"):
        sources = ["", rest if "--local" in head.split() else ""]
    else:
        sources = _PUSH.split(re.sub(r"\A\s*%%local\b.*", "", source))
    found, unknown = list[Part](), set[str]()
    for text in sources:
        found.append(_part(cell.label, text, unknown | _names(_PULL_LINE, text), on_ranks))
        unknown = set(found[-1].unknown)
    last = found[-1]
    last.unknown |= _names(_PULL_FLAG, source)
    failed_binds, failed_reads = python.names(failed)
    last.omitted_reads |= failed_reads | python.needs(failed)
    if cell.failed_line and last.code:
        last.flags.append("a statement raised. It and those after it are left out.")
    if cell.effects:
        _observe(found, cell.effects, failed_binds if cell.failed_line else None)
    else:
        last.unknown |= failed_binds
        for part in found:
            part.moved &= cell.may_move
            if not (part.reads | part.binds) & _OWN_SETTINGS:
                part.moved -= {"settings"}
    return found


def _names(magic: re.Pattern[str], source: str) -> set[str]:
    """The variables that these pulls assign."""
    words = variable_paths.split(" ".join(magic.findall(source)))
    return {variable_paths.assignment(w.strip("'\""))[0] for w in words if not w.startswith("-")}


def _observe(found: list[Part], effects: Effects, failed_binds: set[str] | None) -> None:
    """Correct the parts of one cell by what it was seen to do."""
    running = [part for part in found if part.code] or found[-1:]
    unwritten = effects.rebound.difference(*(part.binds | part.unknown for part in found))
    if failed_binds is not None or any("needs IPython" in f for p in found for f in p.flags):
        found[-1].unknown |= unwritten | (effects.rebound & (failed_binds or set()))
    else:  # by `import *`, `exec`, or a function's `global`
        for part in running:
            part.binds |= unwritten
            part.needs -= unwritten
    for part in running:
        part.moved = effects.moved
        part.binds -= {"*"}
        if len(running) == 1:
            part.sure |= part.binds & effects.rebound
            part.constants = part.binds & effects.constants


def _until_error(cell: LocalCell) -> tuple[str, str]:
    """The statements that finished, as they were typed, and the one that raised, as Python."""
    if not cell.failed_line:
        return cell.source, ""
    source = re.sub(r"\A\s*\n", "", cell.source)  # IPython does not count these lines
    try:
        body = ast.parse(ipython.transformer().transform_cell(source)).body
        failed = [node for node in body if node.lineno <= cell.failed_line]
        failed = [n for n in failed if (n.end_lineno or 0) >= failed[-1].lineno]
        code = "\n".join(map(ast.unparse, failed))
        python.needs(code)
    except SyntaxError:
        return "", ""
    starts = (n.lineno for node in failed for n in (node, *getattr(node, "decorator_list", ())))
    return "\n".join(source.split("\n")[: min(starts, default=1) - 1]), code


def _part(label: str, source: str, unknown: set[str], on_ranks: bool) -> Part:
    """What the syntax tells. With no record of a cell's run, any call may move a generator."""
    part = Part(label, on_ranks=on_ranks, unknown=set(unknown))
    if not source.strip():
        return part
    try:
        whole = python.translate(_OF_THE_NOTEBOOK.sub(lambda m: m[1] and f"{m[1]}pass", source))
        code = _with_existing_folders(_without_ranks(whole.code, part))
        body, reads = ast.parse(code).body, python.needs(code)
    except SyntaxError:
        return Part(label, unknown=set(unknown))
    later = {n.name: python.needs(ast.unparse(n)) for n in body if isinstance(n, _DEFINITIONS)}
    later[""] = python.needs_later(code)
    imports = _imports(body)
    nodes = [each for node in body for each in ast.walk(node)]
    deleted = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Del)}
    return replace(
        part,
        code=code if body else "",
        futures=whole.futures,
        flags=whole.flags,
        needs=reads - later[""] - vars(builtins).keys(),
        reads=reads | deleted,
        binds=python.names(code)[0] | ({"*"} if "import *" in code else set()),
        sure=python.surely_bound(body),
        constants={*imports, *later} - {"", *(n.name for n in body if _holds_data(n))},
        assigns_into=python.assigned_into(code) & reads,
        imports=imports,
        later=later,
        moved=frozenset() if python.only_defines(code) else PROCESS_STATES,
    )


def _holds_data(node: ast.stmt) -> TypeGuard[ast.ClassDef]:
    if not isinstance(node, ast.ClassDef):
        return False
    assigns = any(isinstance(each, ast.Assign | ast.AnnAssign) for each in node.body)
    return assigns or not any(isinstance(each, ast.FunctionDef) for each in node.body)


def _with_existing_folders(code: str) -> str:
    """The code with `exist_ok` where it makes a folder, which the notebook has already made."""
    changes = []
    for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        of_os = function in ("os.mkdir", "os.makedirs", "makedirs") and len(call.args) < 3
        of_path = function.endswith(".mkdir") and not call.args
        if (of_os or of_path) and all(k.arg in ("mode", "parents") for k in call.keywords):
            arguments = ", ".join(
                [*map(ast.unparse, [*call.args, *call.keywords]), "exist_ok=True"]
            )
            function = "os.makedirs" if function == "os.mkdir" else function
            changes.append((call, f"{function}({arguments})"))
    return python.with_replacements(code, changes)


def _imports(body: list[ast.stmt]) -> dict[str, list[str]]:
    """The names that only top-level imports bind, each with those statements."""
    found, others = dict[str, list[str]](), set[str]()
    for node in body:
        names = python.names(text := ast.unparse(node))[0]
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= {name: [*found.get(name, ()), text] for name in names}
        else:
            others |= names
    return {name: lines for name, lines in found.items() if name not in others}


def _without_ranks(code: str, part: Part) -> str:
    """The code without the statements that use the ranks or what came from them."""
    dropped = []
    for node in ast.parse(code).body:
        text = ast.unparse(node)
        needs = python.needs(text)
        if _USES_RANKS.search(text) or (
            part.unknown & needs and not isinstance(node, _DEFINITIONS)
        ):
            part.unknown |= python.names(text)[0]
            part.omitted_reads |= needs
            dropped.append((node, "pass" if ";" in code.split("\n")[node.lineno - 1] else ""))
    return python.with_replacements(code, dropped).strip("\n")
