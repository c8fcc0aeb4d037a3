"""Starts a set of ranks, and holds the objects that serve them until they stop."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ddp_notebook import logs
from ddp_notebook.cluster.keeping import attaching, kept, saved_state
from ddp_notebook.cluster.keeping.saved_state import SavedState
from ddp_notebook.cluster.memory_report import with_notebook
from ddp_notebook.cluster.transfer import push_pull
from ddp_notebook.config import container, environment, resources
from ddp_notebook.config.planning import Plan
from ddp_notebook.config.settings import completed
from ddp_notebook.coordinator.jobs import steering
from ddp_notebook.coordinator.jobs.cells import Cells
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker, PauseTracker
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.launch import startup
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.coordinator.rpc.waiting import WaitLimit
from ddp_notebook.records import requests
from ddp_notebook.records.journal import Journal, Step
from ddp_notebook.records.launch import RankStatus, Settings
from ddp_notebook.records.requests import JobRequest, MainRequest, T
from ddp_notebook.records.verdicts import CellEnding
from ddp_notebook.reports.memory import MemoryReport
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.reports.splits import Splits
from ddp_notebook.reports.status import Status
from ddp_notebook.views.frontend import prompt_number
from ddp_notebook.views.words import duration, ending

_log = logging.getLogger(__name__)
_ANSWER_SECONDS = 2.0
_ERRAND_SECONDS = 10.0


class Session:
    """One set of running ranks. `start` and `attach` make one, and so does `Cluster.restart`."""

    def __init__(
        self, plan: Plan, workers: WorkerGroup, follower: ChangeTracker, runner: Runner
    ) -> None:
        self.plan, self.workers, self.rpc = plan, workers, workers.rpc
        self.follower, self.runner = follower, runner
        self.cells = Cells(workers, runner)
        self._journal: Journal | None = None  # the magics' cells, which kept ranks hand on
        self.recorded_step: Step | None = None  # while a magic runs it
        self._in_pause: Runner | None = None

    @classmethod
    def start(
        cls,
        settings: Settings,
        limit: WaitLimit,
        progress: startup.Progress,
        others: int,
        stop_others: Callable[[], None],
    ) -> "Session":
        """Start ranks. `stop_others` ends the previous session's, of which there are `others`.

        It is called as late as possible, so that bad settings leave them running.
        """
        settings = completed(settings)
        environment.refuse_reserved(settings.env)
        freed = others * container.RANK_BYTES
        if not settings.launcher:
            resources.refuse_too_many(settings.n or 0, freed)
        resources.refuse_too_few_descriptors(settings.n or 2)
        if settings.keep:
            settings = replace(settings, name=kept.free_name(settings.name))
        if settings.launcher == "slurm":
            stop_others()  # or the new job might queue behind the old one
        with contextlib.ExitStack() as on_error:
            if record := settings.keep and kept.ClusterFolder.create():
                on_error.callback(record.remove)
            workers = WorkerGroup(settings, record or None)
            on_error.callback(workers.close)
            workers.transport.start()
            with workers.rpc.limited(limit):
                plan = startup.make_plan(settings, workers, progress, freed)
                stop_others()
                logs.write_to(workers.folder, "notebook")
                _log.info("Starting %s", plan.headline)
                follower = ChangeTracker(settings, workers.rpc.transcripts.next_steps)
                follower.started(range(len(plan.placement.devices)))
                startup.launch(plan, workers, progress)
                missing = workers.rpc.call_main(workers.rpc.ranks, requests.missing_features())
                notes = sorted(set().union(*missing.results().values()))
            plan = replace(plan, notes=(*plan.notes, *notes))
            session = cls(plan, workers, follower, Runner(plan, workers, follower))
            if workers.kept:  # first, so that no ranks are kept which cannot be found
                session._write(workers.kept)
            for host in workers.nodes if settings.keep else ():
                workers.hosts.keep(host, settings.keep or 0)
            workers.rpc.save_state = session.save
            session.save()
            on_error.pop_all()
        return session

    @classmethod
    def attach(
        cls,
        record: kept.ClusterFolder,
        limit: WaitLimit,
        progress: startup.Progress,
        *,
        force: bool,
    ) -> "Session":
        """Join kept ranks. A cell that has not ended is left for `Cells.start`."""
        plan, workers, follower, state = attaching.attach(record, limit, progress, force=force)
        session = cls(plan, workers, follower, state.runner)
        session.cells.last, session.cells.profile = state.last, state.profile
        session._journal, workers.rpc.save_state = state.journal, session.save
        session.save()
        return session

    def save(self) -> None:
        """If the ranks are kept, put on disk all that another notebook would need to attach."""
        with self.rpc.transcripts.lock:
            if (record := self.workers.kept) and not (self.rpc.closed or self._in_pause):
                sequel = "If this kernel ends now, %ddp attach may not find the running cell."
                with logs.contained(f"save to {record.path}", sequel, ours=False):
                    self._write(record)

    def _write(self, record: kept.ClusterFolder) -> None:
        workers, rpc = self.workers, self.rpc
        with rpc.transcripts.lock:
            state = SavedState(
                workers.hosts.groups,
                workers.nodes,
                list(rpc.workers.values()),
                workers.engine_info,
                workers.prompts,
                rpc.logs.sizes(rpc.workers),
                rpc.transcripts.store,
                self.follower.known_of_ranks,
                self.runner,
                self.cells.last,
                self.cells.profile,
                self._journal,
            )
            saved_state.save(record, self.plan, workers, state)

    def stop(self) -> None:
        self.rpc.closed = self.rpc.closed or "The ranks were stopped."
        self.rpc.wake()
        self.cells.join()
        self.workers.close()

    def ready(self) -> RpcClient:
        """The client, once any earlier job and its recovery have ended. Raises if they cannot."""
        self.cells.wait_for_turn()
        self.runner.prepare()
        return self.rpc

    @contextlib.contextmanager
    def turn(self, *, now: bool) -> Iterator[Runner]:
        """The runner to use in the block, once no cell runs in the background.

        With `now`, that cell is paused for the block instead. Such a block may be inside another.
        """
        if self._in_pause:
            yield self._in_pause
            return
        with steering.paused(self.rpc, self.cells) if now else contextlib.nullcontext() as pause:
            if pause:
                idle = {rank: each.snapshot for rank, each in pause.ranks.items()}
                follower = PauseTracker(self.plan.settings, dict)
                runner = self._in_pause = Runner(self.plan, self.workers, follower, idle)
                try:
                    step = max(each.step for each in pause.ranks.values())
                    pause.job.evidence.steered_at = step
                    print(f"After step {step:,} of {pause.label}:", flush=True)
                    yield runner
                finally:
                    self._in_pause = None
                    if runner.left_broken:
                        pause.job.stop_without_group()
                return
        self.cells.wait_for_turn()
        yield self.runner

    def keep_journal(self, journal: Journal) -> None:
        """Record in this journal from now on. It starts empty, or with an earlier notebook's."""
        if self._journal:
            journal.take_over(self._journal)
        else:
            journal.clear()
        self._journal = journal

    @contextlib.contextmanager
    def recording(self, step: Step, steering: str) -> Iterator[None]:
        """Take a turn, and record the block as this step, or in a pause as `steering`."""
        journal = self._journal
        assert journal
        with self.turn(now=bool(steering)) as runner:
            if runner is self.runner:
                self.follower.moved = step.epochs
            else:
                step = Step("", command=steering, paused_for=step)
            step.label, journal.running = f"In[{prompt_number()}]", step
            # A cell in the background says how it ended once it has.
            self.recorded_step, before = step, self.cells.last
            try:
                yield
                if self.cells.last is before:
                    step.ending = "finished"
            except KeyboardInterrupt:
                step.ending = "interrupted"
                raise
            finally:
                self.recorded_step, new = None, self.runner.replacements
                if not self.cells.in_background:
                    step.epochs = dict(step.epochs)
                journal.record(step, new.ever, new.incomplete)
                self.save()

    def run_job(self, work: JobRequest[Any], ranks: Sequence[int]) -> None:
        with self.turn(now=False) as runner:
            runner.run(work, ranks)

    def splits(self, name: str | None) -> Splits:
        return Splits(self._read(requests.splits(name)))

    def memory(self) -> MemoryReport:
        uses = self._read(requests.memory_use())
        silent = [rank for rank in self.rpc.ranks if rank not in uses]
        return MemoryReport(
            with_notebook(uses, same_machine=not self.plan.settings.launcher), silent
        )

    def _read(self, request: MainRequest[T]) -> dict[int, T]:
        """The answers of the ranks that have one, without waiting for a cell in the background."""
        if self.cells.in_background:
            calls = self.rpc.call_side(self.rpc.living, requests.between_operations(request))
        else:
            self.runner.prepare()
            calls = self.rpc.call_main(self.rpc.ranks, request)
        patience = _ERRAND_SECONDS if self.cells.in_background else None
        return calls.results_within(patience) or calls.results(patience)

    def replace(self, ranks: Sequence[int]) -> list[str]:
        """Kill these ranks and start others in their place. Returns what to tell the user."""
        if self.cells.in_background and (run := self.cells.last):  # its thread sees to the deaths
            self.workers.require_controller()
            if run.retries:
                run.retries.refusal = "%ddp restart has replaced a rank"
            self.workers.kill(ranks)
            with contextlib.suppress(RankError):
                self.cells.wait_for_turn()
            if not (self.rpc.dead or self.runner.unfinished):
                return [f"That has ended {run.label}.", *run.notes]
        return self.runner.replace(ranks)

    def call_if_free(self, rank: int, request: MainRequest[T]) -> T | None:
        """A rank's answer, or None if it cannot give one soon."""
        free = [rank] if rank in self.rpc.living and not self.rpc.workers[rank].busy else []
        return self.rpc.call_main(free, request).results_within(_ANSWER_SECONDS).get(rank)

    def push(
        self, values: Mapping[str, Any], ranks: Sequence[int], *, now: bool, say: bool = False
    ) -> None:
        with self.turn(now=now) as runner:
            if runner is self.runner:
                runner.prepare()
                runner.update(ranks)
            push_pull.push(self.rpc, values, ranks, say=say)

    def pull(self, names: Sequence[str], rank: int, *, now: bool) -> dict[str, Any]:
        with self.turn(now=now) as runner:
            # When no cell can run, the survivors' work can still be saved.
            if not (rescue := runner.unfinished and rank in self.rpc.living):
                runner.prepare()
            try:
                return push_pull.pull(self.rpc, names, rank, None if rescue else runner.run)
            except BaseException:
                self.follower.note_fault()  # only some ranks may have resharded
                raise

    def keeping_notes(self) -> list[str]:
        """What there is to say of kept ranks: these, and any others."""
        settings, own = self.plan.settings, []
        if settings.keep:
            own.append(
                f"They are kept as {settings.name}: they outlive this kernel, until they have been "
                f"idle for {duration(settings.keep)}.\n%ddp attach joins them, and %ddp stop ends "
                "them."
            )
        return [*own, *kept.others_note()]

    def status(self) -> Status:
        rpc, plan, new, rows = self.rpc, self.plan, self.runner.replacements, []
        memory = rpc.call_side(rpc.living, requests.memory()).results_within(_ANSWER_SECONDS)
        for rank, device in enumerate(plan.placement.devices):
            worker, host = rpc.workers[rank], plan.nodes[plan.node_of(rank)].name
            state = "busy" if worker.busy else "idle"
            state = f"died: {ending(worker.exit_code)}" if worker.dead else state
            rows.append(RankStatus(rank, host, worker.pid, device, state, memory.get(rank)))
        notes, last = [*plan.notes, *self.keeping_notes(), *new.reminder()], self.runner.last_cell
        if self.cells.in_background and (run := self.cells.last):
            last = CellEnding(run.label, "running", "")
        backend, reason = plan.placement.backend, plan.placement.reason
        return Status(rows, backend, reason, notes, last, sorted(new.incomplete))
