"""Unpickles a checkpoint's values without running code that the checkpoint chooses.

It accepts what `torch.load` does, and what `torch.serialization.add_safe_globals` has added. It
also accepts the standard library's plain data, NumPy's arrays and generators, and config objects,
whose attributes it sets without calling their class.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import pickle
import pickletools
import sys
import types
import weakref
from typing import IO, Any

import torch

from ddp_notebook import source_files
from ddp_notebook._compat import torch_pickles
from ddp_notebook.views.words import listed

_NUMPY = "_reconstruct scalar _frombuffer"
_PLAIN_DATA = {  # the names in each module
    "builtins": "bool bytearray bytes complex dict float frozenset int list object range set slice "
    "str tuple Ellipsis",
    "argparse": "Namespace",
    "array": "array",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "torch": "Generator",
    "torch._C": "Generator",
    "torch.torch_version": "TorchVersion",
    "numpy": "dtype record bool bool_ str_ bytes_ complex64 complex128 float16 float32 float64 "
    "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    "numpy.ma.core": "_mareconstruct",
    "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    "numpy.core.multiarray": _NUMPY,
    "numpy._core.multiarray": _NUMPY,
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
}
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_PLAIN_BASES = {object, dict, list, set, tuple, str, int, float, types.SimpleNamespace}
_PLAIN_BASES |= {collections.OrderedDict}
_HOOKS = ("__new__", "__setstate__", "__del__", "__call__")  # which a pickle could run
# Called, these could read any bytes as pointers. NumPy's own functions make empty ones of them.
_ARRAYS = {"numpy.ndarray", "numpy.recarray", "numpy.rec.recarray", "numpy.matrix"}
_ARRAYS |= {"numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray"}


def load(file: IO[bytes], name: str) -> Any:
    """What a `torch.save` archive holds. Raises ValueError, with `name`, for what is refused."""
    try:
        return torch_pickles.unpickled(file, _Unpickler)
    except _RefusedError as error:
        refused = list(dict.fromkeys(error.args))
    names = [each if module == "__main__" else f"{module}.{each}" for module, each in refused]
    # A package may hide its modules, as torch.optim does, and `import` then gives no way to them.
    imports = [f"from {m} import {each.split('.')[0]}; " for m, each in refused if m != "__main__"]
    allowed = ", ".join(each for _, each in refused)
    line = f"{''.join(dict.fromkeys(imports))}torch.serialization.add_safe_globals([{allowed}])"
    raise ValueError(
        f"{name} needs {listed(names, 20)}, which could run code from the checkpoint. If you trust "
        f"the checkpoint, run `{line}` on every rank, and load again."
    )


class _RefusedError(Exception):
    """Its arguments are the module and the name of each class or function that is not allowed."""


@dataclasses.dataclass(eq=False)
class _Uncalled:
    """A class that a pickle may make instances of, but may neither call nor keep as a value."""

    __slots__ = ("__weakref__", "kind")
    kind: Any


def _named(value: Any) -> tuple[str, str]:
    return value.__module__, value.__qualname__


def _is_array_class(value: Any) -> bool:
    return type(value) is _Uncalled and ".".join(_named(value.kind)) in _ARRAYS


class _Unpickler(torch_pickles.Unpickler):  # type: ignore[misc]
    dispatch = dict(torch_pickles.Unpickler.dispatch)  # noqa: RUF012

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        self._pickle, self._uncalled = file, weakref.WeakSet[_Uncalled]()
        added = torch.serialization.get_safe_globals()
        self._renamed = {each[1]: each[0] for each in added if isinstance(each, tuple)}
        self._added = {id(each[0] if isinstance(each, tuple) else each) for each in added}

    def load(self) -> Any:
        try:
            value = super().load()
            self.memo.clear()
            if kept := [_named(each.kind) for each in self._uncalled]:
                raise _RefusedError(*kept)
        except _RefusedError as error:
            raise _RefusedError(*error.args, *self._all_refused()) from None
        return value

    def find_class(self, module: str, name: str) -> Any:
        module, name = torch_pickles.present_name(module, name)
        if (renamed := self._renamed.get(f"{module}.{name}")) is not None:
            return renamed
        if name in _PLAIN_DATA.get(module, "").split():
            return super().find_class(module, name)
        if f"{module}.{name}" in _ARRAYS:
            return self._admitted(super().find_class(module, name), passive=True)
        if (module, name) == ("builtins", "getattr") and id(getattr) not in self._added:
            return self._member
        # Importing a module would run it.
        home = sys.modules.get(module)
        if (found := vars(home).get(name) if home else None) is None:
            step = "Define it" if module == "__main__" else f"Run `import {module}`"
            raise ValueError(
                f"a saved value needs {module}.{name}, which is missing. {step} first."
            )
        return self._admitted(found, (module, name))

    def _admitted(
        self, value: Any, name: tuple[str, str] | None = None, *, passive: bool = False
    ) -> Any:
        if id(value) in self._added or id(value) in _safe_by_default():
            return value
        if passive or _is_passive(value):
            self._uncalled.add(uncalled := _Uncalled(value))
            return uncalled
        raise _RefusedError(name or _named(value))

    def _member(self, owner: Any, name: str) -> Any:
        """`getattr`, with which a pickle names an enum's member or what a class has inside it."""
        kind = owner.kind if type(owner) is _Uncalled else owner
        if isinstance(kind, enum.EnumMeta) and name in kind.__members__:
            return kind.__members__[name]
        if not isinstance(kind, type) or name.startswith("__"):
            raise _RefusedError(("builtins", "getattr"))
        if id(kind) in self._added:
            return getattr(kind, name)
        if isinstance(member := vars(kind).get(name), type):
            return self._admitted(member)
        raise _RefusedError(_named(kind))

    def _all_refused(self) -> list[tuple[str, str]]:
        """So that one line of advice allows all that the pickle names."""
        refused: list[tuple[str, str]] = []
        for opcode, argument, _ in pickletools.genops(self._pickle.getvalue()):
            if opcode.name == "GLOBAL":
                with contextlib.suppress(ValueError):
                    try:
                        self.find_class(*str(argument).split(" ", 1))
                    except _RefusedError as error:
                        refused += error.args
        return refused

    def _make(self) -> None:
        if type(kind := self.stack[-2]) is _Uncalled and _is_passive(kind.kind):
            self.stack[-2] = kind.kind
        self.load_newobj()

    def _call(self) -> None:
        function, arguments = self.stack[-2:]
        if type(function) is _Uncalled:
            kind = self.stack[-2] = function.kind
            own_init = isinstance(kind.__init__, types.FunctionType)
            if not _is_passive(kind) or (own_init and not issubclass(kind, enum.Enum)):
                raise _RefusedError(_named(kind))
        elif isinstance(function, _FUNCTIONS) and function.__name__ in (
            "_reconstruct",
            "_mareconstruct",
        ):
            self.stack[-1] = tuple(a.kind if _is_array_class(a) else a for a in arguments)
        elif function != self._member and (given := [a for a in arguments if type(a) is _Uncalled]):
            raise _RefusedError(*(_named(each.kind) for each in given))
        self.load_reduce()

    def _set_state(self) -> None:
        if isinstance(target := self.stack[-2], type | types.FunctionType | _Uncalled):
            raise pickle.UnpicklingError("it sets the attributes of a class or a function")
        state = self.stack[-1]
        if hasattr(type(target), "__setstate__"):
            type(target).__setstate__(target, self.stack.pop())
            return
        # No `__getattr__` or `__setattr__` of the user's runs.
        own, slots = self.stack.pop() if isinstance(state, tuple) else (self.stack.pop(), None)
        if own:
            object.__getattribute__(target, "__dict__").update(own)
        for name, member in (slots or {}).items():
            slot = inspect.getattr_static(type(target), name)
            if not isinstance(slot, types.MemberDescriptorType):
                raise pickle.UnpicklingError(f"it sets {name}, which is no slot")
            slot.__set__(target, member)

    dispatch[pickle.NEWOBJ[0]] = _make
    dispatch[pickle.REDUCE[0]] = _call
    dispatch[pickle.BUILD[0]] = _set_state


@functools.cache
def _safe_by_default() -> dict[int, Any]:
    return {id(each): each for each in torch_pickles.safe_by_default()}


def _is_passive(kind: Any) -> bool:
    """Whether it is a config class, of which an instance can be made with none of its code."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, enum.Enum):
        # One without members makes new classes when it is called.
        return bool(kind.__members__) and not any(map(callable, kind.__members__.values()))
    named = [each for each in kind.__mro__ if issubclass(each, tuple) and "_fields" in vars(each)]
    if not (
        dataclasses.is_dataclass(kind) or named or source_files.is_users_module(kind.__module__)
    ):
        return False
    for base in set(kind.__mro__) - _PLAIN_BASES:
        hooks = {name: vars(base)[name] for name in _HOOKS if name in vars(base)}
        if base in named:  # a named tuple's is generated
            hooks.pop("__new__", None)
        if any(getattr(each, "__module__", None) != "dataclasses" for each in hooks.values()):
            return False
    return True
