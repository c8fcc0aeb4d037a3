"""Follows the user's own counts, so that those which a fault has left unequal can be named."""

import ast
import contextlib
import itertools
import operator
import pickle
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ddp_notebook import global_names
from ddp_notebook.diagnosis import counters
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.logs import observing
from ddp_notebook.records.replicas import Numbers, WholeNumbers
from ddp_notebook.training.model_records import Model
from ddp_notebook.training.state import whole_numbers
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.listener import StepListener

_MOST_FOLLOWED = 100  # numbers that are read at each step
_NAME = re.compile(r"(?<![\w.])\w+")


class Counters(StepListener):
    """A listener that records this rank's whole numbers as a cell begins, and as it first trains.

    It also keeps the paths that a fault's report has named. When a cell that uses one begins to
    train, the ranks compare it through the store, and the last to arrive says if it still differs.

    Where steps are `queued` on a device, it notes at each what the cell's numbers were. A rollback
    then tells which values go with the weights. The numbers themselves are never changed.
    """

    def __init__(self, variables: Variables, *, queued: bool) -> None:
        self._variables, self._queued, self._clock = variables, queued, StepClock()
        self._readers: dict[str, Callable[[], Any]] = {}
        self._at_rollback: Numbers = {}
        self._job, self._code, self._trains = -1, "", True
        self._used: set[str] = set()
        self._earlier: dict[str, Numbers] = {}
        self._named: dict[str, int] = {}  # by path, the rank whose value the report has advised
        self._compared: Collection[str] = ()

    @contextlib.contextmanager
    def during(self, job: int, code: str, clock: StepClock) -> Iterator[None]:
        """Follow a cell. At first only what it names is searched, which is quick."""
        self._job, self._code, self._trains, self._compared = job, code, False, ()
        self._clock, self._at_rollback = clock, {}
        with observing("the cell's counters"):
            words = _NAME.findall(code)
            self._used = _reached(words, self._variables.namespace, operator.attrgetter("co_names"))
            self._earlier = {"start": whole_numbers.find(self._values(self._used))}
        try:
            yield
        finally:
            self._readers = {}  # which hold the user's objects

    def on_forward(self, model: Model) -> None:
        if not self._trains and torch.is_grad_enabled():
            self._begin_training()

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._readers:
            with contextlib.suppress(AttributeError, LookupError, ValueError):  # one was deleted
                values = {path: read() for path, read in self._readers.items()}
                whole = {path: value for path, value in values.items() if type(value) is int}
                self._clock.if_undone(lambda: setattr(self, "_at_rollback", whole))

    def _begin_training(self) -> None:
        self._trains = True
        with observing("the cell's counters"):
            now = self._earlier["training"] = whole_numbers.find(self._variables.public())
            if self._queued:
                namespace, used = self._variables.namespace, self._values(self._used)
                plain = {n: partial(namespace.get, n) for n in used if type(used[n]) is int}
                readers = plain | whole_numbers.readers(used)
                self._readers = dict(itertools.islice(readers.items(), _MOST_FOLLOWED))
            read = _read_by(self._code, self._variables.namespace) if self._named else set()
            self._compared = [path for path in self._named if _root(path) in read]
            if self._compared and dist.is_initialized():
                self._compare({path: now[path] for path in self._compared if path in now})

    def on_step_end(self) -> None:
        for path in self._compared:
            self._named.pop(path, None)
        self._compared = ()

    def history(self) -> WholeNumbers:
        now = whole_numbers.find(self._variables.public())
        return WholeNumbers(now, self._earlier, frozenset(self._named), self._at_rollback)

    def read(self, paths: Collection[str]) -> Numbers:
        """The numbers under the variables that these paths begin with."""
        return whole_numbers.find(self._values(set(map(_root, paths))))

    def write(self, numbers: Numbers) -> None:
        whole_numbers.assign(self._values(set(map(_root, numbers))), numbers)

    def watch(self, sources: Mapping[str, int]) -> None:
        self._named = dict(sources)

    def _values(self, names: Collection[str]) -> dict[str, Any]:
        namespace = self._variables.namespace
        return {name: namespace[name] for name in sorted(names) if name in namespace}

    def _compare(self, own: Numbers) -> None:
        world: Any = dist.group.WORLD
        store, prefix = world.get_group_store(), f"ddp_notebook/counters/{self._job}"
        store.set(f"{prefix}/{dist.get_rank()}", pickle.dumps(own))
        if store.add(prefix, 1) == (size := dist.get_world_size()):
            numbers = {rank: pickle.loads(store.get(f"{prefix}/{rank}")) for rank in range(size)}
            if unequal := counters.unequal(numbers, own):
                source = self._named[next(iter(unequal))]
                print(counters.still_unequal(unequal, source), file=sys.stderr)


def _root(path: str) -> str:
    return re.split(r"[.\[]", path, maxsplit=1)[0]


def _read_by(cell: str, namespace: Mapping[str, Any]) -> set[str]:
    """The variables that a cell reads before it assigns them."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the shell has shown them
            code = compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        names = global_names.needed(code)
    except SyntaxError:  # it has IPython's own syntax
        names = _NAME.findall(cell)
    return _reached(names, namespace, global_names.needed)


def _reached(
    first: Sequence[str],
    namespace: Mapping[str, Any],
    read: Callable[[types.CodeType], Sequence[str]],
) -> set[str]:
    """These names, and those that `read` finds in the user's functions and classes behind them."""
    names = set(first)
    pending: list[Any] = [namespace[name] for name in names if name in namespace]
    seen = set[int]()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if (kind := type(value)) is types.CodeType:
            names.update(inner := read(value))
            pending += [*value.co_consts, *map(namespace.get, inner)]
        elif kind is types.FunctionType:
            pending += [value.__code__] * (value.__globals__ is namespace)
            pending.append(vars(value).get("__wrapped__"))
        elif (own := value if issubclass(kind, type) else kind).__module__ == "__main__":
            pending += [*vars(own).values(), *own.__bases__]
    return names
