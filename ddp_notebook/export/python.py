"""Translates a cell's IPython code into plain Python."""

import ast
import builtins
import io
import symtable
import textwrap
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ddp_notebook import global_names
from ddp_notebook._compat import ipython
from ddp_notebook.export import secret_values

FLAG = "# CHECK:"
_TRANSPARENT = ("time", "capture")  # magics that only watch the code that they are given


@dataclass
class Translation:
    """A cell as plain Python, with its warnings for the script's reader."""

    code: str
    futures: list[str] = field(default_factory=list)  # imports that must come first in a file
    flags: list[str] = field(default_factory=list)


def translate(cell: str) -> Translation:
    """Translate a cell. Its text is kept, but for statements that a script must not have."""
    source = ipython.transformer().transform_cell(cell)
    result, tree = Translation(""), ast.parse(source)
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    simple = [n for n in statements if not (hasattr(n, "body") or isinstance(n, ast.Match))]
    changes = [(n, new) for n in simple if (new := _replacement(n, result)) is not None]
    result.code = with_replacements(source, changes).strip("\n")
    result.flags += _doubts(tree, result.code)
    return result


def first_statements(cell: str, number: int) -> str:
    """The code of a cell's first statements, or nothing unless another comes after them."""
    source = ipython.transformer().transform_cell(cell)
    body = ast.parse(source).body
    if number >= len(body):
        return ""
    last = body[number - 1]
    *lines, end = io.StringIO(source, newline=None).readlines()[: last.end_lineno]
    return "".join(lines) + end.encode()[: last.end_col_offset].decode()


def with_replacements(source: str, changes: Iterable[tuple[ast.stmt | ast.expr, str]]) -> str:
    """The source with other text for these nodes. A comment may stand for a statement."""
    lines = io.StringIO(source, newline=None).readlines()
    for node, new in sorted(changes, key=lambda c: (c[0].lineno, c[0].col_offset), reverse=True):
        decorators = getattr(node, "decorator_list", ())
        first, last = min(n.lineno for n in (node, *decorators)) - 1, (node.end_lineno or 0) - 1
        before = lines[first].encode()[: node.col_offset].decode()
        after = lines[last].encode()[node.end_col_offset :].decode()
        if not new.startswith("#"):
            new = indent(new, before).removeprefix(before) if before.isspace() else new
        elif after.lstrip().startswith(";"):
            new = "pass"  # a comment would swallow the next statement
        elif before:
            new = f"pass  {new}"
        lines[first : last + 1] = [before + new + after]
    return "".join(lines)


def indent(code: str, margin: str = "    ") -> str:
    """Indent code, but not the text inside its strings."""
    inside: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        inside.update(range(token.start[0], token.end[0]))
    return "\n".join(
        line if number in inside or not line.strip() else margin + line
        for number, line in enumerate(code.split("\n"))
    )


def comment(text: str) -> str:
    """A warning for the script's reader, as lines of comment."""
    return "\n# ".join(textwrap.wrap(f"{FLAG} {text}", 98, break_on_hyphens=False))


def stop(why: str) -> str:
    """A statement that ends the script, and says why."""
    return f"raise SystemExit({stop_message(why)!r})"


def stop_message(why: str) -> str:
    return f"{why}, and delete this raise from the script."


def differ(code: str, other: str) -> bool:
    """Whether two texts differ in more than comments and docstrings."""

    def program(text: str) -> str:
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        return ast.dump(tree)

    try:
        return code != other and program(code) != program(other)
    except SyntaxError:
        return True


def names(code: str) -> tuple[set[str], set[str]]:
    """The globals that code binds, and the others that it reads."""
    bound, read = set[str](), set[str]()
    tables = [top := symtable.symtable(code, "<cell>", "exec")]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                writes = symbol.is_assigned() or symbol.is_imported()
                (bound if writes else read).add(symbol.get_name())
    return bound, {name for name in read - bound if not name.startswith(("__", "."))}


def loads(code: str, name: str) -> bool:
    """Whether code reads a variable of this name anywhere."""
    nodes = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))
    return any(node.id == name and isinstance(node.ctx, ast.Load) for node in nodes)


def surely_bound(body: Sequence[ast.stmt]) -> set[str]:
    """The names that these statements assign on every path through them."""
    found: set[str] = set()
    for node in body:
        match node:
            case ast.If():
                found |= surely_bound(node.body) & surely_bound(node.orelse)
            case ast.With():
                found |= surely_bound(node.body)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found.add(node.name)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()) | ast.Import() | ast.ImportFrom():
                found |= names(ast.unparse(node))[0]
    return found


def assigned_into(code: str) -> set[str]:
    """The names to whose attributes or items code assigns, and what such a name loops over."""
    found = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            root = node.value
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            if isinstance(root, ast.Name):
                found.add(root.id)
    loops = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.For)]
    for loop in reversed(loops):  # inner ones first
        if found & names(f"{ast.unparse(loop.target)} = 0")[0]:
            found |= names(ast.unparse(loop.iter))[1] - vars(builtins).keys()
    return found


def needs(code: str) -> set[str]:
    """The globals that code reads before it has assigned them."""
    compiled = compile(code, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return set(global_names.needed(compiled))


def needs_later(code: str) -> set[str]:
    """The globals that the code's functions read when they are called."""
    functions = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    tops = (n for n in ast.parse(code).body if any(isinstance(e, functions) for e in ast.walk(n)))
    return set().union(*(needs(ast.unparse(node)) for node in tops))


def only_defines(code: str) -> bool:
    """Whether code has no effect outside its own process."""
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    others = (node for node in ast.parse(code).body if not isinstance(node, definitions))
    return not any(isinstance(node, ast.Call) for each in others for node in ast.walk(each))


def constant_names(code: str) -> frozenset[str] | None:
    """The functions, classes and constants of code that otherwise only imports, or else None."""
    found = set[str]()
    tree = ast.parse(code)
    for node in tree.body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found.add(node.name)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
                found.add(name)
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                return None
    return None if any(isinstance(n, ast.Global) for n in ast.walk(tree)) else frozenset(found)


def without_appending(code: str) -> str:
    """The code with `print(x)` for each `name.append(x)`, which does not read the list."""
    tree = ast.parse(code)
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "append" | "extend")) as call):
                call.func = ast.Name("print")
    return ast.unparse(tree)


def _replacement(node: ast.stmt, result: Translation) -> str | None:
    if isinstance(node, ast.ImportFrom) and node.module == "__future__":
        result.futures.append(ast.unparse(node))
        return "# (moved to the top) " + ast.unparse(node)
    call = getattr(node, "value", None)
    if not isinstance(call, ast.Call):
        return None
    owner, _, function = ast.unparse(call.func).rpartition(".")
    groups = [*call.args, *(keyword.value for keyword in call.keywords)]
    whole_group = all(ast.unparse(group).endswith(("WORLD", "None")) for group in groups)
    if isinstance(node, ast.Expr) and (
        function == "init_process_group" or (function == "destroy_process_group" and whole_group)
    ):
        return f"# (the script does this once, for all cells) {ast.unparse(node)}"
    texts = [a.value for a in call.args if isinstance(a, ast.Constant) and isinstance(a.value, str)]
    if owner != "get_ipython()" or not texts:
        return None
    if function.endswith("_magic") and texts[0] in _TRANSPARENT:
        inner = translate(texts[-1])
        result.futures += inner.futures
        result.flags += inner.flags
        if isinstance(node, ast.Assign):
            return " = ".join([*map(ast.unparse, node.targets), inner.code])
        return inner.code or "pass"
    sign = {"run_line_magic": "%", "run_cell_magic": "%%"}.get(function, "!")
    typed = secret_values.without_arguments(sign + " ".join(texts[:2]))
    result.flags.append(f"{typed} needs IPython, and is left out.")
    return f"# (left out) {typed}"


def _doubts(tree: ast.Module, code: str) -> Iterator[str]:
    try:
        compile(code, "<cell>", "exec", dont_inherit=True)
    except SyntaxError as error:
        yield f"a script cannot have this: {error.msg}. Put it in a function, for asyncio.run."
    used = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    if used & {"sys.exit", "exit"}:
        yield "its exit ends the whole script, and not only this part."
    if any(name.endswith(".end_training") for name in used):
        yield "end_training destroys the group, so nothing after it can use one."
    if used & {"input", "breakpoint", "pdb.set_trace"}:
        yield "it asks for input, which all ranks share under torchrun."
    if "multiprocessing_context" in code or "set_start_method" in code:
        yield "spawned workers run the script again. Put its work under a __main__ guard."
