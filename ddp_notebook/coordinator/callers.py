"""The kernel as the coordinator sees it, and the call that a thread is answering.

Code that shows something, asks the user or looks for an Interrupt does so through `current()`. On a
thread that answers no call, that shows nothing and is never interrupted.
"""

import contextlib
import io
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook.protocol import errors, events
from ddp_notebook.protocol.link import Link
from ddp_notebook.records.errors import InterruptCount
from ddp_notebook.views.output.areas import Bundle, OutputArea

_NAMES_SECONDS = 1.0


@dataclass
class Question:
    """Something that the kernel was asked. Its value stays None if the kernel goes away."""

    number: int
    settled: threading.Event = field(default_factory=threading.Event)
    value: Any = None


class Client:
    """One kernel. It may lose its connection and come back, until it is closed."""

    def __init__(self, name: str, pid: int) -> None:
        self.name, self.pid, self.link = name, pid, Link()
        self.closed = False
        self.callers: dict[int, Caller] = {}  # of its calls that have not ended
        self.on_return: list[Callable[[], None]] = []  # for when it connects again
        self.standing = events.Standing()  # as it knows it
        self._questions: dict[int, Question] = {}
        self._new_number = itertools.count().__next__

    @property
    def present(self) -> bool:
        return self.link.connected and not self.closed

    def send(self, event: object) -> None:
        if not self.closed:
            self.link.send(event)

    def ask(self, event: Callable[[int], object]) -> Question:
        question = Question(self._new_number())
        self._questions[question.number] = question
        self.send(event(question.number))
        if not self.present:
            self.answer(question.number, None)
        return question

    def answer(self, question: int, value: Any) -> None:
        if asked := self._questions.pop(question, None):
            asked.value = value
            asked.settled.set()

    def drop_questions(self) -> None:
        for number in list(self._questions):
            self.answer(number, None)


class CallArea(OutputArea):
    """The output area of the cell that made a call."""

    def __init__(self, client: Client | None, call: events.Call) -> None:
        self._client, self._call = client, call.id
        self.is_notebook, self.rows = call.is_notebook, call.rows
        self.is_headless = call.is_headless

    @property
    def is_behind(self) -> bool:
        return not self._client or self._client.closed or self._client.link.is_behind

    def publish(
        self, data: Bundle, metadata: Bundle, display_id: str | None, *, update: bool
    ) -> None:
        self._send(events.Show(self._call, data, metadata, display_id, update))

    def write(self, text: str, *, stderr: bool = False) -> None:
        self._send(events.Write(self._call, text, stderr))

    def show_error(self, error: BaseException) -> None:
        self._send(events.ShowError(self._call, errors.as_message(error)))

    def _send(self, event: object) -> None:
        if self._client:
            self._client.send(event)


class Caller:
    """One call: who made it, where its output goes, and its Interrupts."""

    def __init__(self, client: Client | None, call: events.Call) -> None:
        self.client, self.call, self.area = client, call, CallArea(client, call)
        self.outlives_kernel = False  # it runs a cell, which goes on if another kernel attaches
        self.is_orphan = False  # its kernel has lost its connection since it was made
        self._pending = False
        self._held: list[InterruptCount] = []
        self._lock = threading.Lock()

    @property
    def present(self) -> bool:
        """Whether a kernel is waiting for this call's end."""
        return bool(self.client and self.client.present)

    @property
    def has_company(self) -> bool:
        """Whether another call of its kernel is under way, as one from another thread may be."""
        return bool(self.client and len(self.client.callers) > 1)

    @property
    def held(self) -> InterruptCount | None:
        """The count of the innermost `held_interrupts` block."""
        return self._held[-1] if self._held else None

    def interrupt(self) -> None:
        """Note an Interrupt, from another thread."""
        with self._lock:
            for each in self._held:
                each.count += 1
            self._pending |= not self._held

    def raise_if_interrupted(self) -> None:
        """Raise KeyboardInterrupt for one that came while they were not held."""
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def held_interrupts(self) -> Iterator[InterruptCount]:
        """Within the block an Interrupt is only counted. An earlier one is raised first."""
        interrupts = InterruptCount()
        with self._lock:
            self._held.append(interrupts)
        try:
            self.raise_if_interrupted()
            yield interrupts
        finally:
            self._held.remove(interrupts)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caller = Caller(None, events.Call(0, "", ()))


_thread = _Thread()
attached: Client | None = None  # set by the server


def current() -> Caller:
    return _thread.caller


@contextlib.contextmanager
def answering(caller: Caller) -> Iterator[None]:
    outer, _thread.caller = _thread.caller, caller
    try:
        yield
    finally:
        _thread.caller = outer


def notebook_names() -> Collection[str]:
    """The variables of the attached notebook, or none unless it answers soon."""
    if attached is None:
        return ()
    (question := attached.ask(events.AskNames)).settled.wait(_NAMES_SECONDS)
    return set(question.value or ())


class KernelStderr(io.TextIOBase):
    """The coordinator's `sys.stderr`. It writes to this thread's cell, or else to any."""

    def write(self, text: str) -> int:
        if client := current().client or attached:
            client.send(events.Write(current().call.id, text, stderr=True))
        return len(text)
