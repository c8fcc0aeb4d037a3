"""Puts back the modes of this thread that a failed compile can leave changed."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

from ddp_notebook._compat import patches

_C: Any = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda")


@contextlib.contextmanager
def restored_on_error() -> Iterator[None]:
    """If the block raises, leave every context that it entered and did not leave.

    A backend runs the graph to trace it, so it can fail between a context's two calls. The guard of
    `inference_mode` is the worst: freed later with the traceback, it gives the thread the
    compiler's dispatch keys, and every operation fails from then on.
    """
    restore, thread = _saved_state(), threading.get_ident()
    guards: list[Any] = []

    def make_guard(guard_class: Any, enabled: bool) -> Any:
        guard = guard_class(enabled)
        if threading.get_ident() == thread:
            guards.append(guard)
        return guard

    with (
        patches.inference_guard.replaced(lambda kind: functools.partial(make_guard, kind)),
        _C._PreserveDispatchKeyGuard(),
    ):
        try:
            yield
        except BaseException:
            for guard in reversed(guards):
                guard.__exit__(None, None, None)
            restore()
            raise


def _saved_state() -> Callable[[], None]:
    attention = import_module("torch.nn.attention")
    backends, grad = attention._cur_sdpa_kernel_backends(), torch.is_grad_enabled()
    dtypes = {device: torch.get_autocast_dtype(device) for device in _AUTOCAST_DEVICES}
    caches = torch.is_autocast_cache_enabled()
    transforms = _C._functorch.get_dynamic_layer_stack_depth()
    torch.autocast_increment_nesting()
    nesting = torch.autocast_decrement_nesting()

    def restore() -> None:
        while _C._functorch.get_dynamic_layer_stack_depth() > transforms:
            _C._functorch.pop_dynamic_layer_stack()
        torch.set_grad_enabled(grad)
        attention._sdpa_kernel(backends)
        torch.set_autocast_cache_enabled(caches)
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > nesting:
            pass

    return restore
