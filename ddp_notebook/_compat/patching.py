"""Applies patches to torch's functions, and keeps Dynamo out of ours."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
missing: set[str] = set()  # a line for each patch's target that was not found


def never_compile(function: F) -> F:
    """Keep Dynamo out of a function and its callees, without importing Dynamo.

    While a compiled model runs, Dynamo compiles any Python frame that starts, signal handlers
    and hooks included.
    """
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def graph_break(function: F) -> F:
    """As `never_compile`, and a compiled caller breaks its graph to call it."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return never_compile(function)


class Patch:
    """A change to functions of another package. `patches.py` has every one.

    `purpose` completes "ddp_notebook cannot", which the user reads if a target has gone. A target
    is written ``module:attribute``, and its module is imported only when the patch is applied.
    """

    def __init__(self, purpose: str, *targets: str) -> None:
        self.purpose, self.targets = purpose, targets

    def places(self) -> list[tuple[Any, str]]:
        """The owner and the name of each target that exists. The others are reported, once."""
        found = []
        for target in self.targets:
            module, _, path = target.partition(":")
            owner, _, name = path.rpartition(".")
            try:
                pkgutil.resolve_name(target)
                found.append((pkgutil.resolve_name(f"{module}:{owner}"), name))
            except (ImportError, AttributeError):
                line = (
                    f"ddp_notebook cannot {self.purpose}, since {module}.{path} is missing with "
                    f"torch {torch.__version__}. Upgrade ddp_notebook, or use an earlier torch."
                )
                if line not in missing:
                    missing.add(line)
                    print(line, file=sys.stderr)
        return found

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """From now on, have each call go to `wrapper`, which gets the original first."""
        for owner, name in self.places():
            setattr(owner, name, _wrapped(owner, name, wrapper))

    def replace(self, make: Callable[[Any], Any]) -> None:
        """From now on, have ``make(original)`` in place of each target."""
        for owner, name in self.places():
            setattr(owner, name, make(getattr(owner, name)))

    @contextlib.contextmanager
    def replaced(self, make: Callable[[Any], Any]) -> Iterator[None]:
        """As `replace`, within the block."""
        before = [(owner, name, vars(owner)[name]) for owner, name in self.places()]
        try:
            self.replace(make)
            yield
        finally:
            for owner, name, original in before:
                setattr(owner, name, original)


def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(owner, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    functools.update_wrapper(patched, original, assigned=("__name__", "__doc__"), updated=())
    if isinstance(owner, types.ModuleType):  # so that pickle refers to it by name
        patched.__module__, patched.__qualname__ = owner.__name__, name
    if name == "__init__" and isinstance(original, types.FunctionType):
        vars(patched)["__signature__"] = inspect.signature(original)  # frameworks read it
    # Dynamo breaks its graph at a native function, and must not trace ours in its place.
    native = isinstance(original, types.BuiltinFunctionType)
    native |= hasattr(original, "_torchdynamo_disable")  # an earlier wrapper of one
    return (graph_break if native else never_compile)(patched)


def after_import(module: str, action: Callable[[], None]) -> None:
    """Call `action` once a module has been imported, if it ever is. That may take seconds."""

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path, target) if name == module else None
            if spec and spec.loader:
                run = spec.loader.exec_module

                def exec_module(imported: Any) -> None:
                    run(imported)
                    action()

                vars(spec.loader)["exec_module"] = exec_module
            return spec

    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, Finder())


@contextlib.contextmanager
def attributes_kept(owner: object, *names: str) -> Iterator[None]:
    """After the block, these attributes have the values that they had before it."""
    before = {name: getattr(owner, name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
