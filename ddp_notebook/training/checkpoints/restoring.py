"""`load`: reads and checks a whole checkpoint, and only then assigns it."""

import functools
import io
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from ddp_notebook._compat import torch_nn
from ddp_notebook._compat.patching import graph_break
from ddp_notebook.training import generators, process
from ddp_notebook.training.checkpoints import folders, small_tensors
from ddp_notebook.training.checkpoints.all_or_none import on_every_rank
from ddp_notebook.training.checkpoints.objects import GivenObjects
from ddp_notebook.training.checkpoints.saving import outline_key
from ddp_notebook.training.state import placeholders
from ddp_notebook.training.state.handler import Saved, StateHandler, restore
from ddp_notebook.views.words import count, listed


@graph_break
def load(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Fill these objects and the random generators from a checkpoint, and return its plain values.

    Every rank must make the call. It unpickles, so load only what you trust.

    Args:
        path: The folder that `save` has written.
        objects: By the names that `save` was given. Those left out are not read.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: A file is missing or cut short, or an object does not fit. Nothing is assigned.

    Example:
        >>> epoch = load("ckpt", model=model, opt=opt, train=train)["epoch"]
    """
    process.ensure_group()
    reading = _Reading(Path(path).expanduser().resolve())
    on_every_rank("load", lambda: reading.read(objects), "Nothing was loaded.")
    return reading.assign()


class _NotingFiles(FileSystem):
    """The files of a checkpoint, with the name that an error in reading them leaves out."""

    last_opened: object = None

    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        self.last_opened = path
        return super().create_stream(path, mode)


class _Reader(dcp.FileSystemReader):
    """torch's reader, which unpickles the metadata only once."""

    _kept: Any = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._kept = self._kept or super().read_metadata(*args, **kwargs)
        return self._kept


class _Reading:
    """One rank's load."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._states: list[tuple[StateHandler, Saved]] = []

    def read(self, objects: Mapping[str, Any]) -> None:
        manifest = folders.checked_manifest(self._folder)
        self._data, self._ranks = self._folder / manifest["folder"], manifest["world_size"]
        self._same_ranks = self._ranks == dist.get_world_size()
        self._reader = _Reader(self._data)
        outline = functools.cache(self._outline)
        own = outline(dist.get_rank() if self._same_ranks else 0)
        self._generators, tensors = own["generators"], dict[str, torch.Tensor]()

        def everyones(name: str) -> list[Saved]:
            return [outline(rank)["objects"][name] for rank in range(self._ranks)]

        plain = [name for name, kind in manifest["objects"].items() if kind == "value"]
        given = GivenObjects(dict.fromkeys(plain) | dict(objects))
        for each in given.handlers:
            saved = own["objects"].get(name := each.name)
            if name in objects:
                _require_kind(each, manifest["objects"])
                saved = each.choose(saved, functools.partial(everyones, name), given.names)
            allocate = functools.partial(_allocate, each, each.templates(saved), tensors)
            self._states.append(
                (each, saved | {"state": placeholders.mapped(saved["state"], name, allocate)})
            )
        self._fill(tensors)
        self._given = set(objects)

    def assign(self) -> dict[str, Any]:
        given = [(each, saved) for each, saved in self._states if each.name in self._given]
        restore(given, saved=True)
        notes = [each.inexact(saved) for each, saved in given]
        if self._same_ranks:
            generators.set_states(self._generators, process.local_device())
        else:
            notes.insert(
                0,
                f"it was saved by {count(self._ranks, 'rank')}, and there are "
                f"{dist.get_world_size()}. Weights and optimizer state are exact. The random "
                "generators are not restored, and all ranks have rank 0's buffers and values.",
            )
        for note in filter(None, notes if dist.get_rank() == 0 else ()):
            print(f"load: {note}", file=sys.stderr)
        return {e.name: saved["state"] for e, saved in self._states if e.stored_as == "value"}

    def _outline(self, rank: int) -> dict[str, Any]:
        try:
            stored: Any = self._reader.read_metadata().state_dict_metadata
            data = bytearray(stored[outline_key(rank)].size[0])
        except Exception as error:  # a damaged pickle may raise anything
            raise ValueError(f"{self._data / '.metadata'} is damaged ({error!r}).") from None
        self._fill({outline_key(rank): torch.frombuffer(data, dtype=torch.uint8)})
        try:
            return dict(torch.load(io.BytesIO(data), "cpu", weights_only=False))
        except (AttributeError, ImportError) as error:
            raise ValueError(
                f"a saved value needs a class that is missing ({error}). Define or import it first."
            ) from None

    def _fill(self, tensors: dict[str, torch.Tensor]) -> None:
        reader = self._reader
        files = reader.fs = _NotingFiles()
        filled = small_tensors.read(tensors, self._data, reader.read_metadata())
        rest = {key: tensor for key, tensor in tensors.items() if key not in filled}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(rest, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise ValueError(f"{files.last_opened} is damaged ({cause!s:.200}).") from None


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


def _allocate(
    owner: StateHandler,
    templates: Mapping[str, torch.Tensor],
    tensors: dict[str, torch.Tensor],
    path: str,
    leaf: Any,
) -> Any:
    """In a placeholder's place, the tensor to read into."""
    if not placeholders.is_placeholder(leaf):
        return leaf
    like = templates.get(path)
    if like is not None and tuple(like.shape) != leaf["shape"]:
        raise ValueError(
            f"{path} has the shape {list(like.shape)}, and was saved with {list(leaf['shape'])}. "
            "Build it as it was when it was saved."
        )
    if like is not None and torch_nn.is_dtensor(like):
        made = torch.empty_like(like.detach(), dtype=leaf["dtype"])
    else:
        # A model or an optimizer copies to its device by itself. Others may keep what they get.
        keeps = leaf["on_device"] and owner.stored_as not in ("model", "optimizer")
        device = process.local_device() if keeps else "cpu"
        made = torch.empty(leaf["shape"], dtype=leaf["dtype"], device=device)
    return tensors.setdefault(leaf[placeholders.KEY], made)
