"""The kernel's side of one set of ranks: its calls take turns, and go into the journal."""

import contextlib
import functools
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ddp_notebook.cluster.client import AnyCall, Client
from ddp_notebook.cluster.connection import Dial, Replaced
from ddp_notebook.cluster.controls import Controls, new_slot
from ddp_notebook.cluster.journal_parts import JournalParts
from ddp_notebook.cluster.keeping import kept
from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.cluster.notebook_changes import NotebookChanges
from ddp_notebook.cluster.turns import Turns
from ddp_notebook.cluster.waiting import NoAnswer
from ddp_notebook.config.planning import Plan
from ddp_notebook.logs import contained
from ddp_notebook.protocol import calls, events
from ddp_notebook.protocol.home import Home
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.journal import Journal, Step
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.records.requests import T
from ddp_notebook.records.series import Series
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.status import Status
from ddp_notebook.views.frontend import prompt_number, request_id
from ddp_notebook.views.words import duration

_ANSWER_SECONDS = 5.0


class Session:
    """One coordinator's ranks. `starting` makes one, with `plan` and `changes`.

    `home` is the coordinator's folder, or for one on another `host`, the folder that names it.
    """

    plan: Plan
    changes: NotebookChanges

    def __init__(self, home: Home, dial: Dial, *, host: str = "", force: bool = False) -> None:
        self.home, self.controls = home, Controls(self)
        self.client = Client(dial, self._listen, self.controls, host=host, force=force)
        self.connection = self.client.connection
        self._turns = Turns()
        self.item_labels = Counter[str]()  # so that no map or call takes an earlier one's runs
        self._last_message = events.Closed("")
        self._journal: Journal | None = None  # the magics' cells, which kept ranks hand on
        self._parts = JournalParts()
        self._recorded_step: Step | None = None  # while a magic runs it
        self._unended: dict[str, Step] = {}  # by the token of its cell

    @property
    def closed(self) -> str:
        """Why no call can be made any more, or nothing."""
        return self.connection.closed

    @property
    def has_journal(self) -> bool:
        return self._journal is not None

    @property
    def folder(self) -> ClusterFolder:
        return ClusterFolder(self.home.path)

    def call(self, request: AnyCall[T]) -> T:
        return self.client.call(request)

    def call_if_quick(self, request: AnyCall[T]) -> T | None:
        """The result, or None unless the coordinator answers soon."""
        with contextlib.suppress(NoAnswer):
            return (
                None
                if self.connection.is_lost
                else self.client.call_within(_ANSWER_SECONDS, request)
            )
        return None

    def call_after_changes(self, request: AnyCall[T], *, advised: bool = False) -> T:
        """Take a turn, tell the coordinator what has changed in the notebook, and make the call."""
        with self.turn(now=False, advised=advised):
            return self.client.call(request, self.changes.look)

    @contextlib.contextmanager
    def turn(self, *, now: bool, advised: bool = False) -> Iterator[None]:
        """Wait for other threads' turns and for the cell in the background, or with `now` pause it.

        Such a block may be inside another. `advised` is as for `calls.wait_for_turn`.
        """
        client = self.client
        if not (now or self._turns.is_mine) and self.connection.standing.must_wait:
            client.call(calls.wait_for_turn(advised))  # first, so that `now` can still get a turn
        with self._turns.taken():
            if client.in_pause or not self.connection.standing.must_wait:
                yield
                return
            try:
                client.in_pause = now and client.call(calls.pause())
                if not client.in_pause:
                    client.call(calls.wait_for_turn(advised))
                yield
            finally:
                client.in_pause = False
                if now:
                    self._resume()

    def _resume(self) -> None:
        if self.connection.is_lost:
            self.connection.notify(calls.resume())  # it is sent once the connection is back
            return
        with contextlib.suppress(ClusterError):
            call = self.client.begin(calls.resume(), seconds=_ANSWER_SECONDS)
            call.result(_ANSWER_SECONDS, interruptible=False)

    def run(
        self,
        order: calls.Order,
        *,
        now: bool,
        on_event: Callable[[events.RankIsFree], None] | None = None,
    ) -> list[RankOutput]:
        with self.turn(now=now):
            order = replace(order, token=secrets.token_hex(6), origin=request_id())
            step = self._recorded_step
            if not self.client.in_pause:
                self.client.forget_background()
            if step:
                step.end("finished")  # it counts as that for as long as it runs
                step.token, self._unended[order.token] = order.token, step
                self._hand_on_journal()
            slot = new_slot() if order.background else None  # above the cell's output
            try:
                request = calls.run(order, not (step or order.cell.function))
                look = functools.partial(self.changes.look, order.cell.code)
                call = self.client.begin(request, look, shows_later=order.background)
                call.on_event = on_event
                outputs = call.result(is_kept_cell=bool(self.plan.settings.keep))
            finally:
                self._note_unsent()
            self.controls.offer_stop(slot)
        return [RankOutput(*each) for each in outputs]

    def metrics(self) -> list[Series]:
        return self._last_message.metrics if self.closed else self.call(calls.metrics())

    def profile(self) -> Overlap | None:
        return self._last_message.profile if self.closed else self.call(calls.profile())

    def status(self) -> Status:
        found, placement = self.call(calls.overview()), self.plan.placement
        notes = [*self.plan.notes, *self.keeping_notes(), *found.notes]
        unsynced = sorted(self.connection.standing.unsynced)
        how = placement.backend, placement.reason
        return Status(found.ranks, *how, notes, found.last_cell, unsynced)

    def keeping_notes(self, *, has_attached: bool = False) -> list[str]:
        """What there is to say of kept ranks: these, and any others."""
        settings, own = self.plan.settings, []
        if settings.keep:
            own.append(
                f"They are kept as {settings.name}: they outlive this kernel, until they have been "
                f"idle for {duration(settings.keep)}.\n"
                + "%ddp attach joins them, and " * (not has_attached)
                + "%ddp stop ends them."
            )
        return [*own, *kept.others_note()]

    def inherit_journal(self, parts: dict[str, str]) -> None:
        """Take the journal of the kernel that had these ranks before."""
        with contained("read the earlier kernel's cells", "%ddp export will lack them."):
            journal = self._journal = self._parts.restore(parts)
            standing = self.connection.standing
            tokens = {cell.token for cell in standing.cells}
            steps = [*journal.runs, *filter(None, [journal.running])]
            self._unended = {s.token: s for s in steps if s.token in tokens or s is journal.running}
            self._listen(standing)
            self._note_unsent()

    def keep_journal(self, journal: Journal) -> None:
        """Record in this journal from now on. It starts empty, or with an earlier notebook's."""
        if self._journal:
            journal.take_over(self._journal)
        else:
            journal.clear()
        self._journal = journal

    def refresh_journal(self) -> None:
        """Learn how the cell in the background has ended, if it has."""
        if self._unended:
            with contextlib.suppress(ClusterError):
                self.call_if_quick(calls.ping())

    @contextlib.contextmanager
    def recording(self, step: Step, steering: str, *, advised: bool) -> Iterator[None]:
        """Take a turn, and record the block as this step, or in a pause as `steering`."""
        journal = self._journal
        assert journal
        with self.turn(now=bool(steering), advised=advised):
            if self.client.in_pause:
                step = Step("", command=steering, paused_for=step)
            step.label, journal.running = step.label or f"In[{prompt_number()}]", step
            self._recorded_step = step
            try:
                yield
                if not step.token:  # a cell says itself how it has ended
                    step.ending = "finished"
            except KeyboardInterrupt:
                step.ending = "interrupted"
                raise
            finally:
                self._recorded_step, standing = None, self.connection.standing
                journal.record(step, standing.replaced, standing.unsynced)
                self._hand_on_journal()

    def _hand_on_journal(self) -> None:
        if self.plan.settings.keep and self._journal:
            with contained("hand on the cells", "After %ddp attach, %ddp export may lack some."):
                self.connection.notify(calls.store_journal(self._parts.changes(self._journal)))

    def _note_unsent(self) -> None:
        """A step whose cell the coordinator does not know was refused before it ran."""
        known = {cell.token for cell in self.connection.standing.cells}
        if known or not self.connection.standing.must_wait:  # else it is new, and has yet to say
            for token in self._unended.keys() - known:
                self._unended.pop(token).end("raised")

    def _listen(self, event: Any) -> None:
        """Take news from the coordinator, on the connection's thread."""
        if isinstance(event, events.Standing):
            for cell in (each for each in event.cells if each.ending != "running"):
                if step := self._unended.pop(cell.token, None):
                    step.epochs = cell.epochs
                    step.end(cell.ending, cell.effects)
        elif isinstance(event, events.Closed):
            kept.ours.discard(self.home.path)
            self._last_message = self._last_message if self._last_message.why else event
        elif isinstance(event, Replaced):
            self.changes.tell_again()
            self._parts.tell_again()
