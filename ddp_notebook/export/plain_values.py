"""Finds where code assigns a global, and whether a flag could stand for the value."""

import ast
import math
from dataclasses import dataclass
from typing import Any

from ddp_notebook.export import python

_SCALARS = (type(None), bool, int, float, str)
_PATHS = ("Path", "PurePath", "PosixPath")
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.List, ast.Tuple, ast.Dict, ast.Set)
_ARITHMETIC_PARTS = (*_ARITHMETIC, ast.operator, ast.unaryop, ast.expr_context)
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class Assignment:
    """One statement that binds a name: why no flag can stand for it, or else its plain value."""

    unfit: str = ""
    node: ast.expr | None = None  # that gives the value. For a Path it is the text.
    value: Any = None


def bound(code: str) -> set[str]:
    """The globals that code binds. There are none if it is not valid."""
    try:
        return python.names(ast.unparse(_AsGenerators().visit(ast.parse(code))))[0]
    except SyntaxError:
        return set()


class _AsGenerators(ast.NodeTransformer):
    """From Python 3.12 a comprehension's variables count as its module's. A generator's do not."""

    def visit(self, node: ast.AST) -> ast.AST:
        match node := self.generic_visit(node):
            case (
                ast.ListComp(item, loops) | ast.SetComp(item, loops) | ast.DictComp(_, item, loops)
            ):
                return ast.GeneratorExp(item, loops)
        return node


def assignments(code: str, name: str) -> list[Assignment]:
    """An `Assignment` for each top-level statement that binds this global."""
    try:
        body = ast.parse(code).body if name in code else []
        own = [node for node in body if name in bound(ast.unparse(node))]
    except SyntaxError:  # the script marks it
        return []
    only_declare = (n for n in own if isinstance(n, ast.AnnAssign) and not n.value)
    ignored = {*only_declare, *(node for node in own if isinstance(node, ast.Delete))}
    return [_assignment(node, name) for node in own if node not in ignored]


def _assignment(statement: ast.stmt, name: str) -> Assignment:
    match statement:
        case ast.Assign([ast.Name(own)], value) | ast.AnnAssign(ast.Name(own), _, value) if (
            value and own == name
        ):
            return _plain(value)
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            own_values = [v for t, v in zip(targets, values, strict=True) if ast.unparse(t) == name]
            if len(own_values) == 1:
                return _plain(own_values[0])
        case ast.Assign([_, _, *_]):
            return Assignment("shares its assignment with another name")
        case ast.Import() | ast.ImportFrom():
            return Assignment("is imported")
    if isinstance(statement, _DEFINITIONS):
        is_own = statement.name == name
        return Assignment("is a definition" if is_own else f"is assigned by {statement.name}")
    targets = [node.target for node in ast.walk(statement) if isinstance(node, ast.For)]
    if any(name in python.names(f"{ast.unparse(target)} = 0")[0] for target in targets):
        return Assignment("is a loop variable")
    if hasattr(statement, "body"):
        return Assignment("is assigned inside a loop, an if or another block")
    return Assignment("is computed")


def _plain(node: ast.expr) -> Assignment:
    match node:
        case ast.Call(function, [ast.Constant(str(text)) as argument], []):
            if ast.unparse(function).rpartition(".")[2] in _PATHS:
                return Assignment("", argument, text)
    if not all(isinstance(each, _ARITHMETIC_PARTS) for each in ast.walk(node)):
        return Assignment("is computed")
    try:
        value = eval(compile(ast.Expression(node), "<cell>", "eval"))  # it has only constants
    except Exception:
        return Assignment("is computed")
    members = value if type(value) in (list, tuple) else [value]
    if not all(type(each) in _SCALARS and each not in (math.inf, -math.inf) for each in members):
        return Assignment("is not a number, a string, a bool, None, a Path or a flat list")
    return Assignment("", node, value)
