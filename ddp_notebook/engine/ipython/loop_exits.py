"""Guesses, from the text of the user's code, how another rank may have left this rank's loops.

Only hints use the answers.
"""

import ast
import enum
import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from ddp_notebook.engine.ipython.rank_dependence import RankDependence
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.engine.runtime.stacks import FrameInfo
from ddp_notebook.records.snapshots import Loops
from ddp_notebook.training.data.loaders import ShardedLoader, counter_of

_Loop = ast.For | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PLAIN_CALLS = {"range", "len", "int", "float", "abs", "min", "max", "sum", "trange", "count"}
_PASSING_ON = {"enumerate", "zip", "tqdm", "reversed"}
_IN_PLACE = {"all_reduce", "broadcast", "broadcast_object_list"}


class _Source(enum.IntEnum):
    """Where a value comes from. One that is computed from several has the greatest."""

    CONSTANT = 0  # or a count of passes
    SHARED = 1  # a collective's result
    OWN = 2


def loops_of(stack: Sequence[FrameInfo], variables: Callable[[int], Mapping[str, Any]]) -> Loops:
    """What the user's frames say. `variables` gives those of the frame at a depth."""
    exits, even, by_rank = list[str](), True, False
    iterables = list[tuple[int, ast.expr]]()
    for depth, frame in enumerate(stack):
        file, line = frame.code.co_filename, frame.line or 0
        if not tracebacks.is_users(file):
            continue
        try:
            tree = ast.parse(source := "".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            continue
        (dependence := RankDependence()).follow(source)
        for node in _enclosing(tree, line):
            if isinstance(node, ast.If):
                by_rank |= dependence.depends(node.test)
            elif isinstance(node, _Loop):
                lines = _OwnExits(node, dependence).lines
                exits += [tracebacks.users_place([(file, n)]) or f"{file}, line {n}" for n in lines]
                even &= not any(isinstance(each, ast.Continue) for each in ast.walk(node))
                if isinstance(node, ast.For):
                    iterables.append((depth, node.iter))
                    even &= not dependence.depends(node.iter)
    if not exits:
        return Loops(by_rank=by_rank)
    even &= all(_is_even(each, {**stack[n].names, **variables(n)}) for n, each in iterables)
    return Loops(tuple(dict.fromkeys(exits)), even, by_rank)


def _enclosing(tree: ast.AST, line: int) -> list[ast.stmt]:
    """The statements that hold a line, within its own function."""
    found = list[ast.stmt]()
    for node in ast.walk(tree):  # the outer ones come first
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            found = [] if isinstance(node, _SCOPES) else [*found, node]
    return found


def _is_even(iterable: ast.expr, variables: Mapping[str, Any]) -> bool:
    """Whether a for statement surely has as many items on every rank."""
    if isinstance(iterable, ast.Call):
        if _called(iterable) in _PASSING_ON:
            return all(_is_even(each, variables) for each in iterable.args)
        calls = (each for each in ast.walk(iterable) if isinstance(each, ast.Call))
        return all(_called(each) in ("range", "trange", "count") for each in calls)
    value = _value(iterable, variables)
    value = inspect.getattr_static(value, "iterable", value)  # a progress bar's
    if isinstance(value, ShardedLoader):
        return any(getattr(each, "pad", False) for each in (value, counter_of(value)))
    by_torch = isinstance(value, DataLoader) and isinstance(value.sampler, DistributedSampler)
    return by_torch or isinstance(iterable, ast.Constant)


def _value(expression: ast.expr, variables: Mapping[str, Any]) -> Any:
    """The value of a name or of its attributes, without running any of the user's code."""
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_value(expression.value, variables), expression.attr, None)
    return variables.get(expression.id) if isinstance(expression, ast.Name) else None


class _OwnExits:
    """The `lines` of the conditions that end a loop on a value that each rank has computed."""

    def __init__(self, loop: _Loop, dependence: RankDependence) -> None:
        self._loop, self._dependence = loop, dependence
        self._sources: dict[str, _Source] = {}
        for _ in range(2):  # a value may come from the pass before
            self.lines = sorted(set(self._visit(loop, (), is_inner=False)))

    def _visit(self, node: ast.AST, own: tuple[int, ...], *, is_inner: bool) -> Iterator[int]:
        """Follow a statement. `own` has the lines of the rank's own conditions that it is under."""
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_inner):
            yield from own[-1:]
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            by_rank = self._dependence.depends(node.value) and not _is_shared(node.value)
            source = _Source.OWN if own or by_rank else self._source(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, source, whole=not isinstance(node, ast.AugAssign))
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if _called(call) in _IN_PLACE and call.args:
                self._assign(call.args[0], _Source.SHARED, whole=True)
            else:  # as in history.append(loss) or stopper(loss)
                self._assign(call.func, self._of_arguments(call), whole=False)
        elif not isinstance(node, (ast.expr, *_SCOPES)):
            if isinstance(node, ast.For):
                self._assign(node.target, _Source.CONSTANT, whole=True)
            elif isinstance(node, ast.If | ast.While) and self._source(node.test) is _Source.OWN:
                if node is self._loop:
                    yield node.lineno
                else:
                    own = (*own, node.lineno)
            is_inner |= isinstance(node, _Loop) and node is not self._loop
            for child in ast.iter_child_nodes(node):
                yield from self._visit(child, own, is_inner=is_inner)

    def _assign(self, target: ast.expr, source: _Source, *, whole: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._assign(each, source, whole=whole)
        elif isinstance(target, ast.Attribute | ast.Subscript) and not whole:
            self._assign(target.value, source, whole=False)
        else:
            name = ast.unparse(target.value if isinstance(target, ast.Subscript) else target)
            self._sources[name] = source if whole else max(source, self._sources.get(name, source))

    def _source(self, node: ast.AST) -> _Source:
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._sources:
            return self._sources[ast.unparse(node)]
        if _is_shared(node):
            return _Source.SHARED
        parts = max(map(self._source, ast.iter_child_nodes(node)), default=_Source.CONSTANT)
        if isinstance(node, ast.Call) and _called(node) not in _PLAIN_CALLS:
            return parts or _Source.OWN
        return parts

    def _of_arguments(self, call: ast.Call) -> _Source:
        return max(map(self._source, [*call.args, *call.keywords]), default=_Source.CONSTANT)


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _is_shared(node: ast.AST) -> bool:
    """Whether it is a call of our `mean`, or of something that gathers."""
    if not (isinstance(node, ast.Call) and node.args):
        return False
    ours = ast.unparse(node.func) in ("mean", "dn.mean", "ddp_notebook.mean")
    return ours or _called(node) in ("all_gather", "gather", "gather_for_metrics")
