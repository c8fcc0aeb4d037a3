"""`save`: writes a checkpoint in one step."""

import contextlib
import errno
import gc
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ddp_notebook._compat.dcp_files import Chunk, StoredTensor
from ddp_notebook._compat.patching import graph_break
from ddp_notebook.records.series import Event
from ddp_notebook.training import metrics, process
from ddp_notebook.training.checkpoints import archives, folders, listeners, notes, spoiled, writer
from ddp_notebook.training.checkpoints.all_or_none import on_every_rank
from ddp_notebook.training.checkpoints.contents import Contents
from ddp_notebook.training.checkpoints.plan import Offer, Plan, file_of
from ddp_notebook.training.state.modules import ModuleHandler
from ddp_notebook.views.words import size

T = TypeVar("T")
_FULL = (errno.ENOSPC, errno.EDQUOT)
_VISIBLE_SECONDS = 10.0  # a network drive may be slow to show another host's new folder


@graph_break
def save(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Write a checkpoint of these objects, and of each rank's random generators.

    Every rank must make the call. If it fails or is killed, the earlier checkpoint stays whole.
    While another run is saving to the same path, it waits.

    Args:
        path: A folder that all ranks see. It must be new, empty or an earlier checkpoint.
        objects: By name: models, optimizers, schedulers, scalers, loaders and plain values.

    Raises:
        FileExistsError: `path` holds something else.
        OSError: It could not be written, or some rank does not see it.
        TypeError: An object cannot be saved.
        ValueError: `path` is a URL. Or training has put a NaN or an infinity into a model or an
            optimizer, which would replace an earlier checkpoint.

    Example:
        >>> save("ckpt", model=model, opt=opt, train=train, epoch=epoch)
    """
    began = time.monotonic()
    process.ensure_group()
    listeners.announce_save()
    # A retry does not log these steps again, so a death must not lose them.
    if metrics.recorder.sink:
        metrics.recorder.flush(undecided_too=False)

    def stage(work: Callable[[], T]) -> list[T]:
        return on_every_rank("save", work, "Any earlier checkpoint is as it was.")

    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            ModuleHandler(value, name).settle_buckets()
    with _without_collections(), _Saving() as saving:
        reports = stage(lambda: saving.collect(path, objects))
        written = stage(lambda: saving.write(reports))
        nbytes = stage(lambda: saving.commit(written))[0]
    metrics.recorder.mark(Event("save", f"Saved {os.fspath(path)}"))
    notes.summary("Saved", objects, f"to {os.fspath(path)}", nbytes, time.monotonic() - began)
    notes.warn_of_unequal([each.counts for each in reports], saving.folder)
    notes.warn_of_tracked(saving.contents.given.handlers)
    notes.warn_of_metrics(saving.contents.given.models)
    if with_nan := next(filter(None, (each.with_nan for each in written)), None):
        notes.warn("save", f"{with_nan} has a NaN. It was saved, since it replaced no checkpoint.")


class _Report(NamedTuple):
    """What a rank tells the others before any of them writes."""

    kinds: dict[str, str]
    offers: dict[str, Offer]
    counts: dict[str, int]
    data: Path | None  # rank 0's, where all write


class _Written(NamedTuple):
    """What a rank tells the others once it has written."""

    outlines: dict[str, int]  # their lengths in bytes, by their keys
    with_nan: str | None  # the path of a tensor


class _Saving(contextlib.ExitStack):
    """One rank's save, with a method for each stage. On rank 0 it holds the folder's lock."""

    def collect(self, path: str | os.PathLike[str], objects: Mapping[str, Any]) -> _Report:
        self.folder, self.contents, data = folders.local_path(path), Contents(objects), None
        offers, counts = self.contents.offers(), notes.counts_of(self.contents.given.handlers)
        if dist.get_rank() == 0:
            with _explained(self.folder):
                data = self.enter_context(folders.new_data(self.folder))
        return _Report(self.contents.kinds, offers, counts, data)

    def write(self, reports: list[_Report]) -> _Written:
        rank, entries, first = dist.get_rank(), self.contents.entries, reports[0]
        if self.contents.kinds != first.kinds:
            raise ValueError(
                f"it was given {', '.join(self.contents.kinds)}, and rank 0 "
                f"{', '.join(first.kinds)}. Give the same names, of the same kinds, on all ranks."
            )
        assert first.data
        self._data, self._plan = first.data, Plan([each.offers for each in reports])
        outlines = self.contents.pickled_outlines(self._plan.keys[rank])
        _require_visible(self.folder, self._data)
        paths = self._plan.writes[rank]
        offers = reports[rank].offers
        memory = {offers[path][-1] for path in paths}  # so that a tied tensor has all of its paths
        own = [path for path, offer in offers.items() if offer[-1] in memory]
        with_nan = spoiled.require_none(self.contents, own, self.folder)
        with _explained(self.folder):
            tensors = [*(entries[path].local for path in paths), *outlines.values()]
            writer.write_tensors(self._data / file_of(rank), tensors)
        return _Written({key: len(each) for key, each in outlines.items()}, with_nan)

    def commit(self, written: list[_Written]) -> int:
        if dist.get_rank():
            return 0
        index = self._plan.index
        for rank, (each, start) in enumerate(zip(written, self._plan.lengths, strict=True)):
            for key, nbytes in each.outlines.items():
                length = archives.frame((nbytes,), torch.uint8).length
                chunk = Chunk((0,), (nbytes,), file_of(rank), start, length)
                index[key], start = StoredTensor((nbytes,), torch.uint8, [chunk]), start + length
        details: dict[str, Any] = {"world_size": len(written), "objects": self.contents.kinds}
        with _explained(self.folder):
            details["index_crc32"] = writer.write_index(self._data, index)
            return folders.commit(self.folder, self._data, details)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The records of many tensors would set off full collections, which double a save's time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    """Give an error of the system its reason, the room that is left, and a next step."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # one of ours
            raise
        existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        free = size(shutil.disk_usage(existing).free)
        room = f" A save needs room beside the earlier one, and {free} is free there."
        raise OSError(
            f"could not write in {folder}: {error.strerror}.{room * (error.errno in _FULL)} Mend "
            "that, or give another path."
        ) from None


def _require_visible(folder: Path, data: Path) -> None:
    if data.parent not in (folder, folders.first_root(folder)):
        raise OSError(
            f"its path is {folder}, and rank 0's is another. Give all ranks the same, as an "
            "absolute path if their folders differ."
        )
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not data.is_dir():
        if time.monotonic() > deadline:
            raise OSError(
                f"{socket.gethostname()} does not see what rank 0 writes in {folder.parent}. Each "
                "rank writes a part, so give a path on a disk that all hosts share."
            )
        with contextlib.suppress(OSError):
            os.listdir(folder.parent)  # which makes NFS look again
        time.sleep(0.05)
