"""Copies a cell's function or class, with the globals that it uses, to another `__main__`.

There the functions share their globals, as a script's do. What that process has assigned or changed
in place stays, so a pool's initializer can set up its worker.
"""

import functools
import hashlib
import io
import marshal
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NoReturn

from ddp_notebook.serialization import definitions
from ddp_notebook.serialization.pickling import Pickler, keep_sources

_ITEM = "<item>"  # the name of one that is no variable, such as a lambda
_CACHED = type(functools.cache(print))
_installed: dict[str, tuple[bytes, Any]] = {}  # the digest and the value of each global that came


@dataclass
class Parcel:
    """A function or a class and its globals, pickled."""

    name: str
    label: str
    digests: dict[str, bytes] = field(default_factory=dict)
    # Each is a dict of globals. Those that share an object are in one.
    pickles: dict[tuple[str, ...], bytes] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # why a global is missing
    assigned: set[str] = field(default_factory=set)  # by its code, with `global`
    sources: dict[str, list[str]] = field(default_factory=dict)

    def lack(self, present: Callable[[str], bool]) -> str:
        """Why the code cannot run in a process that has only these globals of its own, or ""."""
        for name, why in self.failures.items():
            if name not in self.assigned and not present(name):
                uses = "It" if name == self.name else f"It uses the global {name}, which"
                return (
                    f"{self.label} cannot run in a spawned process. {uses} {why}. "
                    "Make that in the process itself, as a pool's initializer can."
                )
        return ""


def is_definition(item: Any) -> bool:
    """Whether pickle would look for it in `__main__`."""
    return definitions.from_cell(item) or (type(item) is _CACHED and item.__module__ == "__main__")


def pack(item: Any) -> Parcel:
    """Pickle a definition and its globals. Those that cannot be pickled go into `failures`."""
    label = item.__qualname__
    name = label if _main().get(label) is item else _ITEM
    parcel, values, names = Parcel(name, label), {name: item}, [name]
    held: dict[str, dict[int, Any]] = {}
    for name in names:  # it grows
        packer = _Packer()
        try:
            packer.dump({name: values[name]})
        except Exception as error:
            parcel.failures[name] = f"cannot be pickled ({type(error).__name__}: {error})"
            continue
        parcel.pickles[name,] = pickled = packer.file.getvalue()
        parcel.digests[name] = hashlib.sha1(pickled).digest()
        parcel.assigned |= packer.assigned
        parcel.sources |= packer.sources
        names += [each for each in packer.needed if each not in values]
        values |= packer.needed
        if definitions.is_state(values[name]) and not is_definition(values[name]):
            held[name] = {key: each for key, (_, each) in packer.memo.copy().items()}
    # What a global needs is loaded before it, and all code before any object.
    order = sorted(parcel.pickles, key=lambda own: own[0] not in held)[::-1]
    sharing = _sharing(held)
    parcel.pickles = {own: parcel.pickles[own] for own in order if own[0] not in sharing}
    if sharing:
        (packer := _Packer()).dump({name: values[name] for name in sharing})
        parcel.pickles[sharing] = packer.file.getvalue()
    return parcel


def _sharing(held: dict[str, dict[int, Any]]) -> tuple[str, ...]:
    """The globals that hold an object that another holds too, as a model and its optimizer do."""
    holders = Counter(key for objects in held.values() for key in objects)
    return tuple(
        name
        for name, objects in held.items()
        if any(holders[key] > 1 and definitions.is_state(each) for key, each in objects.items())
    )


def unpack(parcel: Parcel) -> Any:
    """Assign the globals that are new or that the sender has changed, and return the definition.

    If a global is missing, a function raises the cause when it is called. An error in loading would
    end a pool's worker, and its task would never finish.
    """
    main = _main()
    if _is_own(parcel.name):  # this is a fork, or the process that the definition came from
        return main[parcel.name]
    keep_sources(parcel.sources)
    for names, pickled in parcel.pickles.items():
        if not (wanted := [name for name in names if _is_wanted(name, parcel)]):
            continue
        try:
            values = _Loader(pickled, wanted).load()
        except Exception as error:
            why = f"cannot be loaded there ({type(error).__name__}: {error})"
            parcel.failures |= dict.fromkeys(wanted, why)
            continue
        for name in wanted:
            main[name] = values[name]
            _installed[name] = parcel.digests[name], values[name]
    for name in parcel.assigned:
        _installed.pop(name, None)
    item = main.pop(_ITEM, None) if parcel.name == _ITEM else main.get(parcel.name)
    lack = parcel.lack(_is_own)
    if not isinstance(item, type):
        return functools.partial(_fail, lack) if lack else item
    main.setdefault(item.__qualname__, item)  # the results name it, even if a cell has replaced it
    if lack:
        print(lack, file=sys.stderr, flush=True)
    return item


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _is_own(name: str) -> bool:
    """Whether this process has assigned the global itself."""
    if name not in (main := _main()):
        return False
    if name in _installed:
        return main[name] is not _installed[name][1]
    # A fork server's command imports its function `main`.
    return getattr(main[name], "__module__", "") != "multiprocessing.forkserver"


def _is_wanted(name: str, parcel: Parcel) -> bool:
    is_current = name in _main() and _installed.get(name, [None])[0] == parcel.digests[name]
    return not (is_current or _is_own(name))


def _fail(why: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise pickle.PicklingError(why)


def _function(code: CodeType, *rest: Any) -> FunctionType:
    return FunctionType(code, _main(), *rest)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@functools.lru_cache(1024)
def _assigned_by(code: CodeType) -> frozenset[str]:
    return frozenset(definitions.globals_used(code, "STORE_GLOBAL"))


class _Packer(Pickler):
    """The pickler of one global. It leaves out those that its code uses, and notes them.

    The bytes stay the same while the value does.
    """

    def __init__(self) -> None:
        super().__init__(inline=True)
        self.needed: dict[str, Any] = {}
        self.assigned: set[str] = set()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is _CACHED and is_definition(item):
            return _cached, (item.__wrapped__, item.cache_parameters())
        reduced = super().reducer_override(item)
        if type(item) is CodeType:  # later versions of the format depend on reference counts
            return marshal.loads, (marshal.dumps(item, 2),)
        if type(item) is FunctionType and item.__globals__ is _main():
            if reduced is NotImplemented:
                return reduced
            _, (code, _, *arguments), (attributes, slots), *rest = reduced
            self.needed |= slots["__globals__"]
            self.assigned |= _assigned_by(code)
            return _function, (code, *arguments), (attributes, slots | {"__globals__": {}}), *rest
        if isinstance(item, type) and definitions.from_cell(item):
            reduced[2][0].pop("__slotnames__", None)  # pickle adds it with the first instance
            if _main().get(name := item.__qualname__) is item:
                self.needed[name] = item
        return reduced


class _Loader(pickle.Unpickler):
    """The loader of some globals. It leaves the attributes of the other classes as they are."""

    def __init__(self, pickled: bytes, wanted: list[str]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._wanted = wanted

    def find_class(self, module: str, name: str) -> Any:
        found, wanted = super().find_class(module, name), self._wanted

        def set_state(kind: type, state: Any) -> Any:
            is_here = _main().get(kind.__name__) is kind and kind.__name__ not in wanted
            return kind if is_here else found(kind, state)

        return set_state if name == "_class_setstate" else found
