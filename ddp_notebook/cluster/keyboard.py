"""Counting Interrupts instead of raising them."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass
class Presses:
    """How many Interrupts have come."""

    count: int = 0


@contextlib.contextmanager
def held_interrupts(wake: Callable[[], None] = lambda: None) -> Iterator[Presses]:
    """Within the block, an Interrupt tears nothing: it is counted, and `wake` is called."""
    presses = Presses()

    def press(*_: object) -> None:
        presses.count += 1
        wake()

    with _handled_by(press):
        yield presses


@contextlib.contextmanager
def delayed_interrupts() -> Iterator[None]:
    """An Interrupt within the block is raised at its end."""
    with held_interrupts() as presses:
        yield
    if presses.count:
        raise KeyboardInterrupt


def raised_interrupts() -> contextlib.AbstractContextManager[None]:
    """Within the block, an Interrupt is a KeyboardInterrupt again."""
    return _handled_by(signal.default_int_handler)


@contextlib.contextmanager
def _handled_by(handler: Callable[..., object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def interruption(text: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that IPython shows as this text, with no frames of ours."""
    error = KeyboardInterrupt(text)
    vars(error)["_render_traceback_"] = lambda: [f"\x1b[31mKeyboardInterrupt\x1b[0m: {text}"]
    return error
