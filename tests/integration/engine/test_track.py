"""What `track` declares is repaired, rolled back and synced with the model."""

import re

import pytest

TRACKED = """
import copy, types
class Average:
    def __init__(self): self.count, self.mean = 0, torch.zeros(8, device=device)
    def state_dict(self): return dict(vars(self))
    def load_state_dict(self, state): vars(self).update(state)
one = dn.wrap(Net(8), compile=False); one_opt = torch.optim.Adam(one.parameters())
bias = one.module.layers[0].bias
ema = dn.track(copy.deepcopy(one.module.layers[0]).requires_grad_(False))
counts = dn.track({'step': 0, 'total': torch.zeros((), device=device), 'steps': []})
average = dn.track(Average())
own = dn.track(types.SimpleNamespace(steps=0, origin=rank), per_rank=True)
run = types.SimpleNamespace(opt=one_opt, own=own, counts=counts)

def steps(count, failing=None):
    for _ in range(count):
        one_opt.zero_grad(); one(batch(8)).square().mean().backward()
        if (rank, counts['step']) == failing: raise ValueError
        one_opt.step()
        ema.bias.lerp_(bias.detach(), 0.5)
        average.mean.lerp_(bias.detach(), 0.5); average.count += 1
        counts['total'] = counts['total'] + bias.detach().sum()  # a new tensor in each step
        counts['step'] += 1; counts['steps'].append(counts['step']); own.steps += 1

def shared():
    numbers = counts['step'], average.count, counts['steps']
    return numbers, digest(one, one_opt), digest(ema), average.mean.tolist(), counts['total'].item()
"""


@pytest.fixture(autouse=True)
def _definitions(ranks):
    ranks.ddp(TRACKED)


def test_a_rank_that_missed_a_step_gets_what_is_tracked_and_keeps_its_own(ranks):
    text = ranks.fault("steps(1000, failing=(0, 2))", "raised", [0])
    assert "Copied one, one_opt, ema, counts, average from rank 1 to rank 0" in text
    assert "Not repaired" not in text
    assert "not put back" not in text
    assert ranks.assert_equal("shared()")[0] == (3, 3, [1, 2, 3])
    expected = [(3 if rank else 2, rank) for rank in ranks.all]
    assert ranks.values("(own.steps, own.origin)") == expected


@pytest.mark.parametrize("goes_on", [True, False])
def test_when_all_ranks_fail_nothing_is_copied_from_one_that_is_behind(ranks, goes_on):
    ranks.ddp("steps(3)")  # so that the next forward has no buckets to rebuild
    text = ranks.fail(f"""%%ddp
one(batch(8)).sum().backward(); one_opt.step()
if rank == 0: raise ValueError
counts['step'] += 1
if {goes_on}: one(batch(8))
raise KeyError""").traceback
    assert ("Not repaired: counts differs" in text) != goes_on
    if not goes_on:
        assert ranks.values("counts['step']") == [3] + [4] * ranks.last
        assert "%ddp sync --from 1" in text
        ranks.run("%ddp sync --from 1")
    assert ranks.assert_equal("counts['step']") == 4


def test_steps_that_were_not_taken_everywhere_leave_no_trace(ranks, run_ahead):
    ranks.ddp("steps(12); then = shared()")
    text = ranks.fault("if rank == 0: 1 / 0\nsteps(3)", "raised", [0])
    assert ("have been undone" in text) == (ranks.backend == "nccl")
    assert "Copied" not in text
    assert ranks.assert_equal("(shared() == then, own.steps)") == (True, 12)


def test_sync_copies_what_is_tracked_and_never_a_ranks_own(ranks):
    ranks.ddp("counts['step'] = average.count = rank; ema.bias += rank; before = id(counts)")
    assert "ema, counts, average" in ranks.run("%ddp sync --from 1").text
    assert ranks.assert_equal("shared()")[0] == (1, 1, [])
    ranks.ddp("counts['step'] = rank")
    ranks.run("%ddp sync run --from 0")
    assert ranks.assert_equal("(counts['step'], id(counts) == before, run.own is own)") == (0, 1, 1)
    assert "own is tracked with per_rank=True" in ranks.refuse("%ddp sync own --from 1")
    assert ranks.values("own.origin") == ranks.all


def test_a_new_rank_tracks_what_it_is_sent_and_is_not_sent_a_ranks_own(ranks):
    ranks.ddp("steps(2)")
    text = ranks.follow(ranks.run("%ddp restart --ranks 0").text, "%ddp sync")
    assert re.search(r"Not copied: own \(it is tracked with per_rank=True\)\n.*make only", text)
    assert re.search(r"Not copied: run.own\n.*\n.* --ranks 0", text)
    code = "own = dn.track(types.SimpleNamespace(steps=0, origin=rank), per_rank=True)"
    ranks.ddp(f"assert 'own' not in globals(); {code}", "--ranks 0")
    ranks.fault("steps(1000, failing=(0, 3))", "raised", [0])
    assert ranks.assert_equal("shared()")[0] == (4, 4, [1, 2, 3, 4])
    assert ranks.values("own.steps") == [1] + [4] * ranks.last


def test_many_small_tensors_are_saved_and_synced_with_each_ranks_own_among_them(ranks):
    ranks.ddp("""
many = dn.track([torch.full([2], n + 100.0 * rank * (n < 20), device=device) for n in range(40)])
many += [torch.full([3], rank), torch.ones(0), torch.full([1 << 19], rank + 0.5, device=device)]
def sums(tensors): return [each.sum().item() for each in tensors]
dn.save('many', many=many); assert sums(dn.load('many')['many']) == sums(many)""")
    expected = ranks.values("sums(many)")[1]
    ranks.run("%ddp sync many --from 1")
    assert ranks.assert_equal("sums(many)") == expected


@pytest.mark.parametrize("broken", ["state_dict", "load_state_dict"])
def test_an_object_that_cannot_be_copied_holds_up_nothing_else(ranks, broken):
    ranks.ddp(
        {
            "state_dict": "average.lock = threading.Lock()",
            "load_state_dict": "if rank == 0: Average.load_state_dict = lambda self, state: stat",
        }[broken]
    )
    text = ranks.fault("steps(1000, failing=(0, 2))", "raised", [0])
    assert "Not repaired: average" in text
    assert ranks.assert_equal("(digest(one, one_opt), digest(ema), counts['step'])")[2] == 3
    ranks.ddp("del average")


def test_a_tracked_name_stays_tracked_when_it_is_pushed(ranks):
    ranks.run("counts = {'step': 0, 'total': 0, 'steps': []}")
    ranks.run("%ddp push counts")
    ranks.fault("steps(1000, failing=(0, 2))", "raised", [0])
    assert ranks.assert_equal("counts['step']") == 3
