"""Turns records into JSON and back. Bytes travel beside the text, uncopied.

A record's field that the reader does not know is skipped, and one that the writer did not know
takes its default. Reading makes nothing but containers and the package's own records.
"""

import base64
import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

_KIND = "$"
_PACKAGES = ("records.", "protocol.", "config.")
_PLAIN = frozenset([str, int, float, bool, type(None)])
_COLLECTIONS: dict[str, type] = {each.__name__: each for each in (tuple, set, frozenset)}

Buffer = bytes | bytearray | memoryview


def encode(value: object) -> list[Buffer]:
    """The JSON text, followed by each buffer that it refers to."""
    parts: list[Buffer] = [b""]
    parts[0] = json.dumps(_plain(value, parts), separators=(",", ":")).encode()
    return parts


def decode(parts: Sequence[bytes]) -> Any:
    return json.loads(parts[0], object_hook=functools.partial(_restored, parts))


def dumps(value: object) -> str:
    """One text, for a file. Any bytes are in it."""
    return json.dumps(_plain(value, None), separators=(",", ":"))


def loads(text: str) -> Any:
    return decode([text.encode()])


def _plain(value: Any, parts: list[Buffer] | None) -> Any:
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if record := _layout(kind):
        name, fields = record
        return {_KIND: name} | {each: _plain(getattr(value, each), parts) for each in fields}
    if isinstance(value, dict):
        if _KIND not in value and all(type(key) is str for key in value):
            return {key: _plain(each, parts) for key, each in value.items()}
        return {_KIND: "dict", "items": [_members(item, parts) for item in value.items()]}
    if isinstance(value, Buffer):
        if parts is None:
            return {_KIND: "bytes", "base64": base64.b64encode(value).decode()}
        parts.append(value)
        return {_KIND: "bytes", "part": len(parts) - 1}
    if kind is range:
        return {_KIND: "range", "items": [value.start, value.stop, value.step]}
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {_KIND: name, "items": _members(value, parts)}  # type: ignore[arg-type]
    return _members(value, parts) if kind is list else _foreign(value, parts)


def _members(values: Iterable[Any], parts: list[Buffer] | None) -> list[Any]:
    return [each if type(each) in _PLAIN else _plain(each, parts) for each in values]


def _foreign(value: Any, parts: list[Buffer] | None) -> Any:
    """What else a display may hold, such as a date or NumPy's numbers, as Jupyter would send it."""
    if isinstance(value, str):
        return str.__str__(value)
    from jupyter_client.jsonutil import json_default

    return _plain(json_default(value), parts)


@functools.cache
def _layout(kind: Any) -> tuple[str, tuple[str, ...]] | None:
    """The name and the fields of one of our records, or None for any other type."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    if not name.startswith(tuple(f"ddp_notebook.{each}" for each in _PACKAGES)):
        return None
    name = name.removeprefix("ddp_notebook.")
    if dataclasses.is_dataclass(kind):
        return name, tuple(each.name for each in dataclasses.fields(kind))
    return (name, kind._fields) if issubclass(kind, tuple) else None


@functools.cache
def _record(name: str) -> tuple[Any, frozenset[str]]:
    module, _, own = name.rpartition(".")
    if name.startswith(_PACKAGES):
        kind = getattr(import_module(f"ddp_notebook.{module}"), own, None)
        if isinstance(kind, type) and (layout := _layout(kind)):
            return kind, frozenset(layout[1])
    raise ValueError(f"{name!r:.80} is not a record of this version of ddp_notebook.")


def _restored(parts: Sequence[bytes], found: dict[str, Any]) -> Any:
    if (name := found.get(_KIND)) is None:
        return found
    if name == "bytes":
        return parts[found["part"]] if "part" in found else base64.b64decode(found["base64"])
    if name == "range":
        return range(*found["items"])
    if collection := dict if name == "dict" else _COLLECTIONS.get(name):
        return collection(found["items"])
    kind, fields = _record(name)
    return kind(**{key: value for key, value in found.items() if key in fields})
