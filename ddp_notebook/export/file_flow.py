"""Finds, from the cells' text, a file that one writes from a flag's value and another reads.

A script does not write such a file again, so the second cell would keep the notebook's value.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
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
_UNKNOWN = "*"  # stands for a part of a path that the text does not give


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
    if as_folder and not {written.parent.name} & {"", _UNKNOWN}:
        return written.parent.name in read.parts[-2:]
    if not written.stem.strip(_UNKNOWN):
        return False
    return written.name in (read.name, read.stem)  # np.save adds a suffix


class _Paths:
    """The paths that these cells' calls are given, as far as their text spells them out."""

    def __init__(self, cells: Sequence[Code]) -> None:
        self._values: dict[str, ast.expr] = {}  # the last of each variable, attribute and key
        self._functions: dict[str, ast.FunctionDef] = {}  # those that write a file
        for node in (node for cell in cells for node in ast.walk(ast.parse(cell.text))):
            if isinstance(node, ast.Assign):
                self._values |= dict.fromkeys(map(last_word, node.targets), node.value)
            elif isinstance(node, ast.AnnAssign) and node.value:
                self._values[last_word(node.target)] = node.value
            elif isinstance(node, ast.keyword) and node.arg not in self._values:
                self._values[node.arg or ""] = node.value
            elif isinstance(node, ast.Dict):
                self._values |= zip(map(last_word, node.keys), node.values, strict=True)
            elif isinstance(node, ast.FunctionDef) and any(map(self._writes, _calls(node))):
                self._functions[node.name] = node
        self._values.pop("", None)

    def written_by(self, code: ast.AST) -> Iterator[PurePosixPath]:
        calls = list(filter(self._writes, _calls(code)))
        for call in calls:  # it grows
            yield from self._given(call)
            if function := self._functions.get(last_word(call.func)):
                calls += (c for c in _calls(function) if self._writes(c) and c not in calls)

    def read_by(self, code: ast.AST) -> Iterator[tuple[PurePosixPath, bool]]:
        """Each path that the code may read, and whether it is a folder that is listed."""
        for call in _calls(code):
            name = last_word(call.func)
            harmless = _MAKES_A_PATH.fullmatch(name) or _READS_NOTHING.fullmatch(name)
            if not (harmless or self._writes(call)) or name.startswith(("copy", "move")):
                yield from ((p, bool(_LISTS_A_FOLDER.fullmatch(name))) for p in self._given(call))

    def _writes(self, call: ast.Call) -> bool:
        if (name := last_word(call.func)) in ("open", "File"):
            return any(map(_is_writing_mode, _arguments(call)))
        return bool(_WRITES.fullmatch(name)) or name in self._functions

    def _given(self, call: ast.Call) -> Iterator[PurePosixPath]:
        given = [] if last_word(call.func) in ("write_text", "write_bytes") else _arguments(call)
        given += [call.func.value] if isinstance(call.func, ast.Attribute) else []
        texts = (self._text(each) for each in given if not _is_writing_mode(each))
        return (PurePosixPath(text) for text in texts if text != _UNKNOWN)

    def _text(self, node: ast.expr, depth: int = 6) -> str:
        def text(each: ast.expr) -> str:
            return self._text(each, depth - 1) if depth else _UNKNOWN

        match node:
            case ast.Constant(value=str(value)):
                return value
            case ast.JoinedStr(values=parts):
                return "".join(map(text, parts))
            case ast.FormattedValue(value=value):
                return text(value)
            case ast.BinOp(op=ast.Div() | ast.Add() as op):
                return ("/" * isinstance(op, ast.Div)).join([text(node.left), text(node.right)])
            case ast.Call(func=ast.Attribute(attr="format", value=value)):
                return re.sub(r"\{.*?\}", _UNKNOWN, text(value))
            case ast.Call() if node.args and _MAKES_A_PATH.fullmatch(last_word(node.func)):
                return "/".join(map(text, node.args))
            case ast.Name() | ast.Attribute() | ast.Subscript() if last_word(node) in self._values:
                return text(self._values[last_word(node)])
        return _UNKNOWN


def _calls(code: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(code) if isinstance(node, ast.Call))


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _is_writing_mode(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and bool(_WRITING_MODE.fullmatch(str(node.value)))
