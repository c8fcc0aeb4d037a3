"""Pickling values so that their large parts stay where they are."""

import builtins
import io
import linecache
import sys
from collections.abc import Callable, Collection, Mapping
from types import FunctionType
from typing import Any, NoReturn

from ddp_notebook.cargo import definitions
from ddp_notebook.cargo.tape import Tape
from ddp_notebook.records.cargo import Manifest


class CargoError(Exception):
    """A variable could not be pickled or loaded."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.name = name


def reference(*key: Any) -> NoReturn:
    """Stands in a pickle for something that the loader supplies."""
    raise NotImplementedError("only ddp_notebook.cargo.unpacking can load this")


def pack(
    values: Mapping[str, Any],
    their_classes: Collection[str],
    substitute: Callable[[Any], Any] = lambda item: item,
) -> tuple[Manifest, Tape]:
    """Pickle the values together, so that what they share stays shared.

    Classes whose fingerprint is in `their_classes` become the receiver's own. Each object travels
    as what `substitute` returns for it.
    """
    file = io.BytesIO()
    buffers: list[memoryview] = []
    packer = _Packer(file, buffers, their_classes, substitute)
    for name, value in values.items():
        try:
            packer.dump(value)
        except Exception as error:
            raise CargoError(name, error) from None
    manifest = Manifest(
        names=tuple(values),
        pickled=file.tell(),
        buffers=tuple(map(len, buffers)),
        storages=tuple(map(len, packer.storages)),
        incomplete=frozenset(packer.incomplete),
        sources=packer.sources,
    )
    return manifest, Tape([file.getbuffer(), *buffers, *packer.storages])


class _Globals(dict[str, Any]):
    """Marks where cloudpickle would put a fresh dict for a cell's functions to live in."""


class _Packer(definitions.CellPickler):
    def __init__(
        self,
        file: io.BytesIO,
        buffers: list[memoryview],
        their_classes: Collection[str],
        substitute: Callable[[Any], Any],
    ) -> None:
        super().__init__(file, 5, buffer_callback=lambda buffer: buffers.append(buffer.raw()))
        self._their_classes, self._substitute = their_classes, substitute
        self._torch = sys.modules.get("torch")
        self._positions: dict[int, int] = {}
        self.storages: list[Any] = []
        self.incomplete: set[int] = set()
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, item: Any) -> Any:
        if type(item) is _Globals:
            return reference, ("scope", id(item))
        if (other := self._substitute(item)) is not item:
            return tuple.__getitem__, ((other,), 0)
        if torch := self._torch:
            if type(item) is torch.storage.TypedStorage:
                return self._storage(item._untyped_storage, item.dtype)
            if type(item) is torch.UntypedStorage:
                return self._storage(item, torch.uint8)
            if type(item) is torch.device and item.type not in ("cpu", "meta"):
                return reference, ("device",)
        if definitions.from_cell(item):
            if isinstance(item, FunctionType):
                self._note_function(item)
            elif (mark := definitions.fingerprint(item)) in self._their_classes:
                return reference, ("class", mark)
            elif item not in definitions.arrived:
                definitions.departed.add(item)
        return super().reducer_override(item)

    def _storage(self, storage: Any, dtype: Any) -> Any:
        """Tensors that are views of one storage arrive as views of one storage."""
        if id(storage) not in self._positions:
            self._positions[id(storage)] = len(self.storages)
            self.storages.append(storage)
        return reference, ("storage", self._positions[id(storage)], dtype, storage.device.type)

    def _note_function(self, function: FunctionType) -> None:
        code, names = function.__code__, function.__globals__
        scope = self.globals_ref.setdefault(id(names), _Globals())
        used = definitions.globals_used(code)
        if any(name not in names and name not in vars(builtins) for name in used):
            self.incomplete.add(id(scope))
        if lines := linecache.getlines(code.co_filename):
            self.sources[code.co_filename] = lines
