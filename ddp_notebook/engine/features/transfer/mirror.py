"""Keeps copies of the project's modules on a host that cannot import them by itself."""

import contextlib
import importlib.util
import socket
import sys
from pathlib import Path

from ddp_notebook.records.jobs import Sources
from ddp_notebook.views.words import listed


class Mirror:
    """A folder of this rank's own, on `sys.path`. What the host can import is never copied."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._roots: dict[str, Path] = {}  # for each top-level name, the folder that has it

    def update(self, sources: Sources) -> list[str]:
        """Write these files. Returns a note if the host has other versions of its own."""
        differing = []
        for name, files in sources.items():
            if name not in self._roots:
                self._roots[name] = _hosts_own(name, list(files)) or self._folder
            for relative, content in files.items():
                path = self._roots[name] / relative
                if self._roots[name] == self._folder:
                    self._write(path, content)
                elif not path.is_file() or path.read_bytes() != content:
                    differing.append(str(path))
        if sources:
            importlib.invalidate_caches()
        if not differing:
            return []
        text = f"{socket.gethostname()} has its own {listed(differing)}, unlike the notebook's."
        return [f"{text} The ranks there use that. Copy yours over it."]

    def _write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        if str(self._folder) not in sys.path:
            sys.path.append(str(self._folder))


def _hosts_own(name: str, files: list[str]) -> Path | None:
    """The folder from which this host would import the name, if it has it."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            places = spec.submodule_search_locations or [spec.origin or ""]
            roots = (Path(place).parent for place in places)
            # A folder of the same name with none of the files is only an empty namespace.
            return next((r for r in roots if spec.origin or (r / files[0]).exists()), None)
    return None
