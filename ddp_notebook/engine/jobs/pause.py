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
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook import channel
from ddp_notebook._compat.patching import graph_break, never_compile
from ddp_notebook.engine.jobs.iterations import Iteration, Model
from ddp_notebook.engine.runtime.interrupts import Interrupts, outside_the_cell
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.jobs import Outcome
from ddp_notebook.records.messages import Reply
from ddp_notebook.records.requests import MainRequest
from ddp_notebook.training import cuda_graphs, model_records
from ddp_notebook.training.data import passes
from ddp_notebook.training.model_records import DDPRecord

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


class PauseController:
    """The step count and the pause.

    `suspend(token, step)` puts the job aside, and tells the notebook. `rejoin(token, ranks)` raises
    unless all the ranks can go on.
    """

    def __init__(
        self,
        interrupts: Interrupts,
        suspend: Callable[[int, int], AbstractContextManager[None]],
        rejoin: Callable[[int, Sequence[int]], None],
        handle: Callable[[MainRequest[Any]], Any],
    ) -> None:
        self._rejoin = rejoin
        self._interrupts, self._suspend, self._handle = interrupts, suspend, handle
        self._main, self._pid = threading.main_thread().ident, os.getpid()
        self._order: _Order | None = None
        self.paused = False
        # Is given the function to call if the step that has just ended is undone.
        self.log_undo: Callable[[Callable[[], None]], None] = lambda _: None
        self.begin_job(-1)
        model_records.before_forward.append(self.before_forward)
        passes.before_batch.append(self._before_batch)

    def begin_job(self, job: int) -> None:
        self._steps, self._job = 0, job
        self._between_steps = False
        self._iteration = Iteration()
        self._last_pass: passes.Pass | None = None
        self._training_pass: passes.Pass | None = None

    def note_failure(self) -> None:
        """The job has failed, so the batches since its last step were not trained on."""
        if self._training_pass:
            self._training_pass.note_cut_short()
        if self._last_pass and self._last_pass.may_be_trained_on:  # its forward may not have come
            self._last_pass.note_cut_short()

    def steps(self) -> int:
        return self._steps

    def steps_done(self, job: int) -> int:
        return self._steps if job == self._job else 0

    def pause_at(self, token: int, job: int, step: int, ranks: Sequence[int]) -> bool:
        if not (self._order and self._order.token == token):  # a kept rank may be asked twice
            self.resume()
            self._order = _Order(token, job, step, ranks)
        return (
            self.steps_done(job) < step
        )  # read after the order is in place, so it cannot be missed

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

    def before_forward(self, model: Model) -> None:
        if self._is_the_job() and torch.is_grad_enabled():
            if self._at_boundary() and isinstance(model, DDPRecord) and _was_wrapped_again(model):
                raise RuntimeError(_WRAPPED_AGAIN)
            self._iteration.note_forward(model)
            self._training_pass = self._last_pass

    @graph_break
    def _before_batch(self, record: passes.Pass) -> None:
        if self._is_the_job():
            self._last_pass = record
            if record is self._training_pass:  # and not one that a rank evaluates on by itself
                self._at_boundary()

    @never_compile
    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        """A hook for all optimizers. Register it last, so that the others have counted the step."""
        if torch.compiler.is_compiling() or not self._is_the_job():
            return
        if self._iteration.ends_with(optimizer):
            self._steps += 1
            self._between_steps = True
            if self._training_pass:
                self.log_undo(self._training_pass.note_step())
            if not self._iteration.has_models:
                self._at_boundary()

    def _is_the_job(self) -> bool:
        return threading.get_ident() == self._main and not self.paused

    def _at_boundary(self) -> bool:
        """Pause if that was asked for, and return whether it was."""
        order, first, self._between_steps = self._order, self._between_steps, False
        if not (order and first and (order.job, order.step) == (self._job, self._steps)):
            return False
        if os.getpid() != self._pid or cuda_graphs.capturing():
            return False
        self.paused = True
        try:
            with self._suspend(order.token, order.step):
                outside_the_cell(lambda: self._serve(order))
        finally:
            self.paused = False
        self._interrupts.check()  # the notebook stops a job whose group it could not repair
        if order.last_id >= 0:  # then every rank has paused, and has been sent a request
            self._rejoin(order.token, order.ranks)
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
    own = set(map(id, model.parameters))
    later = (each for each in model_records.live() if each.made > model.made and not each.forwards)
    return model.replaced or any(not own.isdisjoint(map(id, each.parameters)) for each in later)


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
