"""check with a batch, find_batch_size, a loop that catches running out of memory, and tune."""

import re

import pytest

SETUP = """
import functools, random, numpy, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

def mlp(*middle, **keywords):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 10), *middle, nn.Tanh(), nn.Linear(10, 5))
    return dn.wrap(net, **{'compile': False, **keywords})

def rows(n=4):
    own = torch.Generator().manual_seed(rank)
    return torch.randn(n, 6, generator=own).to(device), torch.randn(n, 5, generator=own).to(device)

def mse(m, b): return F.mse_loss(m(b[0]), b[1])
def contrast(a, b): return F.cross_entropy(a @ b.T, torch.arange(len(a), device=device))
def dice(a, b): return 1 - (a * b).sum() / (a * a + b * b).sum()

def plain_gather(own):
    parts = [torch.empty_like(own) for _ in range(world_size)]
    dist.all_gather(parts, own.detach())
    parts[rank] = own
    return torch.cat(parts)

def words(length):
    ids = torch.randint(1, 9, (2, length), generator=torch.Generator().manual_seed(rank)).to(device)
    return {'ids': ids, 'labels': torch.where(ids > 6, -100, ids), 'text': ['a', 'b'], 'id': rank}

def tagger():
    return dn.wrap(nn.Sequential(nn.Embedding(9, 7), nn.Linear(7, 9)), compile=False)

def tagging(m, b):
    return F.cross_entropy(m(b['ids']).flatten(0, 1), b.pop('labels').flatten())

def weighted(step, count):
    def fixed(m, b):
        n = count(b)
        return step(m, b) * n / dn.mean(n)
    return fixed

def state(model, opt=None):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    tensors += [t for each in (opt.state.values() if opt else ()) for t in each.values()]
    tensors += [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if x.is_cuda else [])]
    values = [None if t is None else t.tolist() for t in tensors]
    return values, random.getstate(), numpy.random.get_state()[1].tolist(), rank, world_size

class Hungry(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h.clone())
    @staticmethod
    def backward(ctx, grad):
        if len(grad) > room: raise torch.OutOfMemoryError('out of memory')
        return grad

class Lambda(nn.Module):
    def __init__(self, function): super().__init__(); self.function = function
    def forward(self, h): return self.function(h)

def of_size(m, n): return m(torch.randn(n, 6, device=device)).square().mean()
"""

# The simulator runs CPU kernels, and SyncBatchNorm has none. These take two dimensions.
SYNC_KERNELS = """
def joined_stats(h, means, invstds, mean, var, momentum, eps, counts):
    shares = counts[:, None] / counts.sum()
    mean = (means * shares).sum(0)
    return mean, ((invstds**-2 + (means - mean) ** 2) * shares).sum(0).rsqrt()
def sums(g, h, mean, invstd, *_):
    return g.sum(0), (g * (h - mean)).sum(0), (g * (h - mean)).sum(0) * invstd, g.sum(0)
def input_gradient(g, h, mean, invstd, w, dy, dy_xmu, counts):
    return (g - (dy + (h - mean) * invstd**2 * dy_xmu) / counts.sum()) * invstd * w
torch.batch_norm_stats = lambda h, eps: (h.mean(0), (h.var(0, correction=0) + eps).rsqrt())
torch.batch_norm_elemt = lambda h, w, b, mean, invstd, eps: (h - mean) * invstd * w + b
torch.batch_norm_gather_stats_with_counts = joined_stats
torch.batch_norm_backward_reduce, torch.batch_norm_backward_elemt = sums, input_gradient
"""


@pytest.fixture
def ready(ranks):
    ranks.ddp(SETUP)
    return ranks


def checked(ranks, arguments):
    """The comparison with one process, and the text, which must be the same on all ranks."""
    ranks.ddp(f"report = dn.check({arguments})")
    found, text, ok = ranks.assert_equal(
        "(report.to_dict()['one_process'], repr(report), report.ok)"
    )
    assert ok == found["ok"], text
    return found, text


CAUSES = {
    "sum": (
        "mlp(), lambda m, b: m(b[0]).square().sum(), batch=rows()",
        "loss * torch.distributed.get_world_size()",
        "mlp(), lambda m, b: m(b[0]).square().sum() * dist.get_world_size(), batch=rows()",
    ),
    "scale": (
        "mlp(), lambda m, b: mse(m, b) * world_size, batch=rows()",
        "return the plain mean",
        "mlp(compile={'backend': 'aot_eager'}), mse, batch=rows()",
    ),
    "unequal_rows": (
        "mlp(), mse, batch=rows(2 + 3 * rank)",
        "loss * n / ddp_notebook.mean(n)",
        "mlp(), weighted(mse, lambda b: len(b[0])), batch=rows(2 + 3 * rank)",
    ),
    "unequal_tokens": (
        "tagger(), tagging, batch=words(5 + 6 * rank)",
        "loss * n / ddp_notebook.mean(n)",
        "tagger(), weighted(tagging, lambda b: (b['labels'] != -100).sum()),"
        " batch=words(5 + 6 * rank)",
    ),
    "negatives": (
        "mlp(), lambda m, b: contrast(m(b[0]), b[1]), batch=rows()",
        "ddp_notebook.all_gather",
        "mlp(), lambda m, b: contrast(*map(dn.all_gather, (m(b[0]), b[1]))), batch=rows(3 + rank)",
    ),
    "gather": (
        "mlp(), lambda m, b: contrast(*map(plain_gather, (m(b[0]), b[1]))), batch=rows()",
        "ddp_notebook.all_gather",
        "mlp(), lambda m, b: contrast(*map(dn.all_gather, (m(b[0]), b[1]))), batch=rows()",
    ),
    "whole_batch": (
        "mlp(), lambda m, b: dice(m(b[0]), b[1]), batch=rows()",
        "ddp_notebook.all_gather",
        "mlp(), lambda m, b: dice(*map(dn.all_gather, (m(b[0]), b[1]))), batch=rows()",
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_check_names_the_cause_and_its_fix_works(ready, cause):
    wrong, advice, fixed = CAUSES[cause]
    found, text = checked(ready, wrong)
    assert found["causes"] == [cause], text
    assert text.startswith("DIFFERENT")
    assert advice in text
    found, text = checked(ready, fixed)
    assert found["ok"], text


@pytest.mark.parametrize(
    ("earlier", "factor", "name"),
    [
        ("W = dist.get_world_size()", "W", "W"),
        ("def times(by): return lambda: by\nscaled = times(world_size)", "scaled()", "by"),
    ],
)
def test_the_number_of_ranks_under_another_name_is_never_ok(ready, earlier, factor, name):
    ready.ddp(earlier)
    found, text = checked(ready, f"mlp(), lambda m, b: mse(m, b) * {factor}, batch=rows()")
    assert not found["ok"]
    assert f"step reads {name}, which came from the number of ranks" in text


def test_the_number_of_ranks_within_step_or_an_equal_constant_is_compared(ready):
    ready.ddp("""
W = dist.get_world_size()
def summed(m, b):
    count = dist.get_world_size()
    return times(m(b[0]).square().sum(), count) * W
def times(loss, count): return loss * count""")
    ready.ddp(f"W = {ready.n}")
    found, text = checked(ready, "mlp(), summed, batch=rows()")
    assert found["ok"], text


def test_a_mask_of_floats_is_not_taken_for_dropout(ready):
    ready.ddp("""
def masked(m, b, weigh=lambda n: 1):
    chosen = torch.empty_like(b[1]).bernoulli_(0.4).bool()
    errors = F.dropout(m(b[0]) - b[1], 0.2)
    return errors[chosen].square().mean() * weigh(chosen.sum())
def by_depth(h): return h * h.new_empty(len(h), 1).bernoulli_(0.8).div_(0.8)""")
    found, text = checked(ready, "mlp(), masked, batch=rows(9)")
    assert text.startswith("DIFFERENT"), text
    fixed = "functools.partial(masked, weigh=lambda n: n / dn.mean(n))"
    found, text = checked(ready, f"mlp(Lambda(by_depth)), {fixed}, batch=rows(9)")
    assert found["ok"], text


def test_batch_norm_is_named_beside_another_cause_and_nothing_changes(ready, request):
    ready.ddp("net = mlp(nn.BatchNorm1d(10), nn.Dropout()); mse(net, rows()).backward()")
    ready.ddp("before = state(net)")
    assert checked(ready, "net, mse, batch=rows()")[0]["causes"] == ["batch_norm"]
    summed = "lambda m, b: (m(b[0]) - net.module[-1].bias).square().sum()"
    found, text = checked(ready, f"net, {summed}, batch=rows()")
    assert found["causes"] == ["batch_norm", "sum"]
    assert ready.assert_equal("state(net) == before")
    if "convert_sync_batchnorm" in text:
        if request.config.getoption("--simulated-gpus"):
            ready.ddp(SYNC_KERNELS)
        ready.ddp("net = nn.SyncBatchNorm.convert_sync_batchnorm(dn.unwrap(net))")
        found, text = checked(ready, "dn.wrap(net, compile=False), mse, batch=rows()")
    else:
        assert checked(ready, "mlp(nn.GroupNorm(2, 10)), mse, batch=rows()")[0]["ok"]
        ready.ddp("net.module[1].eval();")
        found, text = checked(ready, "net, mse, batch=rows()")
    assert found["ok"], text


def test_a_hook_that_does_not_average_is_named(ready):
    ready.ddp("""
def hooked(divisor):
    def hook(_, bucket):
        work = dist.all_reduce(bucket.buffer().div_(divisor), async_op=True)
        return work.get_future().then(lambda f: f.value()[0])
    net = mlp(); net.register_comm_hook(None, hook)
    return net""")
    assert checked(ready, "hooked(1), mse, batch=rows()")[0]["causes"] == ["hook"]
    assert checked(ready, "hooked(world_size), mse, batch=rows()")[0]["ok"]


def test_dropout_noise_and_autocast_are_no_difference_and_hide_none(ready):
    ready.ddp("""
def noisy(h):
    h = F.dropout(h, 0.3) * (0.7 + torch.rand(len(h), 1, device=device)).floor()
    h = h * h.new_empty(len(h), 1).bernoulli_(0.8) + torch.randn_like(h)
    q = h.view(-1, 1, 5, 2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.5).flatten(1)
net = mlp(nn.Dropout(), Lambda(functools.partial(checkpoint, noisy, use_reentrant=False)))
def low(m, b):
    with torch.autocast(device.type, torch.bfloat16): return mse(m, b)""")
    for step in ("mse", "low"):
        found, text = checked(ready, f"net, {step}, batch=rows()")
        assert found["ok"], text
        summed = f"net, lambda m, b: {step}(m, b) * len(b[0]), batch=rows()"
        assert checked(ready, summed)[0]["causes"] == ["sum"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("tagger(), lambda m, b: m(b['ids']).mean(), batch=words(4 + rank)", "to one length"),
        ("mlp(), lambda m, b: mse(m, rows()), batch=rows()", "its second argument"),
        ("mlp(), lambda m, b: mse(m, b) * b[2], batch=(*rows(), rank + 1)", "uses batch[2]"),
        ("mlp(), lambda m, b: m(b[0]).sum() / b[1], batch=(rows()[0], 4)", "batch[1] may count"),
        ("mlp(), lambda m, b: m(b.cumsum(0)).mean(), batch=rows()[0]", "its first dimension"),
        (
            "mlp(), lambda m, b: m(b + b[torch.randperm(len(b))]).mean(), batch=rows()[0]",
            "randperm",
        ),
        ("mlp(), lambda m, b: m(b.view(4, 6)).mean(), batch=rows()[0]", "raised RuntimeError"),
        ("mlp(), mse, batch=rows(4 * rank)", "no rows"),
        ("mlp(), lambda m, b: mse(m, b) / rank, batch=rows()", "not finite"),
        ("mlp(), mse, batch=(*rows(), threading.Lock() if rank else 0)", "TypeError on rank 1"),
    ],
)
def test_what_cannot_be_compared_is_neither_ok_nor_blamed(ready, arguments, reason):
    found, text = checked(ready, arguments)
    assert (found["ok"], found["causes"]) == (False, []), text
    assert reason in found["not_compared"]


def test_check_uses_fewer_rows_if_the_joined_batch_does_not_fit(ready):
    ready.ddp("room = 8")
    found, text = checked(ready, "mlp(Lambda(Hungry.apply)), mse, batch=rows(8)")
    assert (found["ok"], found["rows"]) == (True, [4 if ready.n == 2 else 2] * ready.n)
    assert "did not fit" in text
    ready.ddp("room = 1")
    assert "does not fit" in checked(ready, "mlp(Lambda(Hungry.apply)), mse, batch=rows(1)")[1]


def test_a_step_with_its_own_group_never_waits_for_a_peer_that_is_not_there(ready):
    ready.ddp("""
group = dist.new_group()
def talks(m, b=None):
    dist.all_reduce(x.clone(), group=group)
    return mse(m, b or rows())""")
    assert "default group" in checked(ready, "mlp(), talks, batch=rows()")[0]["not_compared"]
    assert (
        "default group"
        in ready.fail(
            "%%ddp\ndn.find_batch_size(mlp(), talks)".replace("talks", "lambda m, n: talks(m)")
        ).traceback
    )


def test_the_size_fits_the_smallest_rank_and_everything_is_as_it_was(ready):
    ready.ddp("""
net = mlp(nn.BatchNorm1d(10), nn.Dropout(), Lambda(Hungry.apply), static_graph=True)
adam, room = torch.optim.AdamW(net.parameters()), 37 if rank == last else 90
torch.manual_seed(rank)
def gathers(m, n):  # through a variable, and with collectives on both sides of a failure
    out = dn.all_gather(net(torch.randn(n, 6, device=device)))
    assert len(out) == n * world_size
    if rank == 0 and n > 45: raise torch.OutOfMemoryError('out of memory')
    return dn.all_gather(out).mean()
def fit(n):
    for _ in range(3): adam.zero_grad(); gathers(net, n).backward(); adam.step()""")
    for _ in range(2):  # without gradients and state, and with them
        said = ready.ddp("""
before = state(net, adam)
size = dn.find_batch_size(net, gathers, optimizer=adam)
same = state(net, adam) == before
fit(size)""").lines
        assert (said, ready.assert_equal("(size, same)")) == ([], (37, True))
        ready.assert_equal("digest(net, adam)")
    assert ready.assert_equal("dn.find_batch_size(net, of_size, limit=20 + rank)") == 20
    ready.ddp("room = 0 if rank == last else 9")
    text = ready.fail("%%ddp\ndn.find_batch_size(mlp(Lambda(Hungry.apply)), of_size)").traceback
    assert f"a batch of 1 does not fit on rank {ready.last}" in text


def test_a_compiled_model_compiles_once_and_an_interrupt_costs_nothing(ready):
    ready.ddp("""
def wide(m, n):
    if n > 21: raise torch.OutOfMemoryError('out of memory')
    return m(torch.randn(n, 512, device=device)).mean()
earlier = compiles()
size = dn.find_batch_size(model, wide, optimizer=opt)
during = compiles() - earlier
wide(model, size).backward(); opt.zero_grad(); before = state(model, opt)""")
    assert ready.assert_equal("(size, during, compiles() - earlier)") == (21, 1, 1)
    ready.interrupted("""
def slow(m, n):
    if n > 8: print('ready'); hold('never')
    return wide(m, n)
dn.find_batch_size(model, slow, optimizer=opt)""")
    assert ready.assert_equal("state(model, opt) == before")
    ready.assert_trains_on()


@pytest.mark.simulated
@pytest.mark.nccl
@pytest.mark.parametrize("_shared_ranks", ["nccl"], indirect=True, ids=[""])
@pytest.mark.parametrize("keywords", ["", "gradient_as_bucket_view=True"])
def test_the_size_trains_on_gpus_of_unequal_room_and_a_larger_one_does_not(ready, keywords):
    ready.ddp(f"""
import gc
net = adam = loss = None; gc.collect(); torch.cuda.empty_cache()
mib = torch.cuda.memory_reserved() / 2**20 + (200 if rank == last else 400)
torch.cuda.set_per_process_memory_fraction(mib * 2**20 / torch.cuda.mem_get_info()[1])
class Table(nn.Module):
    def __init__(self): super().__init__(); self.w = nn.Parameter(torch.ones(5 * 2**20))
    def forward(self, h): return (h * self.w[: 2**19]).relu().sum()
net = dn.wrap(Table(), compile=False, {keywords})
adam = torch.optim.Adam(net.parameters())
def step(m, n): return m(torch.ones(n, 2**19, device=device))
size = dn.find_batch_size(net, step, optimizer=adam)
for _ in range(4): loss = step(net, size); adam.zero_grad(); loss.backward(); adam.step()""")
    try:
        assert ready.assert_equal("size") > 4
        ready.assert_equal("digest(net, adam)")
        text = ready.fault("step(net, size * 5 // 4 + 1).backward()", "raised", [ready.last])
        assert "OutOfMemoryError" in text
    finally:
        ready.ddp("torch.cuda.set_per_process_memory_fraction(1.0)")


@pytest.mark.parametrize("who", ["True", "rank == last"])
def test_a_loop_that_catches_running_out_of_memory_gets_the_cause_and_a_way_on(ready, who):
    ready.ddp(f"""
net, room = mlp(Lambda(Hungry.apply)), 16 if {who} else 99
optimizer, step = torch.optim.Adam(net.parameters()), of_size""")
    text = ready.fail("""%%ddp
size = 64
while True:
    try: step(net, size).backward(); break
    except torch.OutOfMemoryError: size //= 2""").traceback
    assert "ran out of memory, and your code caught" in text
    assert "unused" not in text[text.index("Hint") :]
    line = re.search(r"size = ddp_notebook.*", text)[0].replace("model", "net")
    ready.ddp(f"import ddp_notebook; {line}")
    ready.ddp("for _ in range(3): step(net, size).backward(); optimizer.step()")
    assert ready.assert_equal("(size, digest(net, optimizer))")[0] == 16


def test_a_caught_error_is_named_at_the_cells_end_and_is_then_forgotten(ready):
    said = ready.ddp("""
net, room = mlp(Lambda(Hungry.apply)), 1
try: of_size(net, 2).backward()
except RuntimeError: pass""").text
    assert "ran out of memory, and your code caught" in said
    said = ready.ddp("net(rows()[0]); net.module[0].bias.sum().backward()").text
    assert "find_unused_parameters" in said


def test_tune_times_one_rank_alone(ready):
    ready.ddp("""
import unittest.mock, ddp_notebook.training.checks.tune as tuning
seen = set()
def step(m):
    seen.add((dist.get_world_size(), world_size))
    return dn.all_gather(m(rows()[0])).mean()
with unittest.mock.patch.multiple(tuning, _ROUNDS=2, _ROUND_SECONDS=0.01):
    report = dn.tune(mlp(compile={'backend': 'eager'}), step, caps=[1])""")
    found, text = ready.assert_equal("(report.to_dict(), repr(report))")
    together = min(way["step_ms"] for way in found["ways"])
    assert found["speedup"] == pytest.approx(ready.n * found["alone_ms"] / together)
    assert "on rank 0 alone" in text
    assert ready.values("(1, 1) in seen") == [True] + [False] * ready.last
    ready.assert_trains_on()


def test_a_trained_parameter_outside_the_model_is_named(pair):
    pair.ddp(f"""{SETUP}
scale = nn.Parameter(torch.ones(1, device=device))
def scaled(m, b): return mse(m, b) * scale[0]
net = mlp()
untrained = dn.check(net, scaled, batch=rows())
trainer = torch.optim.SGD([scale])
trained = dn.check(net, scaled, batch=rows())
class Scaled(nn.Linear):
    def forward(self, h): return super().forward(h) * self.scale
inside = Scaled(6, 5); inside.scale = scale
advised = dn.check(dn.wrap(inside, compile=False), mse, batch=rows())""")
    found = pair.values("(untrained.ok, trained.ok, advised.ok, scale.grad is None)")
    assert found == [(True, False, True, True)] * 2
    assert "outside the model, of shape [1]" in pair.values("repr(trained)")[0]
