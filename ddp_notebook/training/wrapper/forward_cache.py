"""Lets a new wrapper run the compiled code of an earlier one that was just like it.

Dynamo caches by code object. It does not guard on DDP's settings, nor on a module's hooks, and it
stops compiling a code object after eight misses. So each kind of wrapper gets its own code object.

Code with a custom operator or an `allow_in_graph` function is not reused, since Dynamo would not
notice a change to it.
"""

import functools
import inspect
import itertools
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_notebook._compat import code_cache, dynamo, torch_ddp, torch_nn
from ddp_notebook._compat.patching import never_compile
from ddp_notebook.training import model_records, search
from ddp_notebook.training.compile import capture

_KINDS = 16  # that are remembered
_MOST_VERSIONS = 4  # of a forward that is handed on, which leaves its next user room to recompile
_MOST_MISSES = 2
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MOST_ITEMS = 256

_serial = itertools.count(1)
_backends: dict[tuple[int, tuple[int, ...]], Callable[..., Any]] = {}
# The code of each compiled forward, with a weak reference to its function.
_in_use: list[tuple[types.CodeType, Callable[[], object]]] = []


def forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


@dataclass(eq=False)
class _CacheEntry:
    function: Callable[..., Any]
    options: Mapping[str, Any]  # kept alive, since the key has their ids
    findings: capture.Findings = field(default_factory=capture.Findings)
    misses: int = 0  # wrappers that had to compile after all

    @property
    def may_be_shared(self) -> bool:
        has_room = 0 < dynamo.compiled_versions(self.function) <= _MOST_VERSIONS
        return has_room and self.misses < _MOST_MISSES and not self.findings.opaque


_cache: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
clear = _cache.clear


class CompiledForward:
    """A wrapper's compiled call of its module. Its first call chooses the code."""

    def __init__(self, ddp: Any, options: Mapping[str, Any]) -> None:
        self._ddp, self._options = weakref.ref(ddp), options
        self._function: Callable[..., Any] | None = None

    @never_compile
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._function:
            return self._function(*args, **kwargs)
        ddp: Any = self._ddp()
        key = _kind(ddp, self._options), _outline((args[1:], kwargs), 4, values=False)
        earlier = _cache.pop(key, None)
        shared = earlier if earlier and earlier.may_be_shared else _new(ddp, self._options)
        _cache[key], self._function = shared, shared.function
        while len(_cache) > _KINDS:
            _cache.popitem(last=False)
        if watched := model_records.of(ddp):
            watched.capture.share(shared.findings)
        if shared is not earlier:
            return shared.function(*args, **kwargs)
        before = dynamo.compile_count()
        try:
            with dynamo.as_a_first_compile(self._options):
                return shared.function(*args, **kwargs)
        finally:
            shared.misses += dynamo.compile_count() > before


def _new(ddp: Any, options: Mapping[str, Any]) -> _CacheEntry:
    name = f"wrapped_forward_{next(_serial)}"
    code = forward.__code__.replace(co_name=name, co_qualname=name)
    own = _apart_from_others(options, torch_ddp.bucket_caps(ddp))
    function = torch.compile(types.FunctionType(code, globals()), **own)
    _free_unused_code()
    _in_use.append((code, weakref.ref(function)))
    return _CacheEntry(function, options)


def _free_unused_code() -> None:
    """Free the graphs that no wrapper can run any more. A finalizer could do so mid-compile."""
    for each in [each for each in _in_use if each[1]() is None]:
        code_cache.forget(each[0])
        _in_use.remove(each)


def _apart_from_others(options: Mapping[str, Any], caps: tuple[int, ...]) -> dict[str, Any]:
    """Options that keep the frames after a graph break, too, from reusing another's splits."""
    accepted = inspect.signature(torch.compile).parameters
    inductor = options.get("backend", "inductor") == "inductor"
    # Even an isolated compile takes what a plain one has cached, unless the backends differ.
    # Inductor's differ by name. Any other backend would be handed the name as an argument.
    own: dict[str, Any] = {"isolate_recompiles": True}
    own |= {"name": f"ddp_notebook {caps}"} if inductor else {}
    own = {**{key: value for key, value in own.items() if key in accepted}, **options}
    if not inductor:
        backend = dynamo.find_backend(own["backend"])
        own["backend"] = functools.partial(backend)
        if "isolate_recompiles" not in own:  # each new backend would count as one of 8 recompiles
            own["backend"] = _backends.setdefault((id(backend), caps), own["backend"])
    return own


def _kind(ddp: Any, options: Mapping[str, Any]) -> Hashable:
    """What must be equal for two wrappers to share code. Dynamo's guards check the rest."""
    modules = torch_nn.submodules([ddp.module])
    # Dynamo's first compile replaces methods of Module itself.
    classes = {kind for module in modules for kind in type(module).__mro__} - {torch.nn.Module}
    members = (member for kind in classes for member in vars(kind).values())
    plain = (*_PLAIN, dict)
    chosen = {name: _outline(v, 3) if type(v) in plain else id(v) for name, v in options.items()}
    reduced = watched.capture.reduced if (watched := model_records.of(ddp)) else frozenset()
    return (
        frozenset(chosen.items()),
        capture.settings_of(ddp),
        tuple(id(p) in reduced for p in torch_nn.parameters_in(ddp.module)),
        tuple(_outline(module, 3) for module in modules),
        frozenset(each.__code__ for each in members if type(each) is types.FunctionType),
        torch_nn.global_hook_count(),
        dynamo.config_hashes(),
        (torch.is_grad_enabled(), torch.is_autocast_enabled(ddp.device_type)),
        torch.get_autocast_dtype(ddp.device_type),
    )


def _outline(value: Any, depth: int, *, values: bool = True, inside: bool = False) -> Any:
    """Types, shapes and plain values, down to `depth`. It holds no tensor and no module."""
    kind = type(value)
    if kind in _PLAIN:
        return (kind, repr(value)) if values or kind is not float else kind
    if kind is types.FunctionType:
        return value.__code__
    if issubclass(kind, torch.Tensor):
        shape = None if value.is_nested or torch.nn.parameter.is_lazy(value) else value.shape
        return kind, shape, value.dtype, value.device, value.requires_grad
    if depth == 0 or issubclass(kind, type | types.ModuleType):
        return kind
    if inside and issubclass(kind, torch.nn.Module):
        return kind
    if issubclass(kind, list | tuple):
        items: Any = enumerate(value)
    else:
        items = (value if issubclass(kind, dict) else search.attributes(value)).items()
    # A hook's key is a number that no other hook has.
    return kind, tuple(
        (key if type(key) is str else None, _outline(item, depth - 1, values=values, inside=True))
        for key, item in itertools.islice(items, _MOST_ITEMS)
    )
