"""The receiver's side of `push` and `pull`: allocates the memory, then loads the values."""

import io
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Self

from ddp_notebook.records.transfers import Manifest, Parcel
from ddp_notebook.serialization import definitions, fingerprints
from ddp_notebook.serialization.pickling import Unpickler, keep_sources
from ddp_notebook.serialization.scattered import ScatteredBytes, prefer_huge_pages

_COPY_BYTES = 8 << 20


class Arrival:
    """One incoming transfer. Its bytes go straight into the memory that the tensors will use."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.classes: list[type] = []  # from cells, and copied by the last `load`
        self.scopes: list[dict[str, Any]] = []  # the globals that its functions have brought
        self.file = io.BytesIO(bytes(manifest.pickled))
        self.buffers = [bytearray(size) for size in manifest.buffers]
        sizes = manifest.storages
        self.storages = [import_module("torch").UntypedStorage(n, device="cpu") for n in sizes]
        for storage in self.storages:
            prefer_huge_pages(storage)
        views = [self.file.getbuffer(), *(memoryview(buffer) for buffer in self.buffers)]
        self.data = ScatteredBytes([*views, *self.storages])

    @classmethod
    def of(cls, parcel: Parcel) -> Self:
        (arrival := cls(parcel.manifest)).data.write(0, parcel.data)
        return arrival

    def copy(self) -> Self:
        """The same transfer in memory of its own, to be loaded again."""
        other = type(self)(self.manifest)
        for start in range(0, self.manifest.size, _COPY_BYTES):
            other.data.write(start, self.data.read(start, start + _COPY_BYTES))
        return other

    def load(self, device: str) -> dict[str, Any]:
        """The values by name. What was on the sender's accelerator lands on `device`."""
        loader = _Loader(self, device)
        self.classes, values = loader.new_classes, loader.load_named(self.manifest.names)
        self.scopes = loader.scopes
        for scope in self.scopes:
            if type(scope.get("device")).__name__ in ("str", "device"):
                own = isinstance(scope["device"], str)
                scope["device"] = device if own else import_module("torch").device(device)
        keep_sources(self.manifest.sources)
        return values


class _Loader(Unpickler):
    def __init__(self, arrival: Arrival, device: str) -> None:
        super().__init__(arrival.file, arrival.storages, device, buffers=arrival.buffers)
        self._classes: dict[str, type] = {}
        self.scopes: list[dict[str, Any]] = []
        self.new_classes: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _sparing_our_own(found, self.new_classes) if name == "_class_setstate" else found

    def resolve(self, kind: str, *details: Any) -> Any:
        if kind == "class":
            self._classes = self._classes or fingerprints.own_classes()
            return self._classes[details[0]]
        if kind == "scope":  # with no `__name__`: Dynamo would look in the module of that name
            self.scopes.append({})
            return self.scopes[-1]
        main = vars(sys.modules["__main__"])
        return main if kind == "namespace" else super().resolve(kind, *details)


def _sparing_our_own(
    set_state: Callable[[type, Any], type], others: list[type]
) -> Callable[[type, Any], type]:
    """Keep cloudpickle from replacing the methods of our own class when a copy of it returns."""

    def spare(kind: type, state: Any) -> type:
        if kind in definitions.departed:
            return kind
        definitions.arrived.add(kind)
        others.append(kind)
        return set_state(kind, state)

    return spare
