"""`find_batch_size`: the largest batch that fits in every rank's memory."""

import contextlib
import gc
import math
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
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
# The shares of a size that are tried until one trains. Compiled, each costs a compile.
_EAGER_SHARES = (1, 0.97, 0.94, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.25)
_COMPILED_SHARES = (1, 0.9, 0.75, 0.5, 0.25)
_STEPS = 3  # of a rehearsal. The first makes the optimizer's state, and the second new buckets.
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
        weights = isolation.WeightKeeper(_parameters(trials, optimizer))
        with weights, _left_as_it_was(trials, optimizer):
            attempts = _Attempts(trials, model, optimizer, weights)
            try:
                return _largest_that_trains(attempts, _search(attempts, most), most)
            finally:
                attempts.start_afresh()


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
    with contextlib.ExitStack() as stack:
        if (ddp := trials.settings.ddp) is not None:
            record = model_records.of_any(ddp)
            record.note_layout()
            stack.callback(record.renew_reducer_if_possible)
        stack.enter_context(isolation.without_ddp(ddp))
        stack.enter_context(isolation.modules_kept(trials.module))
        for parameter in _parameters(trials, optimizer):
            stack.callback(_give_back, parameter, _gradient_on_host(parameter))
            parameter.grad = None
            trials.looked_after.add(id(parameter))
            for hooks in torch_nn.tensor_hooks(parameter).values():  # one may step an optimizer
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _parameters(trials: Trials, optimizer: Optimizer | None) -> list[torch.Tensor]:
    others = model_records.optimized(optimizer) if optimizer else []
    return list({id(p): p for p in (*trials.module.parameters(), *others)}.values())


def _gradient_on_host(parameter: torch.Tensor) -> torch.Tensor | None:
    return None if parameter.grad is None else parameter.grad.to("cpu")


def _give_back(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    parameter.grad = None if gradient is None else gradient.to(parameter.device)


@dataclass(frozen=True)
class _Fit:
    """What a size that fitted took, at most over the ranks."""

    allocated: int = 0  # in all, by the forward and backward
    share: float = 0  # of the RAM that a CPU rank may use
    peak: int = 0  # on a GPU, above what is held between steps


class _Attempts:
    """Tries sizes on all ranks. No step communicates, so one rank may fail at any point of it."""

    def __init__(
        self,
        trials: Trials,
        model: torch.nn.Module,
        optimizer: Optimizer | None,
        weights: isolation.WeightKeeper,
    ) -> None:
        self._weights = weights
        self._trials, self._model, self._device = trials, model, trials.device
        self._real, self._has_fitted = optimizer, False
        self.is_compiled, self.failed_on = trials.is_compiled, list[int]()
        self._are_views = trials.settings.switches.get("gradient_as_bucket_view")
        trained = [p for p in trials.module.parameters() if p.requires_grad]
        self._buckets = 0 if self._are_views else sum(p.nbytes for p in trained)
        c10d.await_watchdog(trials.group or dist.group.WORLD)  # it holds the released buckets
        gc.collect()
        self.start_afresh()
        self.on_gpu, self._spare, room = self._device.type != "cpu", 0, math.inf
        if self.on_gpu:
            self._spare = int(_SPARE * _capacity(self._device))
        else:
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
            room = min(trials.gathered(limits.free_memory())) * _HOST_SHARE / neighbours
        self._allocations = Allocations(max(1, room - self._buckets))

    def start_afresh(self) -> None:
        """Free the gradients and the optimizer's state that the attempts have made."""
        self._optimizer = ScratchOptimizer(self._real) if self._real else None
        self._clear_gradients()
        self._empty_cache()

    def count(self, n: int) -> _Fit | None:
        """Try an eager step, with its tensors counted, beside the gradients of the last one."""
        counts = self._allocations

        def watched(operation: dispatch.Operation) -> Any:
            self._weights.before(operation)
            return counts.run(operation)

        def run() -> _Fit:
            with self._reserved(), stance(False), dispatch.Intercepted(watched):
                for _ in range(1 if self._has_fitted else 2):
                    counts.restart()
                    self._trials.backward(self._model, n)
                    allocated = counts.total
                    self._step_optimizer()
            return _Fit(allocated, counts.peak / counts.limit)

        return self._on_all_ranks(run)

    def rehearse(self, n: int, *, compiled: bool) -> _Fit | None:
        """Try the first steps of training, as they fragment a GPU's memory in each usual loop."""
        options = self._trials.settings.compile_options
        # Gradients that are views of the buckets are never freed.
        loops = ("before forward", "before backward") if self.on_gpu and not self._are_views else ()

        def run() -> _Fit:
            with dynamo.as_a_first_compile(options), stance(compiled):
                return _Fit(peak=[self._train(n, clears) for clears in (*loops, "never")][-1])

        return self._on_all_ranks(run)

    def _train(self, n: int, clears: str) -> int:
        """Take some steps, which clear the gradients at this point. Returns the last one's peak."""

        def clear(at: str) -> None:
            if at == clears:
                self._clear_gradients()

        self.start_afresh()
        base = 0
        with self._reserved() as renew_buckets:
            for number in range(_STEPS):
                clear("before forward")
                if number == 1:
                    renew_buckets()
                if self.on_gpu:
                    torch.accelerator.reset_peak_memory_stats(self._device)
                    base = torch.accelerator.memory_allocated(self._device)
                self._trials.backward(self._model, n, after_step=lambda: clear("before backward"))
                self._step_optimizer()
        return torch.accelerator.max_memory_allocated(self._device) - base if self.on_gpu else 0

    def _on_all_ranks(self, run: Callable[[], _Fit]) -> _Fit | None:
        if dist.get_rank(self._trials.group) in self.failed_on:
            gc.collect()  # the error's frames may be in cycles
        self._empty_cache()
        dist.barrier(self._trials.group)  # ranks may share a device
        self._trials.reseed()
        try:
            with c10d.fake_peers():
                own = run()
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
        return _Fit(*map(max, zip(*map(astuple, everyones), strict=True)))

    @contextlib.contextmanager
    def _reserved(self) -> Iterator[Callable[[], None]]:
        """Hold a GPU's spare memory and the buckets'. The function allocates the buckets again."""
        held: dict[str, torch.Tensor] = {}

        def hold(name: str, nbytes: int) -> None:
            held.pop(name, None)
            if self.on_gpu:
                held[name] = torch.empty(nbytes, dtype=torch.uint8, device=self._device)

        try:
            hold("buckets", self._buckets)
            hold("spare", self._spare)
            yield lambda: hold("buckets", self._buckets)
        finally:
            held.clear()

    def _step_optimizer(self) -> None:
        if self._optimizer:
            self._optimizer.step()

    def _clear_gradients(self) -> None:
        for parameter in _parameters(self._trials, self._real):
            parameter.grad = None

    def _empty_cache(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.empty_cache()


def _capacity(device: torch.device) -> int:
    """The bytes that this process has on a GPU, or can still get."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    allowed = module.get_per_process_memory_fraction(device) if device.type == "cuda" else 1
    return int(min(total * allowed, free + torch.accelerator.memory_reserved(device)))


def _search(attempts: _Attempts, most: int) -> int:
    """Double the size until it fails, and then bisect. It begins at 2, as BatchNorm needs."""
    fits: dict[int, _Fit] = {}
    low, high, n = 0, math.inf, min(2, most)
    while low < most and high - low > max(1, low * 2 // _EXACT_BELOW):
        if fit := attempts.count(n):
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
    return low


def _largest_that_trains(attempts: _Attempts, start: int, most: int) -> int:
    """The largest size near `start` whose rehearsal fits, eagerly and then as the model runs."""

    def first(top: int, shares: Sequence[float], *, compiled: bool) -> tuple[int, _Fit]:
        for n in dict.fromkeys(max(1, int(top * share)) for share in shares):
            if fit := attempts.rehearse(n, compiled=compiled):
                return n, fit
        raise _does_not_fit(n, attempts)

    start, eager = first(start, _EAGER_SHARES, compiled=False)
    if not attempts.is_compiled:
        return start
    n, fit = first(start, _COMPILED_SHARES, compiled=True)
    if n == start and fit.peak:  # compiled code often needs less
        estimate = min(most, int(n * eager.peak / fit.peak * (1 - _SPARE)))
        for larger in (estimate, (n + estimate) // 2):
            if larger > 1.05 * n and attempts.rehearse(larger, compiled=True):
                return larger
    return n


def _does_not_fit(n: int, attempts: _Attempts) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"find_batch_size: a batch of {n} does not fit on {ranks_text(attempts.failed_on)}. Free "
        "what else that device holds, or use shorter samples or activation checkpointing."
    )
