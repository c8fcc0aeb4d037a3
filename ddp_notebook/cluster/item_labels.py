"""Names calls and the items of a map, for progress, errors and their runs on the chart."""

import numbers
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

_CHARS = 40  # of one value
_FIELDS = 4


def labels(name: str, items: Sequence[Any], used: Counter[str]) -> list[str]:
    """A name for each item, such as "fit(0.1)", that is not yet in `used`. It adds them there.

    Of dicts it shows the fields that differ. What has no short text is named by its position.
    """
    keys, found = _differing_keys(items), []
    for position, item in enumerate(items):
        if keys and isinstance(item, Mapping):
            text = ", ".join(f"{key}={_brief(item.get(key))}" for key in keys)
        else:
            text = _brief(item)
        found.append(_unused(f"{name}({text or f'item {position}'})", used))
    return found


def call_label(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], used: Counter[str]
) -> str:
    """A name such as "fit(lr=0.1)", with the arguments that have a short text. As for `labels`."""
    texts = []
    for argument in (*args, kwargs):
        if isinstance(argument, Mapping):
            texts += [f"{key}={_brief(argument[key])}" for key in _differing_keys([argument])]
        elif text := _brief(argument):
            texts.append(text)
    return _unused(f"{name}({', '.join(texts[: 2 * _FIELDS])})", used)


def _unused(label: str, used: Counter[str]) -> str:
    used[label] += 1
    return label if used[label] == 1 else f"{label} #{used[label]}"


def _differing_keys(items: Sequence[Any]) -> list[str]:
    texts: dict[str, set[str]] = {}
    for item in (each for each in items if isinstance(each, Mapping)):
        for key, value in item.items():
            if isinstance(key, str) and (text := _brief(value)):
                texts.setdefault(key, set()).add(text)
    return ([key for key, own in texts.items() if len(own) > 1] or list(texts))[:_FIELDS]


def _brief(value: Any, depth: int = 0) -> str:
    """A value's short text, or nothing if it has none."""
    if value is None or isinstance(value, numbers.Integral):
        text = str(value)
    elif isinstance(value, numbers.Real):
        text = f"{float(value):.4g}"
    elif isinstance(value, str | os.PathLike):
        text = " ".join(str(value)[-4 * _CHARS :].split())
    elif isinstance(value, tuple | list) and len(value) <= _FIELDS and not depth:
        text = ", ".join(parts) if all(parts := [_brief(each, 1) for each in value]) else ""
    else:
        return ""
    return text if len(text) <= _CHARS else f"…{text[1 - _CHARS :]}"  # paths differ at their end
