"""The handlers of objects with `state_dict` and `load_state_dict`, and of random generators."""

import contextlib
import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.training.state import declarations, nested, placeholders
from ddp_notebook.training.state.handler import Saved, State, StateHandler


class StatefulHandler(StateHandler):
    """Anything with `state_dict` and `load_state_dict`. That dict is its one field."""

    stored_as = "stateful"
    may_refuse = True

    def read(self, *, shared_only: bool) -> State:
        is_own = declarations.per_rank_test()
        return {
            "state": nested.rebuilt(
                self._get(), lambda m: nested.LEFT if is_own(m) else _detached(m)
            )
        }

    def write(self, state: State) -> None:
        if state["state"] is not nested.LEFT:
            self._set_around_own(nested.placed(state["state"]))

    def tensors(self) -> Iterable[Any]:
        return nested.tensors_in(self._get())

    def host_state(self) -> Callable[[], None]:
        state = nested.rebuilt(self._get(), _as_it_is_now)
        snapshot = nested.HostSnapshot((state,), elements=nested.SMALL_TENSOR, weak=False)

        def put_back() -> None:
            snapshot.put_back()
            self._set_around_own(state)

        return put_back

    def saved(self, names: Mapping[int, str]) -> Saved:
        return {"state": self._get(), "class": type(self.value).__name__}

    def templates(self, saved: Saved) -> Mapping[str, torch.Tensor]:
        return placeholders.leaves(self._get(), self.name, torch_nn.is_dtensor)

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        self._require_class(own, self.value)
        return own

    def assign(self, saved: Saved) -> None:
        self._set(saved["state"])

    def _set_around_own(self, state: Any) -> None:
        """Assign a state, with the object's present members in the places that are `LEFT`."""
        has_gaps = any(each is nested.LEFT for each in torch_nn.tree_leaves(state))
        self._set(nested.filled(state, self._get()) if has_gaps else state)

    def _get(self) -> Any:
        return self.value.state_dict()

    def _set(self, state: Any) -> None:
        self.value.load_state_dict(state)


def _as_it_is_now(member: Any) -> Any:
    """For a snapshot. A tracked member has one of its own, and must keep its identity."""
    if declarations.of(member):
        return nested.LEFT
    is_mutable = isinstance(member, deque | set) or type(member).__name__ == "ndarray"
    return copy.copy(member) if is_mutable else member


def _detached(member: Any) -> Any:
    return member.detach() if isinstance(member, torch.Tensor) else member


class SchedulerHandler(StatefulHandler):
    """A scheduler of the learning rate."""

    types = (torch.optim.lr_scheduler.LRScheduler,)
    kind = "scheduler"

    @property
    def optimizer(self) -> Any:
        return vars(self.value).get("optimizer")

    def tensors(self) -> Iterable[Any]:
        return ()

    def host_state(self) -> Callable[[], None]:
        return nested.HostSnapshot(vars(self.value), elements=1, weak=True).put_back


class ScalerHandler(StatefulHandler):
    """A gradient scaler. Its state is on the device, so its `state_dict` waits for that."""

    types = (torch.amp.GradScaler,)
    kind = "scaler"
    host_state = StateHandler.host_state

    def write(self, state: State) -> None:
        if state["state"]:  # a disabled scaler's is empty
            super().write(state)

    def tensors(self) -> Iterable[Any]:
        return list(vars(self.value).values())

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        self._require_class(own, self.value)
        if self.value.is_enabled() and not own["state"]:
            raise ValueError(f"{self.name} was saved while disabled. Leave it out.")
        return own


class GeneratorHandler(StatefulHandler):
    """A `torch.Generator`."""

    types = (torch.Generator,)
    stored_as = "generator"

    @contextlib.contextmanager
    def kept(self, seen: set[int]) -> Iterator[None]:
        before = self._get()
        try:
            yield
        finally:
            self._set(before)

    def _get(self) -> Any:
        return self.value.get_state()

    def _set(self, state: Any) -> None:
        self.value.set_state(state)


class HostGeneratorHandler(StateHandler):
    """A random generator of Python's or NumPy's. A checkpoint stores it as a plain value."""

    @classmethod
    def accepts(cls, value: Any) -> bool:
        if issubclass(type(value), random.Random):
            return not issubclass(type(value), random.SystemRandom)  # which has no state
        numpy = sys.modules.get("numpy.random")
        return bool(numpy and issubclass(type(value), (numpy.RandomState, numpy.Generator)))

    def kept(self, seen: set[int]) -> contextlib.AbstractContextManager[Any]:
        value, stack = self.value, contextlib.ExitStack()
        if isinstance(value, random.Random):
            stack.callback(value.setstate, value.getstate())
        elif hasattr(value, "bit_generator"):
            stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        else:
            stack.callback(value.set_state, value.get_state())
        return stack

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        if (then := _algorithm(own["state"])) != (now := _algorithm(self.value)):
            raise ValueError(f"{self.name} is a {now}, and was saved as a {then}. Leave it out.")
        return own

    def assign(self, saved: Saved) -> None:
        value, source = self.value, saved["state"]
        if isinstance(value, random.Random):
            value.setstate(source.getstate())
        elif hasattr(value, "bit_generator"):
            value.bit_generator.state = source.bit_generator.state
        else:
            value.set_state(source.get_state(legacy=False))


def _algorithm(generator: Any) -> str:
    return type(getattr(generator, "bit_generator", generator)).__name__
