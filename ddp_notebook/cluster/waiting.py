"""Waits for a call's result. Meanwhile it shows the call's output, and passes on Interrupts."""

import contextlib
import math
import queue
import time
from collections.abc import Callable
from typing import Generic, Self, cast

from ddp_notebook._compat import ipython
from ddp_notebook.cluster.connection import Connection, Inbox
from ddp_notebook.cluster.keyboard import held_interrupts, raised_interrupts
from ddp_notebook.logs import contained
from ddp_notebook.protocol import calls, errors, events
from ddp_notebook.records.errors import ClusterError, InterruptCount, interruption
from ddp_notebook.records.messages import Answer
from ddp_notebook.records.requests import T
from ddp_notebook.views.frontend import any_shell, has_kernel
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.output.presenters import presenter_for

_TICK_SECONDS = 0.25
_ANSWER_SECONDS = 3.0  # for the coordinator to confirm an Interrupt
_SHUTDOWN_SECONDS = 0.5  # Jupyter interrupts a kernel just before it asks it to shut down
_LEFT = "This kernel is shutting down. The cell goes on, and %ddp attach joins it."


class NoAnswer(ClusterError):
    """The error when the coordinator does not answer in time."""


OnError = Callable[[BaseException], None]


def show(
    event: events.Show | events.Write | events.ShowError, area: OutputArea, on_error: OnError
) -> None:
    with contained("draw the output", "%ddp logs has it."):
        if isinstance(event, events.Show):
            area.publish(event.data, event.metadata, event.display_id, update=event.update)
        elif isinstance(event, events.Write):
            area.write(event.text, stderr=event.stderr)
        else:
            on_error(error := errors.as_exception(event.error))
            area.show_error(error)


def await_connection(connection: Connection, area: OutputArea, seconds: float) -> None:
    """Wait while the connection is being made again. An Interrupt here has sent nothing."""
    presenter, began = presenter_for({}, area), time.monotonic()
    try:
        while connection.is_lost:
            if (waited := time.monotonic() - began) > seconds:
                raise NoAnswer(f"No answer from {_whom(connection)} in {seconds:g} s.")
            presenter.refresh(_reconnecting(connection) if waited > 1 else "")
            time.sleep(0.02)
    finally:
        presenter.finish()


class PendingCall(Generic[T]):
    """A call. `send` sends it, given the inbox for its events, and returns its id."""

    def __init__(
        self,
        connection: Connection,
        send: Callable[[Inbox], int],
        area: OutputArea,
        on_error: OnError,
    ) -> None:
        self._on_error = on_error  # it sees each error before that is raised or shown
        self._connection, self._send, self._area = connection, send, area
        self._number, self._inbox = 0, Inbox()
        self._passed_on = 0  # Interrupts
        self._unconfirmed: tuple[Inbox, float] | None = None  # the last of them, and when
        self._is_kept_cell = False
        self.on_event: Callable[[events.RankIsFree], None] | None = None

    def send(self) -> Self:
        """Send it now, unless that was done. Otherwise `result` does."""
        self._number = self._number or self._send(self._inbox)
        return self

    def result(
        self, seconds: float = math.inf, *, is_kept_cell: bool = False, interruptible: bool = True
    ) -> T:
        """The call's value, or its error. A kept cell goes on if the kernel is shut down.

        An Interrupt that does not make the call fail is raised after it.
        """
        self._is_kept_cell = is_kept_cell
        with held_interrupts(lambda: self._inbox.put(None)) as held:
            try:
                self.send()
                result = self._wait(held if interruptible else InterruptCount(), seconds)
            finally:
                self._connection.forget(self._number)
            if result.error:
                self._on_error(error := errors.as_exception(result.error))
                raise error
            return cast(T, result.value)

    def _wait(self, interrupts: InterruptCount, seconds: float) -> events.Result:
        presenter, deadline = presenter_for({}, self._area), time.monotonic() + seconds
        try:
            while True:
                event = None
                with contextlib.suppress(queue.Empty):
                    event = self._inbox.get(timeout=_TICK_SECONDS)
                if isinstance(event, events.Result):
                    return event
                if isinstance(event, events.AskUser):
                    self._connection.notify(calls.answer(event.question, self._ask(event)))
                elif isinstance(event, events.RankIsFree):
                    self.on_event(event) if self.on_event else None
                elif event:
                    show(event, self._area, self._on_error)
                self._pass_on(interrupts)
                if time.monotonic() > deadline:
                    raise NoAnswer(f"No answer from {_whom(self._connection)} in {seconds:g} s.")
                presenter.refresh(_reconnecting(self._connection) * self._connection.is_lost)
        finally:
            presenter.finish()

    def _pass_on(self, interrupts: InterruptCount) -> None:
        if interrupts.count and not self._passed_on:
            self._leave_if_shutting_down()
        while self._passed_on < interrupts.count and not self._connection.closed:
            self._passed_on += 1
            self._connection.send(calls.interrupt_call(self._number), confirmation := Inbox())
            if not (self._unconfirmed and self._unconfirmed[0].empty()):
                self._unconfirmed = confirmation, time.monotonic()
        if self._unconfirmed and self._unconfirmed[0].empty() and self._inbox.empty():  # noqa: SIM102
            if time.monotonic() - self._unconfirmed[1] > _ANSWER_SECONDS:
                whom = _whom(self._connection)
                raise interruption(f"No answer from {whom}. It gets the Interrupt once it is back.")

    def _leave_if_shutting_down(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while self._is_kept_cell and has_kernel() and time.monotonic() < deadline:
            if ipython.is_shutting_down(any_shell()):
                self._connection.close(_LEFT)
                raise interruption(_LEFT)
            time.sleep(0.01)

    def _ask(self, question: events.AskUser) -> Answer:
        """What the user types. The answer has no id if they interrupt instead."""
        try:
            with raised_interrupts():
                typed = self._area.read(question.prompt, secret=question.secret)
                return Answer(question.question, typed)
        except KeyboardInterrupt:
            self._leave_if_shutting_down()
            return Answer(None)
        except EOFError:
            return Answer(question.question, refusal="The input has ended.")
        except (NotImplementedError, OSError):
            return Answer(
                question.question, refusal="This front end takes no input. Use a variable."
            )


def _whom(connection: Connection) -> str:
    return connection.host or "the coordinator"


def _reconnecting(connection: Connection) -> str:
    if connection.host:
        return f"{connection.host} is out of reach. The ranks go on there. Connecting again …"
    return "The coordinator has ended. Starting another …"
