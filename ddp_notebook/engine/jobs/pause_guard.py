"""Puts back what a cell that runs in a pause may change by merely looking at the paused job."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_notebook._compat import data_workers, torch_ddp, torch_nn
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.training import generators, model_records, search
from ddp_notebook.training.data import epochs
from ddp_notebook.training.data.loaders import ShardedLoader, last_pass_kept


@contextlib.contextmanager
def preserved(variables: Variables, device: torch.device) -> Iterator[None]:
    """Within the block, gradients are on and autocast is off, as in any cell."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators.preserved(device))
        stack.enter_context(_default_modes(device))
        with observing("the paused cell's objects"):
            found = [value for _, value in search.walk(variables.own())]
            wrappers = [watched.ddp for watched in model_records.live()]
            roots = [*wrappers, *_of_type(found, torch.nn.Module)]
            known: set[torch.nn.Module] = set()
            for root in roots:  # outer ones come first
                modules = [each for each in torch_nn.submodules([root]) if each not in known]
                known.update(modules)
                stack.enter_context(_modules_kept(modules))
            for watched in model_records.live():
                stack.enter_context(_wrapper_kept(watched))
            for counter in list(epochs.counters):
                stack.enter_context(counter.position_kept())
            for loader in _of_type(found, DataLoader):
                stack.enter_context(data_workers.own_workers(loader))
            for loader in _of_type(found, ShardedLoader):
                stack.enter_context(last_pass_kept(loader))
            for generator in _of_type(found, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
            for generator in _of_type(found, random.Random):
                with contextlib.suppress(NotImplementedError):  # the system's has no state
                    stack.callback(generator.setstate, generator.getstate())
            if numpy := sys.modules.get("numpy"):
                for generator in _of_type(found, numpy.random.RandomState):
                    stack.callback(generator.set_state, generator.get_state())
                for bits in (g.bit_generator for g in _of_type(found, numpy.random.Generator)):
                    stack.enter_context(attributes_kept(bits, "state"))
        yield


def _of_type(values: list[Any], kind: type) -> list[Any]:
    return [value for value in values if issubclass(type(value), kind)]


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
def _modules_kept(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Keep a model's train modes and cleared gradients, and what torch's layers update in forward.

    Those buffers stay changed if the weights are changed too, as by a load.
    """
    modes = [(module, module.training) for module in modules]
    tensors = [each for each in torch_nn.tensors_of(modules) if each is not None]
    parameters = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
    without_gradient = [each for each in parameters if each.grad is None]
    writes = list(map(torch_nn.write_count, parameters))
    local = [torch_nn.local_part(p.grad) for p in parameters if p.grad is not None]
    zeroed = [grad for grad in local if not grad.is_sparse and not grad.any()]
    layers = [m for m in modules if _is_torchs(m)]
    buffers = (b for layer in layers for b in layer.buffers(recurse=False))
    statistics = [(b, b.clone()) for b in buffers if not torch.nn.parameter.is_lazy(b)]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter in without_gradient:
            parameter.grad = None
        for grad in zeroed:
            grad.detach().zero_()
        if writes == list(map(torch_nn.write_count, parameters)):
            for buffer, before in statistics:
                buffer.data.copy_(before)


def _is_torchs(module: torch.nn.Module) -> bool:
    """Whether it is a layer of torch's. A user's own buffer may be set on purpose, as a rate is."""
    return isinstance(module, torch_nn.NORM_LAYERS) or type(module).__module__.startswith("torch.")


@contextlib.contextmanager
def _wrapper_kept(watched: model_records.DDPRecord) -> Iterator[None]:
    ddp = watched.ddp
    reducer = ddp.reducer
    with (
        attributes_kept(ddp, "require_backward_grad_sync", "require_forward_param_sync"),
        attributes_kept(watched.capture, "calls"),
    ):
        ddp.require_backward_grad_sync = True  # the job may be under no_sync
        yield
    if ddp.reducer is not reducer:  # a repair has replaced it, perhaps within its forward
        torch_ddp.begin_forward(ddp)
