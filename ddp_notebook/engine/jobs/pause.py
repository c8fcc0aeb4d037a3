"""Pauses a job between two optimizer steps, and answers the notebook's requests meanwhile.

Each rank only counts its steps. The notebook picks a number that none has reached, so they agree
with no collective. The pause comes as the next step begins, after the scheduler, the scaler and
whatever else the loop does: when it asks our loader for a batch, or else at the model's forward.
Where several models train in turn, as in a GAN, a step is over once each has been stepped.
"""

import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_notebook import channel
from ddp_notebook.engine.jobs.state import JobStack
from ddp_notebook.engine.jobs.suspension import JobSuspender
from ddp_notebook.engine.runtime.interrupts import Interrupts, outside_the_cell
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.messages import Reply
from ddp_notebook.records.requests import MainRequest
from ddp_notebook.training import cuda_graphs, model_records
from ddp_notebook.training.data import passes
from ddp_notebook.training.model_records import DDPRecord, Model
from ddp_notebook.training.steps.listener import StepListener

_WRAPPED_AGAIN = (
    "A --now cell has wrapped this model again, but the old wrapper's forward had begun, and would "
    "not average its gradients. The run has stopped between two steps. Run its cell again."
)
_NO_AWAIT = "A --now cell cannot await. Put the work in a function that is not async."


@dataclass
class _Order:
    token: int
    job: int
    step: int
    ranks: Sequence[int]
    requests: queue.SimpleQueue[MainRequest[Any] | None] = field(default_factory=queue.SimpleQueue)
    last_id: int = -1


class PauseController(StepListener):
    """A listener that pauses the job at the iteration which the notebook has named.

    The side thread gives the orders. `handle` answers a request, on the paused main thread.
    """

    def __init__(
        self,
        jobs: JobStack,
        interrupts: Interrupts,
        suspender: JobSuspender,
        handle: Callable[[MainRequest[Any]], Any],
    ) -> None:
        self._jobs, self._interrupts = jobs, interrupts
        self._suspender, self._handle = suspender, handle
        self._main, self._pid = threading.main_thread().ident, os.getpid()
        self._order: _Order | None = None

    def steps_done(self, job: int) -> int:
        state = self._jobs.outermost
        return state.steps.clock.iterations if job == state.number else 0

    def pause_at(self, token: int, job: int, step: int, ranks: Sequence[int]) -> bool:
        if not (self._order and self._order.token == token):  # a kept rank may be asked twice
            self.resume()
            self._order = _Order(token, job, step, ranks)
        # This is read after the order is in place, so the step cannot be missed.
        return self.steps_done(job) < step

    def in_pause(self, request: MainRequest[Any]) -> None:
        if (order := self._order) is None:
            refusal = ClusterError("the connection broke, and the run has gone on. Try again.")
            nanny.send(channel.failed(request.id, refusal))
        elif request.id > order.last_id:
            order.last_id = request.id
            order.requests.put(request)

    def resume(self) -> None:
        order, self._order = self._order, None
        if order:
            order.requests.put(None)

    def on_batch(self, record: passes.Pass) -> None:
        if record is self._jobs.current.batches.training:  # not one that a rank evaluates on
            self._at_boundary()

    def on_forward(self, model: Model) -> None:
        has_paused = torch.is_grad_enabled() and self._at_boundary()
        if has_paused and isinstance(model, DDPRecord) and _was_wrapped_again(model):
            raise RuntimeError(_WRAPPED_AGAIN)

    def on_step_end(self) -> None:
        job = self._jobs.current
        job.between_steps = True
        if not job.steps.clock.iteration.has_models:
            self._at_boundary()

    def _at_boundary(self) -> bool:
        """Pause if that was asked for, and return whether it was."""
        if threading.get_ident() != self._main:
            return False
        job = self._jobs.current
        order, first, job.between_steps = self._order, job.between_steps, False
        if not (order and first and order.job == job.number):
            return False
        if order.step != job.steps.clock.iterations:
            return False
        if os.getpid() != self._pid or cuda_graphs.capturing():
            return False
        with self._suspender.suspended(order.token, order.step):
            outside_the_cell(lambda: self._serve(order))
        self._interrupts.check()  # the notebook stops a job whose group it could not repair
        if order.last_id >= 0:  # then every rank has paused, and has been sent a request
            self._suspender.rejoin(order.token, order.ranks)
        return True

    def _serve(self, order: _Order) -> None:
        while request := order.requests.get():
            try:
                value = _completed(self._handle(request))
                if self._order is not order and isinstance(value, Outcome) and value.failure:
                    lost = "A --now cell failed after its kernel had gone:"
                    print(lost, value.failure.traceback, sep="\n", file=sys.stderr)
                nanny.send(Reply(request.id, value))
            except BaseException as error:
                nanny.send(channel.failed(request.id, error))


def _was_wrapped_again(model: DDPRecord) -> bool:
    later = (each for each in model_records.live() if each.made > model.made and not each.forwards)
    return model.replaced or any(model.parameter_ids & each.parameter_ids for each in later)


def _completed(value: Any) -> Any:
    """A handler's result. A coroutine is run here, since the event loop is in the paused job."""
    if not isinstance(value, Coroutine):
        return value
    try:
        value.send(None)
        while True:
            value.throw(RuntimeError(_NO_AWAIT))
    except StopIteration as end:
        return end.value
