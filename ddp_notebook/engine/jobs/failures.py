"""Describes the error that ended a job, and frees what its frames hold."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist

from ddp_notebook import limits
from ddp_notebook._compat import torch_frames
from ddp_notebook.engine.features.finite.guard import NonFiniteGradient
from ddp_notebook.engine.features.memory.meter import Meter
from ddp_notebook.engine.ipython.missing_names import missing_names
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.logs import observing
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.jobs import Failure
from ddp_notebook.records.retries import RaisedError
from ddp_notebook.training import model_records

_TRANSPORT_ERROR = re.compile(r"gloo[/\\]transport|NCCL (error|communicator)|by peer")
_ON_WRAPPER = re.compile(r"'(?:DistributedDataParallel|CompiledDDP)' .* attribute '(\w+)'")
_CHAIN_LENGTH = 10
_log = logging.getLogger(__name__)


def describe(error: BaseException, meter: Meter) -> Failure:
    """An error as plain data, with the facts about this rank that its hints need."""
    failure = tracebacks.describe(error)
    if failure.unfolded:
        _log.info("The error with every frame:\n%s", failure.unfolded)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = [ddp for ddp in map(torch_frames.ddp_starting_forward, frames) if ddp is not None]
    watched = model_records.find(inside[-1]) if inside else model_records.last_used()
    with observing("a model's parameters"):
        if watched:
            names = tuple(each.name for each in watched.wrapped.reduced)
            changes = tuple(watched.changes().items())
            failure = replace(failure, parameters=names, changes=changes)
            failure = replace(failure, backward_error=watched.backward_error)
    with observing("the cell's names"):
        failure = replace(failure, missing=missing_names(error))
    with observing("an error's causes"):
        failure = replace(failure, chain=tuple(_chain(error)))
    if isinstance(error, NonFiniteGradient):
        failure = replace(failure, nonfinite=error.found)
    if limits.is_out_of_memory(error):
        with observing("what holds the memory"):
            failure = replace(failure, memory=meter.measure(error, running=True))
    missing = _ON_WRAPPER.search(failure.message)
    if missing and any(hasattr(each.ddp.module, missing[1]) for each in model_records.live()):
        failure = replace(failure, hidden_attribute=missing[1])
    transport = isinstance(error, RuntimeError) and _TRANSPORT_ERROR.search(failure.message)
    from_backend = bool(transport) or isinstance(error, dist.DistError)
    return replace(failure, refused=isinstance(error, ArgumentError), transport=from_backend)


def _chain(error: BaseException | None) -> Iterator[RaisedError]:
    """An error, and then those that led to it, as its traceback would show them."""
    for _ in range(_CHAIN_LENGTH):
        if error is None:
            return
        yield RaisedError(tuple(kind.__name__ for kind in type(error).__mro__), str(error))
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or next(iter(getattr(error, "exceptions", ())), context)


def clear_frames(error: BaseException | None, under: str = "") -> None:
    """Drop the variables of an error's frames, and its causes', in files under a folder."""
    errors = [error] if error else []
    for each in errors:
        linked = (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
        seen = set(map(id, errors))
        errors += [e for e in linked if isinstance(e, BaseException) and id(e) not in seen]
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if frame.f_code.co_filename.startswith(under) and frame.f_code.co_name != "<module>":
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
                    frame.f_locals  # noqa: B018  (before 3.13, reading this drops its stale copy)
