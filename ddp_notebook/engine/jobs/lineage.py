"""Remembers which run of a cell has last trained each weight, and which variables hold those.

Weights are followed by their identity. Copies and resets are told by a sample of their values.
"""

import contextlib
import functools
import itertools
import re
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.records.effects import RunId
from ddp_notebook.training import search
from ddp_notebook.training.state.modules import ModuleHandler

_VALUES = 32  # that are sampled of each tensor
_REMEMBERED = 16  # trainings whose samples are kept


class _Sample:
    """A few values of each of some tensors. Nothing waits for the device until `values` is read."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        parts, self._sizes = list[torch.Tensor](), list[tuple[int, int]]()
        for each in tensors:
            if each.numel() and not each.is_meta and each.untyped_storage().nbytes():
                flat = each.detach().as_strided((_span(each),), (1,))
                parts.append(flat[:: (len(flat) // _VALUES) | 1].real.float())
                self._sizes.append((each.numel(), len(parts[-1])))
        devices = {part.device for part in parts}
        self._all = [torch.cat(parts)] if len(devices) == 1 else [part.clone() for part in parts]

    @functools.cached_property
    def values(self) -> Counter[int]:
        """A hash for each tensor."""
        bits = (n for part in self._all for n in part.cpu().view(torch.int32).tolist())
        found = Counter(hash((size, *itertools.islice(bits, n))) for size, n in self._sizes)
        self._all = []
        return found


@dataclass(eq=False)
class _Weights:
    """The weights that one optimizer has trained in one run."""

    run: RunId
    holders: set[str] = field(default_factory=set)  # the first variables that held any of them
    names: set[str] = field(default_factory=set)  # the variables that hold the most
    leftovers: set[str] = field(default_factory=set)  # the holders as the model was built again
    builds_on: set[RunId] = field(default_factory=set)
    start: _Sample | None = None  # before the first step
    end: _Sample | None = None
    afresh: bool = False  # the optimizer had no state from earlier steps


class Lineage:
    """The record of trained weights on this rank. It keeps none of them alive."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._weights: Any = WeakIdKeyDictionary()
        self._held: frozenset[tuple[str, RunId]] = frozenset()
        self._paths: list[tuple[str, str]] = []  # to the holders: a name, and the rest of the path
        self._seen: object = []  # the `_outline` that `_held` is for, or None if that is old
        self._stepped = weakref.WeakSet[Optimizer]()
        self._open: list[_Weights] = []  # of the running cell
        self._unsampled: list[_Weights] = []  # of a cell that failed
        self._past = deque[_Weights](maxlen=_REMEMBERED)
        self._start: tuple[_Sample | None, bool] = None, False

    def before_first_step(self, optimizer: Optimizer, parameters: Iterable[torch.Tensor]) -> None:
        """Sample the weights that the next `mark` is for."""
        is_plain = type(optimizer) is torch.optim.SGD and not any(optimizer.state.values())
        is_plain = is_plain and "initial_lr" not in optimizer.param_groups[0]  # it has no scheduler
        self._start = _Sample(_plain(parameters)), is_plain or optimizer not in self._stepped
        self._stepped.add(optimizer)

    def mark(self, parameters: Iterable[torch.Tensor], run: RunId) -> None:
        """Note that a run has trained these."""
        tensors, weights = list(_plain(parameters)), _Weights(run)
        for earlier in {self._weights[each] for each in tensors if each in self._weights}:
            weights.builds_on |= earlier.builds_on if earlier.run == run else {earlier.run}
        (weights.start, weights.afresh), self._start = self._start, (None, False)
        for each in tensors:
            self._weights[each] = weights
        self._open.append(weights)
        self._seen = None

    def end_run(self, *, read_values: bool) -> set[RunId]:
        """Returns the runs whose training the marked weights had before this one."""
        ended, self._open = self._open, []
        for weights in ended:
            with contextlib.suppress(RuntimeError):  # the device may be lost
                if read_values and weights.start:
                    self._trace(weights, weights.start.values)
        self._past += ended
        self._unsampled = ended
        if read_values:
            self.sample_ends()
        return {run for weights in ended for run in weights.builds_on}

    def sample_ends(self) -> None:
        """Sample what the last run has left. If it failed, call this after the recovery."""
        ended, self._unsampled = self._unsampled, []
        for weights in ended:
            with contextlib.suppress(RuntimeError):
                weights.end = _Sample(t for t, w in self._weights.items() if w is weights)

    def _trace(self, weights: _Weights, start: Counter[int]) -> None:
        """Correct what weights build on, if they began as a copy or had been reset."""
        for past in reversed(self._past):
            if not weights.builds_on and _was_trained_to(past, start):
                weights.builds_on = {past.run}
                return
            was_reset = weights.afresh and past.start and past.start.values == start
            if was_reset and past.end and past.end.values != start:
                weights.builds_on = set(past.builds_on)
                return

    def held(self, *, read_values: bool = True) -> frozenset[tuple[str, RunId]]:
        """The variables that hold trained weights. They are searched only after a change."""
        if self._seen is None or (self._past and self._seen != self._outline()):
            self._held = frozenset(self._search(read_values=read_values))
            self._seen = self._outline() if read_values else None
        return self._held

    def _outline(self) -> object:
        """What differs once a holder is replaced, or a variable's model is made or loaded."""
        namespace = self._variables.namespace
        holders = [_follow(namespace.get(name), rest) for name, rest in self._paths]
        models = [v for v in list(namespace.values()) if issubclass(type(v), torch.nn.Module)]
        firsts = [p for p in map(_first_parameter, (*holders, *models)) if p is not None]
        writes = [(id(p), torch_nn.write_count(p), p in self._weights) for p in _plain(firsts)]
        return list(map(id, holders)), writes

    def _mark_copies(self, value: Any) -> None:
        new = [each for each in _plain(_parameters(value)) if each not in self._weights]
        if new and self._past and ModuleHandler.accepts(value):
            values = _Sample(new).values
            if past := next((p for p in reversed(self._past) if _was_trained_to(p, values)), None):
                self._weights.update(dict.fromkeys(new, _Weights(past.run)))

    def _search(self, *, read_values: bool) -> Iterator[tuple[str, RunId]]:
        variables = self._variables.own()
        found = defaultdict[_Weights, dict[str, set[int]]](dict)
        paths = dict[str, str]()
        for path, value in search.walk(variables):
            if read_values:
                with contextlib.suppress(RuntimeError):
                    self._mark_copies(value)
            for tensor in _plain(_parameters(value)):
                if weights := self._weights.get(tensor):
                    name = re.split(r"[.\[]", path, maxsplit=1)[0]
                    found[weights].setdefault(name, set()).add(id(tensor))
                    paths[path] = name
        self._paths = [(name, path.removeprefix(name)) for path, name in paths.items()]
        for weights, holders in found.items():
            # Once a model is built again, a loop's variable may still hold a layer of the old one.
            if any(name in variables for name in weights.names - holders.keys()):
                weights.leftovers |= weights.holders
            sizes = {n: len(ids) for n, ids in holders.items() if n not in weights.leftovers}
            weights.holders = weights.holders or set(sizes)
            weights.names = {name for name, size in sizes.items() if size == max(sizes.values())}
            yield from ((name, weights.run) for name in weights.names)


def _was_trained_to(past: _Weights, values: Counter[int]) -> bool:
    """Whether these have all the values that a training ended with, and did not begin with."""
    if not (past.start and past.end and past.end.values):  # a function's own model may be gone
        return False
    return past.start.values != past.end.values and past.end.values <= values


def _span(tensor: torch.Tensor) -> int:
    """How many values, from its first in the storage, are a tensor's own."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.numel() if last + 1 == tensor.numel() else 1


def _follow(value: Any, path: str) -> Any:
    """The object at a path such as `.runs[0].model`, if there still is one."""
    for step, member in search.members(value) if path else ():
        if path.startswith(step) and path[len(step) : len(step) + 1] in ("", ".", "["):
            return _follow(member, path[len(step) :])
    return None if path else value


def _first_parameter(value: Any) -> torch.Tensor | None:
    if not issubclass(type(value), torch.nn.Module):
        return None
    inner = map(_first_parameter, (torch_nn.children(value) or {}).values())
    found = itertools.chain(torch_nn.own_parameters(value), inner)
    return next((each for each in found if each is not None), None)


def _parameters(value: Any) -> Iterable[torch.Tensor]:
    if ModuleHandler.accepts(value):
        return torch_nn.parameters_in(value)
    if issubclass(type(value), Optimizer):  # FSDP's model may have gathered copies now
        groups = vars(value).get("param_groups", ())
        return (each for group in groups for each in group["params"] if torch_nn.is_shard(each))
    return [value] if issubclass(type(value), torch.Tensor) else []


def _plain(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """A DTensor gives its shard, since `Module.to` refuses one that has a weak reference."""
    return (part for each in tensors for part in torch_nn.plain_parts(each) or ())
