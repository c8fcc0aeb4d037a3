"""Adapters for the raw events of torch's profiler, and for their names."""

import os
from typing import Any

import torch
from torch.autograd import DeviceType

from ddp_notebook.records.profiles import Event

# What the events' names begin with.
NODE = "autograd::engine::evaluate_function: "
COMPILED_NODE = f"{NODE}CompiledFunctionBackward"
_RUNTIMES = ("cu", "hip", "ur", "ze")
COLLECTIVE, ALL_REDUCE, GLOO, STEP = "c10d::", "c10d::allreduce", "gloo:", "Optimizer.step#"


def sharding_collective(event_name: str) -> str:
    """The name of the collective, if the event is of a kind that FSDP issues."""
    kinds = {"allgather_base": "all-gather", "reduce_scatter_base": "reduce-scatter"}
    return next((name for part, name in kinds.items() if part in event_name), "")


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def leaves_cupti_attached(device: torch.device) -> bool:
    """Whether CUPTI stays attached to this process once a profiler of the device has stopped."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and os.environ.get("TEARDOWN_CUPTI") != "1"


def silence() -> None:
    """Stop the profiler from printing a line at each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def events_of(session: Any) -> list[Event]:
    """The raw events. The profiler's own list of them is slow to build."""
    raw = session.profiler.kineto_results.events()
    origin = min((event.start_ns() for event in raw), default=0)
    # A kernel has the id of the runtime call that queued it.
    on_host = ((each, each.name()) for each in raw if each.device_type() == DeviceType.CPU)
    calls = (e for e, name in on_host if name.startswith(_RUNTIMES) and "::" not in name)
    launches = {call.correlation_id(): (call.start_ns() - origin) / 1e6 for call in calls}
    found = []
    for event in raw:
        start = (event.start_ns() - origin) / 1e6
        made = Event(event.name(), start, start + event.duration_ns() / 1e6)
        if event.device_type() == DeviceType.CPU:
            found.append(made._replace(node=event.sequence_nr()))
        elif not event.is_user_annotation() and event.correlation_id() in launches:
            found.append(made._replace(launched=launches[event.correlation_id()]))
    return found
