"""Changes the state of torch's schedulers, so that they keep a new rate or momentum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as torchs
from torch.optim.lr_scheduler import LRScheduler

from ddp_notebook.engine.jobs.summaries import is_a

# These multiply the rate that they find, and so keep a change by themselves.
_RELATIVE = (
    *(torchs.StepLR, torchs.MultiStepLR, torchs.ExponentialLR, torchs.MultiplicativeLR),
    *(torchs.ConstantLR, torchs.LinearLR, torchs.PolynomialLR, torchs.ChainedScheduler),
    torchs.ReduceLROnPlateau,
)
# These compute it from the attributes and the group's keys below, and are linear in them.
_COSINES = (torchs.CosineAnnealingLR, torchs.CosineAnnealingWarmRestarts)
_CYCLES = (torchs.OneCycleLR, torchs.CyclicLR)
_ABSOLUTE = (torchs.LambdaLR, torchs.SequentialLR, *_COSINES, *_CYCLES)
_RATE_LISTS = ("base_lrs", "max_lrs")
_RATE_KEYS = ("initial_lr", "max_lr", "min_lr")
_MOMENTUM_LISTS = ("base_momentums", "max_momentums")
_MOMENTUM_KEYS = ("base_momentum", "max_momentum")
LISTS, KEYS = (*_RATE_LISTS, *_MOMENTUM_LISTS), (*_RATE_KEYS, *_MOMENTUM_KEYS)


def _kind(scheduler: LRScheduler) -> type:
    """The class whose code computes its rates."""
    return next(each for each in type(scheduler).__mro__ if {"get_lr", "step"} & vars(each).keys())


def with_parts(objects: Iterable[Any]) -> list[LRScheduler]:
    """The schedulers among these, each after those that it is made of."""
    found: dict[int, LRScheduler] = {}
    for each in (each for each in objects if is_a(each, LRScheduler)):
        if _kind(each) in (torchs.SequentialLR, torchs.ChainedScheduler):
            lists = (value for value in vars(each).values() if type(value) in (list, tuple))
            found |= {id(part): part for own in lists for part in with_parts(own)}
        found[id(each)] = each
    return list(found.values())


def is_known(scheduler: LRScheduler) -> bool:
    return _kind(scheduler) in (*_RELATIVE, *_ABSOLUTE)


def keeps_a_rate(scheduler: LRScheduler) -> bool:
    return _kind(scheduler) in _RELATIVE


def last_rates(scheduler: LRScheduler) -> list[Any]:
    """Its own list of the rates that it set last. It is empty if it has set none."""
    try:
        return scheduler.get_last_lr()
    except AttributeError:
        return []


def scale(
    schedulers: Sequence[Any], groups: list[dict[str, Any]], factors: Mapping[int, float]
) -> float:
    """Scale the known schedulers of one optimizer, by a factor for each of some groups.

    Returns a lowest rate that could not be scaled, since groups with other factors share it, or 0.
    """
    first, shared = next(iter(factors.values())), 0.0
    alike = all(math.isclose(factors.get(n, 1), first, rel_tol=1e-6) for n in range(len(groups)))
    for index, factor in factors.items():
        group = groups[index]
        group.update({key: group[key] * factor for key in _RATE_KEYS if key in group})
    for each in schedulers:
        for name in vars(each).keys() & _RATE_LISTS:  # a new list, since the user may hold the old
            rates = enumerate(getattr(each, name))
            setattr(each, name, [rate * factors[n] if n in factors else rate for n, rate in rates])
        if _kind(each) in _COSINES and alike:
            each.eta_min = each.eta_min * first
        elif _kind(each) in _COSINES:
            shared = shared or float(each.eta_min)
    return shared


def cycles(scheduler: Any, key: str) -> bool:
    """Whether it sets the momentum, and under this key of a group."""
    if _kind(scheduler) not in _CYCLES or not scheduler.cycle_momentum:
        return False
    return key == ("betas" if scheduler.use_beta1 else "momentum")


def hold_momentum(scheduler: Any, index: int, momentum: float) -> None:
    """Make both ends of one group's cycle of momentum this value."""
    scheduler.optimizer.param_groups[index].update(dict.fromkeys(_MOMENTUM_KEYS, momentum))
    for name in vars(scheduler).keys() & _MOMENTUM_LISTS:
        values = enumerate(getattr(scheduler, name))
        setattr(scheduler, name, [momentum if n == index else value for n, value in values])
