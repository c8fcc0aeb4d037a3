"""Sends checksums of each DDP model's weights while it trains, for the notebook to compare.

They are taken in the forward that follows optimizer steps 1, 4, 16, 64, 256 and then every 1,024th.
The steps after the last of those are covered by one small parameter, which outlives its model.
"""

import contextlib
import operator
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ddp_notebook._compat import c10d, torch_ddp, torch_nn
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery.progress import Progress, ProgressTracker
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.engine.runtime.device_thread import DriverBlocked
from ddp_notebook.engine.runtime.stream_progress import Mark
from ddp_notebook.logs import observing
from ddp_notebook.records.messages import ReplicaSample
from ddp_notebook.training import cuda_graphs, model_records
from ddp_notebook.training.model_records import DDPRecord, Model, managed
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.modules import ModuleHandler
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.steps.listener import StepListener

_GROWTH = 4
_LONGEST_GAP = 1024
_WITNESS_ELEMENTS = 1 << 20
_KEPT_MODELS = 2
_HABIT_STEPS = 8  # weights that are assigned more often, as by clipping, get no extra samples
_POLL_SECONDS = 0.05
_FLUSH_SECONDS = 2.0
_AVERAGING_HOOKS = (None, "default_hooks", "powerSGD_hook")  # by their module in torch
_RATE = operator.methodcaller("get", "lr")


class _Queued(NamedTuple):
    sample: ReplicaSample  # with settings that may be tensors, and no sums yet
    checksums: dict[str, Checksum]
    mark: Mark | None
    faults: object


class SampleSender:
    """A queue of samples. Another thread sends each once the device has computed it.

    What `faults` returns changes whenever queued work may turn to garbage, as before an abort.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        faults: Callable[[], object],
        send: Callable[[ReplicaSample], None],
    ) -> None:
        self._accelerator, self.faults, self._send = accelerator, faults, send
        self._queue: deque[_Queued] = deque()
        self._adding, self._sending, self._polling = threading.Lock(), threading.Lock(), False

    def add(self, sample: ReplicaSample, tensors: dict[str, torch.Tensor]) -> None:
        checksums = {name: Checksum(each) for name, each in tensors.items()}
        if self._accelerator.device.type == "cpu" or not tensors:
            self._send(_filled(sample, checksums))
            return
        queued = _Queued(sample, checksums, self._accelerator.mark(), self.faults())
        with self._adding:
            self._queue.append(queued)
            if not self._polling:
                poll = self._accelerator.bound(self._poll)
                threading.Thread(target=poll, name="ddp_notebook-samples", daemon=True).start()
                self._polling = True

    def flush(self) -> None:
        """Send the samples that the device has computed. It does not wait for the others."""
        with self._sending, cuda_graphs.reading() as allowed:
            while allowed and self._queue:
                sample, checksums, mark, faults = self._queue[0]
                with contextlib.suppress(RuntimeError):  # the cell reports a device's error
                    self._accelerator.progress.update()
                    if mark and not self._accelerator.progress.has_passed(mark):
                        return
                    with self._accelerator.free_stream():
                        sample = _filled(sample, checksums)
                    if faults == self.faults():
                        self._send(sample)
                self._queue.popleft()

    def flush_unless_blocked(self) -> None:
        """As `flush`, where the driver may be blocked."""
        with contextlib.suppress(DriverBlocked):
            self._accelerator.ask(self.flush, _FLUSH_SECONDS)

    def is_idle(self) -> bool:
        return self._accelerator.device.type == "cpu" or not self._accelerator.is_busy()

    def await_stream(self) -> None:
        """Wait for the samples. Call it only if nothing else was queued on the stream."""
        if self._queue:
            self._accelerator.note_stream().synchronize()

    def _poll(self) -> None:
        while self._polling_goes_on():
            time.sleep(_POLL_SECONDS)
            self.flush()

    def _polling_goes_on(self) -> bool:
        with self._adding:
            self._polling = bool(self._queue)
            return self._polling


def _filled(sample: ReplicaSample, checksums: dict[str, Checksum]) -> ReplicaSample:
    settings = {
        key: str(value.tolist() if isinstance(value, torch.Tensor) else value)
        for key, value in sample.settings.items()
    }
    return replace(sample, sums={n: int(each) for n, each in checksums.items()}, settings=settings)


@dataclass(eq=False)
class _Watch:
    """What is known of one model. It holds neither the model nor its optimizers."""

    ddp: Callable[[], Any]
    progress: Progress
    blank: ReplicaSample
    averaged: bool  # DDP has kept the replicas equal in every step, as it does not in local SGD
    due: int = 1
    sampled: int = 0  # the step of the last sample
    assigned: tuple[int, int] | None = None  # the step, and the writes since, as last evaluated
    optimizers: dict[tuple[str, ...], "_Stepper"] = field(default_factory=dict)  # by their groups

    def record(self) -> DDPRecord | None:
        return model_records.of(self.ddp())


@dataclass(eq=False)
class _Stepper:
    """One optimizer's last step on one model."""

    watch: _Watch
    groups: list[str]  # a parameter of each group, or "" if it has none of this model's
    witness: tuple[str, torch.Tensor] | None  # detached, so that no gradient or hook is kept
    parameter: Callable[[], Any]  # the witness itself, while it lives
    settings: list[dict[str, Any]] = field(default_factory=list)
    rates: tuple[Any, ...] = ()
    writes: int = 0  # to the witness
    forwards: int = -1


@dataclass(eq=False)
class ReplicaSampler(StepListener):
    """A listener that samples the models of one job. It comes after the `ProgressTracker`."""

    _progress: ProgressTracker
    _variables: Variables
    _objects: TrainingObjects
    _tracker: OperationTracker
    _sender: SampleSender

    def __post_init__(self) -> None:
        self._watches: dict[str, _Watch] = {}  # by the model's key
        self._steppers: dict[int, tuple[object, list[_Stepper]]] = {}  # by the optimizer's id
        self._due: dict[int, _Watch] = {}  # by the id of the model's record
        self._faults: object = None  # as the first model began to train

    def after_optimizer(self, optimizer: Optimizer) -> None:
        try:
            for each in (self._steppers.get(id(optimizer)) or self._add(optimizer))[1]:
                watch, counts = each.watch, each.watch.progress.counts
                watch.averaged &= each.forwards != counts.forwards
                watch.averaged &= not watch.progress.unsynced_step
                if not watch.averaged and each.witness and (own := each.parameter()) is not None:
                    each.witness = each.witness[0], own  # averaging by hand may replace its data
                each.forwards = counts.forwards
                each.rates = tuple(map(_RATE, optimizer.param_groups))
                each.writes = torch_nn.write_count(each.witness[1]) if each.witness else 0
                if counts.steps >= watch.due or not each.settings:
                    each.settings = [_settings(group) for group in optimizer.param_groups]
                if counts.steps >= watch.due:
                    self._due[id(watch.record())] = watch
        except Exception:  # entered only now, since a context costs each step several calls
            with observing("an optimizer's settings"):
                raise

    def on_forward(self, model: Model) -> None:
        if self._watches and not torch.is_grad_enabled() and isinstance(model, DDPRecord):
            with observing("a model's weights"):
                self._sample_if_assigned(model)
        # Not straight after the step: an optimizer of shards has yet to exchange its parameters.
        if self._due and (watch := self._due.get(id(model))) and torch.is_grad_enabled():
            record, counts = watch.record(), watch.progress.counts
            if record is not model or counts.stepping or cuda_graphs.capturing():
                return
            del self._due[id(model)]
            while watch.due <= counts.steps:
                watch.due = min(watch.due * _GROWTH, watch.due + _LONGEST_GAP)
            if record and watch.averaged:
                with observing("a model's weights"):
                    # After join(), ranks reach the same count of steps at different times.
                    number = self._tracker.next_number(record.ddp.process_group)
                    self._take(watch, (counts.steps, number), managed(record))

    def _sample_if_assigned(self, record: DDPRecord) -> None:
        """Sample weights that are evaluated after a load, as of each rank's best ones."""
        watch = self._watches.get(self._objects.key(record))
        if watch is None or not _is_averaged(watch) or cuda_graphs.capturing():
            return
        steppers = watch.optimizers.values()
        writes = sum(torch_nn.write_count(s.witness[1]) - s.writes for s in steppers if s.witness)
        # A rank that has not made the same writes sends no such sample, and so none is compared.
        now, last = (watch.progress.counts.steps, writes), watch.assigned
        if writes and now != last:
            watch.assigned = now
            if not (last and 0 < now[0] - last[0] < _HABIT_STEPS):
                self._take(watch, (*now, "assigned"), managed(record))

    def finish(self, *, failed: bool) -> None:
        """Sample the job's last steps, and let go of the models. No stuck stream holds it up."""
        watches, faults = list(self._watches.values()), self._faults
        for each in (self._watches, self._steppers, self._due):
            each.clear()
        if not watches:
            return
        with observing("a model's weights"):
            sender = self._sender
            sound = not failed or (faults == sender.faults() and sender.is_idle())
            for watch in watches:
                record, counts = watch.record(), watch.progress.counts
                if record:
                    watch.blank = replace(watch.blank, name=self._name(record))
                if not failed:
                    self._take(watch, "end", _witnesses(watch))
                else:  # the repair compares a model that still exists
                    compared = sound and not record and _is_averaged(watch)
                    self._take(watch, (counts.steps, "end"), _witnesses(watch) if compared else {})
            if sound:
                sender.await_stream()
                sender.flush()
            else:
                sender.flush_unless_blocked()

    def _add(self, optimizer: Optimizer) -> tuple[object, list[_Stepper]]:
        steppers, key = self._steppers, id(optimizer)
        own = list[_Stepper]()
        steppers[key] = weakref.ref(optimizer, lambda _: steppers.pop(key, None)), own
        for record in model_records.trained_by(optimizer):
            if watch := self._watches.get(self._objects.key(record)) or self._watch(record):
                names = {id(p): name for name, p in managed(record).items()}
                groups = [
                    next((names[id(p)] for p in group["params"] if id(p) in names), "")
                    for group in optimizer.param_groups
                ]
                trained = (p for p in model_records.optimized(optimizer) if p.requires_grad)
                small = (p for p in trained if id(p) in names and p.numel() <= _WITNESS_ELEMENTS)
                least = min(small, key=lambda p: (p.grad is None, p.numel()), default=None)
                witness = None if least is None else (names[id(least)], least.detach())
                parameter = (lambda: None) if least is None else weakref.ref(least)
                own.append(_Stepper(watch, groups, witness, parameter))
                watch.optimizers[tuple(groups)] = own[-1]
        return steppers[key]

    def _watch(self, record: DDPRecord) -> _Watch | None:
        """Begin to watch a model. The earlier ones may have ended their training, as folds do."""
        members, hook = c10d.members(record.ddp.process_group), torch_ddp.hook_module(record.ddp)
        progress = self._progress.progress.get(record)
        if len(members) < 2 or hook == "post_localSGD_hook" or progress is None:
            return None
        key = self._objects.key(record)
        if not self._watches:
            self._faults = self._sender.faults()
        for watch in () if cuda_graphs.capturing() else self._watches.values():
            if _is_averaged(watch) and (steps := watch.progress.counts.steps) > watch.sampled:
                self._take(watch, (steps, key), _witnesses(watch))
        gone = [other for other, watch in self._watches.items() if watch.record() is None]
        for other in gone:  # without DDP's averaging, only the cell's end can tell
            if self._watches[other].averaged or other not in gone[-_KEPT_MODELS:]:
                del self._watches[other]
        blank = ReplicaSample(key, self._name(record), members)
        self._watches[key] = _Watch(record.reference, progress, blank, hook in _AVERAGING_HOOKS)
        return self._watches[key]

    def _name(self, record: DDPRecord) -> str:
        return self._variables.name_of(record) or ModuleHandler(record.ddp).description

    def _take(self, watch: _Watch, moment: Hashable, tensors: dict[str, torch.Tensor]) -> None:
        settings = {
            (group, name): value.clone() if isinstance(value, torch.Tensor) else value
            for each in (watch.optimizers.values() if tensors else ())
            for group, own, rate in zip(each.groups, each.settings, each.rates, strict=False)
            for name, value in ({"lr": rate} | own if group else {}).items()
        }
        watch.sampled = step = watch.progress.counts.steps
        self._sender.add(replace(watch.blank, moment=moment, step=step, settings=settings), tensors)


def _is_averaged(watch: _Watch) -> bool:
    return watch.averaged and not watch.progress.counts.stepping


def _witnesses(watch: _Watch) -> dict[str, torch.Tensor]:
    """Those that are as the last step left them. One rank alone may have loaded others since."""
    steppers = ((each.witness, each.writes) for each in watch.optimizers.values())
    return dict(w for w, writes in steppers if w and torch_nn.write_count(w[1]) == writes)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's plain values, apart from its learning rate."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, int | float | str)

    return {name: value for name, value in group.items() if name != "lr" and is_plain(value)}
