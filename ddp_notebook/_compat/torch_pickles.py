"""Adapters for reading what `torch.save` has written with an unpickler of our own."""

import _compat_pickle
import pickle
import types
from typing import IO, Any

import torch
from torch import _weights_only_unpickler, serialization

# The unpickler that is written in Python, whose subclasses can replace single operations.
Unpickler: Any = pickle._Unpickler


def present_name(module: str, name: str) -> tuple[str, str]:
    """What a name in a pickle stands for. `torch.save` writes protocol 2, which has Python 2's."""
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return _compat_pickle.NAME_MAPPING.get((module, name), renamed)


def safe_by_default() -> list[Any]:
    """The classes, functions and constants that `torch.load` accepts without being told to."""
    return list(_weights_only_unpickler._get_allowed_globals().values())


def unpickled(file: IO[bytes], unpickler: type) -> Any:
    """What an archive holds, on the CPU. Unlike `torch.load`, this never runs TorchScript."""
    with serialization._open_zipfile_reader(file) as archive:
        module = types.SimpleNamespace(Unpickler=unpickler)
        return serialization._load(archive, torch.device("cpu"), module, encoding="utf-8")
