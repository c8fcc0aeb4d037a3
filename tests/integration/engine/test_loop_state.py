"""After a fault, a loop's iterators go on from the last whole step, and its counts are named."""

import re

import pytest

SETUP = """
import contextlib, itertools, types
one = dn.wrap(nn.Linear(1, 1), compile=False); sgd = torch.optim.SGD(one.parameters(), 1e-6)
data = dn.loader(torch.arange(24.0 * world_size)[:, None], batch_size=2, shuffle=True, seed=1)
def learn(inputs):
    sgd.zero_grad(); one(inputs.to(device)).sum().backward(); sgd.step()
    one.module.bias.item()  # or a GPU's rank would count steps that are only queued
def endless(batches):
    while True: yield from batches
"""


@pytest.fixture(autouse=True)
def _definitions(ranks):
    ranks.ddp(SETUP)


@pytest.mark.parametrize("made", ["iter(data)", "endless(data)", "zip(data, itertools.count())"])
@pytest.mark.parametrize("before_step", [True, False])
def test_a_held_iterator_gives_each_sample_once_across_a_fault(ranks, made, before_step):
    loop = f"""
for item in itertools.islice(batches, 12 - len(seen)):
    inputs = item[0] if type(item) is tuple else item
    if typo and rank == 0 and len(seen) == 5 and {before_step}: print(lss)
    learn(inputs); seen.append(inputs.flatten().tolist())
    if typo and rank == 0 and len(seen) == 5 and not {before_step}: print(lss)"""
    ranks.ddp(f"batches, seen, typo = {made}, [], True")
    text = ranks.fault(loop, "raised", [0])
    assert ("batches goes on after batch 5." in text) == (made == "iter(data)")
    assert ranks.ddp("typo = False" + loop).lines == []
    samples = sorted(n for own in ranks.values("seen") for batch in own for n in batch)
    assert samples == list(range(24 * ranks.n))
    ranks.ddp("del batches")


@pytest.mark.parametrize("taking", ["caught()", "next(forever)"])
@pytest.mark.parametrize("stop", [11, 12])
def test_ranks_that_have_begun_the_next_pass_go_back_to_the_last(ranks, taking, stop):
    """Nothing here waits for a GPU, so with one the other ranks' CPUs run into the next pass."""
    ranks.ddp("""
batches, forever, seen, typo = iter(data), endless(data), {}, True
def caught():
    global batches
    try: return next(batches)
    except StopIteration: return next(batches := iter(data))""")
    loop = f"""
for step in range(first, 36):
    if typo and (rank, step) == (0, {stop}): print(lss)
    seen[step] = (inputs := {taking}).flatten().tolist()
    sgd.zero_grad(); one(inputs.to(device)).sum().backward(); sgd.step()
    if step == 13: one.module.bias.item()"""
    assert "different passes" not in ranks.fault(f"first = 0{loop}", "raised", [0])
    assert ranks.ddp(f"first, typo = {stop}, False{loop}").lines == []
    seen = ranks.values("seen")
    for first in (0, 12, 24):
        samples = sorted(n for own in seen for s in range(first, first + 12) for n in own[s])
        assert samples == list(range(24 * ranks.n))
    ranks.ddp("del batches, forever")


def test_an_iterator_that_one_rank_reads_alone_stays(ranks):
    code = """
mine = iter(data)
for n in range(5):
    if rank == 1: next(mine)
    if (rank, n) == (0, 3): raise ValueError
    learn(torch.ones(1) + rank)"""
    assert "mine" not in ranks.fault(code, "raised", [0]).partition("formed again")[2]
    assert ranks.values("len(list(mine))") == [8 if rank == 1 else 12 for rank in ranks.all]


def test_an_iterator_that_is_only_evaluated_on_does_not_go_back(ranks):
    code = """
learn(torch.ones(1) + rank); val = iter(data)
for n, inputs in enumerate(val):
    dist.all_reduce(total := one.module(inputs.to(device)).sum().detach()); total.item()
    if (rank, n) == (0, 4): raise ValueError"""
    assert "val goes on after batch 6." in ranks.fault(code, "raised", [0])
    assert ranks.assert_equal("len(list(val))") == 6


@pytest.mark.parametrize("wrapper", ["enumerate", "itertools.cycle"])
def test_a_wrapper_with_a_place_of_its_own_is_named(ranks, wrapper):
    code = f"""
batches = {wrapper}(data)
for n in range(12):
    next(batches); learn(torch.ones(1) + rank)
    if typo and (rank, n) == (0, 2): raise ValueError"""
    text = ranks.fault(f"typo = True{code}", "raised", [0])
    assert re.search("Not repaired: batches .* Make it again on every rank", text)
    assert ranks.ddp(f"typo = False{code}\ndel batches").lines == []


def test_counts_are_named_wherever_they_are_and_a_later_cell_is_told(ranks):
    ranks.ddp("""
micro, state, run, bad = 0, {'tokens': 0, 'two words': 7}, types.SimpleNamespace(seen=0), True
offset, run.pid, own = 10 * rank, os.getpid(), dn.track({'n': 0}, per_rank=True)
def fit():
    global micro
    for _ in range(8):
        if bad and (rank, micro) == (1, 5): raise ValueError
        micro += 1; state['tokens'] += 4; run.seen += 2; own['n'] += 1
        with contextlib.nullcontext() if bad and micro % 4 == 0 else one.no_sync():
            one(torch.ones(1, device=device)).sum().backward()
        if bad and micro % 4 == 0: sgd.step(); sgd.zero_grad(); one.module.bias.item()
def later():
    learn(torch.ones(1) + rank); return micro""")
    text = ranks.fault("fit()", "raised", [1])
    line = re.search(r"%ddp sync (.*) --from 0", text)[1]
    assert sorted(line.split()) == ["\"state['tokens']\"", "micro", "run.seen"]
    assert "track(" in text
    assert ranks.ddp("learn(torch.ones(1) + rank)").lines == []  # which uses none of them
    told = ranks.ddp("later()").text
    assert told.count("micro is 8 on rank") == 1
    assert "run.seen" not in told
    assert "differed" not in ranks.ddp("later()").text
    assert "Synced" in ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal("(micro, state['tokens'], run.seen)") == (8, 32, 16)
    assert len(set(ranks.values("run.pid"))) == ranks.n
    assert ranks.ddp("learn(torch.ones(1) + rank); n = run.seen").lines == []


def test_a_number_under_a_private_variable_is_synced(ranks):
    ranks.ddp("_state = {'step': rank}")
    ranks.run("%ddp sync _state['step'] --from 1")
    assert ranks.assert_equal("_state['step']") == 1


def test_an_interrupt_that_leaves_a_count_behind_names_the_rank_that_is_right(ranks):
    ranks.ddp("step, counts = 0, dn.track({'step': 0})")
    text = ranks.interrupted("""
while True:
    if step == 4:
        loss = one(torch.ones(1, device=device)).sum()
        open(f'waiting {rank}', 'w').close(); loss.backward(); one.module.bias.item()
    learn(torch.ones(1) + rank)
    if rank == 0 and step == 3:
        for other in range(1, world_size): hold(f'waiting {other}')
        print('ready'); hold('never')
    step += 1; counts['step'] += 1""")
    assert "step is 3 on rank 0, 4 on rank" in text
    other = "def own():\n    for step in range(2): learn(x[:1] + rank); sgd.step\nown()"
    assert "differed" not in ranks.ddp(other).text
    ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal("(step, counts['step'])") == (4, 4)


def test_the_advice_gives_the_count_of_the_steps_that_were_kept(ranks, run_ahead):
    ranks.ddp("for _ in range(12): learn(torch.ones(1) + rank)\nstep, inputs = 0, x[:1] + rank")
    text = ranks.fault(
        """
while step < 8:
    sgd.zero_grad(); one(inputs).sum().backward()
    if (rank, step) == (0, 2): raise ValueError
    sgd.step(); step += 1""",
        "raised",
        [0],
    )
    ranks.follow(text, "%ddp sync")
    assert ("So then set:\n    step = 3" in text) == (ranks.backend == "nccl")
    if ranks.backend == "nccl":
        ranks.ddp(re.search("step = .*", text.partition("So then set:")[2])[0])
    assert ranks.assert_equal("step") == 3
