"""Checking arguments before anything is touched."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Settings

Numbers = int | str | Iterable[int]

NCCL_MODES = ("recover", "crash", "block")
_LONGEST_RANGE = 100_000


def checked(
    n: int | None = None,
    gpus: Numbers | None = None,
    device: str | None = None,
    backend: str | None = None,
    nccl_errors: str | None = None,
    collective_timeout: float | None = None,
    env: Mapping[str, object] | None = None,
) -> Settings:
    """`start`'s keywords as settings, or an error that names the bad one."""
    if n is not None and (n := _whole(n, "-n")) < 1:
        raise ArgumentError(f"-n {n}: there must be at least one rank.")
    if nccl_errors not in (None, *NCCL_MODES):
        raise ArgumentError(f"--nccl-errors {nccl_errors}: choose from {', '.join(NCCL_MODES)}.")
    variables = {key: str(value) for key, value in (env or {}).items()}
    for key, value in variables.items():
        if not key or "=" in key or "\0" in key + value:
            raise ArgumentError(
                f"--env {key!r} cannot be an environment variable. Write NAME=VALUE."
            )
    return Settings(
        n=n,
        gpus=None if gpus is None else numbers(gpus, "--gpus"),
        device=device and device.lower(),
        backend=backend and backend.lower(),
        nccl_errors=nccl_errors,
        collective_timeout=seconds(collective_timeout, "--collective-timeout"),
        env=variables,
    )


def seconds(value: float | None, flag: str) -> float | None:
    """A positive, finite duration."""
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ArgumentError(f"{flag} {value!r}: give a number of seconds above 0.")
    return value


def numbers(value: Numbers, flag: str) -> tuple[int, ...]:
    """One number, several, or text like ``0,2-3``, in the order given."""
    if isinstance(value, str):
        found = [number for part in value.split(",") for number in _span(part, value, flag)]
    else:
        found = [_whole(item, flag) for item in (value if isinstance(value, Iterable) else [value])]
    if not found:
        raise ArgumentError(f"{flag} is empty. Give at least one number, such as 0.")
    return tuple(found)


def chosen_ranks(value: Numbers | None, world_size: int, flag: str = "--ranks") -> list[int]:
    """The ranks meant by `value`, sorted. None means all."""
    if value is None:
        return list(range(world_size))
    ranks = sorted(set(numbers(value, flag)))
    for rank in ranks:
        if not 0 <= rank < world_size:
            have = "The only rank is 0" if world_size == 1 else f"Choose from 0-{world_size - 1}"
            raise ArgumentError(f"{flag}: there is no rank {rank}. {have}.")
    return ranks


def _whole(value: Any, flag: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{flag}: {value!r} is not a whole number.")
    return operator.index(value)


def _span(part: str, text: str, flag: str) -> range:
    ends = [end.strip() for end in part.split("-")]
    if len(ends) <= 2 and all(end.isdecimal() and len(end) < 10 for end in ends):
        span = range(int(ends[0]), int(ends[-1]) + 1)
        if 0 < len(span) <= _LONGEST_RANGE:
            return span
    raise ArgumentError(f"{flag} {text}: cannot read {part!r}. Write numbers like 0,2-3.")
