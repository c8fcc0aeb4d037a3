"""Reads the source of what a function uses, for what would differ on the ranks."""

import ast
import contextlib
import functools
import inspect
import os
import sys
import textwrap
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ddp_notebook import source_files
from ddp_notebook.serialization import definitions

_ADDING = {"append", "extend", "update", "add", "setdefault", "insert"}


class ModuleSettings:
    """For each of the user's modules that `note` has met, what the notebook has set in it.

    The ranks import those modules for themselves, and so would miss ``config.LR = 0.1``.
    """

    def __init__(self) -> None:
        self.by_module: dict[str, dict[str, Any]] = {}

    def note(self, value: Any) -> None:
        """Look at an object that is being pickled."""
        if issubclass(type(value), ModuleType):
            self._add(value)
        elif definitions.is_imported(value):
            self._add(sys.modules.get(value.__module__))

    def _add(self, module: ModuleType | None) -> None:
        path = vars(module).get("__file__") if module else None
        if not (module and path and path.endswith(".py")) or module.__name__ in (
            *self.by_module,
            "__main__",
        ):
            return
        if source_files.is_library(path):
            return
        written, now = {}, vars(module)
        with contextlib.suppress(OSError, SyntaxError):
            written = _literals(path, os.stat(path).st_mtime_ns)
        changed = (n for n in written if n in now and _is_plain(now[n]) and now[n] != written[n])
        self.by_module[module.__name__] = {name: now[name] for name in changed}
        for member in list(now.values()):
            self.note(member)


@functools.lru_cache(256)
def _literals(path: str, edited: int) -> dict[str, Any]:
    """The plain values that a file assigns at its top level."""
    found = {}
    for node in ast.parse(Path(path).read_bytes()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with contextlib.suppress(ValueError, TypeError):
                found[ast.unparse(target)] = ast.literal_eval(node.value)
    return found


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | bytes | os.PathLike)


def filled_globals(function: Any) -> list[str]:
    """The notebook's variables that a function seems to put results in. Only a note uses this."""
    if not (isinstance(function, FunctionType) and definitions.from_cell(function)):
        return []
    code, names = function.__code__, set[str]()
    with contextlib.suppress(OSError, SyntaxError):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            is_adding = isinstance(node, ast.Attribute) and node.attr in _ADDING
            if (is_store or is_adding) and isinstance(held := vars(node)["value"], ast.Name):
                names.add(held.id)
    names &= set(definitions.globals_used(code))
    own = function.__globals__
    names = {name for name in names if name in own and definitions.is_state(own[name])}
    return sorted(names.union(definitions.globals_used(code, "STORE_GLOBAL")))
