"""The handler of data loaders."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from torch.utils.data import DataLoader

from ddp_notebook._compat import data_workers
from ddp_notebook.training.data import loaders, resuming
from ddp_notebook.training.state.handler import Saved, StateHandler


class LoaderHandler(StateHandler):
    """A DataLoader. Only one that `loader` has made knows its position, and so can be saved."""

    types = (DataLoader,)
    stored_as = "loader"

    @property
    def has_position(self) -> bool:
        ours = isinstance(self.value, loaders.ShardedLoader)
        return ours and loaders.counter_of(self.value) is not None

    @contextlib.contextmanager
    def kept(self, seen: set[int]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(data_workers.own_workers(self.value))
            if isinstance(self.value, loaders.ShardedLoader):
                stack.enter_context(loaders.last_pass_kept(self.value))
            yield

    def saved(self, names: Mapping[int, str]) -> Saved:
        return {"state": None, "position": loaders.position_of(self.value)}

    def choose(
        self, own: Saved, everyones: Callable[[], list[Saved]], names: Mapping[int, str]
    ) -> Saved:
        now, then = resuming.length_of(self.value), own["position"]["length"]
        if own["position"]["batches"] is not None and now != then:
            raise ValueError(
                f"{self.name} has {now} samples, and was saved within a pass over {then}. Leave it "
                f"out, and call {self.name}.set_epoch({own['position']['next_epoch']}) instead."
            )
        seed = own["position"]["seed"]
        is_stream = isinstance(self.value, loaders.StreamLoader)
        if is_stream and self.value.counter.seed != seed and not self.value.dataset.can_take_seed:
            raise ValueError(f"{self.name} had another seed. Make it again with seed={seed}.")
        positions = [each["position"] for each in everyones()]
        return own | {"position": resuming.agreed(own["position"], positions)}

    def assign(self, saved: Saved) -> None:
        loaders.resume_at(self.value, saved["position"])

    def inexact(self, saved: Saved) -> str:
        position = saved["position"]
        then, now = position["shape"], resuming.shape_of(self.value)
        if position["batches"] and isinstance(self.value, loaders.StreamLoader):
            taken = position["batches"]
            return f"{self.name} is a stream, so it reads and drops its first {taken:,} batches."
        if position["batches"] and (changed := [k for k in now if then[k] != dict(now)[k]]):
            return (
                f"{self.name} has another {' and '.join(changed)}. It goes on after the samples "
                "that were used, but its batches or its workers' random numbers differ."
            )
        return ""
