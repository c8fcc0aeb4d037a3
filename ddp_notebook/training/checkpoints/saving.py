"""`save`: writes a checkpoint in one step."""

import contextlib
import functools
import io
import marshal
import os
import shutil
import socket
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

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
from ddp_notebook.training.state import placeholders
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.modules import ModuleHandler
from ddp_notebook.views.words import size

T = TypeVar("T")
_SAMPLED_VALUES = 32
_FLUSH_SECONDS = 0.01
_VISIBLE_SECONDS = 10.0  # a network drive may be slow to show another host's new folder


@graph_break
def save(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Write a checkpoint of these objects, and of each rank's random generators.

    Every rank must make the call. If it fails or is killed, the earlier checkpoint stays whole.

    Args:
        path: A folder that all ranks see. It must be new, empty or an earlier checkpoint.
        objects: By name: models, optimizers, schedulers, scalers, loaders and plain values.

    Raises:
        FileExistsError: `path` holds something else.
        OSError: It could not be written, or some rank does not see it.
        TypeError: An object cannot be saved.
        ValueError: A model has NaN weights, and would replace an earlier checkpoint.

    Example:
        >>> save("ckpt", model=model, opt=opt, train=train, epoch=epoch)
    """
    process.ensure_group()
    folder, first = Path(path).expanduser().resolve(), dist.get_rank() == 0
    parts = _Parts()

    def stage(work: Callable[[], T]) -> list[T]:
        return on_every_rank("save", work, "Any earlier checkpoint is as it was.")

    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            ModuleHandler(value, name).settle_buckets()
    fingerprints = stage(
        lambda: parts.collect(objects, replaces=(folder / folders.MANIFEST).exists())
    )
    data = stage(lambda: folders.begin(folder) if first else Path())[0]
    try:
        stage(lambda: parts.prepare(fingerprints, folder, data))
        stage(lambda: _write(parts.entries, parts.small, data))
        details = {"world_size": dist.get_world_size(), "objects": parts.kinds}
        stage(lambda: folders.commit(folder, data, details) if first else None)
    except BaseException:
        if first:
            folders.abandon(folder, data)
        raise


def outline_key(rank: int) -> str:
    return f"ddp_notebook/rank{rank}"


class _Parts:
    """This rank's outline and tensors. A tensor that is equal on several ranks is written once."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}
        self.entries: dict[str, torch.Tensor] = {}  # by their keys in the files
        self.small: dict[str, torch.Tensor] = {}  # those that rank 0 writes apart from the others
        self._outline: dict[str, Any] = {}
        self._tensors: dict[str, tuple[torch.Tensor, dict[str, Any]]] = {}  # with placeholders

    def collect(self, objects: Mapping[str, Any], *, replaces: bool) -> dict[str, Any]:
        """Take the states. Returns by key what tells this rank's tensor from another's."""
        given = GivenObjects(objects)
        if replaces:
            given.require_no_nan()
        given.require_plain_values()
        for each in given.handlers:
            self.kinds[each.name], saved = each.stored_as, each.saved(given.names)
            apart = functools.partial(self._take, keep_scalars=each.stored_as == "optimizer")
            self._outline[each.name] = saved | {
                "state": placeholders.mapped(saved["state"], each.name, apart)
            }
        equal = set[int]().union(*(each.averaged() for each in given.models))
        states = [t for each in given.handlers for t in each.replicated(equal)]
        equal |= {tensor.data_ptr() for tensor in states if placeholders.is_stored_apart(tensor)}

        def fingerprint(tensor: torch.Tensor) -> Any:
            values: object = None
            if dist.get_world_size() > 1 and not torch_nn.is_dtensor(tensor):
                # Replicas that have drifted differ nearly everywhere, so a few values tell.
                if tensor.data_ptr() in equal:
                    spread = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES + 1]
                    values = zlib.crc32(marshal.dumps(spread.tolist(), 2))
                else:
                    values = int(Checksum(tensor))
            return tuple(tensor.shape), str(tensor.dtype), values

        return {"": self.kinds} | {key: fingerprint(t) for key, (t, _) in self._tensors.items()}

    def prepare(self, fingerprints: list[dict[str, Any]], folder: Path, data: Path) -> None:
        """Give the tensors their keys, pickle the outline, and check that `data` can be reached."""
        rank = dist.get_rank()
        if self.kinds != (theirs := fingerprints[0][""]):
            raise ValueError(
                f"it was given {', '.join(self.kinds)}, and rank 0 {', '.join(theirs)}. Give the "
                "same names, of the same kinds, on all ranks."
            )
        for key, (tensor, placeholder) in self._tensors.items():
            lowest = next(each[key] for each in fingerprints if key in each)
            own = key if fingerprints[rank][key] == lowest else f"rank{rank}/{key}"
            self.entries[own], placeholder[placeholders.KEY] = tensor, own
        # Rank 0 has all that any other rank selects, and writes those that torch is not given.
        firsts = {key: each for key, each in self.entries.items() if key in fingerprints[0]}
        self.small = small_tensors.select(firsts)
        outline = {
            "objects": self._outline,
            "generators": generators.states(process.local_device()),
        }
        self.entries[outline_key(rank)] = _pickled(outline)
        _require_visible(folder, data)

    def _take(self, path: str, leaf: Any, *, keep_scalars: bool) -> Any:
        if not placeholders.is_stored_apart(leaf) or (keep_scalars and not leaf.dim()):
            return leaf
        while path in self._tensors:  # as the keys 1 and "1" would
            path += "+"
        placeholder = {placeholders.KEY: path, "shape": tuple(leaf.shape), "dtype": leaf.dtype}
        placeholder["on_device"] = not leaf.is_cpu
        self._tensors[path] = leaf.detach(), placeholder
        return placeholder


def _pickled(outline: dict[str, Any]) -> torch.Tensor:
    try:
        torch.save(outline, data := io.BytesIO())
    except Exception:
        for name, saved in outline["objects"].items():
            try:
                torch.save(saved, io.BytesIO())
            except Exception as error:
                raise TypeError(f"{name} cannot be pickled ({error}). Leave it out.") from None
        raise
    return torch.frombuffer(bytearray(data.getbuffer()), dtype=torch.uint8)


def _require_visible(folder: Path, data: Path) -> None:
    if data.parent not in (folder, folder.with_name(f".{folder.name}.partial")):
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


class _FlushingFiles(FileSystem):
    """Files that go to the disk while they are written, so that the last fsync has little to do."""

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        done = threading.Event()

        def flush() -> None:
            # With a descriptor of its own, an error is still reported to the writer's.
            with contextlib.suppress(OSError), open(path, "rb") as file:
                while not done.wait(_FLUSH_SECONDS):
                    os.fsync(file.fileno())

        with super().create_stream(path, mode) as stream:
            (flusher := threading.Thread(target=flush, name="ddp_notebook-flush")).start()
            try:
                yield stream
            finally:
                done.set()
                flusher.join()


class _Writer(dcp.FileSystemWriter):
    """torch's writer, which adds the `small` tensors as rank 0 finishes the checkpoint."""

    small: Mapping[str, torch.Tensor]

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        if small := {k: t for k, t in self.small.items() if k not in metadata.state_dict_metadata}:
            results = [*results, small_tensors.write(small, Path(self.path), metadata)]
        super().finish(metadata, results)


def _write(entries: dict[str, torch.Tensor], small: dict[str, torch.Tensor], data: Path) -> None:
    # Copying ahead would open a context on a GPU even for ranks on the CPU.
    writer = _Writer(data, per_thread_copy_ahead=0)
    writer.fs, writer.small = _FlushingFiles(), small
    nested: dict[str, Any] = {}  # which is flattened to the same keys, and logged in fewer lines
    for key, tensor in (item for item in entries.items() if item[0] not in small):
        name, dot, rest = key.partition(".")
        if dot:
            nested.setdefault(name, {})[rest] = tensor
        else:
            nested[name] = tensor
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(nested, storage_writer=writer, no_dist=dist.get_world_size() == 1)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        free = size(shutil.disk_usage(data).free)
        raise OSError(
            f"rank {rank} could not write in {data.parent}, where {free} is free ({cause}). A save "
            "needs room beside the earlier one. Free some, or give another path."
        ) from None
