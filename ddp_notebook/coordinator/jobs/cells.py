"""Runs the user's cells, in the foreground or on a thread, and shows the last one again."""

import threading
import time
from dataclasses import replace

from ddp_notebook import logs
from ddp_notebook.coordinator.jobs import epilogue
from ddp_notebook.coordinator.jobs.prompts import Prompter
from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.jobs.runs import AnyRun
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import View
from ddp_notebook.coordinator.rpc.client import Closed
from ddp_notebook.coordinator.rpc.keyboard import InterruptCount, held_interrupts, interruption
from ddp_notebook.records.effects import merged
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.reports.output import RankOutput
from ddp_notebook.reports.profile import Profile
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.frontend import notebook_shell
from ddp_notebook.views.output.areas import EarlierArea, OutputArea
from ddp_notebook.views.output.presenters import presenter_for

_IN_BACKGROUND = "Running in the background. %ddp wait follows it, and %ddp interrupt stops it."
_FOLLOWING = "Following {}. Interrupt leaves it running, and %ddp interrupt stops it."
_FRAME_SECONDS = 0.1
_SILENT_SECONDS = 0.3  # a shorter wait for a turn shows nothing


class Cells:
    """The driver of a session's cells. It keeps the last one, and a thread for the background."""

    def __init__(self, workers: WorkerGroup, runner: Runner) -> None:
        self._workers, self._rpc, self._runner = workers, workers.rpc, runner
        self.last: AnyRun | None = None
        self.profile: Profile | None = None
        self.in_background = False  # until its thread has shown how it ended
        self.gate = threading.Lock()  # while it is held, that thread does not supervise
        self._interrupts = InterruptCount()
        self._thread: threading.Thread | None = None
        self._bug: Exception | None = None

    @logs.marking_bugs()
    def run(self, run: AnyRun, runner: Runner) -> list[RankOutput]:
        """Drive a cell on this thread. The runner is another if the last cell is paused for it."""
        if runner is self._runner:
            self.last = run
        with held_interrupts(self._rpc.wake) as interrupts:
            runner.drive(run, interrupts, self._rpc.transcripts.view(run.transcript, OutputArea()))
        self._close(run)
        return self._result(run)

    def start(self, run: AnyRun) -> None:
        """Drive a cell on a thread, which shows it under the notebook's running cell.

        In a terminal nothing shows until `wait`.
        """
        area = EarlierArea() if notebook_shell() else None
        with held_interrupts():
            self.last, self.in_background, self._bug = run, True, None
            self._interrupts = InterruptCount()
            view = area and self._rpc.transcripts.view(run.transcript, area, _IN_BACKGROUND)
            self._runner.advance(run)
            self._rpc.send_queued()
            self._thread = threading.Thread(
                target=self._drive, args=[run, view, area], name="ddp_notebook-cell", daemon=True
            )
            self._thread.start()

    def take_up(self) -> None:
        """Go on with the last cell of an earlier notebook, or show how it ended."""
        if (run := self.last) is None:
            return
        if not run.ended:
            print(f"{run.label} was running, and goes on here in the background.", flush=True)
            self.start(run)
        elif run.error_is_owed:
            print(f"{run.label} has failed in the background. %ddp wait shows it.")
        else:
            print(f"%ddp wait shows the last cell, {run.label}, again.")

    def join(self) -> None:
        """Wait for the thread to end, once the connections are closed."""
        if self._thread:
            self._thread.join()

    def wait_for_turn(self) -> None:
        """Wait until no cell runs in the background. Raises the error of one that failed, once."""
        if (run := self.last) is None:
            return
        self._await_end(
            f"Waiting for {run.label}, which runs in the background. Interrupt stops waiting. "
            "To act between two of its steps instead, add --now.",
            f"{run.label} goes on in the background. What you have just asked for was not run.",
        )
        owed, run.error_is_owed = run.error_is_owed, False
        if owed and (verdict := run.verdict):
            line = f"That was {run.label}, in the background. What you have just asked for was not "
            raise RankError(
                replace(verdict, repairs=(*verdict.repairs, f"{line}run: run it again."))
            )

    def wait(self, timeout: float | None) -> list[RankOutput]:
        """Show the last cell from its start, follow it, and end as it did."""
        if (run := self.last) is None:
            raise ClusterError("No cell has run on these ranks. Start one with %%ddp --background.")
        transcripts = self._rpc.transcripts
        note = _FOLLOWING.format(run.label) if self.in_background else ""
        with held_interrupts(self._rpc.wake) as interrupts:
            view = transcripts.view(run.transcript, OutputArea(), note)
            try:
                in_time = self._follow(run, view, interrupts, timeout)
            finally:
                transcripts.finish(view)
        goes_on = f"{run.label} goes on in the background. %ddp interrupt stops it."
        if interrupts.count:
            raise interruption(goes_on if self.in_background else f"{run.label} had already ended.")
        if not in_time:
            raise TimeoutError(f"It has not ended in {timeout:g} s. {goes_on}")
        if self._bug:
            raise self._bug
        run.error_is_owed = False
        return self._result(run)

    def interrupt(self) -> str:
        """Stop the cell in the background, as Interrupt does. Returns the report."""
        if not (self.in_background and (run := self.last)):
            return "No cell is running in the background."
        self._interrupts.count += 1
        self._rpc.wake()
        self._await_end(
            f"Stopping {run.label} …",
            f"{run.label} is still being stopped. Another %ddp interrupt does not wait for a step.",
        )
        run.error_is_owed = False
        return f"{run.label}: {run.error or 'the cell had already ended'}"

    def _await_end(self, status: str, if_interrupted: str) -> None:
        if not self.in_background:
            return
        presenter, began = presenter_for({}), time.monotonic()

        def ended() -> bool:
            if self.in_background and time.monotonic() - began > _SILENT_SECONDS:
                asks = " It asks for input: %ddp wait shows the box." * bool(self._workers.prompts)
                presenter.refresh(status + asks)
            return not self.in_background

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
            return not self.in_background or interrupts.count > 0

        return not self.in_background or self._rpc.wait(ended, timeout, _FRAME_SECONDS)

    def _drive(self, run: AnyRun, view: View | None, area: EarlierArea | None) -> None:
        try:
            self._runner.drive(run, self._interrupts, view, self.gate)
            run.error_is_owed = run.verdict is not None and not run.interrupted
            self._close(run)
            if area:
                run.show_ending(area)
                if error := run.error:
                    area.show_error(error)
        except Closed as closed:
            if area:
                area.warn(str(closed))
        except Exception as error:  # the next cell takes the job up
            logs.mark_as_bug(error)
            self._bug = error
            if area:
                area.show_error(error)
        finally:
            self.in_background = False
            self._rpc.wake()

    def _close(self, run: AnyRun) -> None:
        if run.on_end:
            outcomes = map(run.outcomes.get, run.ranks)
            run.on_end(run.ending, merged([each.effects if each else None for each in outcomes]))
        profile = epilogue.add_reports(self._rpc, run)
        if run.work.name == "profile_cell":
            self.profile = profile
        if run is self.last:
            self._rpc.save_state()

    def _result(self, run: AnyRun) -> list[RankOutput]:
        run.show_ending(OutputArea())
        if error := run.error:
            raise error
        return run.transcript.outputs()
