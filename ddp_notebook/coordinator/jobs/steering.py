"""Pauses the cell in the background between the same two optimizer steps on every rank."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.jobs.cells import Cells
from ddp_notebook.coordinator.jobs.job import Job, State
from ddp_notebook.coordinator.jobs.supervisor import Supervisor
from ddp_notebook.coordinator.rpc.client import Calls, RpcClient
from ddp_notebook.coordinator.rpc.waiting import QUIET_SECONDS
from ddp_notebook.records import requests
from ddp_notebook.records.errors import interruption
from ddp_notebook.records.messages import Paused
from ddp_notebook.records.requests import T
from ddp_notebook.views.output.presenters import presenter_for
from ddp_notebook.views.verdict.text import by_rank

_LOOK_SECONDS = 0.1


class Pause(NamedTuple):
    """A paused job, and what each of its ranks has said."""

    label: str
    job: Job
    ranks: dict[int, Paused]


class _Ending(Exception):
    """The signal that a job is ending, and will not pause."""


@contextlib.contextmanager
def paused(rpc: RpcClient, cells: Cells) -> Iterator[Pause | None]:
    """Within the block, `call_main` reaches the paused ranks. None means that the cell is ending.

    The job is supervised until all its ranks have paused, so a fault on the way is judged as usual.
    """
    run = cells.last
    if not (cells.running and run and (supervisor := run.supervisor)):
        yield None
        return
    job, request = supervisor.job, _Request(rpc, supervisor, run.label)
    workers = [rpc.workers[rank] for rank in job.evidence.chosen]
    with contextlib.ExitStack() as stack:
        stack.callback(rpc.call_side, job.evidence.chosen, requests.resume())
        with contextlib.suppress(_Ending):
            answers = request.pause()
            stack.enter_context(cells.gate)
            request.check()
            stack.callback(_take_up, supervisor, time.monotonic())
            with callers.current().held_interrupts():
                for worker in workers:
                    stack.callback(vars(worker).update, in_pause=False, last_call=worker.last_call)
                    worker.in_pause, worker.last_call = True, None
                rpc.call_main(job.evidence.chosen, requests.ping())  # so each knows of the others
            request.granted = True
        if request.granted:
            yield Pause(run.label, job, answers)
            return
    yield None


def _take_up(supervisor: Supervisor, since: float) -> None:
    supervisor.job.began += time.monotonic() - since  # a pause does not count toward --timeout
    supervisor.poll_afresh()


class _Request:
    """One attempt to pause a job, which says what it waits for."""

    def __init__(self, rpc: RpcClient, supervisor: Supervisor, label: str) -> None:
        self._rpc, self._id, self._job, self._label = rpc, supervisor.id, supervisor.job, label
        self._ranks, self._token = supervisor.job.evidence.chosen, -1
        self._presenter, self._began = presenter_for({}, callers.current().area), time.monotonic()
        self.granted = False

    def pause(self) -> dict[int, Paused]:
        try:
            self._agree_on_a_step()
            self._wait(lambda: len(self._paused()) == len(self._ranks))
        except KeyboardInterrupt:
            raise interruption(f"{self._label} goes on, and nothing was done.") from None
        finally:
            self._presenter.finish()
        return self._paused()

    def check(self) -> None:
        job = self._job
        if job.state is not State.RUNNING or job.outcomes or self._rpc.dead:
            raise _Ending

    def _agree_on_a_step(self) -> None:
        """Pick a step that is ahead of all ranks. If one has passed it by then, pick another."""
        rpc, lead = self._rpc, 1
        while True:
            done = self._answers(rpc.call_side(self._ranks, requests.steps_done(self._id)))
            self._token, step = rpc.new_id(), max(done) + lead
            order = requests.pause_at(self._token, self._id, step, self._ranks)
            in_time = self._answers(rpc.call_side(self._ranks, order))
            if all(in_time):
                return
            rpc.call_side(self._ranks, requests.resume())
            lead *= 2

    def _answers(self, calls: Calls[T]) -> list[T]:
        self._wait(lambda: not calls.waiting)
        return list(calls.results().values())

    def _paused(self) -> dict[int, Paused]:
        said = {rank: self._rpc.workers[rank].paused for rank in self._ranks}
        return {rank: each for rank, each in said.items() if each and each.token == self._token}

    def _wait(self, ready: Callable[[], bool]) -> None:
        def over() -> bool:
            self.check()
            if (seconds := time.monotonic() - self._began) > QUIET_SECONDS:
                self._presenter.refresh(self._status(seconds))
            return ready()

        self._rpc.wait(over, tick=_LOOK_SECONDS)

    def _status(self, seconds: float) -> str:
        where = dict.fromkeys(self._ranks, "running")
        for rank in where.keys() & self._job.latest.keys():
            snapshot = self._job.latest[rank]
            where[rank] = f"{snapshot.activity}\n{snapshot.place}".strip()
        where |= dict.fromkeys(self._paused(), "paused, until the others have made that step")
        return (
            f"Waiting for {self._label} to make an optimizer step and begin the next, for "
            f"{seconds:.0f} s now. Interrupt stops waiting, and leaves it running.\n"
            f"{by_rank(where)}"
        )
