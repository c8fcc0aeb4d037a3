"""Lets the notebook's threads use the ranks one at a time, in the order in which they asked."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from ddp_notebook.records.errors import interruption
from ddp_notebook.views.output.areas import RunningArea
from ddp_notebook.views.output.presenters import presenter_for

_TICK_SECONDS = 0.5
_WAITING = "Waiting for another thread's call to the ranks. Interrupt stops waiting."


class Turns:
    """A queue of threads. The first has the turn, and may take it again within its own."""

    def __init__(self) -> None:
        self._queue, self._changed = deque[int](), threading.Condition()

    @property
    def is_mine(self) -> bool:
        with self._changed:
            return bool(self._queue) and self._queue[0] == threading.get_ident()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        if self.is_mine:
            yield
            return
        try:
            with self._changed:
                self._queue.append(threading.get_ident())
            if not self.is_mine:
                self._wait()
            yield
        finally:
            with self._changed, contextlib.suppress(ValueError):  # an Interrupt came first
                self._queue.remove(threading.get_ident())
                self._changed.notify_all()

    def _wait(self) -> None:
        presenter = presenter_for({}, RunningArea())
        is_main = threading.current_thread() is threading.main_thread()
        try:
            with self._changed:
                while not self._changed.wait_for(lambda: self.is_mine, _TICK_SECONDS):
                    presenter.refresh(_WAITING * is_main)
        except KeyboardInterrupt:
            raise interruption(
                "Nothing was done. Another thread's call goes on, and %ddp interrupt stops that."
            ) from None
        finally:
            presenter.finish()
