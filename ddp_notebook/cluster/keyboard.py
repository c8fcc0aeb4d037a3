"""Context managers that hold or delay SIGINT where a KeyboardInterrupt would corrupt state."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from ddp_notebook.records.errors import InterruptCount

_RETRY_SECONDS = 0.02


class _Counter:
    """A signal handler. One that is installed inside another counts for both."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.interrupts, self._wake = InterruptCount(), wake
        self.outer = signal.getsignal(signal.SIGINT)

    def __call__(self, *_: object) -> None:
        self.interrupts.count += 1
        self._wake()
        if isinstance(self.outer, _Counter):
            self.outer()


@contextlib.contextmanager
def held_interrupts(wake: Callable[[], None] = lambda: None) -> Iterator[InterruptCount]:
    """Within the block, an Interrupt is only counted, and `wake` is called.

    It is raised as the outermost such block ends, unless that ends with an error.
    """
    counter = _Counter(wake)
    with _handled_by(counter):
        yield counter.interrupts
    if counter.interrupts.count and not isinstance(counter.outer, _Counter):
        signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def interrupts_after_imports() -> Iterator[None]:
    """An Interrupt that comes during an import within the block is raised once that has ended.

    A package that was left half imported, as torch may be, cannot be imported again. An Interrupt
    that lands in a finalizer, where Python drops it, is raised again too.
    """
    retries: list[threading.Timer] = []
    pending = False

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal pending
        if not (pending := _innermost_import(frame) is not outer_import):
            raise KeyboardInterrupt
        retry_soon()

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        retry_soon() if unraisable.exc_type is KeyboardInterrupt else outer_hook(unraisable)

    def retry_soon() -> None:
        nonlocal pending
        pending = True
        to_main_thread = [threading.main_thread().ident, signal.SIGINT]
        retries.append(threading.Timer(_RETRY_SECONDS, signal.pthread_kill, to_main_thread))
        retries[-1].start()

    outer_import = _innermost_import(sys._getframe())  # the caller may itself be being imported
    outer_hook = sys.unraisablehook
    with _handled_by(on_interrupt):
        try:
            sys.unraisablehook = on_unraisable
            yield
        finally:
            sys.unraisablehook = outer_hook
            for retry in retries:
                retry.cancel()
                retry.join()
    if pending:
        raise KeyboardInterrupt


def raised_interrupts() -> contextlib.AbstractContextManager[None]:
    """Within the block, an Interrupt is a KeyboardInterrupt again."""
    return _handled_by(signal.default_int_handler)


def _innermost_import(frame: FrameType | None) -> FrameType | None:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame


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
