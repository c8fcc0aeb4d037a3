"""The sender's side of `push` and `pull`: pickles values without copying their large parts."""

import builtins
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from ddp_notebook.records.transfers import Holdings, Manifest, Parcel
from ddp_notebook.serialization import definitions, fingerprints
from ddp_notebook.serialization.pickling import Pickler, SerializationError, reference
from ddp_notebook.serialization.scattered import ScatteredBytes

Substitute = Callable[[Any], Any]
_IPYTHON_FILE = re.compile(r"^<ipython-input-|ipykernel_\d+[/\\]\d+\.py$")


def pack(
    values: Mapping[str, Any], theirs: Holdings, substitute: Substitute = lambda item: item
) -> tuple[Manifest, ScatteredBytes]:
    """Pickle the values together, so that what they share stays shared.

    Each object travels as what `substitute` returns for it.
    """
    packer, names = _Packer(values, theirs, substitute), list(values)
    for name in names:  # it grows, by what the functions so far have needed
        try:
            packer.dump(values[name] if name in values else packer.needed[name])
        except Exception as error:
            raise SerializationError(name, error) from None
        names += [each for each in packer.needed if each not in names]
    manifest = Manifest(
        names=tuple(names),
        pickled=packer.file.tell(),
        buffers=tuple(map(len, packer.buffers)),
        storages=tuple(map(len, packer.storages)),
        sources=packer.sources,
        needed=tuple(packer.needed),
        borrowed=tuple(packer.borrowed),
        unbound=tuple(sorted(packer.unbound)),
    )
    return manifest, ScatteredBytes([packer.file.getbuffer(), *packer.buffers, *packer.storages])


def parcel_of(values: Mapping[str, Any], theirs: Holdings, substitute: Substitute) -> Parcel:
    """As `pack`, with a copy of all the bytes. A small view goes without the rest of its tensor."""
    manifest, data = pack(values, theirs, lambda item: _compact(substitute(item)))
    return Parcel(manifest, bytes(data.read(0, manifest.size)))


def _compact(item: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and type(item) is torch.Tensor:
        tensor: Any = item
        is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.requires_grad)
        if is_plain and 2 * tensor.nbytes < tensor.untyped_storage().nbytes():
            return tensor.clone()
    return item


class _Globals(dict[str, Any]):
    """A marker for the new dict of globals that cloudpickle would give a cell's functions."""


class _Packer(Pickler):
    def __init__(self, values: Mapping[str, Any], theirs: Holdings, substitute: Substitute) -> None:
        buffers = self.buffers = list[memoryview]()
        super().__init__(buffer_callback=lambda buffer: buffers.append(buffer.raw()))
        self._sent, self._theirs, self._substitute = set(values), theirs, substitute
        self._namespace = _Globals()
        self.needed: dict[str, Any] = {}
        self.borrowed: dict[str, None] = {}
        self.unbound: set[str] = set()

    def file_name(self, own: str) -> str:
        """A cell of the notebook is named as one of the ranks' is, so reports show its lines."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is None or not _IPYTHON_FILE.search(own):
            return own
        # Before version 8, IPython does not keep a cell's number.
        named = getattr(shell.compile, "format_code_name", lambda _: None)(own)
        return f"<Cell {named[1] if named else Path(own).stem.strip('<>')} of the notebook>"

    def reducer_override(self, item: Any) -> Any:
        if type(item) is _Globals:
            return reference, ("namespace",) if item is self._namespace else ("scope",)
        if (other := self._substitute(item)) is not item:
            return tuple.__getitem__, ((other,), 0)
        if definitions.from_cell(item):
            if isinstance(item, FunctionType):
                return self._function(item)
            theirs = self._theirs.classes
            if theirs and (mark := fingerprints.fingerprint(item)) in theirs:
                return reference, ("class", mark)
            if item not in definitions.arrived:
                definitions.departed.add(item)
        return super().reducer_override(item)

    def _function(self, function: FunctionType) -> Any:
        code, own = function.__code__, function.__globals__
        self.globals_ref.setdefault(id(own), _Globals())
        reduced = super().reducer_override(function)
        if (theirs := self._theirs.variables) is None:
            used = definitions.globals_used(code)
            self.unbound.update(n for n in used if n not in own and n not in vars(builtins))
        if theirs is None or reduced is NotImplemented or not self._uses_state(function, theirs):
            return reduced
        make, (_, _, *arguments), (attributes, slots), *rest = reduced
        for name, value in slots["__globals__"].items():
            if name in theirs and name not in self._sent:
                if name != "device" and not definitions.is_imported(value):
                    self.borrowed[name] = None
            elif name not in self._sent:
                self.needed[name] = value
        state = attributes, {**slots, "__globals__": {}}
        return make, (code, self._namespace, *arguments), state, *rest

    def _uses_state(self, function: FunctionType, theirs: frozenset[str]) -> bool:
        """Whether a function uses mutable or missing globals, and so needs the receiver's."""
        code, own = function.__code__, function.__globals__
        return any(definitions.globals_used(code, "STORE_GLOBAL")) or any(
            name != "device"
            and definitions.is_state(own[name])
            and (name in theirs or name in self._sent)
            if name in own
            else name not in vars(builtins)
            for name in definitions.globals_used(code)
        )
