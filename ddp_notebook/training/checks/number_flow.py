"""Follows the number of ranks through source code, to the variables that may hold it."""

import ast
import enum
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddp_notebook.global_names import last_word

# A scope and a name. The scope is a function's qualified name, or one of those below. Attributes
# and a dict's keys are told apart only by their names.
Place = tuple[str, str]
GLOBAL, ATTRIBUTE = "<global>", "<attribute>"
_SET_BY_A_FUNCTION = "<declared global>"
_COUNT: Place = ("<count>", "")
COUNT_NAMES = {"world_size", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "num_processes", "num_replicas"}
_COUNT_CALLS = {"get_world_size", "device_count"}
_COPIES = {"int", "float", "get", "getenv"}
_ARITHMETIC = {"max", "min", "round", "abs", "sum", "len", "list", "range", *dir(math)}
_ARITHMETIC |= {"tensor", "as_tensor", "full", "array", "to", "cuda", "cpu", "item", "reciprocal"}
_SETTERS = {"setattr", "register_buffer"}  # they take an attribute's name, and then its value
_HOLDERS = {"dict", "update", "SimpleNamespace", "Namespace"}  # their keywords become attributes
_Function = ast.FunctionDef | ast.Lambda


class _Kind(enum.IntEnum):
    """What a place may hold."""

    FRESH = 0  # a result of the number of ranks that the step has computed itself
    COPY = 1  # that number
    STALE = 2  # a result from before the step


class _Edge(NamedTuple):
    target: Place
    unchanged: bool = True
    in_step: bool = True  # or else it may have been taken before

    def carried(self, kind: _Kind) -> _Kind:
        if self.unchanged and (self.in_step or kind is _Kind.COPY):
            return kind
        return _Kind.FRESH if self.in_step else _Kind.STALE


class _Scope(NamedTuple):
    name: str  # qualified
    own: set[str]  # its locals
    ran: bool
    keeps: set[str]  # the attributes, keys and outer variables that it assigns


class Flow(ast.NodeVisitor):
    """A graph of which places the source gives values from which others."""

    def __init__(self) -> None:
        self._edges = defaultdict[Place, set[_Edge]](set)
        self._parameters = defaultdict[str, set[str]](set)  # by the name under which it is called
        self._bases = defaultdict[str, list[str]](list)  # of each class
        self._bindings: dict[str, int] = {}  # how often each global has been assigned anew
        self._functions: list[_Scope] = []
        self._class, self._ran, self._branches = "", set[int](), 0
        self._caching = 0  # how many of those branches may be skipped once they have run

    def add(self, tree: ast.Module, ran: set[int]) -> None:
        """Take in a cell or a file. The functions at the lines `ran` did their own arithmetic."""
        self._ran = ran
        self.visit(tree)

    def from_the_count(self) -> dict[Place, bool]:
        """Each place that may hold the number of ranks (True), or a result of it (False)."""
        for name in self._bindings:
            self._edges[self._present(name)].add(_Edge((GLOBAL, name)))
            self._edges[_SET_BY_A_FUNCTION, name].add(_Edge(self._present(name)))
        for scope, key in {edge.target for edges in self._edges.values() for edge in edges}:
            self._inherit(scope.removesuffix("()"), key)
        reached, waiting = {(_COUNT, _Kind.COPY)}, [(_COUNT, _Kind.COPY)]
        while waiting:
            place, kind = waiting.pop()
            onward = {(edge.target, edge.carried(kind)) for edge in self._edges[place]} - reached
            reached |= onward
            waiting += onward
        found = sorted(reached, key=lambda each: each[1])
        return {place: kind is _Kind.COPY for place, kind in found if kind is not _Kind.FRESH}

    def visit_If(self, node: ast.If | ast.Try | ast.For | ast.While) -> None:
        tested = list(self._sources(node.test, same=False)) if isinstance(node, ast.If) else []
        caching = self._caches(node)
        self._branches += 1  # an assignment there may not run, and leave the earlier value
        self._caching += caching
        for each in (*node.body, *node.orelse):
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Constant):
                self._add_edges(tested, self._place(each.targets[0]))
            elif isinstance(each, ast.AugAssign):
                self._add_edges(tested, self._place(each.target))
        self.generic_visit(node)
        self._branches -= 1
        self._caching -= caching

    visit_Try = visit_For = visit_While = visit_If

    def _caches(self, node: ast.If | ast.Try | ast.For | ast.While) -> bool:
        """Whether a function's branch depends on what its earlier calls have kept."""
        if not self._functions or isinstance(node, ast.For):
            return False
        tried = node.body if isinstance(node, ast.Try) else [node.test]
        read = (n for each in tried for n in ast.walk(each) if not _is_stored(n))
        words = (last_word(each) for each in read if isinstance(each, ast.expr))
        return not self._functions[-1].keeps.isdisjoint(words)

    def visit_Assign(self, node: ast.Assign) -> None:
        for target in node.targets:
            self._assign(target, node.value)
        self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> None:
        if node.value:
            self._assign(node.target, node.value)
        self.generic_visit(node)

    visit_NamedExpr = visit_AnnAssign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, ast.BinOp(node.target, node.op, node.value))
        self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            self._link(value, (ATTRIBUTE, last_word(key)))
        self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> None:
        if self._functions and node.value:
            called = self._functions[-1].name.rpartition(".")[2]
            parts = enumerate(node.value.elts) if isinstance(node.value, ast.Tuple) else ()
            for position, value in [("", node.value), *parts]:
                self._link(value, (f"{called}()", f"result {position}"))
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        name, given = last_word(node.func), node.args
        if name == "partial" and given:
            name, given = last_word(given[0]), given[1:]
        elif name == "__init__" and self._functions:  # a base class's
            name = f"super {self._functions[-1].name.split('.')[-2:][0]}"
        elif name in _SETTERS and len(given := given[name == "setattr" :]) > 1:
            self._link(given[1], (ATTRIBUTE, last_word(given[0])))
        for key, value in [*enumerate(given), *((each.arg, each.value) for each in node.keywords)]:
            self._link(value, (ATTRIBUTE if name in _HOLDERS else f"{name}()", str(key)))
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        fields = [last_word(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        self._take_arguments(node.name, fields, ATTRIBUTE)
        self._bases[node.name] = self._bases[f"super {node.name}"] = [*map(last_word, node.bases)]
        outer, self._class = self._class, node.name
        self.generic_visit(node)
        self._class = outer

    def visit_FunctionDef(self, node: _Function) -> None:
        name, given = getattr(node, "name", "<lambda>"), node.args
        outer_scope = [f"{each.name}.<locals>" for each in self._functions[-1:]]
        scope = ".".join(filter(None, [*outer_scope, self._class, name]))
        decorators = getattr(node, "decorator_list", ())
        has_self = bool(self._class) and "staticmethod" not in map(last_word, decorators)
        positional = [each.arg for each in (*given.posonlyargs, *given.args)]
        parameters = positional + [each.arg for each in given.kwonlyargs]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        for parameter, value in zip(parameters, defaults + given.kw_defaults, strict=True):
            if value:
                self._link(value, (scope, parameter))
        called = self._class if name == "__init__" else name
        self._take_arguments(called, parameters[has_self:], scope)
        nodes: list[Any] = list(ast.walk(node))
        own = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        own -= {each for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for each in n.names}
        line = min(each.lineno for each in (node, *decorators))
        outer, self._class = self._class, ""
        keeps = {last_word(n) for n in filter(_is_stored, nodes) if getattr(n, "id", "") not in own}
        self._functions.append(_Scope(scope, {*own, *parameters}, line in self._ran, keeps - {""}))
        self.generic_visit(node)
        self._functions.pop()
        self._class = outer

    visit_Lambda = visit_FunctionDef

    def _take_arguments(self, called: str, parameters: list[str], scope: str) -> None:
        for position, name in enumerate(parameters):
            for key in (str(position), name):
                self._edges[f"{called}()", key].add(_Edge((scope, name)))
                self._parameters[called].add(key)

    def _inherit(self, called: str, key: str) -> None:
        """Pass an argument that a class does not take itself on to its bases."""
        if key not in self._parameters[called]:
            for base in self._bases[called]:
                if (edge := _Edge((f"{base}()", key))) not in self._edges[f"{called}()", key]:
                    self._edges[f"{called}()", key].add(edge)
                    self._inherit(base, key)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if not isinstance(target, ast.Tuple):
            self._give(list(self._sources(value)), target)
            return
        for position, part in enumerate(target.elts):
            if isinstance(value, ast.Call):
                self._give([((f"{last_word(value.func)}()", f"result {position}"), True)], part)
            elif isinstance(value, ast.Tuple) and position < len(value.elts):
                self._assign(part, value.elts[position])

    def _give(self, sources: list[tuple[Place, bool]], target: ast.expr) -> None:
        if isinstance(target, ast.Name) and self._class:
            place = ATTRIBUTE, target.id
        else:
            if isinstance(target, ast.Name) and not (self._functions or self._branches):
                self._bindings[target.id] = self._bindings.get(target.id, 0) + 1
            place = self._place(target)
            if place[0] == GLOBAL:
                self._add_edges(sources, (_SET_BY_A_FUNCTION, place[1]))
        self._add_edges(sources, place)

    def _link(self, value: ast.expr, target: Place) -> None:
        self._add_edges(list(self._sources(value)), target)

    def _add_edges(self, sources: list[tuple[Place, bool]], target: Place) -> None:
        # What such a branch keeps beyond its function may be from an earlier call.
        is_kept = self._caching and target[0] in (ATTRIBUTE, GLOBAL)
        in_step = bool(self._functions and self._functions[-1].ran and not is_kept)
        for source, same in sources if target[1] else ():
            self._edges[source].add(_Edge(target, same, in_step))

    def _present(self, name: str) -> Place:
        return f"{GLOBAL} {self._bindings.get(name, 0)}", name

    def _place(self, node: ast.expr) -> Place:
        if not isinstance(node, ast.Name):
            return ATTRIBUTE, last_word(node)
        if not self._functions:
            self._bindings.setdefault(node.id, 0)
            return self._present(node.id)
        scopes = (each.name for each in reversed(self._functions) if node.id in each.own)
        return next(scopes, GLOBAL), node.id

    def _sources(self, node: ast.expr, same: bool = True) -> Iterator[tuple[Place, bool]]:
        """The places whose values an expression is made of, and whether it is one unchanged."""
        parts: list[ast.expr] = []
        if isinstance(node, ast.Call):
            name = last_word(node.func)
            of_a_group = name == "size" and not node.args and _is_a_group(node.func)
            yield _COUNT if name in _COUNT_CALLS or of_a_group else (f"{name}()", "result "), same
            if name in _COPIES | _ARITHMETIC:
                receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
                parts, same = node.args + receiver * (name != "get"), same and name in _COPIES
        elif isinstance(node, ast.UnaryOp):
            parts, same = [node.operand], False
        elif isinstance(node, ast.BinOp):
            parts, same = [node.left, node.right], False
        elif isinstance(node, ast.Compare):
            parts, same = [node.left, *node.comparators], False
        elif isinstance(node, ast.IfExp):
            parts = [node.body, node.orelse, *[node.test] * isinstance(node.body, ast.Constant)]
        elif isinstance(node, ast.BoolOp):
            parts = node.values
        elif last_word(node) in COUNT_NAMES:
            yield _COUNT, same
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            yield self._place(node), same
        for part in parts:
            yield from self._sources(part, same)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _is_a_group(method: ast.expr) -> bool:
    owner = last_word(getattr(method, "value", None)).lower()
    return owner in ("world", "pg", "mesh") or owner.endswith("group")
