"""A loader in a checkpoint: the generators in its data, its epoch, and what `load` says of it."""

import itertools
import pickle
import random
import re
import uuid

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import ddp_notebook as dn
from ddp_notebook.training.data import epochs, loaders, own_generators, samplers
from ddp_notebook.training.state.loaders import LoaderHandler

N = 10
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
READERS = {"alone": {}, "workers": WORKERS, "persistent": WORKERS | {"persistent_workers": True}}
every_reader = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
shared_rng = random.Random()


@pytest.fixture(autouse=True)
def _group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("DDP_NOTEBOOK_DEVICE", "cpu")
    monkeypatch.setattr(samplers, "_CHUNK", 3)  # so that a sampler is read in several parts
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    epochs.begin_cell(uuid.uuid4().hex)
    yield
    dist.destroy_process_group()


class Noise:
    """A transform with a generator of each kind."""

    def __init__(self, seed):
        self.python, self.torch = random.Random(seed), torch.Generator().manual_seed(seed)
        self.normal = numpy.random.default_rng(seed).normal
        self.more = {"old": numpy.random.RandomState(seed)}

    def __call__(self, x):
        own = self.python.random() + self.normal() + self.more["old"].randn()
        return x + own + torch.rand((), generator=self.torch).item() + random.random()


class Noisy(data.Dataset):
    def __init__(self, seed, n=N):
        self.transforms, self.n = [abs, Noise(seed)], n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.transforms[1](100 * index)


class Stream(data.IterableDataset):
    def __init__(self, seed):
        self.noise = Noise(seed)

    def __iter__(self):
        return map(self.noise, range(N))


class Drawing:
    """A sampler that draws each index as it is asked for it."""

    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return N

    def __iter__(self):
        return (self.rng.randrange(N) for _ in range(N))


class Reseeded(Drawing):
    def set_epoch(self, epoch):
        self.rng.seed(epoch)


class Replaced(Drawing):
    def set_epoch(self, epoch):
        self.rng = random.Random(epoch)


class Shuffling(Drawing):
    def __iter__(self):
        return iter(self.rng.sample(range(N), N))


def noisy_collate(seed):
    noise = Noise(seed)
    return lambda samples: noise(torch.tensor(samples))


def global_collate(samples):
    return torch.tensor(samples) + shared_rng.random()


def seed_worker(_):
    info = data.get_worker_info()
    info.dataset.transforms[1] = Noise(info.seed % 2**32)


def nested(seed, **reader):
    parts = data.ConcatDataset([data.Subset(Noisy(seed), range(N // 2)), Noisy(seed + 9, N // 2)])
    generator, collate = torch.Generator().manual_seed(seed), noisy_collate(seed)
    return dn.loader(
        parts, batch_size=2, shuffle=True, generator=generator, collate_fn=collate, **reader
    )


def sampled(sampler, dataset=range(N), **keywords):
    return dn.loader(dataset, batch_size=2, sampler=sampler, **keywords)


def shared(seed, kind=Shuffling, **reader):
    dataset = Noisy(seed)
    return sampled(kind(dataset.transforms[1].python), dataset, **reader)


def with_global(seed, **reader):
    shared_rng.seed(seed)
    return dn.loader(range(N), batch_size=2, collate_fn=global_collate, **reader)


KINDS = {
    "nested": nested,
    "shared": shared,
    "sampler": lambda seed, **k: sampled(Drawing(random.Random(seed)), **k),
    "stream": lambda seed, **k: dn.loader(
        Stream(seed), batch_size=2, collate_fn=noisy_collate(seed), **k
    ),
    "worker_init_fn": lambda seed, **k: dn.loader(
        Noisy(seed), batch_size=2, worker_init_fn=seed_worker, **k
    ),
}
MORE_KINDS = {
    "reseeded": lambda seed: sampled(Reseeded(random.Random(seed))),
    "replaced": lambda seed: sampled(Replaced(None)),
    "global": with_global,
    "weighted": lambda seed: sampled(
        data.WeightedRandomSampler([1] * N, N, generator=torch.Generator().manual_seed(seed))
    ),
    "batch sampler": lambda seed: dn.loader(
        range(N), batch_sampler=data.BatchSampler(Drawing(random.Random(seed)), 2, False)
    ),
}


def run(train, folder, *, saves=(), done=0):
    """The batches of three epochs after the first `done`, each with a number that the loop drew."""
    seen = []
    for _ in range(done // 5, 3):
        for batch in train:
            seen.append((batch.tolist(), random.random(), torch.rand(()).item()))
            if (done := done + 1) in saves and done % 5:
                dn.save(folder / str(done), train=train)
        if done in saves:
            dn.save(folder / str(done), train=train)
    return seen


def assert_resumes(make, folder, capsys, stops):
    whole = run(make(0), folder, saves=stops)
    for stop in stops:
        dn.load(folder / str(stop), train=(train := make(1)))
        assert run(train, folder, saves=[14], done=stop) == whole[stop:], stop
    dn.load(folder / "14", train=(train := make(2)))  # which a resumed run has saved
    assert run(train, folder, done=14) == whole[14:]
    assert not re.search("differ|set_epoch", capsys.readouterr().err)


@every_reader
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_own_generators_resume_exactly(tmp_path, capsys, make, reader):
    assert_resumes(lambda seed: make(seed, **reader), tmp_path, capsys, [1, 10, 13])


class Sized(Stream):
    def __len__(self):
        return N


@pytest.mark.filterwarnings("error:Length of IterableDataset")
@pytest.mark.parametrize(("size", "drop_last"), [(None, False), (1, False), (3, False), (3, True)])
def test_persistent_workers_send_a_streams_final_state(tmp_path, capsys, size, drop_last):
    def make(seed, reader="persistent"):
        return dn.loader(
            Sized(seed), seed=0, batch_size=size, drop_last=drop_last, **READERS[reader]
        )

    def read(train):
        return [torch.as_tensor(each).tolist() for each in train]

    first = make(0)
    length, batches = len(first), read(first)
    assert len(batches) == length
    assert batches == read(make(0, "workers"))
    dn.save(tmp_path / "ckpt", train=first)
    dn.load(tmp_path / "ckpt", train=(second := make(1)))
    assert read(second) == read(first)
    assert "differ" not in capsys.readouterr().err


def test_workers_whose_final_state_was_not_asked_for_are_named(tmp_path, capsys):
    train = dn.loader(Sized(0), batch_size=2, **READERS["persistent"])
    assert len(list(itertools.islice(train, len(train)))) == 5
    dn.save(tmp_path / "ckpt", train=train)
    dn.load(tmp_path / "ckpt", train=train)
    assert "until the loader ends it" in capsys.readouterr().err


class Reusing(Stream):
    def __iter__(self):
        buffer = torch.zeros(())
        return (buffer.fill_(n) for n in range(5))


class Sharing(data.IterableDataset):
    def __iter__(self):
        return (shared_rng.random() for _ in range(6))


@pytest.mark.parametrize(("stream", "size"), [(Reusing(0), 1), (Sharing(), 2)])
def test_a_stream_is_read_no_further_than_a_plain_loader_reads_it(stream, size):
    keywords = READERS["persistent"] | {"num_workers": 1, "collate_fn": global_collate}
    ours, plain = (
        torch.cat([*train, *train]).tolist()
        for train in (
            make(stream, batch_size=size, **keywords) for make in (dn.loader, data.DataLoader)
        )
    )
    assert ours == plain


@pytest.mark.parametrize("make", MORE_KINDS.values(), ids=MORE_KINDS)
def test_so_they_do_however_they_are_held_and_seeded(tmp_path, capsys, make):
    assert_resumes(make, tmp_path, capsys, [1, 5, 7, 13])


@every_reader
@pytest.mark.parametrize("kind", ["nested", "sampler", "stream"])
def test_a_peek_after_a_load_in_mid_pass_changes_nothing(tmp_path, kind, reader):
    whole = run(KINDS[kind](0, **reader), tmp_path, saves=[12])
    dn.load(tmp_path / "12", train=(train := KINDS[kind](1, **reader)))
    next(iter(train))
    assert run(train, tmp_path, done=12) == whole[12:]


def test_numbers_that_were_drawn_after_such_a_peek_are_not_drawn_again(tmp_path):
    run(nested(0), tmp_path, saves=[12])
    dn.load(tmp_path / "12", train=(train := nested(1)))
    next(iter(train))
    random.random()
    before = random.getstate()
    iter(train)
    assert random.getstate() == before


def test_a_sampler_with_its_own_generator_can_go_back_in_its_pass():
    held = iter(KINDS["sampler"](0))
    first = [next(held).tolist() for _ in range(3)]
    held.seek(1)
    assert first[:1] + [each.tolist() for each in held] == [
        each.tolist() for each in KINDS["sampler"](0)
    ]


class Lazy(data.Dataset):
    rng = None

    def __len__(self):
        return N

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


@every_reader
def test_a_generator_that_reading_makes_is_named_and_the_advice_works(tmp_path, capsys, reader):
    def make(seed, rng=lambda _: None):
        (dataset := Lazy()).rng = rng(seed)
        return dn.loader(dataset, batch_size=2, **reader)

    run(make(0), tmp_path, saves=[12])
    dn.load(tmp_path / "12", train=make(1))
    assert "dataset.rng cannot be restored" in capsys.readouterr().err
    assert_resumes(lambda seed: make(seed, random.Random), tmp_path, capsys, [12])


def test_a_generator_with_no_state_is_named(tmp_path, capsys):
    dn.save(tmp_path / "ckpt", train=(train := sampled(Drawing(random.SystemRandom()))))
    dn.load(tmp_path / "ckpt", train=train)
    assert "sampler.rng cannot be restored" in capsys.readouterr().err


def test_a_sampler_that_draws_in_turns_with_the_dataset_is_named(tmp_path, capsys):
    run(shared(0, Drawing), tmp_path, saves=[3])
    dn.load(tmp_path / "3", train=shared(1, Drawing))
    assert "its sampler shares dataset.transforms[1].python" in capsys.readouterr().err


def test_other_ranks_take_the_samplers_generator_and_keep_their_datasets():
    def make(seed):
        return sampled(Drawing(random.Random(seed)), Noisy(seed))

    saved = LoaderHandler(make(0)).saved({})
    saved["position"]["ranks"] = 2
    handler = LoaderHandler(train := make(1))
    handler.assign(handler.choose(saved, lambda: [saved], {}))
    assert train.sampler.source.rng.random() == random.Random(0).random()
    assert train.dataset.transforms[1].python.random() == random.Random(1).random()


def test_the_search_reads_no_sample_and_does_not_grow_with_the_data(monkeypatch):
    entered, members = [], own_generators._members
    monkeypatch.setattr(own_generators, "_members", lambda *a: entered.append(a) or members(*a))

    def count(n):
        (dataset := Lazy()).samples = [{"x": [i]} for i in range(n)]
        dataset.noise = Noise(0)
        entered.clear()
        assert len(loaders.generators_of(dn.loader(dataset))) == 4
        assert dataset.rng is None
        return len(entered)

    assert count(1000) == count(50_000) < 50


@pytest.mark.parametrize("key", ["worker_states", "own_states", "first_states"])
def test_a_state_that_is_not_plain_data_is_refused(key):
    saved = (handler := LoaderHandler(nested(0))).saved({})
    state = pickle.dumps(uuid.UUID(int=0))
    saved["position"][key] = {0: state} if key == "worker_states" else {"a": ("python", state)}
    with pytest.raises(ValueError, match=r"holds uuid\.UUID"):
        handler.choose(saved, lambda: [saved], {})


class Counted(Shuffling):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(N), N))


CHOICES = {
    "loader": lambda train: train.set_epoch(7),
    "sampler": lambda train: train.sampler.source.set_epoch(7),
    "attribute": lambda train: setattr(train.sampler.source, "epoch", 7),
}


@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
@pytest.mark.parametrize("stop", ["5", "7"])
def test_an_epoch_that_is_set_between_a_load_and_a_save_is_stored(tmp_path, choose, stop):
    first, second, third = (sampled(Counted(None)) for _ in range(3))
    run(first, tmp_path, saves=[5, 7])
    dn.load(tmp_path / stop, train=second)
    choose(second)
    dn.save(tmp_path / "again", train=second)
    dn.load(tmp_path / "again", train=third)
    for epoch in (7, 8):
        assert torch.cat(list(third)).tolist() == random.Random(epoch).sample(range(N), N)


@pytest.mark.parametrize("kind", ["nested", "sampler", "stream"])
def test_load_says_that_a_pass_was_left_with_break_and_its_advice_works(tmp_path, capsys, kind):
    first, second = KINDS[kind](0), KINDS[kind](1)
    for n, _ in enumerate(first):
        if n == 2:
            break
    dn.save(tmp_path / "ckpt", train=first)
    dn.load(tmp_path / "ckpt", train=second)
    said = capsys.readouterr().err
    assert "train goes on after batch 3 of epoch 0" in said
    exec(re.search(r"call (train\.set_epoch\(\d\))", said)[1], {"train": second})
    state = random.getstate()
    expected = torch.cat(list(first)).tolist()
    random.setstate(state)
    assert torch.cat(list(second)).tolist() == expected


def test_persistent_workers_that_had_read_ahead_are_named(tmp_path, capsys):
    train = nested(0, **READERS["persistent"])
    assert len(list(itertools.islice(train, 2))) == 2
    train.set_epoch(1)
    dn.save(tmp_path / "ckpt", train=train)
    dn.load(tmp_path / "ckpt", train=train)
    assert "had read ahead" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [5, 7])
def test_other_ranks_take_a_generator_that_the_sampler_shares_with_the_dataset(stop):
    def make(seed):
        (dataset := data.Subset(range(N), range(N))).rng = random.Random(seed)
        return sampled(Shuffling(dataset.rng), dataset)

    first = make(0)
    batches = (each.tolist() for _ in range(3) for each in first)
    assert len(list(itertools.islice(batches, stop))) == stop
    saved = LoaderHandler(first).saved({})
    saved["position"]["ranks"] = 2
    handler = LoaderHandler(second := make(1))
    handler.assign(handler.choose(saved, lambda: [saved], {}))
    assert [each.tolist() for _ in range(3) for each in second][: 15 - stop] == list(batches)


class Part(data.Dataset):
    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.rng.random()


def in_parts(seed, count, rng=random.Random, **reader):
    parts = data.ConcatDataset([Part(rng(seed + n)) for n in range(count)])
    return dn.loader(data.Subset(parts, range(count - N, count)), batch_size=2, **reader)


@pytest.mark.parametrize("count", [100, 300])
def test_many_generators_resume_without_workers_and_are_named_with_them(tmp_path, capsys, count):
    assert_resumes(lambda seed: in_parts(seed, count), tmp_path, capsys, [7])
    run(train := in_parts(0, count, **WORKERS), tmp_path, saves=[7])
    assert max(map(len, loaders.position_of(train)["worker_states"].values())) < 150_000
    dn.load(tmp_path / "7", train=train)
    assert "too many generators" in capsys.readouterr().err
    assert_resumes(lambda _: in_parts(0, count, lambda _: random, **WORKERS), tmp_path, capsys, [7])


@pytest.mark.parametrize("shape", [(1, 20_000), (100, 200)])
def test_a_pass_does_not_search_every_part(monkeypatch, shape):
    groups = [data.ConcatDataset([Part(random) for _ in range(shape[1])]) for _ in range(shape[0])]
    train = dn.loader(data.ConcatDataset(groups))
    entered, members = [], own_generators._members
    monkeypatch.setattr(own_generators, "_members", lambda *a: entered.append(a) or members(*a))
    next(iter(train))
    assert 0 < len(entered) < 2000


class InPlace(Drawing):
    def __init__(self, rng, kind=list):
        self.rng, self.indices = rng, kind(range(N))

    def __iter__(self):
        self.rng.shuffle(self.indices)
        return iter(self.indices)


class Copying(InPlace):
    def __iter__(self):
        self.order = self.rng.sample(self.indices, N)
        return iter(self.order)


class Chained(InPlace):
    def __iter__(self):
        self.indices = self.rng.sample(self.indices, N)
        return iter(self.indices)


@pytest.mark.parametrize("kind", [list, numpy.array])
def test_a_sampler_that_shuffles_in_place_is_named_and_the_advice_works(tmp_path, capsys, kind):
    run(sampled(InPlace(random.Random(0), kind)), tmp_path, saves=[5, 7])
    for stop in "57":
        dn.load(tmp_path / stop, train=sampled(InPlace(random.Random(0), kind)))
        assert "sampler.indices changed in place" in capsys.readouterr().err
    assert_resumes(lambda seed: sampled(Copying(random.Random(seed))), tmp_path, capsys, [5, 7])


def test_a_resumed_pass_warns_if_its_sampler_draws_another_order(tmp_path):
    run(sampled(Chained(random.Random(0))), tmp_path, saves=[7])
    dn.load(tmp_path / "7", train=(train := sampled(Chained(random.Random(0)))))
    with pytest.warns(UserWarning, match="another order than before the checkpoint"):
        iter(train)


def test_odd_classes_do_not_stop_the_search_and_their_code_is_not_run():
    calls = []

    class Comparing(type):
        def __eq__(cls, other):
            raise RuntimeError("compared")

    class Proxy:
        __dict__ = property(calls.append)

    class Holder(metaclass=Comparing):
        rng = random.Random(0)

    (dataset := Part(random.Random(0))).odd = [Proxy(), Holder()]
    assert len(list(train := dn.loader(dataset))) == 1
    assert list(loaders.generators_of(train).by_path.values()) == [dataset.rng, Holder.rng]
    assert not calls


class SeededByIndex(Lazy):
    def __getitem__(self, index):
        self.rng = numpy.random.default_rng(index)
        return self.rng.random()


@every_reader
def test_a_generator_that_each_sample_makes_anew_needs_no_state(tmp_path, capsys, reader):
    whole = run(dn.loader(SeededByIndex(), batch_size=2, **reader), tmp_path, saves=[9, 10])
    for stop in (9, 10):
        train = dn.loader(SeededByIndex(), batch_size=2, **reader)
        dn.load(tmp_path / str(stop), train=train)
        assert run(train, tmp_path, done=stop) == whole[stop:]
    assert "differ" not in capsys.readouterr().err
