"""Finds, from the cells' text, a file that one writes from a flag's value and another uses.

A script does not write such a file again, so the second cell would keep the notebook's value.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ddp_notebook.export import python

_WRITES = re.compile(
    r"dump|save\w*|i?m?write\w*|tofile|export\w*|to_(csv|json|parquet|pickle|feather|hdf|excel)"
)
_WRITES_TO_ITSELF = {"write_text", "write_bytes", "open"}  # as methods of a path
_WRITING_MODE = re.compile(r"[bt]?([wax][bt+]*|r[bt]?\+[bt]?)")
_PATH_KEYWORD = re.compile(r"f|fp|.*(file|path|dir|name).*")


class Code(NamedTuple):
    label: str
    text: str


def find(flags: Iterable[str], writers: Sequence[Code], readers: Sequence[Code]) -> str:
    """How a flag reaches one of `readers` through a file, in words, or nothing.

    `writers` are in the order in which they ran.
    """
    sources = {name: name for name in flags}  # each variable that follows a flag, and that flag
    paths: dict[str, set[str]] = {}  # what each other variable is made of
    written: dict[str, set[str]] = {}  # the paths that each function writes to
    for writer in writers:
        for statement in ast.parse(writer.text).body:
            text = ast.unparse(statement)
            binds, needs = python.names(text)[0], python.needs(text)
            own = set(_targets(statement, sources)).union(*(written.get(n, ()) for n in needs))
            own = own.union(*(paths.get(each, ()) for each in own))
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                written[statement.name], own = own, set()
            if not (used := sorted(needs & sources.keys())):
                if isinstance(statement, ast.Assign):
                    paths |= {name: set(_atoms(statement.value)) for name in binds}
                continue
            flag = sources[used[0]]
            sources |= dict.fromkeys(binds | python.assigned_into(text), flag)
            for reader in (each for each in readers if own and each != writer):
                if shared := own & _mentions(reader, paths):
                    return (
                        f"{writer.label} writes {min(shared)} from {flag}, and "
                        f"{reader.label} uses it"
                    )
    return ""


def _targets(statement: ast.stmt, sources: dict[str, str]) -> Iterator[str]:
    """The variables and texts that may name the files which a statement writes."""
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        values = [*call.args, *(each.value for each in call.keywords)]
        modes = [v for v in values if _WRITING_MODE.fullmatch(str(getattr(v, "value", "")))]
        if not (_WRITES.fullmatch(name) or (name in ("open", "File") and modes)):
            continue
        given = [each for each in call.args if each not in modes]
        given += [each.value for each in call.keywords if _PATH_KEYWORD.fullmatch(each.arg or "")]
        if name in _WRITES_TO_ITSELF and isinstance(call.func, ast.Attribute):
            given = [call.func.value] if name != "open" or not given else given
        for each in given:
            if not (atoms := set(_atoms(each))) & sources.keys():  # or it is the data
                yield from atoms


def _atoms(node: ast.AST) -> Iterator[str]:
    """The variables and quoted texts that a path is made of. A folder's name counts only alone."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield repr(node.value.rpartition("/")[2] or node.value)
    elif isinstance(node, ast.BinOp):
        yield from _atoms(node.right)
    elif isinstance(node, ast.JoinedStr) and node.values:
        yield from _atoms(node.values[-1])
    elif isinstance(node, ast.FormattedValue):
        yield from _atoms(node.value)
    elif isinstance(node, ast.Call) and node.args:
        is_join = getattr(node.func, "attr", "") in ("join", "joinpath")
        yield from _atoms(node.args[-1 if is_join else 0])
    elif isinstance(node, ast.Attribute | ast.Subscript):
        yield ast.unparse(node)


def _mentions(code: Code, paths: dict[str, set[str]]) -> set[str]:
    """What the calls of a cell are given, with what those variables are made of."""
    calls = (node for node in ast.walk(ast.parse(code.text)) if isinstance(node, ast.Call))
    given = (
        each
        for call in calls
        for each in (getattr(call.func, "value", call.func), *call.args, *call.keywords)
    )
    own = {atom for each in given for atom in _atoms(_value(each))}
    return own.union(*(paths.get(each, ()) for each in own))


def _value(node: ast.AST) -> ast.AST:
    return node.value if isinstance(node, ast.keyword) else node
