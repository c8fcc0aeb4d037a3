"""`find_batch_size`: the largest batch that fits in every rank's memory."""

import contextlib
import gc
import math
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ddp_notebook import limits
from ddp_notebook._compat import c10d, dispatch, dynamo, torch_ddp, torch_nn
from ddp_notebook.training import model_records
from ddp_notebook.training.checks import isolation
from ddp_notebook.training.checks.allocations import Allocations
from ddp_notebook.training.checks.scratch_optimizer import ScratchOptimizer
from ddp_notebook.training.checks.trial_runs import Step, Trials, stance
from ddp_notebook.views.words import ranks_text

_MOST = 2**30
_SPARE = 0.03  # of a GPU's memory, for fragmentation and for what NCCL allocates later
_HOST_SHARE = 0.5  # of the free RAM, for all of a host's CPU ranks
_EXACT_BELOW = 2048  # a larger size is found to a thousandth
_SMALLER = (1, 0.9, 0.75, 0.5, 0.25)  # the shares of the eager size that are tried compiled
_TOO_LARGE = re.compile(r"32BitIndexMath|32-bit index|CUDNN_STATUS_NOT_SUPPORTED")


def find_batch_size(
    model: torch.nn.Module,
    step: Step,
    *,
    optimizer: Optimizer | None = None,
    limit: int | None = None,
) -> int:
    """The largest batch for each rank that fits on all of them, with 3% of a GPU's memory to spare.

    Every rank must make the call, and all get the same number. Gradients and DDP's buckets are
    counted. The model, its gradients, the optimizer and the generators are left as they were. CPU
    ranks share half of the free RAM.

    Args:
        model: A module, wrapped or not, on this rank's device.
        step: `step(model, n)` returns the loss of a batch of `n`. Use your longest samples.
        optimizer: The model's optimizer, whose state and step are then counted too.
        limit: The largest size to try.

    Raises:
        torch.OutOfMemoryError: A batch of 1 does not fit.
        TypeError: An argument is of another type, or `step` returns no loss with a graph.
        ValueError: `limit` is under 1, the model is on another device, or the step stops growing.

    Example:
        >>> def step(model, n):
        ...     ids = torch.zeros(n, 512, dtype=torch.long, device=device)
        ...     return model(ids, labels=ids).loss
        >>> batch_size = find_batch_size(model, step, optimizer=optimizer)
    """
    with Trials("find_batch_size", model, step, "n") as trials:
        _require_usable(trials, optimizer, limit)
        most: int = min(trials.gathered(_MOST if limit is None else operator.index(limit)))
        with _left_as_it_was(trials, optimizer):
            attempts = _Attempts(trials, model, optimizer)
            try:
                return _confirm(attempts, _search(attempts, most), most)
            finally:
                attempts.close()


def _require_usable(trials: Trials, optimizer: Any, limit: Any) -> None:
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(
            f"find_batch_size: optimizer={optimizer!r:.60}. Give one of torch.optim's kind, such "
            "as torch.optim.AdamW(model.parameters())."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("find_batch_size cannot step LBFGS. Leave optimizer out.")
    if limit is not None and (type(limit) is bool or not hasattr(limit, "__index__") or limit < 1):
        raise ValueError(f"find_batch_size: limit={limit!r:.60}. Give a whole number, 1 or more.")
    if (ddp := trials.settings.ddp) is not None and (keyword := torch_ddp.prevents_bypass(ddp)):
        raise TypeError(f"find_batch_size cannot run DDP's {keyword}. Wrap the model without it.")
    if not any(p.device.type == trials.device.type for p in trials.module.parameters()):
        raise ValueError(
            f"find_batch_size: the model has no parameter on {trials.device}, where this rank "
            "trains. Call wrap(model) first."
        )


@contextlib.contextmanager
def _left_as_it_was(trials: Trials, optimizer: Optimizer | None) -> Iterator[None]:
    """A copy of the model would take the memory that is to be measured, so the user's own runs."""
    others = model_records.optimized(optimizer) if optimizer else []
    parameters = list({id(p): p for p in (*trials.module.parameters(), *others)}.values())
    with contextlib.ExitStack() as stack:
        if (ddp := trials.settings.ddp) is not None:
            record = model_records.of_any(ddp)
            record.note_layout()
            stack.callback(record.renew_reducer_if_possible)
        stack.enter_context(isolation.without_ddp(ddp))
        stack.enter_context(isolation.attributes_kept(trials.module))
        stack.enter_context(isolation.values_kept(p.grad for p in parameters if p.grad is not None))
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            for hooks in torch_nn.tensor_hooks(parameter).values():  # one may step an optimizer
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


@dataclass(frozen=True)
class _Fit:
    """What a size that fitted took, at most over the ranks."""

    allocated: int  # in all, by the forward and backward
    share: float  # of the RAM that a CPU rank may use
    peak: int  # on a GPU, above what is held between steps


class _Attempts:
    """Tries sizes on all ranks. No step communicates, so one rank may fail at any point of it."""

    def __init__(self, trials: Trials, model: torch.nn.Module, optimizer: Optimizer | None) -> None:
        self._trials, self._model, self._device = trials, model, trials.device
        self._optimizer = ScratchOptimizer(optimizer) if optimizer else None
        self.is_compiled, self.failed_on = trials.is_compiled, list[int]()
        self._has_fitted = False
        trained = [p for p in trials.module.parameters() if p.requires_grad]
        are_views = trials.settings.switches.get("gradient_as_bucket_view")
        buckets = 0 if are_views else sum(p.nbytes for p in trained)
        c10d.await_watchdog(trials.group or dist.group.WORLD)  # it holds the released buckets
        self._free_unused(collect=True)
        if self._device.type == "cpu":
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
            room = min(trials.gathered(limits.free_memory())) * _HOST_SHARE / neighbours
            self._allocations, self._reserved = Allocations(max(1, room - buckets)), [0]
        else:
            self._allocations = Allocations()
            self._reserved = [buckets, int(_SPARE * _capacity(self._device))]

    def close(self) -> None:
        self._optimizer = None
        self._free_unused()

    def fit(self, n: int, *, as_in_training: bool = False) -> _Fit | None:
        """Try a size eagerly and with its tensors counted, or else as training will run it."""
        self._free_unused(collect=dist.get_rank(self._trials.group) in self.failed_on)
        dist.barrier(self._trials.group)  # ranks may share a device
        try:
            with c10d.fake_peers():
                own = self._steps(n, as_in_training)
        except Exception as error:
            too_large = self._has_fitted and _TOO_LARGE.search(str(error))
            if not (too_large or limits.is_out_of_memory(error)):
                raise
            own = None
        everyones = self._trials.gathered(own)
        self.failed_on = [rank for rank, each in enumerate(everyones) if each is None]
        if self.failed_on:
            return None
        self._has_fitted = True
        return _Fit(*map(max, zip(*(vars(each).values() for each in everyones), strict=True)))

    def _steps(self, n: int, as_in_training: bool) -> _Fit:
        """The gradients stay allocated, as in a loop that clears them late or accumulates them."""
        counts, on_gpu, base, allocated = self._allocations, self._device.type != "cpu", 0, 0
        with contextlib.ExitStack() as stack:
            held = [torch.empty(b, dtype=torch.uint8, device=self._device) for b in self._reserved]
            stack.callback(held.clear)
            if as_in_training:
                stack.enter_context(
                    dynamo.as_a_first_compile(self._trials.settings.compile_options)
                )
            else:
                stack.enter_context(stance(False))
                stack.enter_context(dispatch.Intercepted(counts.run))
            # Only a second step has the gradients and the optimizer's state beside its forward.
            for _ in range(2 if as_in_training or not self._has_fitted else 1):
                if on_gpu:
                    torch.accelerator.reset_peak_memory_stats(self._device)
                    base = torch.accelerator.memory_allocated(self._device)
                self._trials.reseed()
                counts.restart()
                self._trials.backward(self._model, n)
                allocated = counts.total
                if self._optimizer:
                    self._optimizer.step()
        peak = torch.accelerator.max_memory_allocated(self._device) - base if on_gpu else 0
        return _Fit(allocated, counts.peak / counts.limit, peak)

    def _free_unused(self, *, collect: bool = False) -> None:
        if collect:
            gc.collect()
        if self._device.type != "cpu":
            torch.accelerator.empty_cache()


def _capacity(device: torch.device) -> int:
    """The bytes that this process has on a GPU, or can still get."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    allowed = module.get_per_process_memory_fraction(device) if device.type == "cuda" else 1
    return int(min(total * allowed, free + torch.accelerator.memory_reserved(device)))


def _search(attempts: _Attempts, most: int) -> tuple[int, _Fit]:
    """Double the size until it fails, and then bisect. It begins at 2, as BatchNorm needs."""
    fits: dict[int, _Fit] = {}
    low, high, n = 0, math.inf, min(2, most)
    while low < most and high - low > max(1, low * 2 // _EXACT_BELOW):
        if fit := attempts.fit(n):
            low, fits[n] = n, fit
        else:
            high = n
        if high < math.inf:
            n = (low + int(high)) // 2
        else:
            # A CPU's limit is seen only after an operator, whose result may grow with n squared.
            n = min(most, 2 * low if fits[low].share < 0.25 else math.ceil(1.25 * low))
    if not low:
        raise _does_not_fit(1, attempts)
    first = min(n for n, each in fits.items() if each.allocated == fits[low].allocated)
    if low == most and 2 * first <= low:
        raise ValueError(
            f"find_batch_size: step allocates as much for n={first:,} as for n={low:,}, as "
            "it would if its data had run out. Have it make a batch of n rows, or give its data's "
            "length as limit."
        )
    return low, fits[low]


def _confirm(attempts: _Attempts, found: tuple[int, _Fit], most: int) -> int:
    """Run the size as training will. Each size costs a compile, so only a few others are tried."""
    start, eager = found
    for n in dict.fromkeys(math.ceil(start * share) for share in _SMALLER):
        if fit := attempts.fit(n, as_in_training=True):
            break
    else:
        raise _does_not_fit(n, attempts)
    if attempts.is_compiled and n == start and fit.peak:
        estimate = min(most, int(n * eager.peak / fit.peak * (1 - _SPARE)))
        for larger in (estimate, (n + estimate) // 2):
            if larger > 1.05 * n and attempts.fit(larger, as_in_training=True):
                return larger
    return n


def _does_not_fit(n: int, attempts: _Attempts) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"find_batch_size: a batch of {n} does not fit on {ranks_text(attempts.failed_on)}. Free "
        "what else that device holds, or use shorter samples or activation checkpointing."
    )
