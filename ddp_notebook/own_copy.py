"""Copies the package for kept processes, so that an upgrade or an edit cannot change their code."""

import shutil
from pathlib import Path

ROOT = str(Path(__file__).parents[1])  # the folder that contains the package


def make(folder: str | Path) -> str:
    """Copy the package into this folder. Returns the entry for `sys.path`."""
    copy = Path(folder, "package")
    copy.mkdir(0o700)
    shutil.copytree(Path(__file__).parent, copy / "ddp_notebook")
    return str(copy)
