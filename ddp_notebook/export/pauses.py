"""Tells which of a program's inputs a --now cell changed."""

import ast
import functools
from collections.abc import Iterator, Sequence

from ddp_notebook.export import python
from ddp_notebook.records.effects import Changes
from ddp_notebook.records.journal import Entry, Step

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_cached = functools.lru_cache(4096)  # by code. The results are shared, so nothing may change them.
_needs, _needs_later = _cached(python.needs), _cached(python.needs_later)
_names, _without_appending = _cached(python.names), _cached(python.without_appending)


def stops(entries: Sequence[Entry], cells: Sequence[str], runs: Sequence[Step]) -> Iterator[str]:
    """Why the script must stop, for each use of --now. `cells` has the code of each entry."""
    not_run = [(s, n) for n, entry in enumerate(entries) for s in entry.steps if not s.number]
    for step, place in [*((step, None) for step in runs), *not_run]:
        if not step.paused_for:
            continue
        if step.effects and step.effects.changes == Changes() and not step.paused_for.pushed:
            continue
        if place is None:
            coded = list(zip(entries, cells, strict=True))
            paused = [code for entry, code in coded if _has(entry, step.paused)]
            before = [code for entry, code in coded if entry.last_run < step.number]
            after = [code for entry, code in coded if entry.last_run > step.number]
        else:  # it has not run, so the paused cell is taken to be the last with a loop, or later
            before, after = _valid(cells[:place]), list(cells[place:])
            paused = before[max((n for n, code in enumerate(before) if _loops(code)), default=0) :]
        if names := ", ".join(sorted(_changed(step, *map(_valid, (before, paused, after))))):
            yield (
                f"{step.label} changed {names} with --now, which a script cannot repeat. Move that "
                "change into the training loop, run the notebook again and export again. Or accept "
                "a run without the change"
            )


def _has(entry: Entry, number: int) -> bool:
    return entry.last_run == number or any(step.number == number for step in entry.steps)


def _changed(step: Step, before: list[str], paused: list[str], after: list[str]) -> set[str]:
    """What a step with --now changed, of what the paused cell and the later cells read.

    `paused` is empty if the script does not have the run that was paused.
    """
    assert step.paused_for
    loops = [loop for code in paused for loop in _loops(code)]
    inputs = _inputs(before, paused, after, loops)
    changes = step.effects and step.effects.changes
    if changes is None and step.ending == "raised":
        return set()
    changes = changes or _assigned(step.paused_for.code, loops, before)
    read = _inputs(*(list(map(_without_appending, c)) for c in (before, paused, after, loops)))
    names = (changes.rebound & inputs) | (changes.in_place & read)
    names -= _for_targets("\n".join(loops))
    names |= step.paused_for.pushed.keys() & inputs
    return {*names, *(changes.training if paused else ())}


def _inputs(before: list[str], paused: list[str], after: list[str], loops: list[str]) -> set[str]:
    inputs = set[str]().union(*map(_needs, [*loops, *paused]))
    overwritten, in_functions = _bound(loops), set[str]().union(*map(_needs_later, before))
    for code in after:
        inputs |= _needs(code) - overwritten
        overwritten |= _names(code)[0]
    return inputs | (in_functions if paused else in_functions - overwritten)


def _assigned(cell: str, loops: list[str], before: list[str]) -> Changes:
    """What the text of a cell assigns, for one of which the ranks have no record."""
    try:
        body = ast.parse(python.translate(cell).code).body
    except SyntaxError:
        body = []
    own = "\n".join(ast.unparse(n) for n in body if not isinstance(n, ast.Import | ast.ImportFrom))
    restored = _for_targets(own) | (_bound(loops) & _bound(_loops(own)))
    in_place = frozenset(python.assigned_into(own) - restored)
    # An earlier cell may have given the program an object that is changed in place.
    given = in_place & set[str]().union(*(_names(code)[1] for code in before))
    return Changes(frozenset(python.names(own)[0] - restored), in_place, given)


def _valid(cells: Sequence[str]) -> list[str]:
    return list(filter(_is_valid, cells))


@_cached
def _is_valid(code: str) -> bool:
    try:
        _needs(code)
    except SyntaxError:  # it has been flagged
        return False
    return True


@_cached
def _loops(code: str) -> list[str]:
    """The top-level statements that run a loop."""
    own = (node for node in ast.parse(code).body if not isinstance(node, _DEFINITIONS))
    loops = (n for n in own if any(isinstance(each, ast.For | ast.While) for each in ast.walk(n)))
    return list(map(ast.unparse, loops))


def _bound(statements: Sequence[str]) -> set[str]:
    return set[str]().union(*(_names(each)[0] for each in statements))


@_cached
def _for_targets(code: str) -> set[str]:
    targets = (node.target for node in ast.walk(ast.parse(code)) if isinstance(node, ast.For))
    return _bound([f"{ast.unparse(target)} = 0" for target in targets])
