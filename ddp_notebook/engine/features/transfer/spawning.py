"""Sends cells' classes and functions to spawned processes, as DataLoader's workers may be.

A forked process has its parent's classes. A spawned one would look for them in a script.
"""

import io
import pickle
import sys
from multiprocessing import context, reduction
from typing import Any

from ddp_notebook.serialization.definitions import from_cell
from ddp_notebook.serialization.pickling import Pickler


def install() -> None:
    reduction.ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]


def _by_value(pickler: object, item: Any) -> Any:
    in_script = hasattr(sys.modules["__main__"], "__file__")  # under %run, the child imports it
    if context.get_spawning_popen() is None or in_script or not from_cell(item):
        return NotImplemented
    packer = Pickler(inline=True)
    packer.dump(item)
    packer.dump(list(packer.classes))
    return _load, (packer.file.getvalue(),)


def _load(pickled: bytes) -> Any:
    """Load in the child, and add the classes to `__main__`, by which its results will name them."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    item = unpickler.load()
    vars(sys.modules["__main__"]).update({kind.__qualname__: kind for kind in unpickler.load()})
    return item
