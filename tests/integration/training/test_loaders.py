"""`loader` with samplers, streams and seeds, and its `gather`."""

import ast
import importlib.util
import subprocess
import sys

import pytest

SETUP = """
import itertools, random
from torch.utils import data as td
def flat(batches):
    return [i for batch in batches for i in batch.tolist()]
class Stream(td.IterableDataset):
    def __init__(self, n, shuffled=False):
        self.n, self.shuffled = n, shuffled
    def __iter__(self):
        return iter(random.sample(range(self.n), self.n) if self.shuffled else range(self.n))
class ByWorker(Stream):
    def __iter__(self):
        info = td.get_worker_info()
        return iter(range(info.id, self.n, info.num_workers))
"""


@pytest.fixture
def on(ranks):
    ranks.ddp(SETUP)
    return ranks


def together(on, expression):
    shares = on.values(expression)
    assert len(set(map(len, shares))) == 1
    return [each for turn in zip(*shares, strict=True) for each in turn]


def test_a_weighted_sampler_gives_different_samples_and_equal_counts(on):
    on.ddp("""
torch.manual_seed(rank)
weights = [0] * 10 + [1] * 50
sampler = td.WeightedRandomSampler(weights, 25, replacement=False)
dl = dn.loader(range(60), sampler=sampler, batch_size=4)
before = torch.get_rng_state(); list(dl.sampler); assert before.equal(torch.get_rng_state())""")
    first, second = (together(on, "flat(dl)")[:25] for _ in range(2))
    assert len(set(first)) == 25
    assert min(first) >= 10
    assert first != second
    gathered = on.assert_equal("dl.gather(list(dl)).tolist()")
    assert gathered == sorted(set(gathered))
    assert len(gathered) == 25
    assert set(on.values("len(dl) == len(list(dl))")) == {True}


def test_a_batch_sampler_is_shared_by_whole_batches(on):
    on.ddp("batches = [(4, 0), [1], [6, 2, 3], [5], [7]]")
    on.ddp("dl = dn.loader(range(8), batch_sampler=batches)")
    assert together(on, "[b.tolist() for b in dl]")[:5] == [[4, 0], [1], [6, 2, 3], [5], [7]]
    assert on.assert_equal("dl.gather([b * 2 for b in dl]).tolist()") == list(range(0, 16, 2))


def test_an_endless_sampler_is_not_read_to_its_end(on):
    on.ddp("dl = dn.loader(range(5), sampler=itertools.cycle(range(5)), batch_size=2)")
    assert together(on, "flat(itertools.islice(dl, 1))")[:4] == [0, 1, 2, 3]


def test_a_sampler_that_differs_by_rank_is_refused(on):
    code = """
class Own(td.Sampler):
    def __init__(self, seed): self.rng = random.Random(seed)
    def __iter__(self): return iter(self.rng.sample(range(30), 30))
_ = list(dn.loader(range(30), sampler=Own({})))"""
    assert "generator the same seed" in on.fail("%%ddp" + code.format("rank")).traceback
    assert on.ddp(code.format(0)).text == ""


@pytest.mark.parametrize(
    "make",
    [
        "dn.loader(range(24), shuffle=True, seed={})",
        "dn.loader(range(24), shuffle=True, generator=torch.Generator().manual_seed({} + rank))",
        "dn.loader(range(24), sampler=td.RandomSampler(range(24)), seed={})",
        "dn.loader(range(24), sampler=td.RandomSampler(range(24), "
        "generator=torch.Generator().manual_seed({} + 9 * rank)))",
        "dn.loader(Stream(24, shuffled=True), seed={})",
    ],
)
def test_a_seed_and_the_passes_decide_the_order(on, make):
    on.ddp(f"made = [{make.format('s')} for s in (1, 1, 5)]\norders = [flat(dl) for dl in made]")
    first, same, other = (together(on, f"orders[{n}]") for n in range(3))
    assert sorted(first) == list(range(24))
    assert first == same != other
    second = together(on, "flat(made[0])")
    assert first != second == together(on, "flat(made[1])")


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ("Stream(n)", ""),
        ("Stream(n)", "num_workers=2, persistent_workers=True"),
        ("ByWorker(n)", "num_workers=2"),
    ],
)
def test_a_stream_is_dealt_as_a_dataset_with_indices_is(on, dataset, options):
    on.ddp(f"""
for n in (1, 14):
    dl = dn.loader({dataset}, batch_size=2, {options})
    batches = list(dl)
    assert [b.tolist() for b in batches] == [b.tolist() for b in dn.loader(range(n), batch_size=2)]
    assert dl.gather(batches).tolist() == list(range(n))
del dl""")


def test_a_loader_made_in_a_loop_does_not_repeat_an_order(on):
    on.ddp("""
sampler = td.RandomSampler(range(24), generator=torch.Generator().manual_seed(0))
def epoch(**given): return flat(dn.loader(range(24), **given))
drawn, shuffled = [], []
for n in range(4):
    drawn += [epoch(sampler=sampler)]
    if n < 2 + rank:
        shuffled += [epoch(shuffle=True)]
    else:
        shuffled += [epoch(shuffle=True)]""")
    for name in ("drawn", "shuffled"):
        orders = [together(on, f"{name}[{n}]") for n in range(4)]
        assert [sorted(each) for each in orders] == [list(range(24))] * 4
        assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize(
    "arguments",
    ["own", "range(9), sampler=own", "range(9), batch_sampler=td.BatchSampler(own, 1, False)"],
)
def test_an_epoch_that_is_set_on_the_users_object_wins(on, arguments):
    on.ddp(f"""
class Own(td.IterableDataset):
    epoch = 0
    def set_epoch(self, epoch): self.epoch = epoch
    def __iter__(self): return iter([self.epoch])
own = Own(); own.set_epoch(5)
dl = dn.loader({arguments})
seen = flat(dl) + flat(dl); own.set_epoch(2); seen += flat(dl)""")
    assert on.assert_equal("seen") == [5, 6, 2]


def test_persistent_workers_get_each_epoch(on):
    on.ddp("dl = dn.loader(Stream(24, True), batch_size=2, num_workers=2, persistent_workers=True)")
    first, second = together(on, "flat(dl)"), together(on, "flat(dl)")
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second
    on.ddp("del dl")


@pytest.mark.parametrize(("options", "steps"), [("", "1 + 2 * last"), ("drop_last=True", "1")])
def test_uneven_streams_end_together(on, options, steps):
    on.ddp(f"""
dl = dn.loader(Stream(2 + 4 * rank), batch_size=2, shard=False, {options})
steps = 0
for _ in dl:
    train(model, opt)
    steps += 1
assert steps == {steps}""")
    on.ddp("next(iter(dl))", "--ranks 1")
    code = "for n, _ in enumerate(dl := dn.loader(Stream(99))):\n    if rank and n == 2: break"
    assert "with pad=False" in on.fault(code, "deadlock", on.all[1:])
    on.ddp(code.replace("99)", "99), pad=False"))
    on.assert_trains_on()


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
@pytest.mark.slow
def test_hugging_face_streams(pair):
    pair.ddp("""
import datasets
from datasets.distributed import split_dataset_by_node
def rows(files):
    yield from ({'i': i} for file in files for i in file)
files = [range(0, 2), range(2, 13), range(13, 14), range(14, 23)]
stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={'files': files})
def run(dl):
    seen = [batch['i'] for batch in dl]
    return len(seen), dl.gather(seen).tolist(), torch.cat(seen).tolist()""")
    everything = list(range(23))
    for workers in (0, 2):
        pair.ddp(f"dl = dn.loader(stream, batch_size=3, num_workers={workers})")
        for _ in range(2):
            assert [each[:2] for each in pair.values("run(dl)")] == [(4, everything)] * 2
    for arguments in (
        "stream, shuffle=True, num_workers=2",
        "stream.shuffle(seed=0)",
        "split_dataset_by_node(stream.shuffle(seed=0), rank, 2)",
    ):
        pair.ddp(f"dl = dn.loader({arguments}, batch_size=3)")
        (ours, theirs), (again, _) = pair.values("run(dl)"), pair.values("run(dl)")
        assert ours[:2] == theirs[:2]
        assert sorted(ours[1]) == everything
        assert ours[2] != again[2]

    for cut in ("stream.skip(6)", "stream.shuffle(seed=1).take(12)"):
        pair.ddp(f"dl = dn.loader({cut}, batch_size=2, shuffle=True)")
        [alone, _] = pair.values(f"sorted(row['i'] for row in {cut})")
        first, second = (pair.values("run(dl)")[0][1] for _ in range(2))
        assert sorted(first) == sorted(second) == alone
        assert first != second
    assert "shuffle(seed=0)" in pair.fail("%%ddp\ndn.loader(stream.shuffle())").traceback


@pytest.mark.parametrize(
    "options", ["", "shuffle=True", "pad=False", "shuffle=True, num_workers=1"]
)
def test_gather_gives_each_sample_once_and_in_order(on, options):
    on.ddp(f"""
import collections, numpy
Pair = collections.namedtuple('Pair', 'a b')
for n in (1, 11):
    dl = dn.loader(range(n), batch_size=2, {options})
    found = dl.gather([
        {{'both': Pair(b.to(device) * 2, b.numpy()), 'texts': [f't{{i}}' for i in b], 'no': None,
          'padded': b[:, None].expand(-1, 1 + int(b.max()))}}
        for b in dl
    ])
    assert found['both'].a.equal(torch.arange(n, device=device) * 2)
    assert numpy.array_equal(found['both'].b, numpy.arange(n))
    assert (found['texts'], found['no']) == ([f't{{i}}' for i in range(n)], None)
    assert [row.unique().item() for row in found['padded']] == list(range(n))""")


def test_gather_on_one_rank_is_a_verdict(on):
    on.ddp("dl = dn.loader(range(5))\nresults = list(dl)")
    text = on.fault("if rank == 0: dl.gather(results)", "deadlock", on.all[1:])
    assert "Every rank must call the loader's gather" in text
    assert on.assert_equal("dl.gather(results).tolist()") == list(range(5))


def test_gather_after_a_part_of_a_pass_and_without_batches(on):
    on.ddp("dl = dn.loader(range(40), batch_size=2, num_workers=1)")
    assert on.assert_equal("dl.gather([next(iter(dl))]).tolist()") == list(range(2 * on.n))
    on.ddp("dl = dn.loader('abcde', batch_size=None, shuffle=True)")
    assert on.assert_equal("dl.gather([c.upper() for c in dl])") == list("ABCDE")


@pytest.mark.parametrize(
    ("results", "advice"),
    [
        ("[b for b in dl][rank == 1:]", "on rank 1, the last pass gave"),
        ("[b.float().mean() for b in dl]", "reduction='none'"),
        ("[[b, b, b] for b in dl]", "in a tuple or a dict"),
        ("torch.cat(list(dl))", "one result for each batch"),
        ("[{rank: b} for b in dl]", "between the ranks"),
    ],
)
def test_results_that_do_not_fit_are_refused_on_every_rank(on, results, advice):
    on.ddp("dl = dn.loader(range(9), batch_size=2)")
    text = on.fault(f"dl.gather({results})", "raised", on.all)
    assert advice in text
    assert "formed again" not in text
    assert on.assert_equal("dl.gather([(b, b) for b in dl])[1].tolist()") == list(range(9))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("range(4), sampler=td.DistributedSampler(range(4))", "already one rank's share"),
        ("range(4), sampler=[1], shuffle=True", "Give only one"),
        ("range(4), seed='a'", "seed='a'"),
        ("Stream(4), shuffle=True", "shuffle in its __iter__"),
        ("Stream(4), sampler=[1]", "Leave out sampler="),
    ],
)
def test_bad_arguments(pair, arguments, advice):
    assert advice in pair.fail(f"%%ddp\n{SETUP}\ndn.loader({arguments})").traceback


@pytest.mark.slow
def test_the_notebook_and_its_export_agree(kernel):
    def run(cell_id, code, flags=""):
        return kernel.begin(f"%%ddp {flags}\n{code}", {"cellId": cell_id}).finish()

    kernel.run("import random\nrandom.seed(4)\ntoken = 'hf_' + 'x1' * 17")
    kernel.run("numbers = tuple(random.sample(range(999), 60))")
    run("define", """import ddp_notebook as dn
def order(dl=None):
    return [int(i) for i in dl or dn.loader(numbers, shuffle=True)]
kept = dn.loader(numbers, shuffle=True)""", "--push numbers,token")  # fmt: skip
    run("one", "a = order()\nb = order()\nloop = [order() for _ in range(2)]")
    for _ in range(2):
        run("again", "c = order()")
    run("peek", "next(iter(kept))", "--ranks 0")
    assert run("train", "d = order(kept); 1 / 0").error
    run("train", "d = order(kept)")
    run("look", "next(iter(kept))")
    run("more", "if rank == 0: next(iter(kept))\nd += order(kept)")
    run("save", "open(f'orders{rank}', 'w').write(repr([a, b, c, *loop, d, token]))")
    files = [kernel.cwd / f"orders{rank}" for rank in range(2)]
    in_notebook = [file.read_text() for file in files]
    a, b, c, first, second, _, token = ast.literal_eval(in_notebook[0])
    assert a == b == c == first != second

    said = kernel.run("%ddp export train.py").text
    assert "Set TOKEN to it" in said
    assert token not in said + (kernel.cwd / "train.py").read_text()
    for file in files:
        file.unlink()
    command = ["env", f"TOKEN={token}", sys.executable, "-m", "torch.distributed.run"]
    command += ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    subprocess.run(command, cwd=kernel.cwd, check=True)
    assert [file.read_text() for file in files] == in_notebook
