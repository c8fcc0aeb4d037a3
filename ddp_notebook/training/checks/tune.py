"""`tune`: times several ways to wrap a model."""

import math
import statistics
import sys
import time
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from ddp_notebook._compat import dispatch, torch_ddp
from ddp_notebook.records.trials import Alone, Timing
from ddp_notebook.reports.tuning import Tuning
from ddp_notebook.training.checks import isolation
from ddp_notebook.training.checks.trial_runs import Step, Trials, stance
from ddp_notebook.training.wrapper import wrap_snippet

_WARM_STEPS = 3  # one compiles, one rebuilds the buckets
_ROUNDS = 12
_ROUND_SECONDS = 0.15


def tune(model: torch.nn.Module, step: Step, *, caps: Iterable[float] | None = None) -> Tuning:
    """Time a forward and backward: eager, compiled whole, and compiled with splits at each cap.

    Every rank must make the call, and all get the same report. Its `best` has `wrap`'s keywords.
    Rank 0 then times that way alone, and the report says how much faster the ranks are together.

    Args:
        model: A module, wrapped or not. Copies of it are run.
        step: A function from a model to its loss.
        caps: The bucket sizes to try, in MiB. The default gives about 2, 4 and 8 buckets.

    Raises:
        TypeError: `model` is no module or is sharded, or `step` returns no loss with a graph.
        ValueError: A cap is not above 0, or `step` does not call the model that it is given.

    Example:
        >>> model = wrap(model, **tune(model, lambda m: loss_fn(m(x), y), caps=[5, 25]).best)
    """
    caller = sys._getframe(1)
    with Trials("tune", wrap_snippet.as_called(model, caller.f_globals), step) as trials:
        ways = _ways(trials, caps)
        quiet = dist.get_rank(trials.group) != 0
        progress = trials.enter_context(
            tqdm(total=len(ways) + _ROUNDS, desc="Compiling", leave=False, disable=quiet)
        )
        scarce = any(trials.gathered(_memory_is_scarce(trials, len(ways))))

        def measure(ddp: DistributedDataParallel, steps: int, *, compiled: bool) -> float:
            if not scarce:
                return _seconds(trials, ddp, steps, compiled=compiled)
            # Only one copy has buckets at a time, so each turn must first rebuild them.
            _seconds(trials, ddp, _WARM_STEPS - 1, compiled=compiled)
            seconds = _seconds(trials, ddp, steps, compiled=compiled)
            trials.release_buckets(ddp)
            return seconds

        wrappers: list[DistributedDataParallel] = []
        for keywords in ways.values():
            wrappers.append(trials.wrapped_copy(keywords, wrappers[0].module if wrappers else None))
            measure(wrappers[-1], _WARM_STEPS, compiled=len(wrappers) > 1)
            progress.update()
        progress.set_description("Timing")
        slowest = max(trials.gathered(measure(wrappers[0], 1, compiled=False)))
        repeats = math.ceil(_ROUND_SECONDS / slowest)
        seconds: list[list[float]] = [[] for _ in wrappers]
        for number in range(_ROUNDS):
            for turn in range(len(wrappers)):
                way = (turn + number) % len(wrappers)  # so that none always follows the same one
                seconds[way].append(measure(wrappers[way], repeats, compiled=way > 0))
            progress.update()
        # A round takes as long as its slowest rank.
        by_way = zip(*trials.gathered(seconds), strict=True)
        rounds = [tuple(map(max, zip(*each, strict=True))) for each in by_way]
        best = min(range(len(rounds)), key=lambda way: statistics.median(rounds[way]))
        alone, ranks = None, dist.get_world_size(trials.group)
        places = trials.numbered_places(caller.f_globals, wrappers[best])
        if ranks > 1 and not quiet:
            alone = _alone(trials, wrappers[best], repeats, places, compiled=best > 0)
        alone = trials.gathered(alone)[0]
    own, line = trials.settings, wrap_snippet.wrap_line(model, caller.f_globals)
    if not line.targets:
        line = wrap_snippet.wrap_line(model, {**caller.f_globals, **caller.f_locals})
    # Hooks and a group are not among the ways' keywords.
    more = {"keep_settings": True} if own.has_hooks or own.group else {}
    timings = list(map(Timing, ways, (way | more for way in ways.values()), rounds))
    return Tuning(timings, line, sorted(trials.not_kept), alone)


def _alone(
    trials: Trials,
    ddp: DistributedDataParallel,
    steps: int,
    places: list[isolation.Place],
    *,
    compiled: bool,
) -> Alone:
    """Time this rank's step with no DDP, while the others wait."""
    ranks = dist.get_world_size(trials.group)
    if keyword := torch_ddp.prevents_bypass(ddp):
        return Alone(ranks, obstacle=f"DDP's {keyword} needs all ranks.")

    def unless_with_peers(operation: dispatch.Operation) -> Any:
        isolation.refuse_peers(operation)
        return operation.run()

    try:
        with isolation.without_ddp(ddp), isolation.as_one_process(places):
            with stance(False), dispatch.Intercepted(unless_with_peers):
                trials.run(ddp)
            _timed(trials, ddp, 1, compiled=compiled)  # it may compile again
            seconds = [_timed(trials, ddp, steps, compiled=compiled) for _ in range(_ROUNDS)]
    except Exception as error:  # the step may need its peers in any way
        return Alone(ranks, obstacle=f"{type(error).__name__}: {error!s:.300}")
    return Alone(ranks, tuple(seconds))


def _ways(trials: Trials, caps: Iterable[float] | None) -> dict[str, dict[str, Any]]:
    # DDPOptimizer counts a tied weight once for each use.
    used = trials.module.named_parameters(remove_duplicate=False)
    sizes = [(p.numel() * p.element_size() / 2**20, p.requires_grad) for _, p in used]
    size = sum(each for each, trains in sizes if trains)
    whole = math.ceil(sum(each for each, _ in sizes)) * 100  # frozen blocks can be cut too
    if caps is None:
        caps = (float(f"{size / buckets:.2g}") for buckets in (2, 4, 8))
    given = caps.tolist() if hasattr(caps, "tolist") else caps  # NumPy's and torch's, of any shape
    chosen = list(given) if isinstance(given, Iterable) else [given]
    chosen = [cap.item() if hasattr(cap, "item") else cap for cap in chosen]
    numbers = all(isinstance(cap, Real) and not isinstance(cap, bool) for cap in chosen)
    if not (chosen and numbers and all(0 < cap < math.inf for cap in chosen)):
        raise ValueError(f"tune: caps={chosen!r:.60}. Give sizes in MiB above 0, such as [5, 25].")
    chosen = [cap if type(cap) is int else float(f"{float(cap):.6g}") for cap in chosen]
    own = trials.settings
    compiled = {"compile": own.compile_options or True, **own.switches}
    return {
        "eager": {"compile": False, **own.switches, **own.caps},
        "compiled, one split": {**compiled, "bucket_cap_mb": whole},
        **{f"compiled, {cap:g} MiB": {**compiled, "bucket_cap_mb": cap} for cap in chosen},
    }


def _memory_is_scarce(trials: Trials, ways: int) -> bool:
    """Whether a set of buckets for each way would take over a quarter of the free GPU memory."""
    if trials.device.type != "cuda":
        return False
    size = sum(p.nbytes for p in trials.module.parameters() if p.requires_grad)
    cached = torch.cuda.memory_reserved(trials.device) - torch.cuda.memory_allocated(trials.device)
    return size * ways > (torch.cuda.mem_get_info(trials.device)[0] + cached) / 4


def _seconds(trials: Trials, ddp: DistributedDataParallel, steps: int, *, compiled: bool) -> float:
    dist.barrier(trials.group)
    return _timed(trials, ddp, steps, compiled=compiled)


def _timed(trials: Trials, ddp: DistributedDataParallel, steps: int, *, compiled: bool) -> float:
    with stance(compiled):
        _finish(trials.device)
        began = time.perf_counter()
        for _ in range(steps):
            trials.run(ddp)
        _finish(trials.device)
        seconds = (time.perf_counter() - began) / steps
    ddp.zero_grad()  # only one copy holds gradients at a time
    return seconds


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
