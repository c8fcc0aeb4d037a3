"""Finds the random generators that a dataset, a sampler or a `collate_fn` holds.

It runs none of their code, and enters no long container of samples.
"""

import contextlib
import importlib
import io
import itertools
import pickle
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ddp_notebook._compat import data_workers
from ddp_notebook.training import generators, search, user_code

States = dict[str, tuple[str, bytes]]  # by path, the kind and the pickled state, if it has one

_OTHER_OBJECTS = 2000  # that are entered, besides datasets and callables
_CALLABLES = 5000
_DATASETS = 1000  # that are entered, unless the search is whole
_GENERATORS = 32  # under one root, likewise. A worker sends their states with every batch.
# By id, since a metaclass may define how its classes compare.
_LEAVES = frozenset(map(id, (int, float, str, bytes, bool, type(None), torch.Tensor, property)))
_CONTAINERS = frozenset(map(id, (list, tuple, dict, OrderedDict, set)))
_NUMPY = (
    "numpy",
    *(f"numpy.{c}.{m}" for c in ("core", "_core") for m in ("multiarray", "numeric")),
)


class OwnGenerators:
    """The generators under some `roots`, by paths such as `dataset.transform.rng`.

    The global generators are not among them. Only a save or a load has time for the `whole` search.
    The other stops early, and does not enter a long list of datasets.
    """

    def __init__(self, roots: Mapping[str, Any], *, whole: bool = False) -> None:
        seen = set(map(id, data_workers.global_generators()))
        self.roots = roots
        self.sampled: set[str] = set()  # the paths of those that a pass's sampler has drawn from
        self.inherited: States = {}  # after that sampler's first chunk, which is when workers start
        self.by_path: dict[str, Any] = {}
        for name, root in roots.items():
            found = _under(name, root, seen, whole=whole)
            self.by_path.update(itertools.islice(found, None if whole else _GENERATORS))

    def __len__(self) -> int:
        return len(self.by_path)

    def states(self) -> States:
        return {path: (_kind(each), _state(each)) for path, each in self.by_path.items()}

    def made_since(self, earlier: "OwnGenerators") -> set[str]:
        """The paths that had another generator then, or none."""
        return {
            path for path, each in self.by_path.items() if earlier.by_path.get(path) is not each
        }

    def beyond(self, fewer: "OwnGenerators") -> list[str]:
        """The paths of the generators that another search has not found."""
        found = set(map(id, fewer.by_path.values()))
        return [path for path, each in self.by_path.items() if id(each) not in found]

    def unfit(self, states: States) -> list[str]:
        """The paths of the states that `set_states` has to leave out."""
        kinds = {path: _kind(each) for path, each in self.by_path.items()}
        return [p for p, (kind, state) in states.items() if not state or kinds.get(p) != kind]

    def set_states(self, states: States) -> None:
        for path in states.keys() - self.unfit(states):
            _set_state(self.by_path[path], unpickled(states[path][1]))

    @contextlib.contextmanager
    def at(self, states: States) -> Iterator[None]:
        """They have these states as the block begins, and their present ones after it."""
        before = self.states()
        self.set_states(states)
        try:
            yield
        finally:
            self.set_states(before)


def unpickled(state: bytes) -> Any:
    """A pickled state of generators. It may come from a checkpoint, and so runs no code.

    Raises:
        ValueError: It holds more than plain data and arrays.
    """
    return _PlainUnpickler(io.BytesIO(state)).load()


def require_plain(states: States) -> None:
    for _, state in states.values():
        if state:
            unpickled(state)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in _NUMPY or name not in ("dtype", "_frombuffer", "_reconstruct", "ndarray"):
            raise ValueError(f"a loader's random state holds {module}.{name}, and is refused.")
        if name in ("_reconstruct", "ndarray"):  # the class itself could read any bytes as pointers
            return lambda *_: importlib.import_module("numpy").empty(0)  # its state comes next
        return super().find_class(module, name)


def _under(name: str, root: Any, seen: set[int], *, whole: bool) -> Iterator[tuple[str, Any]]:
    """Datasets and callables go first, so that samples cannot use up the search."""
    kinds: tuple[type, ...] = (random.Random, torch.Generator)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState, numpy.BitGenerator)
    first, later = deque([("", None)]), deque[tuple[str, Any]]()
    datasets = callables = others = 0
    while first or later:
        path, holder = (first or later).popleft()
        try:
            members = _members(holder, whole) if path else [(name, root)]
        except Exception:  # an odd class must not stop a pass
            continue
        for suffix, value in members:
            if id(kind := type(value)) in _LEAVES or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(kind, kinds):
                yield path + suffix, value
            elif _is_dataset(value) or _is_dataset(_first_item(value)):
                datasets += 1
                if whole or datasets <= _DATASETS:
                    first.append((path + suffix, value))
            elif (callable(value) or callable(_first_item(value))) and callables < _CALLABLES:
                callables += 1
                first.append((path + suffix, value))
            elif others < _OTHER_OBJECTS and (id(kind) not in _CONTAINERS or value):
                others += 1
                later.append((path + suffix, value))


def _is_dataset(value: Any) -> bool:
    return issubclass(type(value), Dataset)


def _first_item(value: Any) -> Any:
    return value[0] if (type(value) is list or type(value) is tuple) and value else None


def _members(value: Any, whole: bool) -> list[tuple[str, Any]]:
    """What an object holds, with its class and the global variables that its code reads."""
    kind = type(value)
    if issubclass(kind, DataLoader | set | frozenset):  # a set's order differs between runs
        return []
    if issubclass(kind, type):
        classes = (k for k in value.__mro__ if user_code.is_users_class(k))
        return [(f".{name}", each) for k in classes for name, each in list(vars(k).items())]
    if kind is types.BuiltinMethodType:
        return [(".__self__", value.__self__)]
    if kind is staticmethod or kind is classmethod:
        return [("", value.__func__)]
    if kind is types.MethodType:
        return [(".__self__", value.__self__), ("", value.__func__)]
    if kind is types.FunctionType:
        names, namespace = user_code.globals_read(value.__code__), value.__globals__
        found = [(f".{name}", namespace.get(name)) for name in names]
        found += [(".__defaults__", value.__defaults__), (".__kwdefaults__", value.__kwdefaults__)]
        return search.members(value) + found
    if whole and _is_dataset(_first_item(value)):
        return search.members(value, len(value))
    if any(type(vars(each).get("__dict__")) is property for each in kind.__mro__):
        return []  # a proxy, which may load what it stands for
    # `search.members` asks abstract classes, which hash this one.
    if issubclass(kind, Dataset | torch.nn.Module) or type(kind).__hash__ is None:
        found = [(f".{name}", each) for name, each in search.attributes(value).items()]
    else:
        found = search.members(value)
    return found if id(kind) in _CONTAINERS else [*found, (".__class__", kind)]


def _kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    if isinstance(generator, random.Random):
        return "python"
    return f"{type(generator).__name__} of {_numpy_state(generator)['bit_generator']}"


def _numpy_state(generator: Any) -> Any:
    if hasattr(generator, "get_state"):  # a RandomState, which also keeps a spare normal number
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _state(generator: Any) -> bytes:
    """Empty if it has none, as `SystemRandom`, or if that is not plain data."""
    with contextlib.suppress(NotImplementedError, RuntimeError, ValueError):
        if isinstance(generator, torch.Generator):
            return pickle.dumps(generators.as_bytes(generator.get_state()))
        if isinstance(generator, random.Random):
            state = pickle.dumps(generator.getstate())
            if type(generator) is not random.Random:
                unpickled(state)
            return state
        return pickle.dumps(_numpy_state(generator))
    return b""


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(generators.as_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state
