"""Guesses, from the cells' text, which variables were computed from the rank's number."""

import ast
import contextlib

_OWN_NUMBER = {"rank", "local_rank", "get_rank", "global_rank", "process_index"}
_OWN_VARIABLES = {"RANK", "LOCAL_RANK"}  # in the environment
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class RankDependence:
    """The variables that seem to be computed from the rank's number. Only warnings use them."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def follow(self, source: str) -> None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            _follow(ast.parse(source), self.names, conditional=False)

    def depends(self, expression: ast.expr) -> bool:
        return _depends(expression, self.names)


def _follow(node: ast.AST, names: set[str], *, conditional: bool) -> None:
    """Update `names`. A `return` counts as assigning the name "return"."""
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
        dependent = conditional or _depends(node.value, names)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            _assign(target, names, dependent=dependent, whole=not isinstance(node, ast.AugAssign))
    elif isinstance(node, ast.Return) and node.value and _depends(node.value, names):
        names.add("return")
    elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        _assign(ast.Name(node.name), names, dependent=_gives_dependent(node, names), whole=True)
    elif not isinstance(node, ast.expr):
        conditional |= isinstance(node, ast.If) and _depends(node.test, names)
        for child in ast.iter_child_nodes(node):
            _follow(child, names, conditional=conditional)


def _assign(target: ast.expr, names: set[str], *, dependent: bool, whole: bool) -> None:
    if isinstance(target, ast.Tuple | ast.List):
        for each in target.elts:
            _assign(each, names, dependent=dependent, whole=whole)
    elif isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        _assign(target.value, names, dependent=dependent, whole=False)
    elif isinstance(target, ast.Name) and dependent:
        names.add(target.id)
    elif isinstance(target, ast.Name) and whole:
        names.discard(target.id)


def _gives_dependent(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, names: set[str]
) -> bool:
    """Whether a function's result, or what a constructor keeps, depends on the rank."""
    if isinstance(node, ast.ClassDef):
        functions = [each for each in node.body if isinstance(each, _FUNCTIONS)]
        return any(f.name == "__init__" and _gives_dependent(f, names) for f in functions)
    arguments = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
    if _OWN_NUMBER.intersection(arguments):  # then the call says what it is
        return False
    own = names - set(arguments)
    for statement in node.body:
        _follow(statement, own, conditional=False)
    return "return" in own or (node.name == "__init__" and not own.isdisjoint(arguments[:1]))


def _depends(expression: ast.expr, names: set[str]) -> bool:
    return any(
        (isinstance(each, ast.Name) and (each.id in _OWN_NUMBER or each.id in names))
        or (isinstance(each, ast.Attribute) and each.attr in _OWN_NUMBER)
        or (isinstance(each, ast.Constant) and each.value in _OWN_VARIABLES)
        for each in ast.walk(expression)
    )
