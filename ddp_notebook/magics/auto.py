"""`%ddp auto`: sending plain cells to the ranks."""

import ast
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_ROUND_PYTHON = ("time", "timeit", "capture", "prun")
_ABOUT_US = re.compile(r"^\s*%(%?ddp\b|(re|un)?load_ext +ddp_notebook\b)", re.MULTILINE)
# Done once these serve every rank, and done at the same time they would collide.
_CHORE = re.compile(r"\s*(#|$|!|%(pip|uv|conda|mamba|cd|load_ext)\b)")


def is_plain(cell: str) -> bool:
    """Whether `auto` takes this cell."""
    magic = _CELL_MAGIC.match(cell)
    if (magic and magic[1] not in _ROUND_PYTHON) or _ABOUT_US.search(cell):
        return False
    return not all(map(_CHORE.match, cell.splitlines()))


def without_local_line(lines: list[str]) -> list[str]:
    """With its ``%%local`` line a comment, a cell runs exactly as any other does."""
    if not lines or lines[0].strip() != "%%local":
        return lines
    # Another cell magic must be on the first line.
    return lines[1:] if "".join(lines[1:2]).startswith("%%") else [f"#{lines[0]}", *lines[1:]]


class Auto(ast.NodeTransformer):
    """Replaces the code of a cell that the user has run with a call to `%%ddp`.

    Hidden executions, such as a front end's variable viewer makes, keep no history and stay.
    """

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._next: str | None = None
        self.taken: str | None = None

    @property
    def on(self) -> bool:
        """Whether plain cells go to the ranks."""
        return self in self._shell.ast_transformers

    def switch(self, on: bool) -> None:
        """Turn it on or off."""
        others = [each for each in self._shell.ast_transformers if each is not self]
        self._shell.ast_transformers = [self, *others] if on else others

    def begin_cell(self, info: Any) -> None:
        """A cell is about to be parsed."""
        taken = self.on and info.store_history and is_plain(info.raw_cell)
        self._next = self.taken = info.raw_cell if taken else None

    def visit(self, node: ast.AST) -> ast.AST:
        """Only the first tree is the cell's own. Magics such as `%time` parse others."""
        cell, self._next = self._next, None
        if cell is None:
            return node
        return ast.parse(f"get_ipython().run_cell_magic('ddp', '', {cell!r})")
