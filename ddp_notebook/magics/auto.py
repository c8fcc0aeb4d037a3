"""`%ddp auto`: sending plain cells to the ranks."""

import ast
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_MAGICS_THAT_WRAP_PYTHON = ("time", "timeit", "capture", "prun")
_OWN_MAGIC = re.compile(r"^\s*%(%?ddp\b|(re|un)?load_ext +ddp_notebook\b)", re.MULTILINE)
# Running these once serves every rank, and running them on all ranks at once would conflict.
_NOTEBOOK_ONLY_LINE = re.compile(
    r"\s*(#|$|!|%(pip|uv|conda|mamba|cd|load_ext|autoreload|aimport)\b)"
)


def is_plain(cell: str) -> bool:
    """Whether `%ddp auto` sends this cell to the ranks."""
    magic = _CELL_MAGIC.match(cell)
    if (magic and magic[1] not in _MAGICS_THAT_WRAP_PYTHON) or _OWN_MAGIC.search(cell):
        return False
    return not all(map(_NOTEBOOK_ONLY_LINE.match, cell.splitlines()))


def without_local_line(lines: list[str]) -> list[str]:
    """Turn a leading ``%%local`` into a comment, so that IPython runs the cell as usual."""
    if not lines or lines[0].partition("#")[0].strip() != "%%local":
        return lines
    # Another cell magic must be on the first line.
    return lines[1:] if "".join(lines[1:2]).startswith("%%") else [f"#{lines[0]}", *lines[1:]]


class AutoMode(ast.NodeTransformer):
    """An AST transformer that replaces the code of a user's cell with a call to `%%ddp`.

    Executions that keep no history, such as a variable viewer's, stay in the notebook.
    """

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._next: str | None = None
        self.taken: str | None = None

    @property
    def on(self) -> bool:
        return self in self._shell.ast_transformers

    def switch(self, on: bool) -> None:
        others = [each for each in self._shell.ast_transformers if each is not self]
        self._shell.ast_transformers = [self, *others] if on else others

    def begin_cell(self, info: Any) -> None:
        """Decide whether the cell that is about to be parsed goes to the ranks."""
        taken = self.on and info.store_history and is_plain(info.raw_cell)
        self._next = self.taken = info.raw_cell if taken else None

    def visit(self, node: ast.AST) -> ast.AST:
        """Only the first tree is the cell's own. Magics such as `%time` parse others."""
        cell, self._next = self._next, None
        if cell is None:
            return node
        return ast.parse(f"get_ipython().run_cell_magic('ddp', '', {cell!r})")
