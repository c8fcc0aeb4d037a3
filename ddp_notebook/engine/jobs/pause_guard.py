"""Puts back what a cell that runs in a pause may change by merely looking at the paused job."""

import contextlib
from collections.abc import Iterator

import torch

from ddp_notebook._compat import torch_ddp, torch_nn
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.training import generators, model_records, search
from ddp_notebook.training.data import epochs
from ddp_notebook.training.state import forward_buffers
from ddp_notebook.training.state.modules import ModuleHandler, is_torchs, live_models
from ddp_notebook.training.state.tracking import handler_by_type


@contextlib.contextmanager
def preserved(variables: Variables, device: torch.device) -> Iterator[None]:
    """Within the block, gradients are on and autocast is off, as in any cell."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators.preserved(device))
        stack.enter_context(_default_modes(device))
        with observing("the paused cell's objects"):
            models, seen = live_models(), set[int]()
            # Outer modules come first.
            values = [*models.values(), *(each for _, each in search.walk(variables.own()))]
            for value in values:
                stack.enter_context(handler_by_type(value).kept(seen))
            modules = torch_nn.submodules(filter(ModuleHandler.accepts, values))
            own = [m for m in modules if not is_torchs(m) and list(m.buffers(recurse=False))]
            if own:
                stack.enter_context(forward_buffers.undone(set(map(id, own))))
            for record in models:
                stack.enter_context(_wrapper_kept(record))
            for counter in list(epochs.counters):
                stack.enter_context(counter.position_kept())
        yield


@contextlib.contextmanager
def _default_modes(device: torch.device) -> Iterator[None]:
    try:
        with (
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        torch.clear_autocast_cache()  # the job must not reuse a cast made without gradients


@contextlib.contextmanager
def _wrapper_kept(record: model_records.DDPRecord) -> Iterator[None]:
    ddp = record.ddp
    reducer = ddp.reducer
    with (
        attributes_kept(ddp, "require_backward_grad_sync", "require_forward_param_sync"),
        attributes_kept(record.capture, "calls"),
    ):
        ddp.require_backward_grad_sync = True  # the job may be under no_sync
        yield
    if ddp.reducer is not reducer:  # a repair has replaced it, perhaps within its forward
        torch_ddp.begin_forward(ddp)
