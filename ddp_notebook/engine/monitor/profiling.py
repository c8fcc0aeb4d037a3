"""`%%ddp --profile`: runs torch's profiler over a few of a cell's steps."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from ddp_notebook._compat import dynamo, kineto, torch_ddp
from ddp_notebook.engine.state.variables import Variables
from ddp_notebook.records.profiles import RankProfile
from ddp_notebook.training import tracing, watching
from ddp_notebook.training.watching import Watched

STEPS = 20


class Profiler:
    """A profiler of the first DDP model that trains within `following`."""

    def __init__(self, variables: Variables, device: torch.device) -> None:
        self._variables, self._device = variables, device
        self._watched: Watched | None = None
        self._session: Any = None
        self._running = False
        self._forwards = 0
        self._compiles: dict[int, int] = {}  # Dynamo's count at the start of each marked step

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        kineto.silence()
        watching.before_forward.append(self._before_forward)
        try:
            yield
        finally:
            watching.before_forward.remove(self._before_forward)
            self._stop()

    def result(self) -> RankProfile | None:
        """The steps in which nothing was compiled."""
        watched = self._watched
        if watched is None or self._session is None or watched.reference() is None:
            return None
        splits = sum(len(call.compiled.graph.splits) for call in watched.capture.calls)
        buckets = len(torch_ddp.reducer_buckets(watched.ddp, watched.parameters))
        steps = tuple(
            step
            for step in tracing.steps(kineto.events_of(self._session), splits, buckets)
            if self._compiles.get(step.number + 1) == self._compiles[step.number]
        )
        name = self._variables.name_of(watched) or type(watched.ddp.module).__name__
        return RankProfile(name, steps, splits, buckets)

    def _before_forward(self, watched: Watched) -> None:
        if not torch.is_grad_enabled() or self._watched not in (None, watched):
            return
        self._watched, self._forwards = watched, self._forwards + 1
        # A model's first step compiles, and has one provisional bucket.
        if self._session is None and watched.forwards and not kineto.is_profiling():
            names = {"CPU", self._device.type.upper()} & set(ProfilerActivity.__members__)
            activities = [getattr(ProfilerActivity, name) for name in names]
            self._session = torch.profiler.profile(activities=activities)
            with warnings.catch_warnings():  # torch 2.11 warns of cycles even if there is only one
                warnings.filterwarnings("ignore", ".*Profiler clears events")
                self._session.start()
            self._running = True
        if self._running:
            self._compiles[self._forwards] = dynamo.compile_count()
            with record_function(f"{tracing.MARK}{self._forwards}"):
                pass
            if len(self._compiles) > STEPS:
                self._stop()

    def _stop(self) -> None:
        if self._running:
            self._running = False
            self._compiles[self._forwards + 1] = dynamo.compile_count()
            self._session.stop()
