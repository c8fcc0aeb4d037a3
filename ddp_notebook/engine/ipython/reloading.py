"""Notices edits to the modules that this rank has imported, and reloads them if asked to."""

import contextlib
import importlib.util
import os
import sys
import traceback
import zlib
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook._compat import dynamo, ipython, patches
from ddp_notebook.engine.runtime.tracebacks import is_users
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.jobs import Autoreload
from ddp_notebook.training.wrapper import forward_cache
from ddp_notebook.views.words import listed


class _Version(NamedTuple):
    path: str
    stamp: tuple[int, int]  # the file's time and size
    checksum: int | None  # not taken of libraries


class Reloader:
    """A record of each module's source at import. Only the user's are checked in every cell."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._own: dict[str, _Version] = {}
        self._libraries: dict[str, _Version] = {}
        self._reported: dict[str, _Version] = {}
        self._old_objects: dict[Any, Any] = {}
        patches.module_source.wrap(self._note_import)

    def follow(self, notebooks: Autoreload) -> list[str]:
        """Reload the edited modules that are set to be. Returns notes on the others, once each."""
        policies = (notebooks, ipython.autoreload_of(self._shell, {}))
        libraries = {n: self._libraries[n] for n in notebooks.reloaded if n in self._libraries}
        notes, stale = [], []
        for name, imported in {**self._own, **libraries}.items():
            if name not in sys.modules or not (now := _edited(imported)):
                continue
            known = self._reported.get(name) == now
            if any(policy.covers(name, now.stamp[0]) for policy in policies):
                failure = self._reload(name, imported, new_names=notebooks.adds_names)
                notes += [failure] if failure and not known else []
            elif not known and not any(name in policy.skipped for policy in policies):
                stale.append(name)
            self._reported[name] = now
        if stale:
            notes.append(
                f"{listed(stale)} changed on disk, and the ranks still have what they imported. "
                "To follow edits, run in the notebook: %load_ext autoreload and %autoreload 2"
            )
        return notes

    def require_current(self, names: Iterable[str]) -> None:
        """Raise if one of these modules of the user's has been edited since its import."""
        if stale := [name for name in names if name in self._own and _edited(self._own[name])]:
            raise ArgumentError(
                f"{listed(stale)} changed on disk after this rank had imported it, so ranks might "
                "run different code. To follow edits, run in the notebook: %load_ext autoreload "
                "and %autoreload 2"
            )

    def _note_import(self, original: Any, loader: SourceFileLoader, name: str) -> Any:
        own = is_users(loader.path)
        with contextlib.suppress(OSError):
            (self._own if own else self._libraries)[name] = _version(loader.path, own)
        return original(loader, name)

    def _reload(self, name: str, imported: _Version, *, new_names: bool) -> str:
        """Reload a module, and update what was made from it. Returns a note if that fails."""
        module, namespace = sys.modules[name], self._shell.user_ns
        classes = {k: v for k, v in vars(module).items() if isinstance(v, type)}
        # Python would take the cached code of an edit within one second and of the same size.
        with contextlib.suppress(OSError):
            os.remove(importlib.util.cache_from_source(imported.path))
        try:
            ipython.reload(module, self._old_objects, self._shell if new_names else None)
        except (Exception, SystemExit) as error:
            why = "".join(traceback.format_exception_only(error)).strip()
            return f"{name} could not be reloaded, and the ranks keep its earlier code.\n{why}"
        # An old class still runs, but `super(Net, self)` in it would name the new one.
        successors = {id(old): vars(module).get(key, old) for key, old in classes.items()}
        namespace.update(
            {k: successors[id(v)] for k, v in namespace.items() if id(v) in successors}
        )
        # Dynamo does not guard on all code, and would stop compiling after eight edits.
        dynamo.forget_compiled_code()
        forward_cache.clear()
        return ""


def _version(path: str, with_checksum: bool) -> _Version:
    stat = os.stat(path)
    checksum = zlib.crc32(Path(path).read_bytes()) if with_checksum else None
    return _Version(path, (stat.st_mtime_ns, stat.st_size), checksum)


def _edited(imported: _Version) -> _Version | None:
    """The file's present version, if that is another."""
    with contextlib.suppress(OSError):
        if _version(imported.path, False).stamp != imported.stamp:
            now = _version(imported.path, True)
            return None if now.checksum == imported.checksum else now
    return None
