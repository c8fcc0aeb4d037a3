"""Tells the user's own code from that of Python, of installed packages and of this one."""

import os
import sys
import sysconfig

from ddp_notebook.logs import PACKAGE

_PREFIXES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    PACKAGE,
    "<frozen",
)


def is_library(file: str) -> bool:
    return file.startswith(_PREFIXES) or "-packages/" in file or "/torchinductor_" in file


def is_users_module(name: str) -> bool:
    """Whether this is the notebook, or a module that was imported from a file of the user's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (isinstance(file, str) and not is_library(file))
