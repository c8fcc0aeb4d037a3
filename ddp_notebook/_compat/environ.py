"""Reads `os.environ` quickly. A plain copy decodes every name and value in Python."""

import os
from collections.abc import Mapping

_last: tuple[object, Mapping[str, str]] = None, {}


def snapshot() -> Mapping[str, str]:
    """The variables as they are now. It is the same object for as long as none changes."""
    global _last
    encoded = getattr(os.environ, "_data", None)
    if encoded is None:  # something has replaced os.environ
        return dict(os.environ)
    if encoded != _last[0]:
        _last = dict(encoded), dict(os.environ)
    return _last[1]
