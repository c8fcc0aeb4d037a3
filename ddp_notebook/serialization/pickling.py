"""The pickler and the unpickler for every value that goes to another process.

They carry classes and functions from cells by value. They keep tensors' storages out of the
pickle, so that those are never copied, and views of one storage arrive as views of one storage.
Subclasses only decide what the receiver has its own of.
"""

import functools
import io
import linecache
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import CodeType
from typing import Any, NoReturn

import cloudpickle

from ddp_notebook._compat import torch_storage
from ddp_notebook.serialization.definitions import from_cell


class SerializationError(Exception):
    """The error when the variable `name` cannot be pickled or loaded."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.name, self.cause = name, cause


def reference(*key: Any) -> NoReturn:
    """A marker in a pickle for what `Unpickler.resolve` returns for this key."""
    raise NotImplementedError("only ddp_notebook's Unpickler can load this")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler of pushed and pulled values. With `inline`, tensors are pickled as by torch."""

    def __init__(self, *, inline: bool = False, **options: Any) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, 5, **options)
        self._torch = None if inline else sys.modules.get("torch")
        self._positions: dict[int, int] = {}
        self.storages: list[Any] = []
        self.classes: list[type] = []  # those from cells that it has copied
        self.sources: dict[str, list[str]] = {}  # the lines of its code's cells, by file name

    def file_name(self, own: str) -> str:
        """What the receiver is to call a source file."""
        return own

    def reducer_override(self, item: Any) -> Any:
        if type(item) is CodeType:  # cloudpickle would drop the file name
            name = self.file_name(item.co_filename)
            if lines := linecache.getlines(item.co_filename):
                self.sources[name] = lines
            return marshal.loads, (marshal.dumps(_in_file(item, name)),)
        if type(item) is functools.cached_property:  # before Python 3.12 it holds a lock
            return functools.cached_property, (item.func,), {"attrname": item.attrname}
        if self._torch and type(item) is self._torch.device and item.type not in ("cpu", "meta"):
            return reference, ("device",)
        found = self._torch and torch_storage.untyped(item)
        if found and found[0].device.type != "meta":
            storage, dtype = found
            if not torch_storage.is_readable(storage):
                raise TypeError(f"a tensor in it {torch_storage.OVERWRITTEN}")
            if self._positions.setdefault(id(storage), len(self.storages)) == len(self.storages):
                self.storages.append(storage)
            return reference, ("storage", self._positions[id(storage)], dtype, storage.device.type)
        if from_cell(item) and isinstance(item, type):
            self.classes.append(item)
        return super().reducer_override(item)


def _in_file(code: CodeType, name: str) -> CodeType:
    if name == code.co_filename:
        return code
    constants = (_in_file(c, name) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=name, co_consts=tuple(constants))


class Unpickler(pickle.Unpickler):
    """The loader of what `Pickler` wrote. Tensors from an accelerator land on `device`."""

    def __init__(
        self, file: io.BytesIO, storages: Iterable[Any], device: str, **options: Any
    ) -> None:
        super().__init__(file, **options)
        self._storages, self._device = list(storages), device

    def load_named(self, names: Iterable[str]) -> dict[str, Any]:
        values = {}
        for name in names:
            try:
                values[name] = self.load()
            except Exception as error:
                raise SerializationError(name, error) from None
        return values

    def find_class(self, module: str, name: str) -> Any:
        if (found := super().find_class(module, name)) is not reference:
            return found
        proxy = weakref.proxy(self)  # the pickle's memo would hold it, and with it every tensor
        return lambda *key: proxy.resolve(*key)

    def resolve(self, kind: str, *details: Any) -> Any:
        if kind == "device":
            return import_module("torch").device(self._device)
        position, dtype, origin = details
        if "cpu" not in (origin, self._device):
            self._storages[position] = self._storages[position].to(device=self._device)
        return torch_storage.typed(self._storages[position], dtype)


def keep_sources(sources: Mapping[str, list[str]]) -> None:
    """Let tracebacks show the lines of cells that ran in another process, by file name."""
    for filename, lines in sources.items():
        if not os.path.exists(filename):
            linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
