"""Runs the user's cells, for a call or on a thread, and shows the last one again."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.callers import Caller
from ddp_notebook.coordinator.jobs import epilogue
from ddp_notebook.coordinator.jobs.prompts import Prompter
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.jobs.runs import AnyRun
from ddp_notebook.coordinator.jobs.supervisor import Supervisor
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import View
from ddp_notebook.coordinator.rpc.client import Closed
from ddp_notebook.protocol import errors
from ddp_notebook.protocol.calls import Output
from ddp_notebook.protocol.events import CellState
from ddp_notebook.records.errors import ClusterError, InterruptCount, interruption
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.records.series import Event
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.output.presenters import presenter_for

_IN_BACKGROUND = "Running in the background. %ddp wait follows it, and %ddp interrupt stops it."
_FOLLOWING = "Following {}. Interrupt leaves it running, and %ddp interrupt stops it."
_FRAME_SECONDS = 0.1
_SILENT_SECONDS = 0.3  # a shorter wait for a turn shows nothing
_JOIN_SECONDS = 10.0


class Cells:
    """The driver of a session's cells. One whose kernel has gone is in the background from then."""

    def __init__(self, workers: WorkerGroup, runner: Runner) -> None:
        self._workers, self._rpc, self._runner = workers, workers.rpc, runner
        self.last: AnyRun | None = None
        self.profile: Overlap | None = None
        self.gate = threading.Lock()  # while it is held, the last cell is not supervised
        self._idle = threading.Event()
        self._idle.set()
        self._last_in_pause: AnyRun | None = None
        self._interrupts: list[InterruptCount] = []  # of the last cell, and of one in its pause
        self._driver: Caller | None = None  # the call that runs the last cell, in the foreground
        self._area: OutputArea | None = None  # that shows it in the background, until it has ended
        self._bug: BaseException | None = None

    @property
    def running(self) -> bool:
        """Whether the last cell has yet to end, and to show how."""
        return not self._idle.is_set()

    @property
    def holds_up_others(self) -> bool:
        return self.running or bool(self.last and self.last.error_is_owed)

    def is_driven_by(self, caller: Caller) -> bool:
        return self.running and caller is self._driver

    def states(self) -> tuple[CellState, ...]:
        return tuple(run.state for run in (self.last, self._last_in_pause) if run)

    def run(self, run: AnyRun, runner: Runner, with_output: bool) -> list[Output]:
        """Drive a cell on this thread. The runner is another if the last cell is paused for it."""
        caller = callers.current()
        with contextlib.ExitStack() as until_ended:
            with caller.held_interrupts() as interrupts:
                caller.outlives_kernel = True
                if runner is self._runner:
                    self._begin(run, interrupts, caller)
                    until_ended.enter_context(self._ending(run))
                else:
                    self._last_in_pause = run
                    self._rpc.transcripts.mark(Event("now", f"{run.label} ran with --now"))
                    self._interrupts[1:] = [interrupts]
                self._rpc.transcripts.show(run.transcript, caller.area)
                runner.drive(run, interrupts, self.gate if runner is self._runner else None)
            self._close(run)
        return self._result(run, with_output)

    def start(self, run: AnyRun) -> None:
        """Drive a cell on a thread, which shows it under the calling cell."""
        with callers.current().held_interrupts():
            self._runner.advance(run)
            self._begin(run, InterruptCount(), None)
            self._show_here(run)
            threading.Thread(target=self._drive, args=[run], name="cell", daemon=True).start()

    def take_up(self) -> None:
        """Show a running cell under the calling one from now on, or say how the last has ended."""
        area = callers.current().area
        with self._rpc.transcripts.lock:
            if (run := self.last) and not run.ended and self.running:
                area.say(f"{run.label} was running, and goes on here in the background.")
                self._show_here(run)
                return
        self._idle.wait(_JOIN_SECONDS)
        if run and run.error_is_owed and run.verdict:
            area.say(f"{run.label} has failed: {run.verdict.headline}\n%ddp wait shows the report.")
        elif run:
            area.say(f"%ddp wait shows the last cell, {run.label}, again.")

    def stop_showing(self) -> None:
        """Leave the running cell's output as it is now, with no status, since its kernel leaves."""
        with self._rpc.transcripts.lock:
            self._area = None
            if self.last:
                self._rpc.transcripts.stop_showing(self.last.transcript)

    def join(self) -> None:
        """Wait for the last cell's driver to end, once the connections are closed."""
        self._idle.wait(_JOIN_SECONDS)

    def wait_for_turn(self, *, advised: bool = False) -> None:
        """Wait until no cell runs in the background. Raises the error of one that failed, once.

        A call that a report may have `advised` is spared that, if the cell had ended before it.
        """
        if (run := self.last) is None:
            return
        spared = advised and run.ended
        self._await_end(
            f"Waiting for {run.label}, which runs in the background. Interrupt stops waiting. "
            "To act between two of its steps instead, add --now.",
            f"{run.label} goes on in the background. What you have just asked for was not run.",
        )
        owed = run.error_is_owed
        self._settle(run)
        if owed and not spared and (verdict := run.verdict):
            line = f"That was {run.label}, in the background. What you have just asked for was not "
            raise RankError(
                replace(verdict, repairs=(*verdict.repairs, f"{line}run: run it again."))
            )

    def await_next_job(self, ending: Supervisor | None) -> None:
        """Wait until the last cell has another job than this one, or has ended."""
        if (run := self.last) is None:
            return
        self._await_end(
            f"Waiting for {run.label} to end or to begin again. Interrupt stops waiting.",
            f"{run.label} goes on, and nothing was done.",
            lambda: run.supervisor not in (None, ending),
        )

    def wait(self, timeout: float | None, with_output: bool) -> list[Output]:
        """Show the last cell from its start, follow it, and end as it did."""
        if (run := self.last) is None:
            raise ClusterError("No cell has run on these ranks. Start one with %%ddp --background.")
        caller, transcripts = callers.current(), self._rpc.transcripts
        note = _FOLLOWING.format(run.label) if self.running else ""
        with caller.held_interrupts() as interrupts:
            view = transcripts.view(run.transcript, caller.area, note)
            try:
                in_time = self._follow(run, view, interrupts, timeout)
            finally:
                transcripts.finish(view)
        goes_on = f"{run.label} goes on in the background. %ddp interrupt stops it."
        if interrupts.count:
            raise interruption(goes_on if self.running else f"{run.label} had already ended.")
        if not in_time:
            raise TimeoutError(f"It has not ended in {timeout:g} s. {goes_on}")
        if self._bug:
            raise self._bug
        self._settle(run)
        return self._result(run, with_output)

    def interrupt(self) -> str:
        """Stop the cell in the background, as Interrupt does. Returns the report."""
        if not (self.running and (run := self.last)):
            return "No cell is running in the background."
        for interrupts in self._interrupts:
            interrupts.count += 1
        self._rpc.wake()
        self._await_end(
            f"Stopping {run.label} …",
            f"{run.label} is still being stopped. Another %ddp interrupt does not wait for a step.",
        )
        self._settle(run)
        return f"{run.label}: {run.error or 'the cell had already ended'}"

    def _begin(self, run: AnyRun, interrupts: InterruptCount, driver: Caller | None) -> None:
        self._idle.clear()
        self.last, self._last_in_pause, self._bug = run, None, None
        self._interrupts, self._driver, self._area = [interrupts], driver, None

    def _settle(self, run: AnyRun) -> None:
        """Note that this call's result tells of a cell's error, once the kernel can get that."""

        def settle() -> None:
            run.error_is_owed = False
            self._note_end(run)

        if run.error_is_owed and (caller := callers.current()).client:
            settle() if caller.present else caller.client.on_return.append(settle)

    def _note_end(self, run: AnyRun) -> None:
        if run is self.last and not self._runner.unfinished:
            self._runner.on_cell(run.as_ended(self._runner.failed))

    def _show_here(self, run: AnyRun) -> None:
        """In a terminal nothing shows until `wait`."""
        if (area := callers.current().area).is_notebook:
            self._area = area
            self._rpc.transcripts.show(run.transcript, area, _IN_BACKGROUND)

    def _await_end(
        self, status: str, if_interrupted: str, or_until: Callable[[], bool] = lambda: False
    ) -> None:
        if not self.running:
            return
        presenter, began = presenter_for({}, callers.current().area), time.monotonic()

        def ended() -> bool:
            if self.running and time.monotonic() - began > _SILENT_SECONDS:
                asks = " It asks for input: %ddp wait shows the box." * bool(self._workers.prompts)
                presenter.refresh(status + asks)
            return not self.running or or_until()

        try:
            self._rpc.wait(ended, tick=_FRAME_SECONDS)
        except KeyboardInterrupt:
            raise interruption(if_interrupted) from None
        finally:
            presenter.finish()

    def _follow(
        self, run: AnyRun, view: View, interrupts: InterruptCount, timeout: float | None
    ) -> bool:
        prompter = Prompter(self._workers, run.transcript)

        def ended() -> bool:
            self._rpc.transcripts.draw(view)
            if (supervisor := run.supervisor) and not supervisor.job.stops:
                job = supervisor.job
                job.began += prompter.serve(job.busy, interrupts, stopped=False)
            return not self.running or interrupts.count > 0

        return not self.running or self._rpc.wait(ended, timeout, _FRAME_SECONDS)

    def _drive(self, run: AnyRun) -> None:
        with contextlib.suppress(Exception), self._ending(run):
            self._runner.drive(run, self._interrupts[0], self.gate)
            self._close(run)

    @contextlib.contextmanager
    def _ending(self, run: AnyRun) -> Iterator[None]:
        """After the block, show how the last cell has ended if no call waits for it."""
        try:
            yield
        except Closed:
            raise
        except Exception as error:  # the next cell takes the job up
            if not (self._driver and self._driver.present):
                self._bug = errors.as_exception(errors.as_message(error))
                if self._area:
                    self._area.show_error(self._bug)
            raise
        else:
            unseen = not (self._driver and self._driver.present)
            run.error_is_owed = unseen and run.verdict is not None and not run.interrupted
            self._note_end(run)
            self._settle(run)
            if area := self._area:
                run.show_ending(area)
                if failure := run.error:
                    area.show_error(failure)
        finally:
            self._idle.set()
            self._rpc.wake()

    def _close(self, run: AnyRun) -> None:
        measured = epilogue.add_reports(self._rpc, run)
        if run.work.name == "profile_cell":
            self.profile = measured

    def _result(self, run: AnyRun, with_output: bool) -> list[Output]:
        run.show_ending(callers.current().area)
        if error := run.error:
            raise error
        outputs = run.transcript.outputs() if with_output else []
        return [(each.rank, each.text, each.displays) for each in outputs]
