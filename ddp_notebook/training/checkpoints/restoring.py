"""`load`: checks a whole checkpoint, and only then assigns it."""

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ddp_notebook._compat.patching import graph_break
from ddp_notebook.records.series import Event
from ddp_notebook.training import generators, log_steps, metrics, process
from ddp_notebook.training.checkpoints import folders, notes, safe_pickle
from ddp_notebook.training.checkpoints.all_or_none import on_every_rank
from ddp_notebook.training.checkpoints.assignments import prepared, require_shapes
from ddp_notebook.training.checkpoints.backups import Backups
from ddp_notebook.training.checkpoints.contents import outline_key
from ddp_notebook.training.checkpoints.objects import GivenObjects
from ddp_notebook.training.checkpoints.reader import Reader
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.handler import Saved, StateHandler
from ddp_notebook.views.words import count, listed

T = TypeVar("T")


@graph_break
def load(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Fill these objects and the random generators from a checkpoint, and return its plain values.

    Every rank must make the call. If it raises, nothing is assigned on any rank. Like `torch.load`,
    it runs no code from the checkpoint unless `torch.serialization.add_safe_globals` allows it.

    Args:
        path: The folder that `save` has written.
        objects: By the names that `save` was given. Those left out are not read.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: A file is missing or damaged, an object does not fit, or a value would run code.

    Example:
        >>> epoch = load("ckpt", model=model, opt=opt, train=train)["epoch"]
    """
    began = time.monotonic()
    process.ensure_group()

    def stage(work: Callable[[], T]) -> list[T]:
        return on_every_rank("load", work, "Nothing was loaded.")

    with _Loading() as loading:
        found = stage(lambda: loading.open(path))
        refusing = stage(lambda: loading.check(found, objects))
        with contextlib.ExitStack() as undo:
            if any(refusing):
                stage(lambda: loading.assign_refusing(undo))
            undo.pop_all()
        try:
            loading.assign_others()
        except KeyboardInterrupt as interrupt:  # which must not leave a model of two halves
            loading.assign_others()
            interrupt.add_note("The load was finished first.")
            raise
    values = loading.values()
    returned = [name for name in values if name not in objects]
    place = f"from {os.fspath(path)}" + f", and returned {listed(returned, 8)}" * bool(returned)
    metrics.recorder.mark(Event("load", f"Loaded {os.fspath(path)}"))
    notes.summary("Loaded", objects, place, loading.nbytes, time.monotonic() - began)
    for note in loading.inexact():
        notes.warn("load", note)
    return values


class _Loading(contextlib.ExitStack):
    """One rank's load, with a method for each stage. It keeps saves from removing what it reads."""

    def open(self, path: str | os.PathLike[str]) -> tuple[Path, folders.Manifest]:
        self._folder = folders.local_path(path)
        return self._folder, self.enter_context(folders.held_manifest(self._folder))

    def check(self, found: list[tuple[Path, folders.Manifest]], objects: Mapping[str, Any]) -> bool:
        """Read all that will be assigned, and return whether some object may still refuse it."""
        # Another run may have saved while the ranks opened the folder.
        self._manifest = manifest = next(each for at, each in found if at == self._folder)
        self._reader = self.enter_context(Reader(self._folder, manifest))
        self._ranks, self._outlines = manifest["world_size"], dict[str, Any]()
        self._same_ranks = self._ranks == dist.get_world_size()
        rank = dist.get_rank() if self._same_ranks else 0
        plain = [name for name, kind in manifest["objects"].items() if kind == "value"]
        given, chosen = GivenObjects(dict.fromkeys(plain) | dict(objects)), []
        # Models go first, since an optimizer does not fit if its model does not.
        for each in sorted(given.handlers, key=lambda each: each not in given.models):
            if each.name in objects:
                _require_kind(each, manifest["objects"])
            saved = self._saved(rank, each.name)
            if each.name in objects:
                everyones = functools.partial(self._everyones, each.name)
                saved = each.choose(saved, everyones, given.names)
                require_shapes(each, saved)
            chosen.append((each, saved))
        self._generators = self._outline(outline_key(rank), "a saved value")["generators"]
        # In a script only rank 0 counts what is logged.
        outlines = (self._outline(outline_key(each), "a saved value") for each in (0, rank))
        self._logged = log_steps.merged(*(each.get("logged", {}) for each in outlines))
        self._all, self._given = prepared(chosen, self._reader), objects
        self._assigned = [
            part for each in self._all if each.handler.name in objects for part in each.parts()
        ]
        return any(each.handler.may_refuse for each in self._assigned)

    def assign_refusing(self, undo: contextlib.ExitStack) -> None:
        """Assign the objects whose own code may raise. `undo` puts them back."""
        backups = self.enter_context(Backups())
        for each in self._assigned:
            if each.handler.may_refuse:
                undo.callback(backups.of(each.handler, [tensor for _, tensor in each.unread]))
                try:
                    each.assign()
                except Exception as error:
                    raise ValueError(
                        f"{each.handler.name} did not take its saved state ({type(error).__name__}:"
                        f" {error}). Build it as it was when it was saved, or leave it out."
                    ) from error

    def assign_others(self) -> None:
        """Assign the rest, which only copies what has been checked. It can be done twice."""
        for each in self._assigned:
            if not each.handler.may_refuse:
                each.assign()
        if self._same_ranks:
            generators.set_states(self._generators, process.local_device())
        handlers = (each.handler for each in self._all if each.handler.name in self._given)
        if optimizers := [each.value for each in handlers if each.stored_as == "optimizer"]:
            metrics.recorder.resume(self._logged, optimizers)

    @property
    def nbytes(self) -> int:
        return int(sum(self._manifest["files"].values()))

    def values(self) -> dict[str, Any]:
        """The plain values. One that was tracked when it was saved is tracked again."""
        values = {}
        for each in (e for e in self._all if e.handler.stored_as == "value"):
            name = each.handler.name
            values[name] = self._given.get(name, each.saved["state"])
            if "per_rank" in each.saved and name not in self._given:
                origin = f"{name} loaded from {self._manifest['folder']}"
                declarations.declare(values[name], per_rank=each.saved["per_rank"], origin=origin)
        return values

    def inexact(self) -> list[str]:
        found = [each.handler.inexact(each.saved) for each in self._assigned]
        if self._same_ranks:
            return found
        return [
            f"it was saved by {count(self._ranks, 'rank')}, and there are "
            f"{dist.get_world_size()}. Weights and optimizer state are exact. The random "
            "generators are not restored, and all ranks have rank 0's buffers and values.",
            *found,
        ]

    def _everyones(self, name: str) -> list[Saved]:
        return [self._saved(rank, name) for rank in range(self._ranks)]

    def _saved(self, rank: int, name: str) -> Saved:
        if self._manifest["format"] == 1:  # which has one outline for all of a rank's objects
            return dict(self._outline(outline_key(rank), "a saved value")["objects"][name])
        return dict(self._outline(outline_key(rank, name), name))

    def _outline(self, key: str, name: str) -> Any:
        if key not in self._outlines:
            self._outlines[key] = safe_pickle.load(io.BytesIO(self._reader.read_bytes(key)), name)
        return self._outlines[key]


def _require_kind(each: StateHandler, saved: Mapping[str, str]) -> None:
    if each.name not in saved:
        raise ValueError(f"there is no {each.name!r}. Choose from {listed(saved, 20) or 'none'}.")
    if saved[each.name] == "value" != each.stored_as:
        raise ValueError(
            f"{each.name} was saved as a plain value. If that is a state_dict, use "
            f"{each.name}.load_state_dict(load(path)[{each.name!r}])."
        )
    if saved[each.name] != each.stored_as:
        raise ValueError(
            f"{each.name} was saved as the kind {saved[each.name]!r}, and is now a "
            f"{type(each.value).__name__}. Give each object under the name that save had for it."
        )
