"""torch's settings for a whole process that change results, which a new rank takes from a peer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_FLAGS = (  # under torch.backends
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
)


def read() -> dict[str, Any]:
    values = {}
    for name, get, _ in _settings():
        # torch refuses to read TF32's older flags once the newer ones have been set.
        with contextlib.suppress(RuntimeError):
            values[name] = get()
    return values


def write(values: dict[str, Any]) -> None:
    """Set those that differ, so that torch's older and newer flags are mixed only as they were."""
    for name, _, assign in _settings():
        if name in values and read().get(name) != values[name]:
            assign(values[name])


def _settings() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    yield "dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "matmul", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield "determinism", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    for flag in _FLAGS:
        *path, name = flag.split(".")
        owner = functools.reduce(getattr, path, torch.backends)
        yield flag, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
