"""`%%ddp --profile`: runs torch's profiler over a few of a cell's steps.

CUPTI stays attached afterwards. `TEARDOWN_CUPTI=1` makes torch detach it, but that can deadlock, or
crash with CUDA graphs, so the ranks do not set it.
"""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from ddp_notebook._compat import dynamo, kineto
from ddp_notebook.diagnosis.findings import is_misaligned
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.records.graphs import ModelSplits
from ddp_notebook.records.profiles import GraphRun, RankProfile
from ddp_notebook.training.checks import tracing
from ddp_notebook.training.compile.capture import GraphCall
from ddp_notebook.training.model_records import DDPRecord, FSDPRecord, Model, optimized
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener
from ddp_notebook.training.wrapper import split_records
from ddp_notebook.views.explorer import flows

STEPS = 24  # a multiple of most short periods, so that what happens every few steps gets its share
# The profiler keeps every operation. These bound its memory while no optimizer steps.
_MOST_FORWARDS, _MOST_SYNCING_FORWARDS = 1024, 4 * STEPS


class Profiler(StepListener):
    """A listener that profiles the first DDP or FSDP2 model that trains within `following`."""

    def __init__(self, variables: Variables, device: torch.device, clock: StepClock) -> None:
        self._variables, self._device, self._clock = variables, device, clock
        self._record: Model | None = None
        self._ddp: object = None  # kept alive, since it may be a function's variable
        self._session: Any = None
        self._following = self._running = self._training = False
        self._syncing_forwards = 0  # of the traced ones
        self._calls: list[GraphCall] = []  # of the last whole forward that trained
        self._traced: list[GraphCall] = []  # of every traced forward
        self._graphs: list[GraphRun] = []  # the same, once the splits have their numbers
        self._autocast = self._finds_unused = False
        self._model: RankProfile | None = None  # without its steps
        # Dynamo's count of compiles as each traced forward began, and as its optimizer step ended.
        self._compiles: dict[int, int] = {}
        self._stepped: dict[int, int] = {}
        self._last_later: tuple[int, int, float] | None = None  # forward, compiles and time
        self._later_steps, self._later_seconds = 0, 0.0

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        kineto.silence()
        self._following = True
        try:
            yield
        finally:
            self._following = False
            self._stop()

    def result(self) -> RankProfile | None:
        """The steps in which nothing was compiled."""
        if (model := self._model) is None:
            return None
        found = tracing.steps(
            kineto.events_of(self._session),
            self._graphs,
            len(model.buckets),
            self._stepped,
            sharded=model.sharded,
            finds_unused=self._finds_unused,
        )
        # The first step only gives the second its start: the ranks did not begin it together.
        pairs = itertools.pairwise(found)
        steps = [step for last, step in pairs if not self._compiled(last.number, step.number)]
        if len(found) == 1 and len(set(self._compiles.values())) == 1:
            steps = found
        later_ms = 1000 * self._later_seconds / (self._later_steps or 1)
        return replace(
            model,
            steps=tuple(steps[:STEPS]),
            later_steps=self._later_steps,
            later_step_ms=later_ms,
            cupti_attached=kineto.leaves_cupti_attached(self._device),
        )

    def _compiled(self, after: int, until: int) -> bool:
        """Whether Dynamo may have compiled between the ends of these two forwards' steps."""
        before = self._stepped.get(after, self._compiles[after])
        return before != self._stepped.get(until, self._compiles[until + 1])

    def on_forward(self, model: Model) -> None:
        if not self._following or self._record not in (None, model):
            return
        if self._training and self._running and isinstance(model, DDPRecord):
            self._calls = model.capture.calls
            self._traced += self._calls
        self._training = torch.is_grad_enabled()
        if not self._training:
            return
        self._record = model
        self._autocast |= torch.is_autocast_enabled(self._device.type)
        # A model's first step compiles, and has one provisional bucket.
        if self._session is None and model.forwards and not kineto.is_profiling():
            self._start(model)
        if not self._running:
            return
        syncs = isinstance(model, FSDPRecord) or model.ddp.require_backward_grad_sync
        self._syncing_forwards += syncs
        without_optimizer = not self._stepped and self._syncing_forwards > _MOST_SYNCING_FORWARDS
        if len(self._stepped) > STEPS or without_optimizer or len(self._compiles) >= _MOST_FORWARDS:
            self._stop()
            return
        forward = self._clock.of(model).forwards
        self._compiles[forward] = dynamo.compile_count()
        with record_function(f"{tracing.MARK}{forward}"):
            pass

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        model = self._record if self._following else None
        if model is None or model.parameter_ids.isdisjoint(map(id, optimized(optimizer))):
            return
        forward = self._clock.of(model).forwards
        compiles, now, last = dynamo.compile_count(), time.perf_counter(), self._last_later
        if self._running:
            self._stepped[forward] = compiles
        elif self._session and (last is None or last[0] != forward):
            self._last_later = forward, compiles, now
            if last and last[1] == compiles:
                self._later_steps += 1
                self._later_seconds += now - last[2]

    def _start(self, model: Model) -> None:
        names = {"CPU", self._device.type.upper()} & set(ProfilerActivity.__members__)
        activities = [getattr(ProfilerActivity, name) for name in names]
        self._session = torch.profiler.profile(activities=activities)
        with warnings.catch_warnings():  # torch 2.11 warns of cycles even if there is only one
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._session.start()
        self._running = True
        self._ddp = model.module() if isinstance(model, FSDPRecord) else model.ddp

    def _stop(self) -> None:
        if not (self._running and self._record):
            return
        self._running = False
        self._compiles[max(self._compiles, default=0) + 1] = dynamo.compile_count()
        self._session.stop()
        with observing("a profiled model's splits"):
            self._model = self._described(self._record)
        self._ddp, self._calls, self._traced = None, [], []

    def _described(self, model: Model) -> RankProfile:
        if isinstance(model, FSDPRecord):
            paths = (path for path, v in self._variables.trainers().items() if v is self._ddp)
            return RankProfile(next(paths, type(self._ddp).__name__), (), (), (), sharded=True)
        name = self._variables.name_of(model)
        calls = self._calls or model.capture.calls
        found = split_records.record(model, name, False, calls=calls)
        runs = dict(zip(dict.fromkeys(c.key for c in calls), _graph_runs(found), strict=True))
        traced = (call for call in (*self._traced, *model.capture.calls) if call.key in runs)
        self._graphs = [runs[call.key]._replace(nodes=call.nodes) for call in traced]
        self._finds_unused = not found.rebuilds
        values = [each.value for each in found.parameters]
        values += [node.value for graph in found.graphs for node in graph.nodes]
        is_mixed = self._autocast or any("float16" in value for value in values)
        return RankProfile(
            found.name,
            (),
            *flows.contents(found),
            misaligned=is_misaligned(found),
            gradient_bytes=sum(bucket.bytes for bucket in found.buckets),
            may_mix_precision=self._device.type != "cpu" and not is_mixed,
            layout=flows.layout_key(found),
        )


def _graph_runs(model: ModelSplits) -> Iterator[GraphRun]:
    """For each graph, a run that has its splits and no nodes yet."""
    trained = {each.name for each in model.parameters if each.role in ("reduced", "ignored")}
    first = 0
    for graph in model.graphs:
        inputs = {i for i, each in enumerate(graph.inputs) if each.name in trained}
        frozen = next((n.split for n in graph.nodes if not inputs.isdisjoint(n.reads)), 0)
        yield GraphRun(range(0), range(first, first + len(graph.splits)), frozen)
        first += len(graph.splits)
