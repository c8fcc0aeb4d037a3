"""Judges from its syntax which variables code surely assigns, and which it may change in place."""

import ast
import re
from collections.abc import Iterator, Sequence

from ddp_notebook.export import python

_ONLY_LOOKS = re.compile(
    r"print|display|len|type|help|head|tail|info|describe|show|plot|hist|save\w*"
)
# Calls that change their object or their arguments, even where their result is used.
_CHANGES = re.compile(
    r"(load|add|set|resize|fit|train|init|freeze|update|register|apply)(_\w+)?|pop|shuffle|\w+[^_]_"
)
_THROUGH_ALIASES = ("backward", "step", "requires_grad_")
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def only_looks(value: ast.expr) -> bool:
    """Whether an expression only shows or saves something."""
    calls = (each for each in ast.walk(value) if isinstance(each, ast.Call))
    return all(_ONLY_LOOKS.fullmatch(_called(call)) for call in calls)


def surely_bound(body: Sequence[ast.stmt]) -> set[str]:
    """The names that these statements assign on every path through them."""
    found: set[str] = set()
    for node in body:
        match node:
            case ast.If():
                found |= surely_bound(node.body) & surely_bound(node.orelse)
            case ast.Try():
                found |= surely_bound(node.body).intersection(
                    *(surely_bound(handler.body) for handler in node.handlers)
                )
            case ast.With():
                found |= surely_bound(node.body)
            case ast.For() | ast.While() | ast.Match():
                pass
            case _:
                found |= python.names(ast.unparse(node))[0]
    return found


def changed(body: Sequence[ast.AST]) -> Iterator[str]:
    """The variables that code assigns into, or gives to a call that seems to change them."""
    for node in _running(body):
        match node:
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                yield _root(node)
            case ast.Call() if _called(node) in _THROUGH_ALIASES:
                yield from (each.id for each in _running(body) if isinstance(each, ast.Name))
            case ast.Call() if _CHANGES.fullmatch(_called(node)):
                yield from map(_root, [node.func, *node.args])
            case ast.Expr(value=ast.Call() as call) if not _ONLY_LOOKS.fullmatch(_called(call)):
                yield _root(call.func)
                yield from map(_root, call.args if isinstance(call.func, ast.Name) else ())
            case ast.For(target=ast.Name(id=item)) if item in changed(node.body):
                yield from (each.id for each in ast.walk(node.iter) if isinstance(each, ast.Name))


def changed_by_functions(body: Sequence[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Each function's name with a global that it changes, or with "" if it changes an argument."""
    for node in (each for each in body if isinstance(each, ast.FunctionDef)):
        arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        declared = (
            n for each in ast.walk(node) if isinstance(each, ast.Global) for n in each.names
        )
        own = set(changed(node.body))
        yield from (
            (node.name, name) for name in {*declared, *own & python.needs(ast.unparse(node))}
        )
        yield from [(node.name, "")] * bool(own & arguments)


def calls(body: Sequence[ast.stmt]) -> Iterator[tuple[str, frozenset[str]]]:
    """Each call of a plain name, with the variables among its arguments."""
    for node in _running(body):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            values = [*node.args, *(keyword.value for keyword in node.keywords)]
            yield node.func.id, frozenset(map(_root, values))


def _running(body: Sequence[ast.AST]) -> list[ast.AST]:
    """The nodes that run with these, which leaves out the bodies of functions."""
    nodes = list(body)
    for node in nodes:  # it grows
        nodes += () if isinstance(node, _FUNCTIONS) else ast.iter_child_nodes(node)
    return nodes


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
