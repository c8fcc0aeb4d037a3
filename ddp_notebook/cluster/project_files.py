"""Finds the source of the project's own modules, for hosts that cannot read the notebook's disk."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from ddp_notebook.config.environment import cwd_and_path
from ddp_notebook.records.jobs import Sources

_IMPORT = re.compile(
    r"(?:^|[;:])\s*(?:from\s+([\w.]+)\s+import\b|import\s+([\w., ]+))"
    r"""|(?:import_module|__import__)\(\s*["']([\w.]+)""",
    re.MULTILINE,
)
Stamp = tuple[str, int, int]  # a file's path, time and size


class ProjectFiles:
    """The `.py` files of each package that the notebook, a cell or one of those files imports.

    They are looked for in the notebook's folder, and in what it has added to `sys.path`.
    """

    def __init__(self) -> None:
        self._imported: set[str] = set()
        self._found: dict[tuple[str, str], Stamp] = {}  # by top-level name and relative path
        self._sent: dict[tuple[str, str], Stamp] = {}

    def forget_sent(self) -> None:
        self._sent = {}

    def scan(self, code: str) -> None:
        """Look at the disk again, before this code runs on the ranks."""
        cwd, path = cwd_and_path(remote=True)
        roots = [os.path.abspath(entry) for entry in path if cwd or os.path.isabs(entry)]
        self._imported |= _imports(code)
        names = [name.partition(".")[0] for name in (*self._imported, *sys.modules)]
        seen, self._found = {"ddp_notebook", "__main__", *sys.stdlib_module_names}, {}
        for name in names:  # it grows
            if name in seen:
                continue
            seen.add(name)
            for root, file in self._files_of(name, roots):
                with contextlib.suppress(OSError):
                    stamp = (str(file), (stat := file.stat()).st_mtime_ns, stat.st_size)
                    imports = _imports_of_file(stamp)
                    self._found.setdefault((name, file.relative_to(root).as_posix()), stamp)
                    self._imported |= imports
                    names += [each.partition(".")[0] for each in imports]

    def unsent(self) -> Sources:
        """The files that are new or edited since the last call."""
        sources: Sources = {}
        for (name, relative), stamp in self._found.items() - self._sent.items():
            with contextlib.suppress(OSError):
                sources.setdefault(name, {})[relative] = Path(stamp[0]).read_bytes()
        self._sent = self._found
        return sources

    def _files_of(self, name: str, roots: list[str]) -> Iterator[tuple[Path, Path]]:
        if not name.isidentifier() or not (spec := PathFinder.find_spec(name, roots)):
            return
        if spec.submodule_search_locations is None and (spec.origin or "").endswith(".py"):
            yield Path(spec.origin or "").parent, Path(spec.origin or "")
        elif spec.submodule_search_locations is not None:
            folders = (Path(root, name) for root in roots)
            yield from ((f.parent, file) for f in folders for file in self._walk(f, name))

    def _walk(self, folder: Path, dotted: str) -> Iterator[Path]:
        """A package's source files. A folder with none is taken for data, unless it is imported."""
        _, folders, files = next(os.walk(folder), ("", [], []))
        own = [folder / file for file in files if file.endswith(".py")]
        yield from own
        if own or any(f"{each}.".startswith(f"{dotted}.") for each in self._imported):
            for inner in filter(str.isidentifier, folders):
                yield from self._walk(folder / inner, f"{dotted}.{inner}")


def _imports(code: str) -> set[str]:
    """The modules that code names in its imports. It may have IPython's syntax, or be invalid."""
    lists = ("".join(match).split(",") for match in _IMPORT.findall(code))
    return {each.split()[0] for names in lists for each in names if each.strip()}


@functools.lru_cache(4096)
def _imports_of_file(stamp: Stamp) -> set[str]:
    return _imports(Path(stamp[0]).read_text("utf-8", "replace"))
