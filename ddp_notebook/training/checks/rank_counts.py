"""Finds a number that the user's code took from the number of ranks earlier, and that a step reads.

In one process it would have another value. An int does not say where it came from, so this follows
assignments and arguments by name through the user's source.
"""

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ddp_notebook.source_files import is_library

_COUNTS = {"world_size", "WORLD_SIZE", "get_world_size", "device_count", "num_processes"}
_CONVERSIONS = {"int", "float", "max", "min", "round", "ceil", "floor", "sqrt", "get", "getenv"}
_HOLDERS = ("dict", "partial", "SimpleNamespace", "Namespace")  # they keep their keywords
_Function = ast.FunctionDef | ast.Lambda


class Reads:
    """The numbers that the user's functions can read by name while `watched` lasts."""

    def __init__(self) -> None:
        self._numbers: dict[str, set[float]] = {}
        self._codes: set[CodeType] = set()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "call" or is_library(code.co_filename):
            return
        self._codes.add(code)
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        values = {n: frame.f_globals[n] for n in names & frame.f_globals.keys()}
        found = list((values | dict(frame.f_locals)).items())
        for _ in range(2):  # as far as `self.config.name`
            found += [each for _, owner in found for each in _members(owner, names)]
        for name, value in found:
            if type(value) in (int, float):
                self._numbers.setdefault(name, set()).add(value)

    def taken_from(self, world_size: int, script: str | None) -> list[str]:
        """The names that came from the number of ranks, outside the functions that ran."""
        files = [*linecache.cache, *filter(None, [script]), *(c.co_filename for c in self._codes)]
        ran = {(code.co_filename, code.co_firstlineno) for code in self._codes}
        flow = _Flow()
        for file in dict.fromkeys(files):
            if not is_library(file):
                with contextlib.suppress(SyntaxError, ValueError):
                    tree = ast.parse("".join(linecache.getlines(file)))
                    flow.add(tree, {line for name, line in ran if name == file})
        return [
            name
            for name, is_copy in flow.names().items()
            if name in self._numbers and (not is_copy or world_size in self._numbers[name])
        ]


def _members(owner: Any, names: set[str]) -> list[tuple[str, Any]]:
    """An object's attributes or a dict's items with these names. This runs none of its code."""
    tables = [owner] if isinstance(owner, dict) else [vars(type(owner))]
    with contextlib.suppress(AttributeError):
        tables.append(object.__getattribute__(owner, "__dict__"))
    return [(name, table[name]) for table in tables for name in names if name in table.keys()]  # noqa: SIM118


class _Flow:
    """Which names the source gives which expressions, whatever their scope."""

    def __init__(self) -> None:
        self._given: list[tuple[str, ast.expr]] = []
        self._calls: list[ast.Call] = []
        self._parameters: dict[str, list[str]] = {}  # of each function and class

    def add(self, tree: ast.Module, ran: set[int]) -> None:
        """Take in a cell or a file. The functions at the lines `ran` computed their own values."""
        for statement in tree.body:
            if isinstance(statement, ast.Assign) and not _uses_its_target(statement):
                rebound = {each.id for each in statement.targets if isinstance(each, ast.Name)}
                self._given = [each for each in self._given if each[0] not in rebound]
            nodes: list[ast.AST] = [statement]
            for node in nodes:  # it grows
                self._note(node)
                if not (isinstance(node, _Function) and _first_line(node) in ran):
                    nodes += ast.iter_child_nodes(node)

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value)
        elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
            self._assign(node.target, node.value)
        elif isinstance(node, ast.Dict):
            self._given += zip(map(_name, node.keys), node.values, strict=True)
        elif isinstance(node, ast.Call):
            self._calls.append(node)
        elif isinstance(node, ast.ClassDef):
            fields = [_name(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
            own = [_positional(f)[1:] for f in node.body if getattr(f, "name", "") == "__init__"]
            self._parameters[node.name] = own[0] if own else fields
        elif isinstance(node, _Function):
            names, given = _positional(node), node.args
            self._parameters[getattr(node, "name", "")] = names
            self._given += zip(reversed(names), reversed(given.defaults), strict=False)
            defaults = zip(given.kwonlyargs, given.kw_defaults, strict=True)
            self._given += [(each.arg, value) for each, value in defaults if value]

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            self._given += zip(map(_name, target.elts), value.elts, strict=False)
        else:
            self._given.append((_name(target), value))

    def names(self) -> dict[str, bool]:
        """Each name that may hold such a number, and whether that is the count itself."""
        given = list(self._given)
        for call in self._calls:
            given += zip(self._parameters.get(_name(call.func), ()), call.args, strict=False)
            if _name(call.func) in (*self._parameters, *_HOLDERS):
                given += [(each.arg or "", each.value) for each in call.keywords]
        found = dict.fromkeys(sorted(_COUNTS), True)
        while True:
            before = dict(found)
            for name, value in given:
                if name and (is_copy := _derived(value, found)) is not None:
                    found[name] = is_copy and found.get(name, True)
            if found == before:
                return found


def _derived(node: ast.expr, found: dict[str, bool]) -> bool | None:
    """True for the count itself, False for arithmetic on it, and None for anything else."""
    if isinstance(node, ast.Call) and _name(node.func) not in _CONVERSIONS:
        return True if _name(node.func) in _COUNTS else None
    if isinstance(node, ast.Call):
        parts, is_copy = node.args, _name(node.func) in ("int", "float", "get", "getenv")
    elif isinstance(node, ast.IfExp):
        parts, is_copy = [node.body, node.orelse], True
    elif isinstance(node, ast.BinOp):
        parts, is_copy = [node.left, node.right], False
    elif isinstance(node, ast.Constant):
        return True if node.value == "WORLD_SIZE" else None
    else:
        return found.get(_name(node))
    kinds = [kind for each in parts if (kind := _derived(each, found)) is not None]
    return is_copy and all(kinds) if kinds else None


def _name(node: ast.expr | None) -> str:
    """The last word of `a`, `b.a` or `b["a"]`."""
    if isinstance(node, ast.Subscript):
        node = node.slice if isinstance(node.slice, ast.Constant) else None
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return getattr(node, "id", getattr(node, "attr", ""))


def _positional(function: Any) -> list[str]:
    return [each.arg for each in (*function.args.posonlyargs, *function.args.args)]


def _first_line(function: _Function) -> int:
    return min(each.lineno for each in (function, *getattr(function, "decorator_list", ())))


def _uses_its_target(statement: ast.Assign) -> bool:
    used = {each.id for each in ast.walk(statement.value) if isinstance(each, ast.Name)}
    return not used.isdisjoint(map(_name, statement.targets))
