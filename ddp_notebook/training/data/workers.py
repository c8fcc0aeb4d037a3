"""Reads and restores the random generators of a loader's workers. It runs in those processes."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from ddp_notebook._compat import data_workers
from ddp_notebook.training import generators
from ddp_notebook.training.data.own_generators import OwnGenerators, States, unpickled
from ddp_notebook.training.data.passes import FromWorker


@dataclass(frozen=True)
class Resumption:
    """What new workers need to go on as earlier ones. Worker 0 takes the place of `first`."""

    base_seed: int
    first: int
    inherited: States  # the own generators that those workers were started with
    states: Mapping[int, bytes]


@dataclass
class Worker:
    """A `worker_init_fn` and a `collate_fn` round the user's. Each worker has its own copy."""

    user_init: Callable[[int], None] | None
    user_collate: Callable[[Any], Any]
    roots: Mapping[str, Any]  # that may hold generators
    resumption: Resumption | None

    def start(self, number: int) -> None:
        info, saved = get_worker_info(), self.resumption
        assert info is not None
        if saved:
            number = (number + saved.first) % info.num_workers
            data_workers.become_worker(number, saved.base_seed)
            OwnGenerators(self.roots).set_states(saved.inherited)
        if self.user_init:
            self.user_init(number)
        self._number, self._batches = number, 0
        self._own = self._at_start = OwnGenerators(self.roots)
        self._remade: set[str] = set()  # as by each `__getitem__`, so they need no state
        if saved and number in saved.states:
            states = unpickled(saved.states[number])
            generators.set_states(states)
            self._own.set_states(states.get("own", {}))

    def collate(self, samples: Any) -> FromWorker:
        """The batch, with the state in which it has left this worker."""
        batch, states = self.user_collate(samples), generators.states()
        self._batches += 1
        if self._batches.bit_count() == 1:  # reading may make or replace a generator
            earlier, self._own = self._own, OwnGenerators(self.roots)
            self._remade |= self._own.made_since(earlier) & earlier.by_path.keys()
        if own := self._own.states():
            unfit = [path for path in self._at_start.unfit(own) if path not in self._remade]
            states |= {"own": own, "unfit": unfit, "has_ended": batch is None}
        return FromWorker(batch, self._number, pickle.dumps(states))


def unfit(states: Mapping[int, bytes]) -> list[str]:
    """The generators that new workers cannot restore, since they will not have them at first.

    Raises:
        ValueError: A state holds more than plain data.
    """
    return [path for each in states.values() for path in unpickled(each).get("unfit", ())]


def read_on(states: Mapping[int, bytes]) -> list[str]:
    """A stream's generators in workers that went on reading it after they had sent these states."""
    unended = [each for each in map(unpickled, states.values()) if not each.get("has_ended")]
    return sorted({p for each in unended for p in each.get("own", ()) if p.startswith("stream")})
