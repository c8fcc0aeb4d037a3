"""The loader, with one process acting as each rank in turn."""

import contextlib
import gc
import itertools
import pickle
import tracemalloc
import uuid

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import ddp_notebook as dn
from ddp_notebook.training.data import agreement, epochs, loaders, passes


class Stream(data.IterableDataset):
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        return iter(range(self.n))


def shuffled(n):
    return data.RandomSampler(range(n))


# Each makes a loader of range(n), with batches of `size`.
KINDS = {
    "in order": lambda n, size, **k: dn.loader(range(n), batch_size=size, **k),
    "shuffled": lambda n, size, **k: dn.loader(range(n), batch_size=size, shuffle=True, **k),
    "sampler": lambda n, size, **k: dn.loader(range(n), batch_size=size, sampler=shuffled(n), **k),
    "batch sampler": lambda n, size, **k: dn.loader(
        range(n), batch_sampler=data.BatchSampler(shuffled(n), size, False), **k
    ),
    "stream": lambda n, size, **k: dn.loader(Stream(n), batch_size=size, **k),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def become(monkeypatch):
    """A function that makes this process a rank of a larger group, as far as a loader can tell."""

    def become(rank, world_size):
        monkeypatch.setattr(dist, "get_rank", lambda *_: rank)
        monkeypatch.setattr(dist, "get_world_size", lambda *_: world_size)
        epochs.begin_cell(uuid.uuid4().hex)

    monkeypatch.setattr(agreement, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("DDP_NOTEBOOK_DEVICE", "cpu")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    become(0, 1)
    yield become
    monkeypatch.undo()
    dist.destroy_process_group()


@pytest.fixture
def gathered(become, monkeypatch):
    """A function that runs `work()` as each rank, and gives what `gather` makes of its results."""

    def gathered(world_size, work):
        sent = []

        def exchange(everyones, own):
            sent.append(pickle.loads(pickle.dumps(own)))
            if len(sent) < world_size:
                raise BlockingIOError
            everyones[:] = sent

        monkeypatch.setattr(dist, "all_gather_object", exchange)
        for rank in range(world_size):
            become(rank, world_size)
            batches, results = work()
            with contextlib.suppress(BlockingIOError):
                return batches.gather(results).tolist()
        raise AssertionError("the last rank got no answer")

    return gathered


def flat(batches):
    return [int(sample) for batch in batches for sample in batch]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("n", "world_size"), [(0, 2), (1, 4), (7, 3), (8, 2), (9001, 2)])
def test_each_pass_is_distributed_samplers_next_epoch(become, n, world_size, shuffle):
    for rank in range(world_size):
        become(rank, world_size)
        batches = dn.loader(range(n), batch_size=64, shuffle=shuffle, seed=5)
        theirs = data.DistributedSampler(range(n), world_size, rank, shuffle, seed=5)
        for epoch in range(2):
            theirs.set_epoch(epoch)
            assert flat(batches) == list(theirs)


@every_kind
@pytest.mark.parametrize("pad", [False, True])
def test_the_shares_cover_the_dataset_and_only_padding_repeats(become, make, pad):
    shares = []
    for rank in range(3):
        become(rank, 3)
        shares.append(list(make(14, 2, seed=0, pad=pad)))
    samples = flat(itertools.chain(*shares))
    assert set(samples) == set(range(14))
    assert (len(samples) > 14) == pad
    assert len(set(map(len, shares))) == (1 if pad else 2)


@pytest.mark.parametrize("kind", ["shuffled", "sampler", "batch sampler"])
def test_set_epoch_repeats_an_order_and_later_passes_count_on(kind):
    batches = KINDS[kind](20, 4, seed=1)
    orders = [flat(batches) for _ in range(3)]
    assert len(set(map(tuple, orders))) == 3
    batches.set_epoch(1)
    assert [flat(batches), flat(batches)] == orders[1:]
    assert flat(KINDS[kind](20, 4, seed=2)) != orders[0]


def test_a_loader_that_a_loop_makes_anew_counts_on_unless_it_has_a_seed():
    once, anew, seeded = dn.loader(range(20), shuffle=True), [], []
    for _ in range(2):
        anew.append(flat(dn.loader(range(20), shuffle=True)))
        seeded.append(flat(dn.loader(range(20), shuffle=True, seed=0)))
    assert anew == [flat(once), flat(once)]
    assert seeded == [anew[0], anew[0]]


@every_kind
@pytest.mark.parametrize(("n", "size"), [(7, 2), (9001, 50)])
def test_gather_gives_the_datasets_order_without_padding(gathered, make, n, size):
    def work():
        batches = make(n, size, seed=3)
        next(iter(batches))
        results = [batch * 2 for batch in batches]
        batches.set_epoch(9)  # which is for the next pass
        return batches, results

    assert gathered(2, work) == [2 * index for index in range(n)]


@every_kind
def test_gather_takes_a_pass_that_was_resumed_and_left_early(gathered, make):
    seen = []

    def work():
        first, second = make(40, 2, seed=0), make(40, 2, seed=0)
        next(held := iter(first))
        loaders.resume_at(second, loaders.position_of(first))
        results = list(itertools.islice(second, 3))
        assert flat(results) == flat(itertools.islice(held, 3))
        seen.extend(flat(results))
        return second, results

    assert gathered(2, work) == sorted(seen)


def test_keys_that_are_not_numbers_keep_the_order_of_their_draws(gathered):
    def work():
        batches = dn.loader({"c": 0, "a": 1, "b": 2}, sampler=list("cab"), batch_size=2)
        return batches, list(batches)

    assert gathered(1, work) == [0, 1, 2]


def test_gather_refuses_a_stream_that_is_too_long_to_record(gathered, monkeypatch):
    monkeypatch.setattr(passes, "MOST_SAMPLES", 10)

    def work(n):
        return (batches := KINDS["stream"](n, 2)), list(batches)

    assert gathered(1, lambda: work(10)) == list(range(10))
    with pytest.raises(ValueError, match="Gather a shorter stream"):
        gathered(1, lambda: work(11))


@every_kind
@pytest.mark.parametrize("taken", [0, 1, 4, 5])
def test_a_resumed_loader_goes_on_as_the_first_would(become, make, taken):
    become(1, 2)
    first, second = make(19, 2, seed=4), make(19, 2, seed=4)
    list(first)
    held = iter(first)
    assert len(list(itertools.islice(held, taken))) == taken
    loaders.resume_at(second, pickle.loads(pickle.dumps(loaders.position_of(first))))
    assert flat(second) == flat(held)
    assert flat(second) == flat(first)


def test_a_copy_on_another_rank_takes_that_ranks_share(become):
    become(0, 2)
    batches = KINDS["shuffled"](10, 2, seed=0)
    copied, own = pickle.dumps(batches), flat(batches)
    become(1, 2)
    assert sorted(own + flat(pickle.loads(copied))) == list(range(10))


@every_kind
def test_iterating_leaves_the_global_generator_as_dataloader_does(make):
    def after(batches):
        torch.manual_seed(0)
        list(batches)
        return torch.rand(()).item()

    assert after(make(10, 2, seed=0)) == after(data.DataLoader(range(10)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_leaves_few_bytes_for_each_sample(kind):
    n, most = 18_000, 1 if kind in ("in order", "shuffled") else 8
    list(KINDS[kind](10, 2))
    batches = KINDS[kind](n, 500, collate_fn=len)
    tracemalloc.start()
    try:
        assert sum(batches) == n
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < most * n
    finally:
        tracemalloc.stop()


@every_kind
@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterator_goes_to_any_batch_of_its_pass(become, make, workers):
    become(1, 2)
    batches, resumed = (make(23, 2, seed=1, num_workers=workers) for _ in range(2))
    expected, held = [each.tolist() for each in resumed], iter(batches)
    before = torch.get_rng_state()
    for n in (3, 0, 5, 5, 1):
        held.seek(n)
        assert before.equal(torch.get_rng_state())
        assert (held.taken, loaders.position_of(batches)["batches"]) == (n, n)
        assert next(held).tolist() == expected[n]
    assert [each.tolist() for each in held] == expected[2:]
    held.seek(4)
    assert [each.tolist() for each in held] == expected[4:]
    with pytest.raises(ValueError, match="only 6 batches"):
        held.seek(7)


@every_kind
def test_gather_follows_an_iterator_that_went_back(gathered, make):
    def work():
        results = list(itertools.islice(held := iter(batches := make(11, 2, seed=0)), 3))
        held.seek(1)
        return batches, results[:1] + list(held)

    assert gathered(2, work) == list(range(11))


@pytest.mark.parametrize("stream", [False, True])
def test_seek_finds_the_batch_that_an_error_lost(stream):
    def collate(samples):
        if failures and samples == [2, 3]:
            raise failures.pop()
        return samples

    failures = [KeyboardInterrupt()]
    held = iter(dn.loader(Stream(6) if stream else range(6), batch_size=2, collate_fn=collate))
    with pytest.raises(KeyboardInterrupt):
        list(held)
    held.seek(held.taken)
    assert list(held) == [[2, 3], [4, 5]]


def test_data_that_can_be_read_only_once_goes_forwards_and_not_back():
    class Once(data.IterableDataset):
        numbers = itertools.count()

        def __iter__(self):
            return self.numbers

    for batches in (dn.loader(Once()), dn.loader(range(9), sampler=iter(range(9)))):
        (held := iter(batches)).seek(3)
        assert int(next(held)) == 3
        with pytest.raises(ValueError, match=r"read (again|only once)"):
            held.seek(2)


@every_kind
def test_live_iterators_have_the_same_keys_on_all_ranks(become, make):
    keys = []
    for rank in range(2):
        become(rank, 2)
        epochs.begin_cell("one cell")
        batches = make(12, 2, seed=0)
        if rank == 0:
            next(iter(batches))
        held = [iter(batches) for _ in range(3)]
        list(held[0])
        live = [each for each in passes.live_iterators() if each.key.count("one cell")]
        assert live == held[1:]
        keys.append([each.key for each in live])
        del held, live
        epochs.names.__init__()
    assert keys[0] == keys[1]
    assert len(set(keys[0])) == 2
