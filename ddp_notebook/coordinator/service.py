"""The life of a coordinator's one set of ranks: their start, the calls to them, and their end."""

import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddp_notebook import logs
from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.callers import Caller
from ddp_notebook.coordinator.launch import startup
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.rpc.waiting import WaitLimit
from ddp_notebook.protocol import calls, events
from ddp_notebook.protocol.home import Home
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.jobs import CatchUp
from ddp_notebook.records.launch import Settings
from ddp_notebook.views.output.presenters import presenter_for

if TYPE_CHECKING:
    from ddp_notebook.coordinator.reporting import Reporter
    from ddp_notebook.coordinator.session import Session

# What only running ranks need. It is imported while the agent starts, and so delays nothing.
_LATER = ("jupyter_client.session", "ddp_notebook.coordinator.handlers")
_log = logging.getLogger(__name__)


class Service:
    """The owner of the ranks. `handlers` has the calls that can be made of them just now."""

    def __init__(self, home: Home) -> None:
        self._home, self._stopping = home, threading.Lock()
        self._workers: WorkerGroup | None = None
        self._plan: Plan | None = None
        self._session: Session | None = None
        self._reporter: Reporter | None = None
        self._notebook = CatchUp()  # its folder and its path, for the start
        self._journal: dict[str, str] = {}
        self._journal_is_saved = True
        self._idle_since = time.monotonic()
        self.stopped = ""  # why
        self.handlers: dict[str, Callable[..., Any]] = dict(
            [
                calls.plan.handled_by(self._make_plan),
                calls.launch.handled_by(self._launch),
                calls.attach.handled_by(self._attach),
                calls.store_journal.handled_by(self._store_journal),
                calls.ping.handled_by(lambda: None),
            ]
        )

    @property
    def name(self) -> str:
        return (self._plan and self._plan.settings.name) or ""

    @property
    def is_kept(self) -> bool:
        """Whether there are ranks that outlive their kernel."""
        return bool(self._session and self._session.plan.settings.keep)

    def adopt(self) -> bool:
        """Take over the ranks of a coordinator that was killed. False if none of them lives."""
        from ddp_notebook.coordinator.adoption import adopt

        if (session := adopt(self._home)) is None:
            return False
        self._workers, self._plan = session.workers, session.plan
        with logs.contained("read the journal"):
            if self._home.journal.exists():
                self._journal = json.loads(self._home.journal.read_bytes())
        self._serve(session)
        return True

    def note_changes(self, changes: CatchUp) -> None:
        if self._session:
            self._session.tracker.note(changes)
        else:
            self._notebook = changes

    def standing(self) -> events.Standing:
        return self._session.standing() if self._session else events.Standing()

    def wake(self) -> None:
        if self._workers:
            self._workers.rpc.wake()

    def describe(self, *, whole: bool) -> str:
        """The state of the ranks for a terminal: in a few words, or `whole`."""
        if not (self._reporter and self._plan):
            return "starting"
        left = (self._plan.settings.keep or 0) - (time.monotonic() - self._idle_since)
        return self._reporter.status(left) if whole else self._reporter.summary()

    def last_message(self, why: str) -> events.Closed:
        """What a kernel is told as it loses the ranks. Its cell no longer says that they run."""
        if (session := self._session) is None:
            return events.Closed(why)
        session.cells.stop_showing()
        metrics = session.rpc.transcripts.metrics()
        return events.Closed(why, metrics, session.cells.profile, session.standing())

    def tidy_up_after(self, unfinished: Callable[[], list[Caller]]) -> None:
        """End the pause and the transfer of a kernel that has gone, once its calls have ended."""
        if self._session:
            self._session.tidy_up_after(unfinished)
        self.wake()

    def look_after(self) -> bool:
        """Bring the files up to date. Returns whether kept ranks have been idle for long enough."""
        if self.stopped or not (self._session and self._reporter):
            return False
        with self._stopping, logs.contained(f"write in {self._home.path}", ours=False):
            if not self.stopped:
                self._save(self._session, self._reporter)
        if not (keep := self._session.plan.settings.keep):
            return False
        if (callers.attached and callers.attached.present) or self._session.is_working():
            self._idle_since = time.monotonic()
        return time.monotonic() - self._idle_since > keep

    def stop(self, why: str, *, expired: bool = False) -> bool:
        """End the ranks. Those that have `expired` leave a report. False if some may live on."""
        with self._stopping:
            self.stopped = self.stopped or why
            _log.info("Stopping: %s", why)
            if expired and self._reporter:
                with logs.contained("write the report", ours=False):
                    self._reporter.save(expired=True)
            if self._session:
                self._session.stop(why)
            ended = self._workers.close() if self._workers else True
            if expired:
                self._home.keep_only("connection.json", self._home.report.name)
            elif ended:
                self._home.remove()
            return ended

    def _save(self, session: "Session", reporter: "Reporter") -> None:
        session.save_roster()
        reporter.save_if_due()
        if not self._journal_is_saved:
            self._journal_is_saved = True
            self._home.write(self._home.journal, json.dumps(dict(self._journal)))

    def _make_plan(self, settings: Settings, freed: int, peers: Sequence[str] | None) -> None:
        workers = self._workers = WorkerGroup.new(settings, self._home, peers)
        workers.cwd, workers.path = self._notebook.cwd, self._notebook.path
        logs.write_to(workers.folder, "coordinator")
        groups = startup.launch_agents(settings, workers)
        for name in _LATER:
            import_module(name)
        self._plan = self._starting(
            lambda progress: startup.make_plan(settings, workers, groups, progress, freed)
        )

    def _launch(self) -> Plan:
        from ddp_notebook.coordinator.session import Session

        plan, workers = self._plan, self._workers
        assert plan
        assert workers
        _log.info("Starting %s", plan.headline)
        plan = self._plan = self._starting(functools.partial(startup.launch, plan, workers))
        session = Session(plan, workers, self._home)
        session.save_roster()  # first, so that no ranks are kept which cannot be found
        for host in workers.hosts.all() if plan.settings.keep else ():
            workers.hosts.keep(host, plan.settings.keep or 0)
        self._serve(session)
        return plan

    def _starting(self, work: Callable[[startup.Progress], Plan]) -> Plan:
        """Do a part of the start. An Interrupt only ends waits, so that it leaks no process."""
        assert self._workers
        caller = callers.current()
        presenter = presenter_for({}, caller.area)
        with caller.held_interrupts() as interrupts:
            try:
                with self._workers.rpc.limited(WaitLimit(interrupts, grace=0)):
                    plan = work(lambda stage: presenter.refresh(f"Starting the ranks: {stage} …"))
            except ClusterError:
                if not interrupts.count:
                    raise
            finally:
                presenter.finish()
        if interrupts.count:
            raise KeyboardInterrupt
        return plan

    def _serve(self, session: "Session") -> None:
        from ddp_notebook.coordinator.handlers import handlers_of
        from ddp_notebook.coordinator.reporting import Reporter

        self.handlers = self.handlers | handlers_of(session)
        self._session, self._reporter = session, Reporter(session, self._home)

    def _attach(self) -> tuple[Plan, dict[str, str]]:
        if self._session is None:
            raise ClusterError("These ranks have not started.")
        return self._session.plan, dict(self._journal)

    def _store_journal(self, parts: dict[str, str | None]) -> None:
        merged = self._journal | parts
        self._journal = {key: text for key, text in merged.items() if text is not None}
        self._journal_is_saved = False
