"""The ranks' loaders share one order of the same data, or say why they do not."""

import pytest

SETUP = """
import itertools, random
from torch.utils import data as td
from ddp_notebook.training.data import agreement
agreement.PATIENCE_SECONDS = 60  # so that a busy machine changes no outcome
class Stream(td.IterableDataset):
    def __init__(self, make): self.make = make
    def __iter__(self): return iter(self.make())
def epoch(batches):
    seen = []
    for batch in batches:
        train(model, opt)
        seen += batch.tolist()
    return seen
n = 6 * world_size
"""
ORDERS = [
    "range(n), shuffle=True",
    "range(n), sampler=td.RandomSampler(range(n))",
    "Stream(lambda: random.sample(range(n), n))",
]


@pytest.fixture
def on(ranks):
    ranks.ddp(SETUP)
    return ranks


def assert_each_sample_once(on, expression):
    assert sorted(i for own in on.values(expression) for i in own) == list(range(6 * on.n))


@pytest.mark.parametrize("data", ORDERS)
def test_a_peek_on_one_rank_in_the_cell_that_trains_loses_nothing(on, data):
    said = on.ddp(f"""
dl, seen = dn.loader({data}, batch_size=2), []
for _ in range(2):
    if rank == 0: next(iter(dl))
    seen.append(epoch(dl))""")
    assert said.lines == []
    assert_each_sample_once(on, "seen[0]")
    assert_each_sample_once(on, "seen[1]")


@pytest.mark.parametrize("data", ORDERS)
def test_a_pass_of_one_rank_alone_stops_the_training_until_the_epoch_is_set(on, data):
    code = f"""
dl = dn.loader({data}, batch_size=2, pad=False)
if rank == 0: list(dl)
{{}}
seen = epoch(dl)"""
    assert "set_epoch(epoch) on every rank" in on.fail("%%ddp" + code.format("")).traceback
    on.ddp(code.format("dl.set_epoch(0)"))
    assert_each_sample_once(on, "seen")


@pytest.mark.parametrize("look", ["itertools.islice(dl, 2)", "dl"])
def test_a_loop_with_no_collective_stops_at_its_end_until_the_epoch_is_set(on, look):
    code = f"""
dl = dn.loader(range(n), shuffle=True)
if rank == 0: list({look})
{{}}
seen = [int(batch) for batch in dl]"""
    assert "set_epoch(epoch) on every rank" in on.fail("%%ddp" + code.format("")).traceback
    on.ddp(code.format("dl.set_epoch(0)"))
    assert_each_sample_once(on, "seen")


def test_gather_refuses_passes_of_different_epochs(on):
    code = """
dl = dn.loader(range(n), shuffle=True)
if rank == 0: list(dl)
{}
assert dl.gather(list(itertools.islice(dl, len(dl)))).tolist() == list(range(n))"""
    assert "set_epoch(0)" in on.fault(code.format(""), "raised", on.all)
    on.ddp(code.format("dl.set_epoch(0)"))


def test_seeds_that_differ_stop_the_training(on):
    code = "seen = epoch(dn.loader(range(n), batch_size=2, shuffle=True, seed={}))"
    assert "such as seed=0" in on.fail("%%ddp\n" + code.format("rank")).traceback
    on.ddp(code.format(0))
    assert_each_sample_once(on, "seen")


def test_a_script_that_is_run_again_takes_its_own_seed(on):
    (on.cwd / "order.py").write_text("""
import sys, torch, ddp_notebook as dn
generator = torch.Generator().manual_seed(int(sys.argv[1]))
order = next(iter(dn.loader(range(99), batch_size=9, shuffle=True, generator=generator))).tolist()
""")
    orders = []
    for seed in (1, 2, 1):
        on.ddp(f"%run order.py {seed}")
        orders.append(on.values("order"))
    assert orders[0] == orders[2] != orders[1]


@pytest.mark.parametrize(
    ("stream", "mended"),
    [
        ("range(rank, n, world_size)", "Stream(lambda: range(rank, n, world_size)), shard=False"),
        (
            "random.Random(rank).sample(range(n), n)",
            "Stream(lambda: random.Random(0).sample(range(n), n))",
        ),
        ("range(n * (1 + rank))", "Stream(lambda: range(n))"),
    ],
)
def test_a_stream_that_differs_is_refused_on_every_rank(on, stream, mended):
    code = f"list(dn.loader(Stream(lambda: {stream}), batch_size=2))"
    assert "pass shard=False" in on.fault(code, "raised", on.all)
    on.ddp(f"seen = epoch(dn.loader({mended}, batch_size=2))")
    assert_each_sample_once(on, "seen")


@pytest.mark.parametrize("data", ["own", "Stream(lambda: own)"])
def test_ranks_with_their_own_data_end_together(on, data):
    on.ddp(f"""
own = range(100 * rank, 100 * rank + 3 + 2 * rank)
dl = dn.loader({data}, batch_size=2, shard=False)
assert set(epoch(dl)) == set(own)
whole = dl.gather(list(dl)).tolist()""")
    assert on.assert_equal("whole") == [i for own in on.values("list(own)") for i in own]
    on.assert_trains_on()


@pytest.mark.parametrize("workers", [0, 1])
def test_own_data_in_loaders_from_different_lines_ends_together(on, workers):
    on.ddp(f"""
own, options = range(100 * rank, 100 * rank + 3 + 4 * rank), dict(num_workers={workers})
if rank == 0:
    dl = dn.loader(own, batch_size=2, shard=False, **options)
else:
    dl = dn.loader(own, batch_size=2, shard=False, **options)
agreement.PATIENCE_SECONDS = 0  # the wait for a loader of the same line has to time out
len(dl)
agreement.PATIENCE_SECONDS = 60
seen = [(train(model, opt), batch)[1] for batch in dl]
whole = dl.gather(seen).tolist()""")
    assert on.assert_equal("len(seen)") == 2 * on.n
    assert on.assert_equal("whole") == [i for own in on.values("list(own)") for i in own]


def test_one_rank_alone_makes_and_reads_any_loader(on):
    said = on.ddp("""
agreement.PATIENCE_SECONDS = 0.01
for data in (range(n), Stream(lambda: range(n))):
    for shard in (True, False):
        if rank == last:
            dl = dn.loader(data, batch_size=2, shard=shard, generator=torch.Generator())
            assert len(list(dl)) == (3 if shard else n // 2)
        train(model, opt)
held = iter(dn.loader(Stream(itertools.count)))
for _ in range(5):
    train(model, opt)
    if rank == 0: next(held)
del held""")
    assert {line.partition(" read the loader")[0] for line in said.lines} == {
        f"Only rank {on.last}"
    }


def test_streams_that_are_read_on_different_lines_end_together(on):
    on.ddp("""
from unittest import mock
attend = agreement.Meeting.attend
def briefly(self):  # the meeting at the line has to time out, and that at the collective must not
    agreement.PATIENCE_SECONDS = 60 if "/loop/" in self._name else 0
    return attend(self)
dl = dn.loader(Stream(lambda: range(2 + rank)), shard=False)
with mock.patch.object(agreement.Meeting, "attend", briefly):
    if rank == 0:
        seen = epoch(dl)
    else:
        seen = epoch(dl)""")
    assert on.assert_equal("len(seen)") == on.n + 1


def test_data_that_each_rank_draws_at_random_trains_with_one_line(on):
    code = """
torch.manual_seed(rank)
seen = epoch(dn.loader(torch.rand(n).to(device), batch_size=2, shard={}))"""
    assert "pass shard=False" in on.ddp(code.format(True)).text
    assert on.ddp(code.format(False)).lines == []
    assert on.assert_equal("len(seen)") == 6 * on.n


def test_a_held_stream_goes_on_after_a_fault(on):
    on.ddp("held, seen = iter(dn.loader(Stream(lambda: range(n)), batch_size=2)), []")
    code = "for batch in held:\n    seen += batch.tolist()\n    1 / (rank or len(seen) != {})"
    on.fault(code.format(4), "raised", [0])
    on.ddp("held.seek(1); del seen[2:]")
    on.ddp(code.format(0))
    assert_each_sample_once(on, "seen")
