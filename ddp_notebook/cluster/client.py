"""Makes the kernel's calls, and handles what the coordinator sends outside of any."""

import contextlib
import math
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ddp_notebook import own_copy
from ddp_notebook.cluster import waiting
from ddp_notebook.cluster.connection import Connection, Dial, Inbox, Lost, Replaced
from ddp_notebook.cluster.controls import Controls
from ddp_notebook.cluster.waiting import PendingCall
from ddp_notebook.cluster.widget_relay import WidgetRelay
from ddp_notebook.protocol import calls, events
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.jobs import CatchUp
from ddp_notebook.records.launch import Settings
from ddp_notebook.records.requests import Request, T
from ddp_notebook.views.frontend import notebook_names
from ddp_notebook.views.output.areas import EarlierArea, OutputArea, RunningArea, redirected
from ddp_notebook.views.output.presenters import STATUS_CHARS

AnyCall = Request[Literal["quick", "coordinator"], T]
# Gives what has changed in the notebook, once. So it is called only when that will be sent.
Look = Callable[[], CatchUp | None]


class Client:
    """The caller of a coordinator. `listener` hears of each `Standing`, `Closed` and `Replaced`."""

    def __init__(
        self,
        dial: Dial,
        listener: Callable[[Any], None],
        controls: Controls,
        *,
        host: str = "",
        force: bool = False,
    ) -> None:
        self.connection = Connection(dial, self._on_event, host=host, force=force)
        self.settings = Settings()  # with which this kernel starts agents for the coordinator
        self.in_pause = False
        self._controls = controls
        self._listener, self._widgets = listener, WidgetRelay()
        self._background: tuple[int, OutputArea] | None = None  # a call that may show more later
        self._with_status: events.Show | None = None  # that call's latest display, if it has one
        self._end_launch: dict[int, Callable[[], None]] = {}

    def call(self, request: AnyCall[T], look: Look | None = None) -> T:
        return self.begin(request, look).result()

    def call_within(self, seconds: float, request: AnyCall[T]) -> T:
        return self.begin(request, seconds=seconds).result(seconds)

    def begin(
        self,
        request: AnyCall[T],
        look: Look | None = None,
        *,
        seconds: float = math.inf,
        shows_later: bool = False,
    ) -> PendingCall[T]:
        """A call to send. One that `shows_later` goes on showing under its cell after its end."""
        area = redirected.get() or RunningArea()

        def keep_area(number: int) -> None:
            if shows_later and area.is_notebook:
                self._background = number, EarlierArea()

        def send(inbox: Inbox) -> int:
            how = {"is_notebook": area.is_notebook, "rows": area.rows, "in_pause": self.in_pause}
            how["is_headless"] = area.is_headless
            changes = look() if look and not self.in_pause else None
            return self.connection.send(request, inbox, keep_area, changes=changes, **how)

        if self.connection.is_lost:
            waiting.await_connection(self.connection, area, seconds)
        return PendingCall(self.connection, send, area, self._controls.note_call(request.name))

    def forget_background(self) -> None:
        """Note that another cell begins, so that nothing more is for the one in the background."""
        self._background = None

    def _on_event(self, event: Any) -> None:
        if isinstance(event, events.Show | events.Write | events.ShowError | events.AskUser):
            self._route(event)
        elif isinstance(event, events.RankIsFree):
            if inbox := self.connection.inbox(event.call):
                inbox.put(event)
            else:  # the call was given up
                self.connection.notify(calls.give_item(event.rank, None, ""))
        elif isinstance(event, events.Widget):
            notify, rank = self.connection.notify, event.rank
            self._widgets.take(event.message, lambda reply: notify(calls.widget(rank, reply)))
        elif isinstance(event, events.AskNames):
            names = [name for name in notebook_names() if isinstance(name, str)]
            self.connection.notify(calls.answer(event.question, names))
        elif isinstance(event, events.Launch):
            threading.Thread(target=self._launch, args=[event], daemon=True).start()
        elif isinstance(event, events.EndLaunch):
            self._end_launch.get(event.question, lambda: None)()
        else:
            self._listener(event)
            self._tell_background(event)

    def _route(self, event: events.Show | events.Write | events.ShowError | events.AskUser) -> None:
        """Give an output to its own cell. An update or a warning may go through any other."""
        number, background = self._background or (None, None)
        fits_any = event.update if isinstance(event, events.Show) else not event.call
        inbox = self.connection.inbox(event.call)
        if isinstance(event, events.AskUser):
            inbox.put(event) if inbox else None
        elif background and event.call == number:
            waiting.show(event, background, self._controls.note_ending)
            self._note_status(event)
        elif inbox := inbox or (self.connection.inbox() if fits_any else None):
            inbox.put(event)
        elif background and fits_any:
            waiting.show(event, background, self._controls.note_ending)
        elif isinstance(event, events.Write) and fits_any:
            sys.stderr.write(event.text)

    def _note_status(self, event: object) -> None:
        if isinstance(event, events.Show) and STATUS_CHARS in event.metadata:
            self._with_status = event
        elif isinstance(event, events.Show) and (last := self._with_status):
            self._with_status = None if event.display_id == last.display_id else last

    def _erase_status(self, area: OutputArea) -> None:
        """Take away the line that says a cell is running, since its coordinator never will."""
        last, self._with_status = self._with_status, None
        if last:
            text = last.data["text/plain"][: -last.metadata[STATUS_CHARS]].rstrip("\n")
            area.publish({"text/plain": text}, {}, last.display_id, update=True)

    def _tell_background(self, event: object) -> None:
        """Say under a cell in the background why its output has stopped, or have it go on."""
        standing = self.connection.standing
        is_running = any(cell.ending == "running" for cell in standing.cells)
        if not (self._background and (is_running or isinstance(event, Replaced))):
            return
        area, host = self._background[1], self.connection.host
        if isinstance(event, Lost) and host:
            area.warn(f"{host} is out of reach. The run goes on there, and its output will follow.")
        elif isinstance(event, events.Closed):
            self._background = None
            self._erase_status(area)
            area.warn(event.why)
        elif isinstance(event, Replaced):
            self._erase_status(area)

            def move_area(number: int) -> None:
                self._background = number, area

            with contextlib.suppress(ClusterError):
                number = self.connection.send(calls.take_up(), Inbox(), move_area, is_notebook=True)
                self.connection.forget(number)

    def _launch(self, order: events.Launch) -> None:
        from ddp_notebook.coordinator.launch import launchers

        boot = order.boot | {"home": own_copy.ROOT}
        with tempfile.TemporaryDirectory() as folder:
            try:
                command = launchers.over_ssh(boot, self.settings, order.host, Path(folder, "log"))
                self._end_launch[order.question] = command.terminate
                command.wait()
                ending = command.failure()
            except ClusterError as error:
                ending = str(error)
        self._end_launch.pop(order.question, None)
        self.connection.notify(calls.answer(order.question, ending))
