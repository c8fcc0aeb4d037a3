"""Tells whether a class from a cell is the same as one in another process.

Two are the same if their code is, and so is every value that the code uses. Where that cannot be
shown, as with a value that is very large or cannot be read, they are not.
"""

import contextlib
import copyreg
import enum
import functools
import hashlib
import math
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from ddp_notebook.serialization import definitions

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, type(...))
_MOST_OBJECTS = 50_000
_MOST_ELEMENTS = 1 << 20  # of one array or tensor
# A class's members that Python derives from the others, or that say where it was written.
_INCIDENTAL = {"_abc_impl", "__abstractmethods__", "__dict__", "__slotnames__", "__weakref__"}
_INCIDENTAL |= {"__annotate_func__", "__annotations__", "__annotations_cache__", "__doc__"}
_INCIDENTAL |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}
_INCIDENTAL |= {"__classdictcell__", "__firstlineno__"}


def own_classes() -> dict[str, type]:
    """The classes that this process's cells have defined, by fingerprint."""
    defined = filter(definitions.from_cell, list(vars(sys.modules["__main__"]).values()))
    own = (each for each in defined if isinstance(each, type) and each not in definitions.arrived)
    return {mark: kind for kind in own if (mark := fingerprint(kind))}


def fingerprint(kind: type) -> str | None:
    """A hash that is equal for classes that are the same, or None if it cannot be computed."""
    try:
        return hashlib.sha256(ascii(_outline(kind, {})).encode()).hexdigest()
    except Exception:  # reading a value runs its own code, which may raise anything
        return None


def _outline(value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """A value as nested lists. `seen` keeps each object so far alive, so that no id is reused."""
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if issubclass(kind, ModuleType):
        return value.__name__
    if issubclass(kind, type | FunctionType) and not definitions.from_cell(value):
        closure = [_outline(v, seen) for v in _closure(value)] if "<" in value.__qualname__ else []
        return value.__module__, value.__qualname__, closure
    if id(value) in seen and kind not in (tuple, frozenset, CodeType):
        return seen[id(value)][0]
    if kind not in (tuple, frozenset, CodeType):  # whether these are shared is up to the compiler
        seen[id(value)] = len(seen), value
    if len(seen) > _MOST_OBJECTS or (kind in (tuple, list, dict) and len(value) > _MOST_OBJECTS):
        raise OverflowError
    if kind in (set, frozenset):
        return sorted(ascii(_outline(member, dict(seen))) for member in value)
    return [kind.__name__, *(_outline(part, seen) for part in _parts(value))]


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind in (tuple, list):
        yield from value
    elif kind in (dict, MappingProxyType):
        yield from value.items()
    elif kind is CodeType:
        yield from (value.co_code, value.co_argcount, value.co_kwonlyargcount)
        yield from (*value.co_names, *value.co_varnames, *value.co_consts)
    elif kind is FunctionType:
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value))
        # Each side has its own `device`.
        names = (name for name in definitions.globals_used(value.__code__) if name != "device")
        yield from (value.__globals__.get(name) for name in names)
    elif issubclass(kind, type):
        yield from (value.__qualname__, *value.__bases__)
        yield from sorted(each for each in vars(value).items() if each[0] not in _INCIDENTAL)
    elif kind is property:
        yield from (value.fget, value.fset)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is functools.partial:  # its reduction shows whether its empty __dict__ was ever read
        yield from (value.func, value.args, value.keywords, vars(value))
    elif kind.__name__ == "cached_property":
        yield value.func
    elif kind.__name__ == "_lru_cache_wrapper":
        yield value.__wrapped__
    elif issubclass(kind, enum.Enum):
        yield from (kind, value.value)
    elif kind.__name__ in ("Tensor", "Parameter", "ndarray"):
        if math.prod(value.shape) > _MOST_ELEMENTS:
            raise OverflowError
        yield from (str(value.dtype), hashlib.sha256(ascii(value.tolist()).encode()).digest())
    else:
        yield from _reduction(value)


def _reduction(value: Any) -> Iterator[Any]:
    """What pickle would save of an object."""
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        yield from (getattr(value, "__module__", None), reduced)
    else:
        yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)


def _closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents
