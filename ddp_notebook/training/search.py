"""Searches the user's variables for what they hold, without running any of the user's code."""

import contextlib
import functools
import types
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_notebook._compat import torch_nn
from ddp_notebook.variable_paths import PATH

_DEPTH = 6
_OBJECTS = 3000  # under one variable
_MEMBERS = 256  # a longer container is data
_PER_PARAMETER = 2000  # members, where each may be a pair or a dict for one parameter
_TENSORS = 20_000
_SKIPPED = (int, float, str, bytes, bool, type(None), torch.Tensor, torch.nn.Parameter)
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
_NOT_ENTERED: tuple[type, ...] = (type, types.ModuleType, BaseException, torch.utils.data.Dataset)
_NOT_ENTERED += (
    torch.Tensor,
    Optimizer,
    LRScheduler,
    torch.amp.GradScaler,
    DistributedDataParallel,
)
# IPython's shell and kernel hold the variables themselves, and every widget holds the kernel.
_HOSTS = ("InteractiveShell", "IPythonKernel")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def walk(
    variables: Mapping[str, Any], inside: set[int] | None = None, *, for_tensors: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each variable, then each object inside them under its shortest path, as `runs[0].opt`.

    `inside` collects the ids of all objects that another one holds. A tensor is yielded only if it
    is a variable: see `tensors_held`. `for_tensors` goes wherever a copy of the weights may be, and
    not into modules.
    """
    level = [(name, name, value) for name, value in variables.items()]
    seen, counts = set(map(id, variables.values())), Counter[str]()
    members_of = _tensor_holders if for_tensors else members
    yield from variables.items()
    for _ in range(_DEPTH):
        inner = []
        for name, path, holder in level:
            for suffix, value in members_of(holder) if counts[name] < _OBJECTS else ():
                if type(value) in _SKIPPED:
                    continue
                if inside is not None:
                    inside.add(id(value))
                if id(value) not in seen:
                    seen.add(id(value))
                    counts[name] += 1
                    inner.append((name, path + suffix, value))
                    yield path + suffix, value
        level = inner


def holders(variables: Mapping[str, Any]) -> Iterator[tuple[str, bool, Any]]:
    """Every path to each object that `walk` reaches, and whether that path can be assigned to."""
    yield from ((name, True, value) for name, value in variables.items())
    unspoken: list[str] = []  # paths that Python cannot evaluate, such as those into a closure
    for path, holder in walk(variables):
        hidden = type(holder) is types.FunctionType or issubclass(type(holder), set | frozenset)
        unspoken += [f"{path}.", f"{path}["] * hidden
        frozen = getattr(getattr(type(holder), "__dataclass_params__", None), "frozen", False)
        fixed = frozen or issubclass(type(holder), tuple | types.MethodType | functools.partial)
        for suffix, value in members(holder):
            whole = path + suffix
            spoken = bool(PATH.fullmatch(whole)) and not whole.startswith(tuple(unspoken))
            yield whole, spoken and not fixed, value


def items(value: Any) -> dict[Any, Any]:
    """The members of a dict, list or tuple that may be one for each of a model's tensors."""
    kind: Any = next((k for k in (dict, list, tuple) if issubclass(type(value), k)), None)
    if kind is None or kind.__len__(value) > _TENSORS:
        return {}
    return dict(dict.items(value) if kind is dict else enumerate(kind.__iter__(value)))


def tensors_held(value: Any) -> list[torch.Tensor]:
    """The value if it is a tensor, or else the tensors that are its own members."""
    held = items(value).values() or [member for _, member in _tensor_holders(value)]
    return [each for each in (value, *held) if issubclass(type(each), torch.Tensor)]


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, those in slots included."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found | {name: item for name, _, item in slots(value)}


def slots(value: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, the descriptor and the value of each slot that is set."""
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield name, slot, slot.__get__(value)


def _tensor_holders(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return []
    if issubclass(kind, Optimizer):  # a subclass may keep slow weights beside torch's own state
        own = attributes(value).items()
        return [(f".{name}", each) for name, each in own if name not in ("state", "param_groups")]
    defaults = [(".__defaults__", value.__defaults__)] if kind is types.FunctionType else []
    return [*members(value, _PER_PARAMETER), *defaults]


def members(value: Any, most: int = _MEMBERS) -> list[tuple[str, Any]]:
    """What an object holds directly, each with what it adds to the object's path."""
    kind = type(value)
    if issubclass(kind, _NOT_ENTERED) or any(k.__name__ in _HOSTS for k in kind.__mro__):
        return []
    if issubclass(kind, torch.nn.Module):
        return _module_members(value)
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= most else []
        return [
            (f"[{key!r}]" if type(key) in (str, int) else f"[#{position}]", item)
            for position, (key, item) in enumerate(items)
        ]
    if base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
        items = list(base.__iter__(value)) if base.__len__(value) <= most else []
        return [(f"[{position}]", item) for position, item in enumerate(items)]
    if kind is types.MethodType:
        return [(".__self__", value.__self__)]
    if kind is functools.partial:
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if kind is types.FunctionType:
        found = []
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                found.append((f".{name}", cell.cell_contents))
        return found
    return [(f".{name}", item) for name, item in attributes(value).items()]


def _module_members(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """What a module holds. Its layers count only if it is a container of other models."""
    own, children = vars(module), torch_nn.children(module)
    if children is None or torch_nn.uncompiled(module) is not module:
        return []
    found = [(f".{name}", item) for name, item in own.items() if name not in _MODULE_INTERNALS]
    if issubclass(type(module), torch.nn.ModuleList):
        found += [(f"[{name}]", item) for name, item in children.items()]
    elif issubclass(type(module), torch.nn.ModuleDict) or any(
        isinstance(each, DistributedDataParallel) for each in torch_nn.submodules([module])
    ):
        found += [(_child_path(module, name), item) for name, item in children.items()]
    return found


def _child_path(module: torch.nn.Module, name: str) -> str:
    if name.isidentifier():
        return f".{name}"
    if issubclass(type(module), torch.nn.Sequential):
        return f"[{list(torch_nn.children(module) or ()).index(name)}]"
    return f"[{name!r}]" if issubclass(type(module), torch.nn.ModuleDict) else f".{name}"
