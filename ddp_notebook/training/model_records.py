"""Keeps a record of every live DDP and FSDP2 model, whoever made it."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import dynamo, features, fsdp, patches, torch_ddp, torch_nn
from ddp_notebook._compat.patching import never_compile
from ddp_notebook.training.compile.capture import Capture, install_capture, is_ours
from ddp_notebook.training.wrapped_parameters import WrappedParameters, parameters_of

_clock = itertools.count(1)
_PORTABLE = ["reducer_arguments", "wrapped", "snapped_caps", "replaced", "layout"]
_PORTABLE += ["first_hook_numbers"]


@dataclass(eq=False)
class DDPRecord:
    """The record of one DDP wrapper. It does not keep the wrapper alive."""

    reference: "weakref.ref[DistributedDataParallel]"
    reducer_arguments: tuple[Any, ...]
    wrapped: WrappedParameters
    made: int = field(default_factory=lambda: next(_clock))
    forwards: int = 0  # in its whole life, with or without gradients
    last_forward: int = 0
    snapped_caps: list[int] | None = None
    replaced: bool = False
    layout: list[list[int]] | None = None  # the buckets that a new reducer starts with
    first_hook_numbers: dict[Any, Any] = field(default_factory=dict)  # before the hook first ran
    backward_error: str = ""  # the class of what ended a backward since its last forward

    @property
    def ddp(self) -> DistributedDataParallel:
        ddp = self.reference()
        assert ddp is not None
        return ddp

    @property
    def parameters(self) -> list[torch.Tensor]:
        """The parameters whose gradients the reducer averages."""
        return list(self.reducer_arguments[0])

    @functools.cached_property
    def parameter_ids(self) -> frozenset[int]:
        return frozenset(map(id, self.parameters))

    @functools.cached_property
    def capture(self) -> Capture:
        return Capture(self.reference, self.parameter_ids)

    @property
    def recency(self) -> tuple[int, int]:
        """A key that orders models by their last compile, and then by when they were made."""
        return max(self.capture.compiled, self.capture.adopted), self.made

    def renew_reducer(self) -> None:
        """Replace the reducer with a new one. All ranks must do so together."""
        self.release_reducer()  # first, so that there are never two sets of buckets
        self.build_reducer()

    def renew_reducer_if_possible(self) -> None:
        """As `renew_reducer`. If that fails, as on a full device, the first use tries again."""
        with contextlib.suppress(Exception):
            self.renew_reducer()

    def note_layout(self) -> None:
        """Have new reducers keep the present buckets, if a hook may have state for each."""
        if torch_ddp.hook_state(self.ddp) is not None:
            self.layout = self.rebuilt_layout() or self.layout

    def rebuilt_layout(self) -> list[list[int]] | None:
        """The positions of each bucket's parameters, once the reducer has rebuilt its buckets."""
        if torch_ddp.has_rebuilt_buckets(self.ddp):
            positions = {id(p): position for position, p in enumerate(self.parameters)}
            with contextlib.suppress(KeyError, RuntimeError):
                buckets = torch_ddp.reducer_buckets(self.ddp, self.parameters)
                return [[positions[id(p)] for p in bucket] for bucket in buckets]
        return None

    def changes(self) -> dict[str, str]:
        return self.wrapped.changes(self.ddp, self.parameters)

    def portable(self) -> dict[str, Any]:
        """What `adopt` needs, for a copy of the wrapper on another rank."""
        return {name: getattr(self, name) for name in _PORTABLE}

    def release_reducer(self) -> None:
        """Free the buckets until the model is next used. All ranks must do so together."""
        torch_ddp.release_reducer(self.ddp, self.build_reducer)

    def build_reducer(self) -> DistributedDataParallel:
        if not torch_ddp.has_reducer(self.ddp):
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                self.wrapped.as_they_were(self.parameters) as parameters,
                torch_ddp.bucketed(self.snapped_caps, self.layout),
            ):
                torch_ddp.build_reducer(self.ddp, (parameters, *self.reducer_arguments[1:]))
        return self.ddp


@dataclass(eq=False)
class FSDPRecord:
    """The record of an outermost FSDP module. It does not keep the module alive."""

    module: Callable[[], Any]
    parameter_ids: frozenset[int]  # of its shards
    forwards: int = 0


Model = DDPRecord | FSDPRecord
sharded = weakref.WeakKeyDictionary[torch.nn.Module, FSDPRecord]()  # those that have run
_watching_fsdp = False
_records = weakref.WeakKeyDictionary[DistributedDataParallel, DDPRecord]()
before_forward: list[Callable[[Model], None]] = []
on_new: list[Callable[[DDPRecord, bool], None]] = []  # told whether it is a copy of another


def live() -> list[DDPRecord]:
    """The wrappers in use, oldest first."""
    return [record for record in _records.values() if not record.replaced]


def last_used() -> DDPRecord | None:
    """The wrapper whose forward began last."""
    return max(live(), key=lambda record: record.last_forward, default=None)


def of(ddp: DistributedDataParallel | None) -> DDPRecord | None:
    """The record of exactly this wrapper."""
    return None if ddp is None else _records.get(ddp)


def of_any(ddp: DistributedDataParallel) -> DDPRecord:
    """As `of`, with a passing record for a wrapper that was made before `install`."""
    if record := _records.get(ddp):
        return record
    arguments = torch_ddp.reducer_arguments(ddp)
    return DDPRecord(weakref.ref(ddp), arguments, WrappedParameters.of(ddp, arguments[0]))


def everything() -> list[DDPRecord]:
    """The wrappers that are still in memory, replaced ones included."""
    return list(_records.values())


def managed(record: DDPRecord) -> dict[str, torch.Tensor]:
    """The parameters that must be equal on all ranks, frozen or not, by name."""
    return {n: p for n, p in parameters_of(record.ddp).items() if type(p) is torch.nn.Parameter}


def optimized(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def trained_by(optimizer: torch.optim.Optimizer) -> list[DDPRecord]:
    """The wrappers in use that have one of an optimizer's parameters."""
    own = set(map(id, optimized(optimizer)))
    return [record for record in live() if not own.isdisjoint(map(id, managed(record).values()))]


def active_capture() -> Capture | None:
    """The capture of the model whose forward is running."""
    record = of(torch_ddp.active_ddp())
    return record.capture if record else None


def find(model: object) -> DDPRecord | None:
    """The record for a wrapper, for the module inside one, or for either compiled."""
    model = torch_nn.uncompiled(model)
    if isinstance(model, DistributedDataParallel):
        return _records.get(model)
    return next((w for w in reversed(live()) if torch_nn.uncompiled(w.ddp.module) is model), None)


def adopt(ddp: DistributedDataParallel, portable: dict[str, Any]) -> None:
    """Finish a wrapper whose attributes have come from another rank.

    Unpickling would give it a reducer for the parameters that are trainable now, and on the default
    group. This one is like its peers'.
    """
    _watch_forwards()
    record = _records[ddp] = DDPRecord(weakref.ref(ddp), **portable)
    record.wrapped = record.wrapped.for_copy(ddp)
    torch_ddp.defer_reducer(ddp, record.build_reducer)
    if is_ours(ddp):
        ddp._prepare()  # type: ignore[operator]
    if not record.replaced:
        record.renew_reducer_if_possible()


@functools.cache
def install() -> None:
    if features.unavailable("models"):
        return
    dynamo.on_torch_compile(_watch_forwards)  # a failed compile must not spoil the process
    copies: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    @patches.new_reducer.wrap
    def make_reducer(original: Any, ddp: DistributedDataParallel, *arguments: Any) -> None:
        _watch_forwards()
        original(ddp, *arguments)
        if ddp not in _records:
            torch_ddp.note_buffer_keyword(ddp)
            wrapped = WrappedParameters.of(ddp, arguments[0])
            record = _records[ddp] = DDPRecord(weakref.ref(ddp), arguments, wrapped)
            for listener in on_new:
                listener(record, ddp in copies)

    @patches.ddp_copy.wrap
    def make_copy(original: Any, ddp: DistributedDataParallel, state: Any) -> None:
        copies.add(ddp)
        original(ddp, state)


def watch_fsdp() -> None:
    """Hook FSDP's forward, once. Call it whenever FSDP may have been imported."""
    global _watching_fsdp
    _watching_fsdp = _watching_fsdp or fsdp.before_root_forward(_before_fsdp_forward)


@never_compile
def _before_fsdp_forward(module: torch.nn.Module) -> None:
    if (record := sharded.get(module)) is None:
        shards = frozenset(map(id, torch_nn.parameters_in(module)))
        record = sharded[module] = FSDPRecord(weakref.ref(module), shards)
    for listener in before_forward:
        listener(record)
    record.forwards += 1


@functools.cache
def _watch_forwards() -> None:
    """Hook DDP's forward, and Dynamo. This waits until either is used, since it imports Dynamo."""
    torch_ddp.before_each_forward(_before_forward)
    if not features.unavailable("splits"):
        install_capture(active_capture)


def _before_forward(ddp: DistributedDataParallel) -> None:
    if record := _records.get(ddp):
        if record.replaced:
            raise RuntimeError(
                "This DDP wrapper was replaced when its model was wrapped again, and no longer "
                "averages gradients. Use what the later wrap() returned."
            )
        if not torch_ddp.is_bypassed(ddp):
            for listener in before_forward:
                listener(record)
        if torch.is_grad_enabled():  # DDP has found no half-done backward
            record.backward_error = ""
        record.forwards += 1
        record.last_forward = next(_clock)
        record.capture.calls, record.capture.step = [], record.forwards
