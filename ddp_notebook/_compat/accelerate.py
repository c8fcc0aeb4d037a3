"""Adapters for the private parts of Hugging Face's Accelerate."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def state_set_aside() -> Iterator[None]:
    """Within the block Accelerate finds out afresh how many processes there are, and then forgets.

    It keeps that for the whole process, in dicts that all its objects share.
    """
    earlier = {name: dict(state) for name, state in _shared_states().items()}
    _replace({})
    try:
        yield
    finally:
        _replace(earlier)


def _replace(contents: dict[str, dict[str, Any]]) -> None:
    for name, state in _shared_states().items():
        state.clear()
        state.update(contents.get(name, {}))


def _shared_states() -> dict[str, dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState") if module else ()
    return {name: getattr(module, name)._shared_state for name in names}
