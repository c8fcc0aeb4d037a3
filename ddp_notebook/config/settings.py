"""Validates and parses the user's arguments, before anything is started or changed."""

import math
import operator
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Settings, backend_refusal
from ddp_notebook.views.words import UNITS, duration

Numbers = int | str | Iterable[int]
HostList = str | Iterable[str] | Mapping[str, int | None]

NCCL_MODES = ("recover", "crash", "block")
LAUNCHERS = ("ssh", "slurm", "mpi")
_HOST = re.compile(r"((?:\w[\w.-]*@)?\w[\w.-]*)(?::([1-9]\d{0,3}))?", re.ASCII)
_OPTION = re.compile(r"[A-Za-z][\w-]*(\.\w+)?", re.ASCII)
_OWN_NAMES = ("rank", "local_rank", "world_size", "device")
_DEVICE = re.compile(r"(cpu|cuda|xpu|mps|hpu|npu)(:\d+)?|\d+")
_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_LONGEST_RANGE = 100_000


def checked(**keywords: Any) -> Settings:
    """Turn `start`'s keywords into `Settings`. Raises ArgumentError, naming a bad one."""
    if unknown := sorted(keywords.keys() - (known := vars(Settings()))):
        raise ArgumentError(f"There is no setting {unknown[0]!r}. Choose from {', '.join(known)}.")
    raw = Settings(**keywords)
    if (n := raw.n) is not None and (n := integer(n, "-n")) < 1:
        raise ArgumentError(f"-n {n}: there must be at least one rank.")
    if (mode := raw.nccl_errors) not in (None, *NCCL_MODES):
        raise ArgumentError(f"--nccl-errors {mode}: choose from {', '.join(NCCL_MODES)}.")
    if raw.backend and (why := backend_refusal(raw.backend)):
        raise ArgumentError(f"--backend {raw.backend}: {why}")
    variables = {key: str(value) for key, value in dict(raw.env or {}).items()}
    for key, value in variables.items():
        if not key or "=" in key or "\0" in key + value:
            raise ArgumentError(
                f"--env {key!r} cannot be an environment variable. Write NAME=VALUE."
            )
    if raw.launcher not in (None, *LAUNCHERS):
        raise ArgumentError(f"--launcher {raw.launcher}: choose from {', '.join(LAUNCHERS)}.")
    python = None if raw.python is None else os.fspath(raw.python)
    if python is not None and not re.fullmatch(r"[^-:\s][^\0\n]*", python):
        raise ArgumentError(f"--python {python!r}: give the path of an interpreter on the hosts.")
    if raw.name is not None and not (isinstance(raw.name, str) and _NAME.fullmatch(raw.name)):
        raise ArgumentError(
            f"--name {raw.name!r}: use letters, digits, dots and dashes, as in gpt-2."
        )
    return replace(
        raw,
        keep=_duration(raw.keep),
        n=n,
        gpus=None if raw.gpus is None else numbers(raw.gpus, "--gpus"),
        device=raw.device and raw.device.lower(),
        backend=raw.backend and raw.backend.lower(),
        collective_timeout=seconds(raw.collective_timeout, "--collective-timeout"),
        env=variables,
        hosts=None if raw.hosts is None else _hosts(keywords["hosts"]),
        launcher_options=dict(_option(*pair) for pair in dict(raw.launcher_options or {}).items()),
        python=python,
    )


def completed(settings: Settings) -> Settings:
    """Fill in the launcher that the settings imply. Raises ArgumentError if they conflict."""
    settings = replace(settings, launcher=settings.launcher or ("ssh" if settings.hosts else None))
    if settings.name and not settings.keep:
        raise ArgumentError(f"--name {settings.name} is for kept ranks. Add --keep 12h.")
    if settings.launcher == "ssh" and not settings.hosts:
        raise ArgumentError("--launcher ssh needs hosts, as in --hosts a:2,b:2.")
    if not settings.launcher and (settings.python or settings.launcher_options):
        raise ArgumentError(
            "--python and --launcher-option are for other hosts. Add --hosts or --launcher."
        )
    for key, value in settings.launcher_options.items():
        # mpiexec takes a value as a word of its own, where these would be a flag or a new program.
        if settings.launcher == "mpi" and value.startswith(("-", ":")) and "." not in key:
            raise ArgumentError(
                f"--launcher-option {key}={value}: mpiexec would misread that value."
            )
    return settings


def as_flags(settings: Settings) -> str:
    """The flags of `%ddp start` that give these settings."""
    words = []
    for name, value in vars(settings).items():
        flag = {"n": "-n", "launcher_options": "--launcher-option"}.get(name)
        flag = flag or f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            words += [word for key, each in value.items() for word in (flag, f"{key}={each}")]
        elif name == "hosts" and value:
            words += [flag, ",".join(f"{host}:{n}" if n else host for host, n in value)]
        elif name == "keep" and value:
            words += [flag, duration(value)]
        elif value is not None:
            words += [flag, ",".join(map(str, value)) if name == "gpus" else str(value)]
    return shlex.join(words)


def _duration(value: object) -> float | None:
    """Seconds, from a number of them or from text such as "12h"."""
    if value is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*)([dhms])", value) if isinstance(value, str) else None
    found = float(match[1]) * UNITS[match[2]] if match else value
    if isinstance(found, bool) or not (isinstance(found, int | float) and 0 < found < math.inf):
        raise ArgumentError(f"--keep {value}: give a time with its unit, such as 90s, 30m or 12h.")
    return float(found)


def _hosts(value: HostList) -> tuple[tuple[str, int | None], ...]:
    if isinstance(value, Mapping):
        value = [name if n is None else f"{name}:{n}" for name, n in value.items()]
    found = []
    for entry in value.split(",") if isinstance(value, str) else value:
        if not (match := _HOST.fullmatch(str(entry).strip())):
            raise ArgumentError(
                f"--hosts: cannot read {entry!r}. Write names, with or without their numbers of "
                "ranks, as in a:2,me@b:2."
            )
        found.append((match[1], int(match[2]) if match[2] else None))
    names = [name for name, _ in found]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"--hosts {','.join(names)}: name each host once.")
    return tuple(found)


def _option(key: str, value: object) -> tuple[str, str]:
    if not (isinstance(key, str) and _OPTION.fullmatch(key)) or re.search(r"[\0\r\n]", str(value)):
        raise ArgumentError(
            f"--launcher-option {key!r}={value!r}: write NAME=VALUE on one line, with no dash "
            "before the name, as in partition=gpu."
        )
    return key, str(value)


def refuse_with_now(now: bool, **flags: object) -> None:
    """Raise if any of these flags of a cell, which cannot go with `--now`, is given with it."""
    for flag in (name for name, given in flags.items() if now and given):
        raise ArgumentError(f"--now and --{flag} do not go together. Leave one of them out.")


def seconds(value: float | None, flag: str) -> float | None:
    """Check that `value` is None or a positive, finite duration."""
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ArgumentError(f"{flag} {value!r}: give a number of seconds above 0.")
    return value


def numbers(value: Numbers, flag: str) -> tuple[int, ...]:
    """One number, several, or text like ``0,2-3``, in the order given."""
    if isinstance(value, str):
        found = [number for part in value.split(",") for number in _span(part, value, flag)]
    else:
        items = value if isinstance(value, Iterable) else [value]
        found = [integer(item, flag) for item in items]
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


def variable_names(names: Iterable[object]) -> list[str]:
    """Check that these are several names, and not the objects themselves. Drops repeats."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ArgumentError(f"Give a list of names, such as ['model'], not {names!r:.60}.")
    found = []
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"Give a variable's name, such as 'model', not {name!r:.60}.")
        found.append(name)
    return list(dict.fromkeys(found))


def without_own_names(values: Mapping[str, Any], world_size: int) -> dict[str, Any]:
    """Drop a pushed `device` or `world_size` that stands for the one that each rank has already.

    Raises ArgumentError for any other value that would overwrite a rank's predefined variable.
    """
    for name in set(_OWN_NAMES) & set(values):
        value = values[name]
        plain = type(value).__name__ in ("device", "str", "int")
        if name == "device" and plain and _DEVICE.fullmatch(str(value)):
            continue
        if name != "world_size" or not plain or value != world_size:
            raise ArgumentError(
                f"Each rank has its own {name}, which {name} = {value!r:.60} would overwrite. "
                f"Nothing was pushed. Use another name: my_{name} = {name}, and then "
                f"%ddp push my_{name}"
            )
    return {name: value for name, value in values.items() if name not in _OWN_NAMES}


def integer(value: Any, flag: str) -> int:
    """Check that `value` is a whole number."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{flag}: {value!r} is not a whole number.")
    return operator.index(value)


def retry_count(value: Any) -> int:
    """Check that `value` is a number of retries."""
    if (count := integer(value, "--retries")) < 0:
        raise ArgumentError(f"--retries {count}: give 0 or more.")
    return count


def _span(part: str, text: str, flag: str) -> range:
    ends = [end.strip() for end in part.split("-")]
    if len(ends) <= 2 and all(end.isdecimal() and len(end) < 10 for end in ends):
        span = range(int(ends[0]), int(ends[-1]) + 1)
        if 0 < len(span) <= _LONGEST_RANGE:
            return span
    raise ArgumentError(f"{flag} {text}: cannot read {part!r}. Write numbers like 0,2-3.")


def merged(old: Settings, new: Settings) -> Settings:
    """`new`, with what it leaves out taken from `old` unless the two would contradict."""
    if new.gpus or new.device:
        old = replace(old, gpus=None, device=None, backend=None, n=None if new.gpus else old.n)
    if new.hosts:
        old = replace(old, n=None)
    if new.launcher and new.launcher != old.launcher:
        old = replace(old, hosts=None, launcher_options={})
    elif new.n and not new.hosts and old.hosts:
        old = replace(old, hosts=tuple((name, None) for name, _ in old.hosts))
    given = {name: value for name, value in vars(new).items() if value}
    options = {**old.launcher_options, **new.launcher_options}
    return replace(old, **{**given, "env": {**old.env, **new.env}, "launcher_options": options})
