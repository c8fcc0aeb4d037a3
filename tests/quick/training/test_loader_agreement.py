"""Two ranks' loaders, with one process that switches between the ranks."""

import itertools
import random
import uuid
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils import data

import ddp_notebook as dn
from ddp_notebook.training.data import agreement, epochs, fingerprints, passes


class Ranks:
    """Each rank has its own counts of calls, offers and collectives. They share the store."""

    def __init__(self, monkeypatch):
        self._patch, self._rank, self._collectives = monkeypatch, 0, [0, 0]
        self._states = [(Counter(), {}, {}, Counter()) for _ in range(2)]
        monkeypatch.setattr(dist, "get_rank", lambda *_: self._rank)
        monkeypatch.setattr(dist, "get_world_size", lambda *_: 2)
        monkeypatch.setattr(agreement, "collectives", lambda: self._collectives[self._rank])

    def __iter__(self):
        for rank, (calls, offers, next_epochs, whole) in enumerate(self._states):
            self._rank = rank
            self._patch.setattr(epochs, "whole_passes", whole)
            self._patch.setattr(passes, "whole_passes", whole)
            self._patch.setattr(agreement, "_calls", calls)
            self._patch.setattr(agreement, "_offers", offers)
            self._patch.setattr(epochs, "_next_epochs", next_epochs)
            yield self._rank

    def train(self, batches):
        """The batches of a loop that has a collective in each step."""
        seen = []
        for batch in batches:
            seen.append(batch.tolist())
            self._collectives[self._rank] += 1
        return seen


@pytest.fixture
def two(monkeypatch):
    monkeypatch.setattr(agreement, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("DDP_NOTEBOOK_DEVICE", "cpu")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    epochs.begin_cell(uuid.uuid4().hex)
    yield Ranks(monkeypatch)
    monkeypatch.undo()
    dist.destroy_process_group()


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def flat(batches):
    return [int(sample) for batch in batches for sample in batch]


ORDERS = {
    "shuffled": lambda n, **k: dn.loader(range(n), batch_size=2, shuffle=True, **k),
    "sampler": lambda n, **k: dn.loader(
        range(n), batch_size=2, sampler=data.RandomSampler(range(n)), **k
    ),
    "stream": lambda n, **k: dn.loader(
        Stream(lambda: [*range(9), *random.sample(range(9, n), n - 9)]), batch_size=2, **k
    ),
}


@pytest.mark.parametrize("kind", ["shuffled", "sampler"])
@pytest.mark.parametrize("lengths", [(5, 12), (12, 5)])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("one_line", [False, True])
def test_late_ranks_and_other_lines_end_together(two, kind, lengths, drop_last, one_line):
    held, seen, make = [], [], ORDERS[kind]
    for rank in two:  # rank 0 has begun before rank 1 makes its loader
        if rank == 0 or one_line:
            batches = make(lengths[rank], shard=False, drop_last=drop_last)
        else:
            batches = make(lengths[rank], shard=False, drop_last=drop_last)
        held.append(iter(batches))
        seen.append([])
    for _, rank in ((step, rank) for step in range(8) for rank in two):
        seen[rank] += two.train(itertools.islice(held[rank], 1))
    assert [len(own) for own in seen] == [2 if drop_last else 6] * 2
    assert [len(set(flat(own))) for own in seen] == ([4, 4] if drop_last else list(lengths))


def test_a_pass_that_cannot_take_a_late_length_says_how_to_avoid_that(two):
    def train(barrier):
        made, held = [], []
        for rank in two:
            options = {"shard": False, "num_workers": 2, "in_order": False}
            made.append(dn.loader(range(2 + rank), **options))
            held += [] if barrier else [iter(made[rank])]
        return [len(two.train((held or made)[rank])) for rank in two]

    with pytest.raises(ValueError, match=r"rank 0 learned .* dist.barrier"):
        train(barrier=False)
    assert train(barrier=True) == [3, 3]


def test_own_data_that_one_rank_reads_beside_the_others_stays_as_it_is(two):
    for rank in two:
        batches = dn.loader(range(3), shard=False) if rank == 0 else dn.loader(range(10))
        assert len(two.train(batches)) == 3 + 2 * rank


@pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("collectives", [False, True])
def test_a_whole_pass_in_another_epoch_is_refused(two, make, collectives):
    def read(mend):
        seen = []
        for rank in two:
            batches = make(40, pad=False, seed=0)
            if rank == 0:
                list(itertools.islice(batches, 2))
            if mend:
                batches.set_epoch(0)
            seen += flat(two.train(batches) if collectives else batches)
        return sorted(seen)

    assert read(mend=True) == list(range(40))
    with pytest.raises(ValueError, match=r"set_epoch\(epoch\) on every rank"):
        read(mend=False)


@pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)
def test_ranks_may_look_at_other_epochs_or_take_turns(two, make):
    for rank in two:
        batches = make(40, pad=False)
        if rank == 0:
            list(batches)
        assert len(list(itertools.islice(batches, 5))) == 5
        for epoch in range(4):
            batches.set_epoch(epoch)
            if epoch % 2 == rank:
                assert len(list(batches)) == 10


@pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)
def test_ranks_may_take_other_branches_in_a_loop(two, make):
    seen = [[] for _ in range(3)]
    for rank in two:
        batches = make(40, pad=False)
        for epoch, both in enumerate(seen):
            if epoch <= rank:
                both += flat(batches)
            else:
                both += flat(batches)
    assert [sorted(both) for both in seen] == [list(range(40))] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_peek_keeps_the_epoch_of_a_source_that_counts_its_own(two, stream):
    class Counting(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            self.epoch += 1
            return iter(random.Random(self.epoch).sample(range(12), 12))

    seen = []
    for rank in two:
        options = {"dataset": Counting()} if stream else {"sampler": Counting()}
        batches = dn.loader(**{"dataset": range(12)} | options, batch_size=2, pad=False)
        if rank == 0:
            next(iter(batches))
        seen += flat(two.train(batches))
    assert sorted(seen) == list(range(12))


def test_weights_may_change_after_a_peek_on_one_rank(two):
    for rank in two:
        sampler = data.WeightedRandomSampler([1.0] * 12, 12)
        batches = dn.loader(range(12), sampler=sampler, batch_size=2)
        if rank == 0:
            next(iter(batches))
        sampler.weights[:6] = 0
        assert min(flat(two.train(batches))) >= 6


def test_a_time_in_a_stream_goes_into_collate_fn(two):
    clock = itertools.count()

    def read(make, **options):
        return [list(dn.loader(Stream(make), pad=False, **options)) for _ in two]

    with pytest.raises(ValueError, match="add that field in collate_fn"):
        read(lambda: ((n, next(clock)) for n in range(4)))
    seen = read(lambda: range(4), collate_fn=lambda batch: (*batch, next(clock)))
    assert [[n for n, _ in own] for own in seen] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("name", "filled"),
    [("seen", [{}, {1: 1}]), ("cache", [{"a": 0}, {"b": 1}]), ("_cache", [[0, None], [None, 1]])],
)
def test_a_datasets_cache_is_not_its_data(two, capsys, name, filled):
    for rank in two:
        dataset = data.ConcatDataset([range(4)])
        setattr(dataset, name, filled[rank])
        dn.loader(dataset)
    assert capsys.readouterr().err == ""


def test_paths_are_compared_by_their_names():
    def files(folder, *names):
        return fingerprints.of_dataset([(Path(folder, name), 0) for name in names])

    assert files("/one", "a", "b") == files("/other", "a", "b") != files("/one", "b", "a")
