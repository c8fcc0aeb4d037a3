"""Keeps likely secrets out of a script. The script reads them from the environment instead."""

import ast
import io
import re
import tokenize
from collections.abc import Iterator, Mapping

from ddp_notebook.export import python
from ddp_notebook.export.secret_values import (
    FORMATS,
    REMOVED,
    SHORTEST,
    is_distinctive,
    is_secret,
    is_secret_name,
    looks_secret,
    without_assigned,
)


class Redactor:
    """The remover of secrets from one script. `environ` has the notebook's variables."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        secret = {n: v for n, v in environ.items() if len(v) >= SHORTEST and looks_secret(n, v)}
        self._variables = {value: name for name, value in secret.items()}

    def code(self, code: str) -> tuple[str, list[str]]:
        """The code with each secret string read from a variable, and those variables' names."""
        try:
            tree = ast.parse(code)
        except SyntaxError:
            return code, []
        found = [(node, name) for node, name in _strings(tree, "") if self._holds_one(node, name)]
        names = [self._variable_for(node, name) for node, name in found]
        readers = (
            (node, f'os.environ["{name}"]' + ".encode()" * isinstance(node.value, bytes))
            for (node, _), name in zip(found, names, strict=True)
        )
        return python.with_replacements(code, readers), list(dict.fromkeys(names))

    def doubts(self, code: str) -> list[str]:
        """The names in code whose strings only look like secrets."""
        try:
            strings = _strings(ast.parse(code), "")
        except SyntaxError:
            return []
        return list(dict.fromkeys(n for node, n in strings if looks_secret(n, _as_text(node))))

    def rest(self, code: str) -> str:
        """Code without the secrets that no expression can replace, as in comments and f-strings."""
        lines = io.StringIO(code).readlines()
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            if token.type == tokenize.COMMENT:
                (row, start), (_, end) = token.start, token.end
                line = lines[row - 1]
                lines[row - 1] = line[:start] + self.text(token.string) + line[end:]
        return without_assigned(self._without_known("".join(lines)), is_secret)

    def text(self, text: str) -> str:
        """Text that never runs, without all that looks like a secret."""
        return without_assigned(self._without_known(text))

    def _without_known(self, text: str) -> str:
        for value in sorted(self._variables, key=len, reverse=True):
            text = text.replace(value, REMOVED) if is_distinctive(value) else text
        return FORMATS.sub(REMOVED, text)

    def _holds_one(self, node: ast.Constant, name: str) -> bool:
        value = _as_text(node)
        return (
            is_secret(name, value)
            or without_assigned(value, is_secret) != value  # as JSON may
            or any(known in value for known in self._variables if is_distinctive(known))
        )

    def _variable_for(self, node: ast.Constant, name: str) -> str:
        wanted = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_0123456789") or "SECRET"
        wanted = wanted if is_secret_name(name) else f"{wanted.removesuffix('SECRET')}_SECRET"
        wanted = wanted.lstrip("_").replace("PWD", "PASSWORD")  # the shell sets PWD
        while wanted in self._variables.values():
            wanted += "_2"
        return self._variables.setdefault(_as_text(node), wanted)


def _as_text(node: ast.Constant) -> str:
    return node.value.decode("latin-1") if isinstance(node.value, bytes) else str(node.value)


def _strings(node: ast.AST, name: str) -> Iterator[tuple[ast.Constant, str]]:
    """Each string that an expression may replace, with the name that it is given."""
    named: list[tuple[ast.AST | None, str]] = []
    match node:
        case ast.Constant(value=str() | bytes()):
            yield node, name
        case ast.JoinedStr() | ast.pattern() | ast.Expr(value=ast.Constant()):
            return
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            pairs = zip(targets, values, strict=False)
            yield from (each for t, v in pairs for each in _strings(v, _name_of(t)))
            return
        case ast.Assign(targets=[*_, target]) | ast.AnnAssign(target=target):
            named = [(node.value, _name_of(target))]
        case ast.keyword():
            named = [(node.value, node.arg or "")]
        case ast.Dict():
            for key, value in zip(node.keys, node.values, strict=True):
                # In `secrets = {"wandb": ...}` the dict's name tells, but not of a user's name.
                long = isinstance(value, ast.Constant) and len(str(value.value)) >= 2 * SHORTEST
                inherits = long and is_secret_name(name) and not is_secret_name(_name_of(key))
                named.append((value, name if inherits else _name_of(key)))
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            named = [(d, a.arg) for d, a in zip(reversed(node.defaults), positional, strict=False)]
            named += [(d, a.arg) for d, a in zip(node.kw_defaults, node.kwonlyargs, strict=True)]
        case ast.Call(args=[ast.Constant() as key, default]) if "env" in ast.unparse(node.func):
            named = [(default, _name_of(key))]
        case ast.Call(func=function) if _name_of(function) == "login":
            named = [(each, "login") for each in node.args]
        case ast.Call(func=ast.Attribute(value=ast.Constant() as text, attr="strip" | "encode")):
            yield from _strings(text, name)
            return
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.BoolOp(values=parts):
            named = [(each, name) for each in parts]
        case ast.IfExp():
            named = [(node.body, name), (node.orelse, name)]
    names = {id(child): own for child, own in named}
    for child in ast.iter_child_nodes(node):
        yield from _strings(child, names.get(id(child), ""))


def _name_of(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript():
            return _name_of(node.slice)
    return ""
