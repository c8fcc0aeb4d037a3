"""The loader, with one process acting as each rank in turn."""

import contextlib
import copy
import gc
import itertools
import pickle
import tracemalloc
import uuid

import cloudpickle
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
    assert keys[0] == keys[1]
    assert len(set(keys[0])) == 2


@pytest.mark.parametrize("peeks", [1, 2, 4])
def test_peeks_keep_the_share_and_their_batches_come_last(become, gathered, peeks):
    def work():
        plain, batches = (KINDS["shuffled"](19, 2, seed=0) for _ in range(2))
        share, seen = flat(plain), flat(next(iter(batches)) for _ in range(peeks))
        results = list(batches)
        assert flat(results) == share[2 * peeks :] + seen
        return batches, results

    assert gathered(2, work) == list(range(19))


@every_kind
def test_a_peek_changes_no_later_epoch(make):
    plain, batches = (make(12, 2, seed=0) for _ in range(2))
    for epoch in range(3):
        iter(batches)
        next(held := iter(batches))
        first, second = flat(plain), flat(batches)
        assert second == (first[2:] + first[:2] if make is KINDS["shuffled"] else first)
        assert loaders.counter_of(batches).epoch == epoch
        del held


@every_kind
def test_tqdm_auto_changes_no_epoch_and_loses_no_place(make):
    from tqdm.asyncio import tqdm  # what tqdm.auto gives, outside of a notebook's own process

    plain, first, second = (make(14, 2, seed=0) for _ in range(3))
    assert [flat(tqdm(first, disable=True)) for _ in range(2)] == [flat(plain), flat(plain)]
    assert len(list(itertools.islice(held := iter(first), 3))) == 3
    loaders.resume_at(second, loaders.position_of(first))
    assert flat(tqdm(second, disable=True)) == flat(held)


def test_a_loop_of_peeks_goes_through_the_epochs():
    plain, batches = (KINDS["shuffled"](6, 2, seed=0) for _ in range(2))
    assert flat(next(iter(batches)) for _ in range(6)) == flat(plain) + flat(plain)
    sampled = KINDS["sampler"](1000, 2, seed=0)
    assert len({tuple(next(iter(sampled)).tolist()) for _ in range(6)}) == 5


def test_two_iterators_at_once_have_their_own_epochs():
    plain, batches = (KINDS["shuffled"](12, 2, seed=0) for _ in range(2))
    first, second = zip(*zip(batches, batches, strict=True), strict=True)
    assert [flat(first), flat(second)] == [flat(plain), flat(plain)]


@every_kind
def test_a_peek_before_a_save_or_after_a_load_loses_no_batch(make):
    first, second = (make(14, 2, seed=0) for _ in range(2))
    next(iter(first))
    held = iter(first)
    assert len(list(itertools.islice(held, 3))) == 3
    loaders.resume_at(second, loaders.position_of(first))
    next(iter(second))
    assert flat(second) == flat(held)
    assert flat(second) == flat(first)


@every_kind
def test_a_resumed_loop_with_one_batch_left_goes_on_to_the_next_epoch(make):
    first, second = (make(14, 2, seed=0) for _ in range(2))
    assert len(list(itertools.islice(held := iter(first), 3))) == 3
    loaders.resume_at(second, loaders.position_of(first))
    resumed = [flat(itertools.islice(second, left)) for left in (1, 4)]
    assert resumed == [next(held).tolist(), flat(itertools.islice(first, 4))]


class Private(data.IterableDataset):
    """A sampler, or a stream, that keeps its epoch under a name of its own."""

    def set_epoch(self, epoch):
        self._turn = epoch

    def __iter__(self):
        return iter([self._turn])


@pytest.mark.parametrize("stream", [False, True])
def test_set_epoch_on_the_users_object_always_wins(stream):
    own = Private()
    batches, seen = dn.loader(own) if stream else dn.loader(range(9), sampler=own), []
    for epoch in (3, 3, 3, None, 0, 0, None):
        if epoch is not None:
            own.set_epoch(epoch=epoch)
        seen += flat(batches)
    assert seen == [3, 3, 3, 4, 0, 0, 1]
    own.set_epoch(5)
    batches.set_epoch(7)
    copy.copy(own).set_epoch(8)
    assert flat(batches) == [7]


def test_a_watched_class_is_pickled_with_its_own_method():
    class Local(Private):
        def set_epoch(self, epoch):
            self._turn = epoch

    dn.loader(Local())
    assert b"ddp_notebook" not in cloudpickle.dumps(Local)


@pytest.fixture
def as_two_ranks(become):
    """A function that gives the results of `work(rank)`, run as each rank in one cell."""

    def as_two_ranks(work):
        results, cell = [], uuid.uuid4().hex
        for rank in range(2):
            become(rank, 2)
            epochs.begin_cell(cell)
            agreement._offers.clear()
            results.append(work(rank))
        return results

    return as_two_ranks


class Holder(data.Dataset):
    def __init__(self, rows, rank):
        self.rows, self.rank, self.folder = rows, rank, f"/scratch/{rank}"

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        raise AssertionError("a sample was read")


def drawn(seed):
    return torch.randperm(1000, generator=torch.Generator().manual_seed(seed))[:100]


def hub(rows):
    return pytest.importorskip("datasets").Dataset.from_dict({"i": list(rows)})


HOLDERS = {
    "tensor": lambda rows: rows,
    "tensors": lambda rows: data.TensorDataset(torch.zeros(100, 64), rows.bfloat16()),
    "array": lambda rows: rows.numpy(),
    "texts": lambda rows: [{"text": f"row {row}"} for row in rows],
    "own class": lambda rows: Holder(rows.numpy(), dist.get_rank()),
    "joined": lambda rows: data.ConcatDataset([Holder(rows.tolist(), 0)] * 2),
    "hub": lambda rows: hub(rows.tolist()),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_other_contents_get_one_line(as_two_ranks, capsys, hold):
    as_two_ranks(lambda _: dn.loader(hold(drawn(0))))
    as_two_ranks(lambda rank: dn.loader(hold(drawn(rank)), shard=False))
    assert capsys.readouterr().err == ""
    as_two_ranks(lambda rank: [dn.loader(hold(drawn(rank))) for _ in range(3)])
    assert capsys.readouterr().err.count("other data on rank 1 than on rank 0") == 1


@pytest.mark.parametrize(
    ("split", "said"),
    [
        (lambda seed: Holder(range(9 + seed), 0), "10 samples on rank 1 and 9 on rank 0"),
        (lambda seed: data.Subset(Holder(range(1000), 0), drawn(seed)), "picks other rows"),
        (lambda seed: hub(range(99)).train_test_split(0.1, seed=seed)["test"], "picks other rows"),
    ],
)
def test_another_split_is_refused(as_two_ranks, split, said):
    with pytest.raises(ValueError, match=said):
        as_two_ranks(lambda rank: dn.loader(split(rank)))
    as_two_ranks(lambda _: dn.loader(split(0)))
    as_two_ranks(lambda rank: dn.loader(split(rank), shard=False))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_differs_is_refused_without_a_collective(as_two_ranks, workers):
    class Late(data.IterableDataset):
        def __init__(self, start):
            self.start = start

        def __iter__(self):
            return ({"x": torch.tensor(n + self.start * (n > 40))} for n in range(99))

    def read(start):
        return len(list(dn.loader(Late(start), batch_size=2, pad=False, num_workers=workers)))

    assert as_two_ranks(lambda _: read(0)) == [25, 25]
    with pytest.raises(ValueError, match="pass shard=False"):
        as_two_ranks(read)


@pytest.mark.parametrize("kind", ["in order", "shuffled", "sampler", "batch sampler"])
@pytest.mark.parametrize(("keywords", "counts"), [({}, [5, 5]), ({"pad": False}, [3, 5])])
def test_a_ranks_own_data_is_read_whole(become, as_two_ranks, kind, keywords, counts):
    made = as_two_ranks(lambda rank: KINDS[kind](6 + 4 * rank, 2, shard=False, **keywords))
    for rank, batches in enumerate(made):
        become(rank, 2)
        assert len(batches) == len(seen := list(batches)) == counts[rank]
        assert set(flat(seen)) == set(range(6 + 4 * rank))


@every_kind
def test_the_store_keeps_only_the_latest_comparisons(become, monkeypatch, make):
    monkeypatch.setattr(agreement, "_keys", {})
    monkeypatch.setattr(agreement, "_KEPT_OFFERS", 8)
    monkeypatch.setattr(agreement, "_offers", {})
    become(0, 2)
    store, batches = dist.group.WORLD.get_group_store(), make(8, 2)
    before = store.num_keys()
    for _ in range(50):
        batches.set_epoch(0)
        list(batches)
    assert store.num_keys() <= before + 8
