"""Training state is found and matched however it is held."""

import re

import pytest
from harness import until

PAIRS = """
import collections, copy, dataclasses, types
def pair():
    model = dn.wrap(Net(8), compile=False)
    return model, torch.optim.Adam(model.parameters())
def step(pairs, failing=None):
    for each, _ in pairs:
        each.zero_grad(); each(batch(8)).square().mean().backward()
    if rank == failing: raise ValueError
    for _, its_opt in pairs: its_opt.step()
def digests(pairs): return [digest(*each) for each in pairs]
@dataclasses.dataclass(slots=True)
class Slotted:
    runs: object
def enclosed(pairs): return lambda: pairs
class Parent(nn.Module):
    def __init__(self, pairs):
        super().__init__()
        self.nets, self.opts = nn.ModuleList(m for m, _ in pairs), [o for _, o in pairs]
"""
HOLDERS = {
    "[pair(), pair()]": "held",
    "{'a b': {'runs': collections.deque([pair(), pair()])}}": "held['a b']['runs']",
    "types.SimpleNamespace(inner=Slotted((pair(), pair())))": "held.inner.runs",
    "enclosed([pair(), pair()])": "held()",
    "Parent([pair(), pair()])": "list(zip(held.nets, held.opts))",
    "[[[[[[[[[pair(), pair()]]]]]]]]]": "held[0][0][0][0][0][0][0][0]",  # deeper than the search
}


@pytest.fixture(autouse=True)
def _definitions(ranks):
    ranks.ddp(PAIRS)


@pytest.mark.parametrize(("holder", "pairs"), HOLDERS.items())
def test_twins_are_repaired_and_synced_wherever_they_are(ranks, holder, pairs):
    text = ranks.fault(f"held = {holder}; step({pairs}); step({pairs}, failing=0)", "raised", [0])
    assert len(re.search("Copied (.*) from rank 1 to rank 0", text)[1].split(", ")) == 4
    assert "differed" not in text
    assert len(set(ranks.assert_equal(f"digests({pairs})"))) == 2
    assert ranks.ddp(f"step({pairs})").lines == []

    diverged = ranks.ddp(f"step([(m.module, o) for m, o in {pairs}])").text
    assert diverged.count("have diverged") == 2
    source = ranks.values(f"digests({pairs})")[1]
    assert "Not " not in ranks.run("%ddp sync --from 1").text
    assert ranks.assert_equal(f"digests({pairs})") == source
    ranks.ddp("del held")


def test_a_loop_variable_that_differs_between_ranks_mixes_nothing_up(ranks):
    code = """
runs = [pair(), pair()]
for each, each_opt in runs: each(batch(8)).sum().backward()
for each, each_opt in runs:
    if rank == 0: raise ValueError
    each_opt.step()"""
    ranks.fault(code, "raised", [0])
    before = ranks.assert_equal("digests(runs)")
    assert before[0] != before[1]
    ranks.run("%ddp sync each each_opt --from 1")
    assert ranks.assert_equal("digests(runs)") == before
    assert ranks.assert_equal("(each is runs[1][0], each_opt is runs[1][1])") == (True, True)
    ranks.ddp("del runs, each, each_opt")


@pytest.mark.parametrize("overflow", [False, True])
@pytest.mark.parametrize("stage", ["unscale_", "step", "update"])
def test_a_scaler_goes_on_after_a_rank_left_the_last_step_early(ranks, stage, overflow):
    ranks.ddp("""
amp = dn.wrap(Net(8), compile=False); sgd = torch.optim.SGD(amp.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(device.type)
def scaled(stage=None, factor=1.0):
    sgd.zero_grad(); scaler.scale(amp(batch(8)).mean() * factor).backward()
    for name, args in ("unscale_", [sgd]), ("step", [sgd]), ("update", []):
        if (rank, name) == (0, stage): raise ValueError
        getattr(scaler, name)(*args)
scaled()""")
    ranks.fault(f"scaled({stage!r}, float({'inf' if overflow else '1'!r}))", "raised", [0])
    assert ranks.ddp("scaled()").lines == []
    state = ranks.assert_equal("(digest(amp, sgd), scaler.state_dict())")[1]
    assert (state["scale"], state["_growth_tracker"]) == ((2**15, 1) if overflow else (2**16, 3))
    ranks.ddp("del amp, sgd, scaler")


def test_two_optimizers_with_nested_schedulers_and_a_scaler(ranks):
    ranks.ddp("""
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, SequentialLR
two = dn.wrap(Net(8), compile=False); halves = list(two.parameters())
opts = [torch.optim.Adam(halves[:2]), torch.optim.Adam(halves[2:])]
scheds = [SequentialLR(o, [LinearLR(o), ExponentialLR(o, 0.5)], [1]) for o in opts]
scaler = torch.amp.GradScaler(device.type)
def both(stage=None):
    two.zero_grad(); scaler.scale(two(batch(8)).sum()).backward()
    for at, call in enumerate([lambda: scaler.step(opts[0]), lambda: scaler.step(opts[1]),
                               scaler.update, scheds[0].step, scheds[1].step]):
        if (rank, at) == (0, stage): raise ValueError
        call()
def state():
    return [digest(two, o) for o in opts], [s.get_last_lr() for s in scheds], scaler.state_dict()
""")
    for stage in range(5):
        assert "Not repaired" not in ranks.fault(f"both(); both({stage})", "raised", [0])
        assert ranks.assert_equal("state()")[2]["_growth_tracker"] == 2 * stage + 2
    ranks.ddp("if rank: scheds[1].step(); opts[0].step()")
    ranks.run("%ddp sync --from 1")
    ranks.assert_equal("state()")
    ranks.ddp("del two, halves, opts, scheds, scaler")


@pytest.mark.parametrize(
    "ema",
    [
        "copy.deepcopy(one.module)",
        "copy.deepcopy(one).requires_grad_(False)",
        "torch.optim.swa_utils.AveragedModel(one.module)",
    ],
)
@pytest.mark.parametrize("stage", ["step", "average"])
def test_an_average_of_the_weights_is_repaired(ranks, ema, stage):
    ranks.ddp(f"one, one_opt = pair(); ema = {ema}")
    code = f"""
for at in range(3):
    step([(one, one_opt)], failing=0 if (at, 'step') == (1, {stage!r}) else None)
    if (rank, at) == (0, 1): raise ValueError
    if hasattr(ema, 'n_averaged'): ema.update_parameters(one.module)
    else:
        for mean, p in zip(ema.parameters(), one.parameters()): mean.data.lerp_(p.data, 0.5)"""
    assert re.search("Copied .*ema.* from rank 1", ranks.fault(code, "raised", [0]))
    assert ranks.assert_equal("(digest(ema), int(getattr(ema, 'n_averaged', 2)))")[1] == 2
    ranks.ddp("del ema")


def test_state_that_may_be_a_ranks_own_is_named_and_not_overwritten(ranks):
    ranks.ddp("""
one, one_opt = pair()
shadow = {name: p.detach().clone() for name, p in one.named_parameters()}
only_first, local = copy.deepcopy(one.module), copy.deepcopy(one.module)
local_opt = torch.optim.SGD(local.parameters(), 0.1)""")
    code = """
for at in range(2):
    train(local, local_opt, 1, 8)
    step([(one, one_opt)], failing=0 if at else None)
    for name, p in one.named_parameters(): shadow[name].lerp_(p.detach(), 0.5)
    if rank == 0: only_first.load_state_dict(one.module.state_dict()); mine = digest(only_first)"""
    text = ranks.fault(code, "raised", [0])
    assert "Copied one, one_opt from" in text
    assert "local" not in text.partition("formed again")[2]
    assert len(set(ranks.values("digest(local)"))) == ranks.n
    assert ranks.values("digest(only_first) == globals().get('mine')")[0]
    assert re.search("Not repaired: (.*) on rank 0", text)[1] == "only_first, shadow"
    ranks.follow(text.replace("sync only_first ", "sync "), "%ddp sync")
    ranks.assert_equal("[t.tolist() for t in shadow.values()]")
    assert "Not synced, and unequal: local, only_first" in ranks.run("%ddp sync").text
    assert len(set(ranks.values("digest(local)"))) == ranks.n
    ranks.ddp("del shadow, only_first, local, local_opt")


@pytest.mark.parametrize("stage", ["before the step", "after the step"])
def test_a_counter_that_is_one_behind_is_named(ranks, stage):
    ranks.ddp("one, one_opt = pair(); taken = 0")
    code = f"""
for _ in range(3):
    step([(one, one_opt)], failing=1 if (taken, 'before the step') == (1, {stage!r}) else None)
    next(one.parameters()).sum().item()  # or a GPU's rank would count steps that are only queued
    if (rank, taken) == (1, 1): raise ValueError
    taken += 1"""
    text = ranks.fault(code, "raised", [1])
    assert re.search("taken is 2 on rank.*, 1 on rank 1", text)
    before = ranks.assert_equal("digest(one, one_opt)")
    ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal("(taken, digest(one, one_opt))") == (2, before)


@pytest.mark.parametrize("key", ["ema", "$rank", "two words"])
def test_the_advice_can_name_what_a_dict_holds(ranks, key):
    weights = f"[t.tolist() for t in held[{key!r}]]"
    ranks.ddp(f"""
one, one_opt = pair()
held = {{{key!r}: [p.detach().clone() for p in one.parameters()]}}""")
    code = f"""
for _ in range(2):
    step([(one, one_opt)], failing=0 if _ else None)
    for mean, p in zip(held[{key!r}], one.parameters()): mean.lerp_(p.detach(), 0.5)"""
    text, expected = ranks.fault(code, "raised", [0]), ranks.values(weights)[1]
    assert ranks.values(weights)[0] != expected
    ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal(weights) == expected
    ranks.ddp("del held")


def test_a_path_is_synced_as_the_reports_print_it(ranks):
    ranks.ddp("held = {'net': nn.Linear(2, 2)}; nn.init.constant_(held['net'].weight, rank)")
    assert "Synced held['net'] from rank 1" in ranks.run("%ddp sync held['net'] --from 1").text
    assert ranks.assert_equal("held['net'].weight.sum().item()") == 4
    ranks.ddp("del held")


def test_averages_under_a_loop_variable_are_not_mixed_up(ranks):
    ranks.ddp("runs = [(m, o, copy.deepcopy(m.module)) for m, o in (pair(), pair())]")
    code = """
for m, o, ema in runs: m(batch(8)).sum().backward()
for m, o, ema in runs:
    if rank == 0: raise ValueError
    o.step(); ema.load_state_dict(m.module.state_dict())"""
    assert "Not repaired" not in ranks.fault(code, "raised", [0])
    assert ranks.assert_equal("[digest(m) == digest(ema) for m, _, ema in runs]") == [True, True]
    ranks.ddp("del runs, m, o, ema")


def test_an_average_goes_with_the_twin_that_lags(ranks):
    ranks.ddp("runs = [pair(), pair()]; ema = copy.deepcopy(runs[1][0].module)")
    code = """
step(runs[:1]); runs[1][0](batch(8)).sum().backward()
if rank == 0: print('ready'); hold('never')
runs[1][1].step(); ema.load_state_dict(runs[1][0].module.state_dict()); open(f'ema{rank}', 'w')"""
    cell = ranks.begin(f"%%ddp{code}").wait_for("ready")
    until(lambda: all((ranks.cwd / f"ema{r}").exists() for r in ranks.all[1:]), "the update")
    ranks.interrupt()
    assert re.search("Copied .*ema", cell.finish().traceback)
    ranks.assert_equal("digest(ema)")
    ranks.ddp("del runs, ema")


def test_new_twins_with_optimizers_do_not_count_among_a_models_averages(ranks):
    ranks.ddp("one, one_opt = pair(); ema = copy.deepcopy(one); runs = [pair() for _ in range(5)]")
    code = """step([(one, one_opt)])
if rank == 0: raise ValueError
ema.load_state_dict(one.state_dict())"""
    assert "Copied ema from rank 1" in ranks.fault(code, "raised", [0])
    assert ranks.assert_equal("digest(ema) == digest(one)")
    ranks.ddp("del runs, ema")


def test_each_ranks_own_best_weights_are_kept(ranks):
    ranks.ddp("one, one_opt = pair(); best = copy.deepcopy(one.module)")
    code = """
for at in range(6):
    step([(one, one_opt)], failing=0 if at == 5 else None)
    if at == rank: best.load_state_dict(one.module.state_dict()); mine = digest(best)"""
    assert "Not repaired: best" in ranks.fault(code, "raised", [0])
    assert ranks.assert_equal("digest(best) == mine")
    ranks.ddp("del best")


def test_an_optimizer_that_one_rank_alone_makes_shifts_nothing(ranks):
    ranks.ddp("""
one, _ = pair(); layers = one.module.layers
if rank == 0: probe = torch.optim.Adam(nn.Linear(8, 8).parameters())
opts = [torch.optim.Adam(layers[i].parameters(), lr=0.1**i) for i in range(3)]""")
    ranks.run("%ddp sync")
    assert ranks.assert_equal("[o.param_groups[0]['lr'] for o in opts]") == [1, 0.1, 0.1**2]
    ranks.ddp("del opts, layers")


def test_schedules_of_the_users_own(ranks):
    ranks.ddp("""
class Outer(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, opt):
        self.inner = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5); super().__init__(opt)
    def step(self): self.last_epoch += 1; self.inner.step()
class Noam:
    def __init__(self, opt): self.opt, self.count, self.rank = opt, 0, rank
    def step(self): self.count += 1; self.opt.param_groups[0]['lr'] = 0.01 / self.count
runs = [pair(), pair()]; outer, noam = Outer(runs[0][1]), Noam(runs[1][1])
def both(failing=None): step(runs, failing); outer.step(); noam.step()
both()""")
    text = ranks.fault("both(0)", "raised", [0])
    assert "noam.count is 1 on rank 0, 2 on rank" in text
    assert "Not synced, and unequal: noam.count" in ranks.run("%ddp sync --from 1").text
    ranks.follow(text, "%ddp sync")
    assert ranks.values("(noam.count, noam.rank)") == [(2, rank) for rank in ranks.all]
    assert ranks.assert_equal("outer.inner.optimizer is runs[0][1]")
    assert ranks.ddp("both(); both()").lines == []
    ranks.ddp("del runs, outer, noam")


def test_a_variable_that_cannot_be_read_holds_nothing_up(ranks):
    ranks.ddp("one, one_opt = pair(); odd = copy.deepcopy(one.module); odd.named_parameters = None")
    assert "Copied one, one_opt" in ranks.fault("step([(one, one_opt)], failing=0)", "raised", [0])
    ranks.ddp("del odd")


@pytest.mark.parametrize("steps", [3, 7])
def test_power_sgd_trains_on_before_and_after_it_starts_to_compress(ranks, steps):
    ranks.ddp("""
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as ps
power = dn.wrap(Net(64), compile=False)
power_opt = torch.optim.SGD(power.parameters(), 0.01)
state = ps.PowerSGDState(None, start_powerSGD_iter=5, min_compression_rate=1)
power.register_comm_hook(state, ps.powerSGD_hook)""")
    code = "train(power, power_opt, {}, 64)\n"
    ranks.fault(
        code.format(steps) + "if rank == 1: raise ValueError\n" + code.format(1), "raised", [1]
    )
    assert ranks.assert_equal("state.iter") == steps
    assert ranks.ddp(code.format(4)).lines == []
    ranks.assert_equal("digest(power)")
    ranks.ddp("del power, power_opt, state")


def test_a_hook_keeps_its_buckets_and_its_own_numbers(ranks):
    ranks.ddp("""
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
counts = {'calls': 0, 'rank': rank, 'sizes': []}
def counting(counts, bucket):
    counts['calls'] += bucket.is_last(); counts['sizes'].append(bucket.buffer().numel())
    return allreduce_hook(None, bucket)
hooked = dn.wrap(Net(), compile=False, bucket_cap_mb=1)
hooked_opt = torch.optim.SGD(hooked.parameters())
hooked.register_comm_hook(counts, counting)
def sizes(): counts['sizes'].clear(); train(hooked, hooked_opt); return counts['sizes']
train(hooked, hooked_opt, 2)""")
    buckets = ranks.assert_equal("sizes()")
    assert len(buckets) > 1
    code = "hooked(batch()).sum().backward()\nif rank == 0: raise ValueError\nhooked_opt.step()\n"
    ranks.fault(code + "train(hooked, hooked_opt)", "raised", [0])
    assert ranks.values("(counts['calls'], counts['rank'])") == [(4, rank) for rank in ranks.all]
    assert ranks.assert_equal("sizes()") == buckets
    ranks.ddp("counts['calls'] += rank")
    ranks.run("%ddp sync hooked")
    assert ranks.values("(counts['calls'], counts['rank'])") == [(5, rank) for rank in ranks.all]
    ranks.follow(ranks.run("%ddp restart --ranks 1").text, "%ddp sync")
    assert ranks.assert_equal("sizes()") == buckets
    ranks.ddp("del hooked, hooked_opt")


def test_a_copy_that_has_no_effect_is_not_called_synced(ranks):
    ranks.ddp("""
class Stubborn(torch.optim.lr_scheduler.StepLR):
    def load_state_dict(self, state): pass
one, one_opt = pair(); stubborn = Stubborn(one_opt, 5); step([(one, one_opt)])""")
    text = ranks.fault("step([(one, one_opt)], failing=0); stubborn.step()", "raised", [0])
    assert "Copied one, one_opt from" in text
    assert "stubborn was sent from rank 1, but still differs on rank 0" in text
    text = ranks.run("%ddp sync one stubborn --from 1").text
    assert text.startswith("Synced one from rank 1.\n\nNot repaired: stubborn")
    ranks.ddp("del stubborn")


def test_what_has_no_counterpart_is_named_and_the_advice_works(ranks):
    ranks.ddp("run = types.SimpleNamespace(); run.net, run.opt = pair()")
    ranks.ddp("run.sched = torch.optim.lr_scheduler.StepLR(run.opt, 5)", "--ranks 0")
    text = ranks.run("%ddp sync run").text
    assert "Not synced: run.sched\n" in text
    assert "Synced" not in text
    ranks.ddp(*re.search("`(.*)` in a cell that begins: %%ddp (.*)", text).groups())
    ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal("run.sched.optimizer is run.opt")
    assert ranks.ddp("step([(run.net, run.opt)])").lines == []
