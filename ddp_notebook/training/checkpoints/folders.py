"""A checkpoint's folder: its manifest, and replacing its content in one step.

The data of each save has a folder of its own, which counts only once the manifest names it.
"""

import errno
import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

FORMAT = 1
MANIFEST = "checkpoint.json"
_KIND = "ddp_notebook checkpoint"
_DATA = re.compile(r"save-[0-9a-f]{16}")
_PARTIAL = f"{MANIFEST}.partial"


def begin(path: Path) -> Path:
    """Make the folder for a new save's data. A first save is made beside `path`."""
    root = path if path.exists() else path.with_name(f".{path.name}.partial")
    if root.exists():
        _require_ours(root)
    root.mkdir(parents=True, exist_ok=True)
    current = _read(root).get("folder") if root == path else None
    _remove_data(root, but=current)  # what a save that was killed has left
    (data := root / f"save-{secrets.token_hex(8)}").mkdir()
    return data


def commit(path: Path, data: Path, details: dict[str, Any]) -> None:
    """Make this data the checkpoint's, and remove the earlier."""
    root, files = data.parent, {each.name: each.stat().st_size for each in sorted(data.iterdir())}
    manifest = {"kind": _KIND, "format": FORMAT, "folder": data.name, **details, "files": files}
    with (root / _PARTIAL).open("w") as file:
        json.dump(manifest, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    _sync(data)
    (root / _PARTIAL).replace(root / MANIFEST)
    _sync(root)
    if root != path:
        root.rename(path)
        _sync(path.parent)
    _remove_data(path, but=data.name)


def abandon(path: Path, data: Path) -> None:
    """Remove what a failed save has written, unless it had already become the checkpoint."""
    if data.parent != path:
        shutil.rmtree(data.parent, ignore_errors=True)
    elif _read(path).get("folder") != data.name:
        shutil.rmtree(data, ignore_errors=True)


def checked_manifest(path: Path) -> dict[str, Any]:
    """The manifest, once every file that it names is known to be there, and whole."""
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{path} has no {MANIFEST}. Name a folder that save has written, on a disk "
            "that all hosts share."
        )
    manifest = _read(path)
    if manifest.get("kind") == _KIND and manifest.get("format") != FORMAT:
        raise ValueError(
            f"{path / MANIFEST} has format {manifest.get('format')!r}, and this ddp_notebook reads "
            f"format {FORMAT}. Upgrade it."
        )
    whole = manifest.keys() >= {"world_size", "objects", "files"}
    if not (whole and manifest["kind"] == _KIND and _DATA.fullmatch(str(manifest.get("folder")))):
        raise ValueError(
            f"{path / MANIFEST} is damaged, or is not one of save's. Use another copy."
        )
    for name, size in manifest["files"].items():
        file = path / manifest["folder"] / name
        if not file.is_file():
            raise ValueError(f"{file} is missing. Copy the whole checkpoint again.")
        if (found := file.stat().st_size) != size:
            raise ValueError(
                f"{file} has {found:,} bytes, and was saved with {size:,}. Copy it again."
            )
    return manifest


def _require_ours(root: Path) -> None:
    if root.is_dir():
        others = [e for e in root.iterdir() if not (_DATA.fullmatch(e.name) or e.name == _PARTIAL)]
        if not others or (_read(root).get("kind"), _read(root).get("format")) == (_KIND, FORMAT):
            return
    raise FileExistsError(
        f"{root} exists, and is not a checkpoint that this ddp_notebook can replace. It is left as "
        "it is. Give a new path, or that of an empty folder."
    )


def _read(root: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((root / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _remove_data(root: Path, *, but: str | None) -> None:
    for entry in root.iterdir():
        if _DATA.fullmatch(entry.name) and entry.name != but:
            shutil.rmtree(entry, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some network drives
            raise
    finally:
        os.close(descriptor)
