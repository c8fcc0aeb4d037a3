"""Keeps our threads away from the GPU while the user captures a CUDA graph.

In the default mode, even querying an event from another thread spoils the capture.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from ddp_notebook._compat import patches

_changed = threading.Condition()
_captures: set[int] = set()  # the ids of the graphs
_readers: list[None] = []


def capturing() -> bool:
    return bool(_captures)


@contextlib.contextmanager
def reading() -> Iterator[bool]:
    """Yields whether the GPU may be used. If so, no capture begins until the block has ended."""
    with _changed:
        allowed = not _captures
        _readers.append(None)
    try:
        yield allowed
    finally:
        with _changed:
            _readers.pop()
            _changed.notify_all()


@functools.cache
def install() -> None:
    @patches.capture_begin.wrap
    def begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            with _changed:
                _captures.add(id(graph))
                _changed.wait_for(lambda: not _readers)
            original(graph, *args, **kwargs)
        except BaseException:
            _captures.discard(id(graph))
            raise

    @patches.capture_end.wrap
    def end(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(graph, *args, **kwargs)
        finally:
            _captures.discard(id(graph))
