"""One set of running ranks, with the objects that serve them. Calls take turns here."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from ddp_notebook import logs
from ddp_notebook.config.planning import Plan
from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.callers import Caller
from ddp_notebook.coordinator.functions import Functions
from ddp_notebook.coordinator.jobs import steering
from ddp_notebook.coordinator.jobs.cells import Cells
from ddp_notebook.coordinator.jobs.change_tracker import ChangeTracker, PauseTracker
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.recovery import syncing
from ddp_notebook.coordinator.roster import RosterFiles
from ddp_notebook.coordinator.rpc.client import Closed
from ddp_notebook.coordinator.transfers import Transfers
from ddp_notebook.protocol import calls, events
from ddp_notebook.protocol.home import Home
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.launch import RankStatus
from ddp_notebook.records.requests import MainRequest, T
from ddp_notebook.records.verdicts import CellEnding
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.words import ending, ranks_text

_ANSWER_SECONDS = 2.0
_READ_SECONDS = 10.0


class Session:
    """The ranks, once they have started."""

    def __init__(self, plan: Plan, workers: WorkerGroup, home: Home) -> None:
        self.plan, self.workers, self.rpc = plan, workers, workers.rpc
        self.tracker = ChangeTracker(workers)
        self.runner = Runner(plan, workers, self.tracker)
        self.cells = Cells(workers, self.runner)
        self.transfers = Transfers(self.rpc, self.tracker, self.turn)
        self.functions = Functions(self.rpc, self.cells)
        workers.on_free = self.functions.take
        self._files = RosterFiles(home)
        workers.on_spawn, self.runner.on_cell = self._save_quietly, self._files.note_cell
        self._pause: tuple[Runner, contextlib.ExitStack] | None = None
        self._tidying: set[threading.Thread] = set()

    def save_roster(self) -> None:
        self._files.save(self.plan, self.workers, self.runner.replacements, self.tracker.so_far)

    def stop(self, why: str) -> None:
        """End every wait, and with it the running cell's supervision."""
        self.rpc.closed = self.rpc.closed or why
        self.rpc.wake()
        self.resume()
        self.cells.join()

    def standing(self) -> events.Standing:
        new = self.runner.replacements
        must_wait = self.cells.holds_up_others or bool(self._tidying)
        return events.Standing(
            must_wait, frozenset(new.ever), frozenset(new.incomplete), self.cells.states()
        )

    def is_working(self) -> bool:
        """Whether a cell runs and waits for no input, or a thread of the user's trains."""
        if self.cells.running:
            return not self.workers.prompts
        threads = self.rpc.call_side(self.rpc.living, requests.thread_trains())
        return any(threads.results_within(_ANSWER_SECONDS).values())

    def wait_for_turn(self, advised: bool = False) -> None:
        """Wait until no cell runs, and no earlier kernel's call is left."""
        self.cells.wait_for_turn(advised=advised)
        self._await_tidying()

    def turn(self) -> Runner:
        """The runner for this call: that of its pause, or else the usual one once it is free."""
        if not callers.current().call.in_pause:
            self.wait_for_turn()
            return self.runner
        if self._pause is None or self._tidying:
            raise ClusterError("The connection broke, and the run has gone on. Try again.")
        return self._pause[0]

    def pause(self) -> bool:
        """Pause the running cell. If its job ends first and a retry follows, pause that."""
        self._await_tidying()
        while self.cells.running and (run := self.cells.last) and not run.ended:
            tried = run.supervisor
            if self._try_to_pause():
                return True
            self.cells.await_next_job(tried)
        return False

    def _try_to_pause(self) -> bool:
        with contextlib.ExitStack() as stack:
            if pause := stack.enter_context(steering.paused(self.rpc, self.cells)):
                idle = {rank: each.snapshot for rank, each in pause.ranks.items()}
                runner = Runner(self.plan, self.workers, PauseTracker(self.workers), idle)
                stack.callback(
                    lambda: pause.job.stop_without_group() if runner.left_broken else None
                )
                step = pause.job.evidence.steered_at = max(p.step for p in pause.ranks.values())
                callers.current().area.say(f"After step {step:,} of {pause.label}:")
                self._pause = runner, stack.pop_all()
        return pause is not None

    def resume(self) -> None:
        pause, self._pause = self._pause, None
        if pause:
            pause[1].close()

    def tidy_up_after(self, unfinished: Callable[[], list[Caller]]) -> None:
        """Once these calls have ended, end the pause and the transfer of their kernel."""

        def tidy_up() -> None:
            with logs.contained("end what a kernel has left"), contextlib.suppress(Closed):
                self.functions.end_map()
                self.rpc.wait(lambda: all(map(self.cells.is_driven_by, unfinished())))
                self.transfers.drop()
                self.resume()
            self._tidying.discard(thread)
            self.rpc.wake()

        self._tidying.add(thread := threading.Thread(target=tidy_up, daemon=True))
        thread.start()

    def run(self, order: calls.Order, with_output: bool) -> list[calls.Output]:
        runner, cell = self.turn(), order.cell
        work = requests.profile_cell(cell) if order.profile else requests.run_cell(cell)
        run = runner.new_run(work, order.ranks, order.timeout, rank0_first=order.rank0_first)
        run.token, self.functions.caller = order.token, callers.current()
        run.transcript.label, run.transcript.origin = cell.label, order.origin
        if order.background:
            self.cells.start(run)
            return []
        return self.cells.run(run, runner, with_output)

    def wrap(self, names: Sequence[str]) -> None:
        self.turn().run(requests.wrap(names), self.rpc.ranks)

    def debug(self, rank: int | None) -> None:
        self.wait_for_turn(advised=True)
        if rank is None and not self.runner.failed:
            raise ArgumentError(
                "The last %%ddp cell raised no error on any rank. An error's frames are kept until "
                "the next one runs, so run the failing cell again, and then %ddp debug."
            )
        self.runner.run(requests.debug(), [self.runner.failed[0] if rank is None else rank])

    def sync(self, names: Sequence[str], source: int | None) -> list[str]:
        self.wait_for_turn(advised=True)
        self.runner.prepare()
        fresh = self.runner.replacements.empty
        if source is None and fresh and (survivors := set(self.rpc.ranks) - fresh):
            raise ArgumentError(
                f"A new process replaced {ranks_text(fresh)}, so say which rank to copy from: "
                f"add --from {min(survivors)}."
            )
        return syncing.sync(self.rpc, self.runner, names, source or 0)

    def replace(self, ranks: Sequence[int]) -> list[str]:
        if self.cells.running and (run := self.cells.last):  # its thread sees to the deaths
            self.workers.require_controller()
            if run.retries:
                run.retries.refusal = "%ddp restart has replaced a rank"
            self.workers.kill(ranks)
            with contextlib.suppress(RankError):
                self.wait_for_turn()
            if not (self.rpc.dead or self.runner.unfinished):
                return [f"That has ended {run.label}.", *run.notes]
        self.wait_for_turn(advised=True)
        return self.runner.replace(ranks)

    def read(self, request: MainRequest[T]) -> dict[int, T]:
        """The answers of the ranks that have one, without waiting for a cell or another call."""
        is_busy = self.cells.running or callers.current().has_company
        if is_busy:
            asked = self.rpc.call_side(self.rpc.living, requests.between_operations(request))
        else:
            self._await_tidying()
            self.runner.prepare()
            asked = self.rpc.call_main(self.rpc.ranks, request)
        patience = _READ_SECONDS if is_busy else None
        return asked.results_within(patience) or asked.results(patience)

    def if_free(self, rank: int, request: MainRequest[T]) -> T | None:
        """A rank's answer, or None if it cannot give one soon."""
        is_free = rank in self.rpc.living and not (
            self.cells.running or self.rpc.workers[rank].busy
        )
        return (
            self.rpc.call_main([rank] * is_free, request).results_within(_ANSWER_SECONDS).get(rank)
        )

    def overview(self) -> calls.Overview:
        rpc, plan, rows = self.rpc, self.plan, []
        memory = rpc.call_side(rpc.living, requests.memory()).results_within(_ANSWER_SECONDS)
        for rank, device in enumerate(plan.placement.devices):
            worker, host = rpc.workers[rank], plan.nodes[plan.node_of(rank)].name
            state = "busy" if worker.busy else "idle"
            state = f"died: {ending(worker.exit_code)}" if worker.dead else state
            rows.append(RankStatus(rank, host, worker.pid, device, state, memory.get(rank)))
        return calls.Overview(rows, self.last_cell(), self.reminders())

    def reminders(self) -> list[str]:
        """What the ranks are waiting for the user to do."""
        asking = sorted(self.workers.prompts) if self.cells.running else []
        line = f"The cell waits for input on {ranks_text(asking)}. %ddp wait shows the box."
        return [line] * bool(asking) + self.runner.replacements.reminder()

    def last_cell(self) -> CellEnding | None:
        if (run := self.cells.last) and self.cells.running and not run.ended:
            return CellEnding(run.label, "running", "")
        return self.runner.last_cell

    def _await_tidying(self) -> None:
        if self._tidying and not callers.current().is_orphan:  # the tidying waits for those
            self.rpc.wait(lambda: not self._tidying, whom=lambda: "an earlier kernel's last call")

    def _save_quietly(self) -> None:
        with logs.contained("write the roster", ours=False):
            self.save_roster()
