"""Finds, from the cells' text, a file that one writes from a flag's value and another reads.

A script does not write such a file again, so the second cell would keep the notebook's value.
Paths that the text spells out only in part count as the same if they may be.
"""

import ast
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from ddp_notebook.export import python
from ddp_notebook.global_names import last_word

_WRITES = re.compile(
    r"copy\w*|move|dump|save\w*|imwrite|write_\w+|tofile|to_(csv|json|parquet|pickle|feather|hdf|excel)"
)
_WRITING_MODE = re.compile(r"[bt]?([wax][bt+]*|r[bt]?\+[bt]?)")
_MAKES_A_PATH = re.compile(r"\w*Path|str|join|joinpath|expanduser|abspath|resolve|format")
_READS_NOTHING = re.compile(r"print|dict|\w*Namespace|mkdir|makedirs|exists|isfile|is_file")
_LISTS_A_FOLDER = re.compile(r"listdir|scandir|iterdir|walk|[ir]?glob|\w+Folder")
_OPENS = re.compile(r"open|File|memmap")
_READS = re.compile(
    r"open|File|memmap|load(txt|_file|_from_disk)?|read_\w+|imread|from\w+|[ir]?glob"
)
_TAKES_A_PATH = re.compile(r"fp?|fname|name|src|dst|\w*(file|path|dir|folder|writer)\w*")
_UNKNOWN = re.compile(r"\{.*?\}")  # a part of a path that the text does not give, or its variable
_MOST_TEXTS = 64  # for one expression


class Code(NamedTuple):
    label: str
    text: str


def find(flags: Iterable[str], writers: Sequence[Code], readers: Sequence[Code]) -> str:
    """How a flag reaches one of `readers` through a file, in words, or nothing.

    `writers` are in the order in which they ran.
    """
    paths = _Paths([*writers, *readers])
    read = {reader: list(paths.read_by(ast.parse(reader.text))) for reader in readers}
    follows = {name: name for name in flags}  # each variable that depends on a flag, and that flag
    files: dict[PurePosixPath, str] = {}  # likewise
    for writer in writers:
        for statement in ast.parse(writer.text).body:
            text = ast.unparse(statement)
            reads = list(paths.read_by(statement))
            used = [follows[name] for name in sorted(python.needs(text) & follows.keys())]
            used += [f for path, f in files.items() if any(_is_read(path, *r) for r in reads)]
            if not used:
                continue
            changed = python.names(text)[0] | python.assigned_into(text) | _receiver(statement)
            follows |= dict.fromkeys(changed, flag := used[0])
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                continue
            for path in paths.written_by(statement):
                files[path] = flag
                for reader in (each for each in readers if each != writer):
                    if any(_is_read(path, *each) for each in read[reader]):
                        return (
                            f"{writer.label} writes {path} from {flag}, and {reader.label} reads it"
                        )
    return ""


def _receiver(statement: ast.stmt) -> set[str]:
    """The list or dict that a statement adds to."""
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    adding = (f for f in calls if last_word(f) in ("append", "extend", "update", "add", "insert"))
    return {last_word(each.value) for each in adding if isinstance(each, ast.Attribute)}


def _is_read(written: PurePosixPath, read: PurePosixPath, as_folder: bool) -> bool:
    """Whether the paths may be one file. A wholly unknown name needs its variable or its folder."""
    folders = [_pattern(each.parent.name) for each in (written, read)]
    if as_folder and folders[0].strip("*") and written.parent.name in read.parts[-2:]:
        return True
    if written.name in (read.name, read.stem) and not _UNKNOWN.fullmatch(written.name):
        return True  # np.save adds a suffix
    ours, theirs = _pattern(written.name), _pattern(read.name)
    if "*" in (ours, theirs) or not _overlap(*folders):
        return written == read or (written.parent == read.parent and bool(folders[0]))
    return _overlap(ours, theirs)


def _pattern(text: str) -> str:
    return _UNKNOWN.sub("*", text)


def _overlap(first: str, second: str) -> bool:
    return fnmatchcase(first, second) or fnmatchcase(second, first)


class _Paths:
    """The paths that these cells' calls may be given, as far as their text spells them out."""

    def __init__(self, cells: Sequence[Code]) -> None:
        # All that each variable, attribute, key and parameter is given anywhere.
        self._values = defaultdict[str, list[ast.expr]](list)
        self._functions: dict[str, ast.FunctionDef] = {}  # those that write a file
        self._no_paths = {"{}"}  # and the variables that hold modules and open files
        self._known: dict[tuple[str, int], list[str]] = {}
        for node in (node for cell in cells for node in ast.walk(ast.parse(cell.text))):
            for name, value in _bindings(node):
                self._values[name].append(value)
            if isinstance(node, ast.withitem) and _OPENS.fullmatch(_called(node.context_expr)):
                self._no_paths.add(f"{{{last_word(node.optional_vars)}}}")
            elif isinstance(node, ast.Import):
                self._no_paths.update(f"{{{each.asname or each.name}}}" for each in node.names)
            elif isinstance(node, ast.FunctionDef) and any(map(self._writes, _calls(node))):
                self._functions[node.name] = node
        self._values.pop("", None)

    def written_by(self, code: ast.AST) -> Iterator[PurePosixPath]:
        calls = list(filter(self._writes, _calls(code)))
        for call in calls:  # it grows
            function = self._functions.get(_called(call))
            texts = self._given(call, any_keyword=bool(function), containers=False)
            spelled = [text for text in texts if not _UNKNOWN.fullmatch(text)]
            yield from map(PurePosixPath, spelled or texts)
            if function:
                calls += (c for c in _calls(function) if self._writes(c) and c not in calls)

    def read_by(self, code: ast.AST) -> Iterator[tuple[PurePosixPath, bool]]:
        """Each path that the code may read, and whether it is a folder that is listed."""
        for call in _calls(code):
            name = _called(call)
            harmless = _MAKES_A_PATH.fullmatch(name) or _READS_NOTHING.fullmatch(name)
            may_do_both = name.startswith(("copy", "move")) or name in self._functions
            if (harmless or self._writes(call)) and not may_do_both:
                continue
            for path in map(PurePosixPath, self._given(call, any_keyword=True, containers=True)):
                if _READS.fullmatch(name) or path.suffix[1:].isalnum() or "{" not in path.name:
                    yield path, bool(_LISTS_A_FOLDER.fullmatch(name))

    def _writes(self, call: ast.Call) -> bool:
        if _OPENS.fullmatch(name := _called(call)):
            return any(map(_is_writing_mode, [*call.args, *(k.value for k in call.keywords)]))
        return bool(_WRITES.fullmatch(name)) or name in self._functions

    def _given(self, call: ast.Call, *, any_keyword: bool, containers: bool) -> list[str]:
        named = (k for k in call.keywords if any_keyword or _TAKES_A_PATH.fullmatch(k.arg or ""))
        given = [*call.args, *(each.value for each in named)]
        if _called(call) in ("write_text", "write_bytes"):
            given = []
        if isinstance(call.func, ast.Attribute):
            given.append(call.func.value)
        given = [each for each in given if containers or not self._is_container(each)]
        texts = (text for each in given if not _is_writing_mode(each) for text in self._texts(each))
        return [text for text in texts if text not in self._no_paths]

    def _is_container(self, node: ast.expr) -> bool:
        """Whether it is a list or a dict. Given to a call that writes, that is the data."""
        values = self._values.get(node.id, [node]) if isinstance(node, ast.Name) else [node]
        return all(isinstance(each, ast.List | ast.Tuple | ast.Dict) for each in values)

    def _texts(self, node: ast.expr, depth: int = 6) -> list[str]:
        """The texts that an expression may give."""

        def any_of(parts: Iterable[ast.expr]) -> list[str]:
            found = (text for each in parts for text in self._texts(each, depth - 1))
            return list(dict.fromkeys(found)) or ["{}"]

        def joined(between: str, parts: Sequence[ast.expr]) -> list[str]:
            choices = [any_of([each]) for each in parts]
            while math.prod(map(len, choices)) > _MOST_TEXTS:
                max(choices, key=len)[:] = ["{}"]
            return list(map(between.join, itertools.product(*choices)))

        match node if depth else None:
            case ast.Constant(value=str(value)):
                return [value]
            case ast.JoinedStr(values=parts):
                return joined("", parts)
            case ast.FormattedValue(value=value) | ast.Starred(value=value):
                return any_of([value])
            case ast.BinOp(left, ast.Div() | ast.Add() as op, right):
                return joined("/" * isinstance(op, ast.Div), [left, right])
            case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Dict(values=parts):
                return any_of(parts)
            case ast.IfExp(_, body, orelse):
                return any_of([body, orelse])
            case ast.Call(func=ast.Attribute(attr="format", value=value)):
                return any_of([value])
            case ast.Call(args=parts) if parts and _MAKES_A_PATH.fullmatch(_called(node)):
                return joined("/", parts)
            case ast.Name() | ast.Attribute() | ast.Subscript() if name := last_word(node):
                if (name, depth) not in self._known:
                    found = any_of(self._values.get(name, ()))
                    self._known[name, depth] = [f"{{{name}}}" if t == "{}" else t for t in found]
                return self._known[name, depth]
        return ["{}"]


def _bindings(node: ast.AST) -> Iterable[tuple[str, ast.expr]]:
    """The names that a node gives a value, each with that value or a sequence of them."""
    match node:
        case ast.Assign(targets, value):
            return [(last_word(each), value) for each in targets]
        case ast.AnnAssign(target, _, ast.expr() as value):
            return [(last_word(target), value)]
        case ast.For(target, value):
            return [(last_word(target), ast.Starred(value))]
        case ast.keyword(str(name), value):
            return [(name, value)]
        case ast.Dict(keys, values):
            return zip(map(last_word, keys), values, strict=True)
        case ast.arguments(args=names, defaults=values):
            return zip((each.arg for each in reversed(names)), reversed(values), strict=False)
    return ()


def _called(node: ast.expr) -> str:
    return last_word(node.func) if isinstance(node, ast.Call) else ""


def _calls(code: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(code) if isinstance(node, ast.Call))


def _is_writing_mode(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and bool(_WRITING_MODE.fullmatch(str(node.value)))
