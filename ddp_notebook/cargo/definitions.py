"""Classes and functions from cells: pickling them, and telling whether two are the same."""

import contextlib
import dataclasses
import dis
import enum
import hashlib
import marshal
import math
import sys
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, type(...))
_MEMBERS = 64  # anything longer is data

# Copies of the other side's classes, and classes of our own that the other side has a copy of.
arrived: "weakref.WeakSet[type]" = weakref.WeakSet()
departed: "weakref.WeakSet[type]" = weakref.WeakSet()


class CellPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle would drop, by which tracebacks find a cell's lines."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is CodeType:
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


def from_cell(value: Any) -> bool:
    """Whether this is a class or a function that no other process can import."""
    return issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"


def own_classes() -> dict[str, type]:
    """The classes that this process's cells have defined, by fingerprint."""
    return {
        fingerprint(value): value
        for value in list(vars(sys.modules["__main__"]).values())
        if from_cell(value) and isinstance(value, type) and value not in arrived
    }


def fingerprint(kind: type) -> str:
    """Equal for classes with the same code, which use the same helpers and constants."""
    return hashlib.sha256(ascii(_outline(kind, set())).encode()).hexdigest()


def is_imported(value: Any) -> bool:
    """Whether this is a module, or a class or a function from one."""
    named = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
    return issubclass(type(value), ModuleType) or (named and not from_cell(value))


def is_state(value: Any) -> bool:
    """Whether this is an object that may change, and not a constant or a definition."""
    if type(value) in (tuple, frozenset):
        return any(map(is_state, value))
    return not (type(value) in _CONSTANTS or from_cell(value) or is_imported(value))


def globals_used(code: CodeType, use: str = "LOAD_GLOBAL") -> Iterator[str]:
    """The global names that a function reads or stores, those in its inner functions included."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == use)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from globals_used(constant, use)


def _outline(value: Any, seen: set[int]) -> Any:
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if kind is ModuleType:
        return value.__name__
    if issubclass(kind, type | FunctionType) and (not from_cell(value) or id(value) in seen):
        return value.__module__, value.__qualname__
    if kind in (tuple, list, dict) and (len(value) > _MEMBERS or id(value) in seen):
        return len(value)
    if kind is frozenset:
        return sorted(ascii(_outline(member, seen)) for member in value)
    if kind in (list, dict) or from_cell(value):
        seen.add(id(value))
    return [kind.__name__, *(_outline(part, seen) for part in _parts(value))]


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind in (tuple, list):
        yield from value
    elif kind is dict:
        yield from value.items()
    elif kind is CodeType:
        yield from (value.co_code, value.co_argcount, value.co_kwonlyargcount)
        yield from (*value.co_names, *value.co_varnames, *value.co_consts)
    elif kind is FunctionType:
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        yield from (cell.cell_contents for cell in value.__closure__ or () if _is_set(cell))
        # Each side has its own `device`.
        names = (name for name in globals_used(value.__code__) if name != "device")
        yield from (value.__globals__.get(name) for name in names)
    elif issubclass(kind, type):
        yield from (value.__qualname__, *value.__bases__)
        for name, member in sorted(vars(value).items()):
            if not name.startswith("__") or type(member) is FunctionType:
                yield from (name, member)
    elif kind is property:
        yield from (value.fget, value.fset)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif issubclass(kind, enum.Enum):
        yield value.value
    elif kind is SimpleNamespace or kind.__name__ == "Namespace" or dataclasses.is_dataclass(kind):
        yield getattr(value, "__dict__", None)
    elif kind.__name__ in ("Tensor", "ndarray"):
        yield tuple(value.shape)
        if math.prod(value.shape) <= _MEMBERS:
            with contextlib.suppress(RuntimeError):  # it has no data to read
                yield value.tolist()


def _is_set(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
