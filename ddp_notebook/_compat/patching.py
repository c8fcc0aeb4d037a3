"""Helpers that wrap torch's functions, and that keep Dynamo out of ours."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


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


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which gets the original first.

    Where there is no such attribute nothing happens. `features` tells the user what that costs.
    """

    def patch(replacement: Callable[..., Any]) -> None:
        if (original := getattr(owner, name, None)) is None:
            return

        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        functools.update_wrapper(patched, original, assigned=("__name__", "__doc__"), updated=())
        if isinstance(owner, types.ModuleType):  # so that pickle refers to it by name
            patched.__module__, patched.__qualname__ = owner.__name__, name
        # Dynamo breaks its graph at a native function, and must not trace ours in its place.
        native = isinstance(original, types.BuiltinFunctionType)
        setattr(owner, name, (graph_break if native else never_compile)(patched))

    return patch


@contextlib.contextmanager
def attributes_kept(owner: object, *names: str) -> Iterator[None]:
    """After the block, these attributes have the values that they had before it."""
    before = {name: getattr(owner, name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
