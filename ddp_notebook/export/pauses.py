"""Tells which of a program's inputs a --now cell changed."""

import ast
import contextlib
from collections.abc import Iterator, Sequence

from ddp_notebook.export import python
from ddp_notebook.records.journal import Step

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def changed(step: Step, before: Sequence[str], after: Sequence[str]) -> set[str]:
    """What a step with --now assigned, of what the paused cell and the later cells read.

    `before` and `after` are the script's cells. The paused one is not recorded, so it is taken to
    be the last with a loop, or one after it.
    """
    try:
        body = ast.parse(python.translate(step.code).code).body
    except SyntaxError:
        body = []
    own = "\n".join(ast.unparse(n) for n in body if not isinstance(n, ast.Import | ast.ImportFrom))
    before, after = list(_valid(before)), list(_valid(after))
    paused = max((n for n, code in enumerate(before) if _loops(code)), default=0)
    loops = [loop for code in before[paused:] for loop in _loops(code)]
    inputs = set[str]().union(*map(python.needs_later, before), *map(python.needs, loops))
    overwritten = set[str]()
    for code in [*before[paused:], *after]:
        inputs |= python.needs(code) - overwritten
        overwritten |= _bound(_loops(code)) if code in before else python.names(code)[0]
    loop_variables = _for_targets(own) | _for_targets("\n".join(loops))
    restored = _bound(loops) & _bound(_loops(own))
    rebound = (python.names(own)[0] - restored) & inputs
    # An earlier cell may have given the program an object that is changed in place.
    held = inputs.union(*(python.names(code)[1] for code in before))
    in_place = (python.assigned_into(own) - restored) & held
    return ((rebound | in_place) - loop_variables) | (step.pushed.keys() & inputs)


def _valid(cells: Sequence[str]) -> Iterator[str]:
    for code in cells:
        with contextlib.suppress(SyntaxError):  # it has been flagged
            python.needs(code)
            yield code


def _loops(code: str) -> list[str]:
    """The top-level statements that run a loop."""
    own = (node for node in ast.parse(code).body if not isinstance(node, _DEFINITIONS))
    loops = (n for n in own if any(isinstance(each, ast.For | ast.While) for each in ast.walk(n)))
    return list(map(ast.unparse, loops))


def _bound(statements: Sequence[str]) -> set[str]:
    return python.names("\n".join(statements))[0]


def _for_targets(code: str) -> set[str]:
    targets = (node.target for node in ast.walk(ast.parse(code)) if isinstance(node, ast.For))
    return _bound([f"{ast.unparse(target)} = 0" for target in targets])
