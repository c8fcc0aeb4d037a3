"""Notices threads of the user's that train, whose steps belong to no cell."""

import sys
import threading
import time
import weakref
from types import CodeType

import torch

from ddp_notebook._compat import torch_frames
from ddp_notebook.engine.runtime.stacks import stack_of
from ddp_notebook.engine.runtime.tracebacks import frames
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.steps.listener import StepListener

_IDLE_SECONDS = 30.0  # without a forward, after which a thread no longer trains
_THREADS_AND_POOLS = ("threading", "concurrent.", "multiprocessing.", "ipykernel.")


class TrainingThreads(StepListener):
    """The threads, other than the main one, that have run a DDP or FSDP model with gradients."""

    def __init__(self) -> None:
        self._tasks = weakref.WeakKeyDictionary[threading.Thread, CodeType]()  # what each runs
        self._main, self._last_forward = threading.main_thread().ident, 0.0

    @property
    def alive(self) -> bool:
        """Whether one is still in the function that trains, and has not gone idle there."""
        for thread, task in self._tasks.copy().items():
            codes = [each.code for each in stack_of(thread.ident or 0)] if thread.is_alive() else []
            recent = time.monotonic() - self._last_forward < _IDLE_SECONDS
            if task in codes and (recent or any(map(torch_frames.is_in_a_step, codes))):
                return True
        return False

    def on_forward(self, model: Model) -> None:
        if threading.get_ident() == self._main:
            return
        thread = threading.current_thread()
        # Autograd's own threads, which may run a checkpointed forward, look like dummies.
        own = isinstance(thread, threading._DummyThread)
        if not own and torch.is_grad_enabled():
            stack = [(f.f_globals.get("__name__", ""), f.f_code) for f in frames(sys._getframe())]
            tasks = (
                code for module, code in stack[::-1] if not module.startswith(_THREADS_AND_POOLS)
            )
            self._tasks[thread] = next(tasks)
        if not own and thread in self._tasks:
            self._last_forward = time.monotonic()
