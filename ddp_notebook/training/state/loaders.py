"""The handler of data loaders."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch.distributed as dist
from torch.utils.data import DataLoader

from ddp_notebook._compat import data_workers
from ddp_notebook.training.data import loaders, own_generators, resuming, workers
from ddp_notebook.training.state.handler import Saved, StateHandler
from ddp_notebook.views.words import listed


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
        position = resuming.agreed(own["position"], positions)
        # These raise now, before anything is assigned, if a state is not plain data.
        unfit = workers.unfit(position["worker_states"])
        for key in ("own_states", "first_states"):
            own_generators.require_plain(position.get(key, {}))  # type: ignore[arg-type]
        if position.get("ranks", ranks := dist.get_world_size()) != ranks:
            position = resuming.on_other_ranks(position, shard=self.value.shard)
        return own | {"position": position, "unfit_in_workers": unfit}

    def assign(self, saved: Saved) -> None:
        loaders.resume_at(self.value, saved["position"])

    def inexact(self, saved: Saved) -> str:
        notes = (self._left_early(saved), self._other_batches(saved), self._other_numbers(saved))
        return " ".join(filter(None, notes))

    def _left_early(self, saved: Saved) -> str:
        position = saved["position"]
        if not position.get("was_left"):
            return ""
        if position["batches"]:
            return (
                f"{self.name} goes on after batch {position['batches']:,} of epoch "
                f"{position['epoch']}, in a pass that its loop had left, as with break. To start "
                f"the next epoch instead, call {self.name}.set_epoch({position['epoch'] + 1})."
            )
        if position["batches"] is None and self.value.persistent_workers:
            return (
                f"{self.name}'s persistent workers had read ahead in a pass that was left early, "
                "so their random numbers differ from here on."
            )
        return ""

    def _other_numbers(self, saved: Saved) -> str:
        position, own = saved["position"], loaders.generators_of(self.value, whole=True)
        unfit = own.unfit(position.get("own_states", {}))
        unfit = [path for path in unfit if path not in position.get("remade", ())]
        if position["batches"] or self.value.persistent_workers:
            unfit += saved.get("unfit_in_workers", ())
        notes = []
        if unfit:
            notes.append(
                f"{self.name}'s random numbers may differ, since {listed(sorted(set(unfit)))} "
                "cannot be restored. Make a generator that can be seeded, in __init__ or in "
                "worker_init_fn."
            )
        if read_on := workers.read_on(position["worker_states"]):
            notes.append(
                f"{self.name}'s random numbers may differ, since its workers may have drawn from "
                f"{listed(read_on)} after the last batch that the loop took. Have each loop "
                "run until the loader ends it."
            )
        # The saved states are enough for a dataset with indices that this process reads.
        is_enough = not (self.value.num_workers or isinstance(self.value, loaders.StreamLoader))
        missed = own.beyond(loaders.generators_of(self.value))
        missed = [path for path in missed if not is_enough or path.startswith("sampler")]
        if missed and (position["batches"] or self.value.persistent_workers):
            notes.append(
                f"{self.name}'s random numbers may differ, since it has too many generators "
                f"or parts to follow in a pass. That leaves out {len(missed):,}, such as "
                f"{missed[0]}. Use Python's, NumPy's or torch's global generator instead."
            )
        if changed := position.get("changed_in_place"):
            notes.append(
                f"{self.name}'s order may differ, since {listed(changed)} changed in place and is "
                "not stored. Have the sampler shuffle a copy."
            )
        if position["batches"] and (shared := position.get("interleaved")):
            notes.append(
                f"{self.name}'s order differs for the rest of this pass, since its sampler shares "
                f"{listed(shared)} with other code. Give the sampler a generator of its own."
            )
        return " ".join(notes)

    def _other_batches(self, saved: Saved) -> str:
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
