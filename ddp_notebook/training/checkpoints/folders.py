"""A checkpoint's folder: its manifest, and replacing its content in one step.

The data of each save has a folder of its own, which counts only once the manifest names it. A save
holds the lock `.lock` from start to end. A load writes nothing: it holds a shared lock on its
data's `.metadata`, and no save removes data that is locked.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddp_notebook.training.checkpoints import locks

Manifest = dict[str, Any]
FORMAT = 2
MANIFEST, INDEX = "checkpoint.json", ".metadata"
_KIND = "ddp_notebook checkpoint"
_DATA = re.compile(r"save-[0-9a-f]{16}")
_PARTIAL, _LOCK = f"{MANIFEST}.partial", ".lock"
_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # pathlib turns s3://bucket into s3:/bucket


def local_path(path: str | os.PathLike[str]) -> Path:
    if _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"{text!r} is a URL, and a checkpoint is a folder on a disk. Give a local path, and "
            "copy the folder to or from there."
        )
    return Path(text).expanduser().resolve()


def first_root(path: Path) -> Path:
    """Where a first save is made, so that `path` appears only with a whole checkpoint in it."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def new_data(path: Path) -> Iterator[Path]:
    """Wait for other saves, and yield a new folder, which is removed unless it is committed."""
    for _ in locks.attempts("save", path):
        root = path if path.exists() else first_root(path)
        if root == path:
            _require_ours(root)
        with contextlib.suppress(FileExistsError):
            root.mkdir(parents=True)
        with locks.exclusive(root / _LOCK) as held:
            if not held:
                continue
            data = root / f"save-{secrets.token_hex(8)}"
            try:
                if root == path or not path.exists():  # or else another has just made it
                    _remove_unused(root, path)  # what a save that was killed has left
                    data.mkdir()
                    yield data
                    return
            finally:
                _release(path, root, data.name)


def commit(path: Path, data: Path, details: dict[str, Any]) -> int:
    """Make this data the checkpoint's, and return its size in bytes."""
    root, files = data.parent, {each.name: each.stat().st_size for each in sorted(data.iterdir())}
    manifest = {"kind": _KIND, "format": FORMAT, "folder": data.name, **details, "files": files}
    manifest["crc32"] = _checksum(manifest)
    write_synced(root / _PARTIAL, json.dumps(manifest, indent=1).encode())
    _sync(data)
    (root / _PARTIAL).replace(root / MANIFEST)
    _sync(root)
    if root != path:
        root.rename(path)
        _sync(path.parent)
    _remove_unused(path, path)
    return sum(files.values())


def _release(path: Path, root: Path, name: str) -> None:
    """Remove the lock's file, and what a save that has failed wrote."""
    committed = _read(path).get("folder") == name
    with contextlib.suppress(OSError):
        if not committed:
            shutil.rmtree(root / name, ignore_errors=True)
            for each in (_PARTIAL,) if root == path else (_PARTIAL, MANIFEST):
                (root / each).unlink(missing_ok=True)
        ((path if committed else root) / _LOCK).unlink()
        if root != path and not committed:
            root.rmdir()


@contextlib.contextmanager
def held_manifest(path: Path) -> Iterator[Manifest]:
    """The manifest, whose data no save removes until the block ends."""
    for _ in locks.attempts("load", path):
        manifest = checked_manifest(path)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):  # which `require_files` reports
                index = stack.enter_context((path / manifest["folder"] / INDEX).open("rb"))
                if not locks.take(index, shared=True):
                    continue
            if _read(path) == manifest:
                yield manifest
                return


def checked_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{path} has no {MANIFEST}. Name a folder that save has written, on a disk "
            "that all hosts share."
        )
    manifest = _read(path)
    version = manifest.get("format") if manifest.get("kind") == _KIND else None
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"{path / MANIFEST} has format {version}, and this ddp_notebook reads formats up to "
            f"{FORMAT}. Upgrade it."
        )
    if version == 1 and "crc32" not in manifest:
        whole = manifest.keys() >= {"world_size", "objects", "files"}
    else:
        whole = version == FORMAT and manifest.get("crc32") == _checksum(manifest)
    if not (whole and _DATA.fullmatch(str(manifest.get("folder")))):
        raise ValueError(
            f"{path / MANIFEST} is damaged, or is not one of save's. Use another copy."
        )
    return manifest


def require_files(path: Path, manifest: Manifest) -> None:
    """Raise ValueError unless every file that the manifest names is there, with its size."""
    for name, size in manifest["files"].items():
        file = path / manifest["folder"] / name
        if not file.is_file():
            raise ValueError(f"{file} is missing. Copy the whole checkpoint again.")
        if (found := file.stat().st_size) != size:
            raise ValueError(
                f"{file} has {found:,} bytes, and was saved with {size:,}. Copy it again."
            )


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _checksum(manifest: Manifest) -> int:
    others = {key: each for key, each in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(others, sort_keys=True).encode())


def _require_ours(root: Path) -> None:
    try:
        names = set(os.listdir(root)) - {_PARTIAL, _LOCK}
    except NotADirectoryError:
        names = {root.name}
    manifest = _read(root)
    known = manifest.get("kind") == _KIND and manifest.get("format") in range(1, FORMAT + 1)
    if not (known or all(map(_DATA.fullmatch, names))):
        raise FileExistsError(
            f"{root} exists, and is not a checkpoint that this ddp_notebook can replace. It is "
            "left as it is. Give a new path, or that of an empty folder."
        )


def _read(root: Path) -> Manifest:
    try:
        return dict(json.loads((root / MANIFEST).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def _remove_unused(root: Path, path: Path) -> None:
    """Remove the data that is neither the checkpoint's nor being loaded."""
    names, current = os.listdir(root), _read(path).get("folder")
    if root == path and MANIFEST in names and current not in names:
        return  # the manifest is damaged, and its data may still be of use
    for name in filter(_DATA.fullmatch, set(names) - {current}):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            if not locks.take(stack.enter_context((root / name / INDEX).open("r+b"))):
                continue
        # A load that locks it from here on finds that the manifest has changed.
        _remove(root / name)


def _remove(data: Path) -> None:
    """Remove a folder's names now, and free its blocks in a thread, since that takes far longer."""
    files = contextlib.ExitStack()
    files.callback(shutil.rmtree, data, ignore_errors=True)  # NFS keeps a name for an open file
    with contextlib.suppress(OSError):
        for each in data.iterdir():
            if each.stat().st_size > 1 << 20:
                files.enter_context(each.open("rb"))
    shutil.rmtree(data, ignore_errors=True)
    threading.Thread(target=files.close, name="ddp_notebook-remove").start()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some network drives
            raise
    finally:
        os.close(descriptor)
