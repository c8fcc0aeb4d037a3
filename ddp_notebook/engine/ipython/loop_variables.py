"""Keeps a `--now` cell from overwriting the variables of the paused cell's loop by accident."""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ddp_notebook.views.words import listed

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)


class _Assigned(NamedTuple):
    in_loops: set[str]
    by_for: set[str]  # as the target of a for statement


@contextlib.contextmanager
def kept(namespace: dict[str, Any], paused: str, now: str) -> Iterator[None]:
    """Put back what the `paused` cell assigns in a loop, as it does a batch, a loss or a count.

    A plain value that the cell `now` assigns outside any loop, such as a rate, is meant, and stays.
    """
    theirs, ours = _assigned(paused), _assigned(now)
    before = {
        name: namespace[name]
        for name in theirs.in_loops & namespace.keys()
        if name in theirs.by_for | ours.in_loops or isinstance(namespace[name], torch.Tensor)
    }
    try:
        yield
    finally:
        changed = [name for name, value in before.items() if namespace.get(name) is not value]
        namespace.update(before)
        if names := sorted(name for name in changed if name != "_"):
            print(f"Put back, since the running cell's loop uses them: {listed(names, 20)}.")


def _assigned(source: str) -> _Assigned:
    found = _Assigned(set(), set())

    def visit(node: ast.AST, sets: tuple[set[str], ...]) -> None:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            for each in sets:
                each.add(node.id)
        inside = (found.in_loops,) if isinstance(node, ast.For | ast.While) else sets
        for child in () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node):
            visit(child, found if isinstance(node, ast.For) and child is node.target else inside)

    with contextlib.suppress(SyntaxError):
        visit(ast.parse(source), ())
    return found
