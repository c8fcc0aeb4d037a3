"""`mean` and `all_gather` on real ranks: results, gradients, errors, and stopping early."""

import math
import re

import pytest

CONTRASTIVE = """
class Towers(nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.left, self.right = Net(16), Net(16)
        self.head, self.scale = nn.Linear(16, 16), nn.Parameter(torch.tensor(2.0))
        self.gather = gather
    def forward(self, x):
        left, right = self.left(x), self.right(x.flip(1))
        if self.gather:
            left, right = dn.all_gather(left), dn.all_gather(right)
        logits = self.head(left) @ right.T * self.scale
        return nn.functional.cross_entropy(logits, torch.arange(len(logits), device=x.device))

def worst_difference(**options):
    torch.manual_seed(0)
    alone, shared = Towers(False).to(device), Towers(True)
    shared.load_state_dict(alone.state_dict())
    shared, worst = dn.wrap(shared, bucket_cap_mb=0.001, **options), 0
    for sizes in [(4, 4, 4, 4), (5, 2, 3, 2), (3, 0, 6, 1), (1, 7, 0, 2)]:
        whole = torch.randn(sum(sizes[:world_size]), 16).to(device)
        alone.zero_grad(); shared.zero_grad()
        alone(whole).backward()
        shared(whole.split(sizes[:world_size])[rank]).backward()
        for ours, theirs in zip(shared.parameters(), alone.parameters()):
            worst = max(worst, ((ours.grad - theirs.grad).norm() / theirs.grad.norm()).item())
    return worst

def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return f'{type(error).__name__}: {error}'
"""


@pytest.fixture(autouse=True)
def _definitions(ranks):
    ranks.ddp(CONTRASTIVE)


@pytest.mark.parametrize("compile", ["False", "{'backend': 'aot_eager'}"], ids=["eager", "split"])
def test_the_gradients_are_those_of_one_process_as_the_batches_change(ranks, compile):
    before = ranks.values("compiles()")[0]
    assert max(ranks.values(f"worst_difference(compile={compile})")) < 1e-4
    assert (ranks.values("compiles()")[0] > before) == (compile != "False")


def test_a_penalty_on_gradients_goes_through_a_gather_of_cpu_rows(ranks):
    ranks.ddp(
        "rows = torch.full((rank + 1,), rank + 1.0, requires_grad=True)\n"
        "[slope] = torch.autograd.grad(dn.all_gather(rows).pow(3).sum(), rows, create_graph=True)\n"
        "slope.sum().backward()"
    )
    assert ranks.values("slope.tolist()") == [
        [3 * ranks.n * (r + 1) ** 2] * (r + 1) for r in ranks.all
    ]
    assert ranks.values("rows.grad.tolist()") == [
        [6 * ranks.n * (r + 1)] * (r + 1) for r in ranks.all
    ]


def test_rows_of_any_dtype_layout_and_device_are_joined_in_rank_order(ranks):
    ranks.ddp("""
def part(r, dtype, home):
    return (torch.arange(6 * r).reshape(3, 2 * r).T % 5).to(dtype).to(home)
for home in ('cpu', device):
    for dtype in (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.complex64):
        joined = dn.all_gather(part(rank, dtype, home))
        expected = torch.cat([part(r, dtype, home) for r in range(world_size)])
        torch.testing.assert_close(joined.cpu(), expected.cpu(), rtol=0, atol=0)
        assert joined.device == expected.device
""")
    assert ranks.assert_equal("dn.all_gather(torch.tensor(rank)).tolist()") == ranks.all
    assert ranks.assert_equal("list(dn.all_gather(torch.ones(0, 3)).shape)") == [0, 3]
    ranks.ddp("joined = dn.all_gather(x.long()[None] if rank == last else torch.tensor([]))")
    assert ranks.assert_equal("(joined.tolist(), joined.device == x.device)") == ([[1, 1, 1]], True)
    ranks.ddp(
        "rows = torch.ones(2, 3, requires_grad=True) if rank == 0 else torch.empty(0)\n"
        "dn.all_gather(rows).sum().backward()"
    )
    assert ranks.values("rows.grad is not None and rows.grad.mean().item()")[0] == ranks.n


def test_every_rank_gets_the_same_weighted_mean(ranks):
    n = ranks.n
    weighted = sum(r * (r + 1) for r in ranks.all) / sum(r + 1 for r in ranks.all)
    assert ranks.assert_equal("dn.mean(x[:1] * rank, weight=x[0].long() + rank)") == weighted
    assert ranks.assert_equal("dn.mean(2.0**40 + rank)") == 2.0**40 + (n - 1) / 2
    assert ranks.assert_equal("dn.mean(0.1 if rank else x[:0].mean(), weight=rank)") == 0.1
    assert math.isnan(float(ranks.assert_equal("str(dn.mean(1, weight=0))")))
    ranks.ddp("many = {f'class {k}': k + rank for k in range(200)[:: -1 if rank else 1]}")
    expected = [(f"class {k}", k + (n - 1) / 2) for k in range(200)]
    assert ranks.assert_equal("list(dn.mean(many).items())") == expected
    assert ranks.assert_equal("dn.mean({'a': 2} if rank else {}, weight=rank)") == {"a": 2}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("dn.mean, None if rank == 1 else 1", "TypeError: mean: on rank 1, the value is None"),
        ("dn.mean, {'a': x if rank == 1 else 1}", "on rank 1, 'a' has shape [3]"),
        ("dn.mean, 1, weight=rank - 1", "ValueError: mean: on rank 0, the weight is -1.0"),
        ("dn.mean, {'a': 1, 'b': 2} if rank else {'a': 1}", "given no 'b' on rank 0."),
        ("dn.mean, {'a': 1} if rank else 1", "a number on rank 0, and a dict"),
        ("dn.all_gather, x if rank else [x]", "TypeError: all_gather: on rank 0, it was given a"),
        ("dn.all_gather, torch.ones(2, 3 if rank else 4)", "rows of shape [4] on rank 0, and"),
        ("dn.all_gather, x if rank else x.int()", "rows of torch.int32 on rank 0, and"),
        ("dn.all_gather, torch.ones(2, requires_grad=rank == 0)", "require gradients on rank 0"),
        ("dn.mean if rank else dn.all_gather, x[0]", "rank 0 called all_gather while"),
    ],
)
def test_one_ranks_mistake_is_raised_on_all(ranks, call, said):
    assert said in ranks.assert_equal(f"error_of({call})")
    assert ranks.assert_equal("dn.mean(rank)") == ranks.last / 2


PREPARE = """
small = dn.wrap(Net(8), compile=False); small_opt = torch.optim.SGD(small.parameters(), 0.1)
batches = dn.loader(torch.randn(4 * world_size, 8), batch_size=2)
def one_epoch():
    for rows in batches:
        small_opt.zero_grad(); small(rows.to(device)).sum().backward(); small_opt.step()
def evaluate(epoch):
    return [3, 2, 1.9, 1, 9][epoch] + 0.15 * (rank == 0 and epoch == 2)
class Stopper:
    best, done = 9, False
    def update(self, loss):
        self.done, self.best = loss > self.best, loss
"""
BREAK = """
best = 9
for epoch in range(5):
    one_epoch()
    val_loss = evaluate(epoch)
    if val_loss > best:
        break
    best = val_loss
"""
RETURN = """
def fit():
    global epoch
    stopper = Stopper()
    for epoch in range(5):
        one_epoch()
        val_loss = evaluate(epoch)
        stopper.update(val_loss)
        if stopper.done: return
fit()
"""
WHILE = """
best, patience, epoch = 9, 1, -1
while patience:
    one_epoch(); epoch += 1
    val_loss = evaluate(epoch)
    if val_loss > best: patience -= 1
    best = val_loss
"""


def hints(report):
    return re.findall(r"^Hint: .*(?:\n  .*)*", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("loop", "then", "condition"),
    [
        (BREAK, "", "line 7: if val_loss > best:"),
        (BREAK, "batches.gather([rows for rows in batches]);", "line 7: if val_loss > best:"),
        (RETURN, "dn.mean(1);", "line 10: if stopper.done: return"),
        (WHILE, "next_fold = dn.wrap(Net(8), compile=False)", "line 4: while patience:"),
    ],
    ids=["finishes", "gathers", "averages", "wraps"],
)
def test_stopping_on_a_ranks_own_loss_is_named_and_the_advice_works(ranks, loop, then, condition):
    ranks.ddp(PREPARE)
    report = ranks.fail(f"%%ddp\n{loop}{then}").traceback
    [hint] = hints(report)
    assert "It seems that rank 0 left the loop early" in hint, report
    assert hint.endswith(condition)
    advice = re.search(r"val_loss = \S+\(val_loss\)", hint)[0]
    fixed = loop.replace("evaluate(epoch)", f"evaluate(epoch); {advice}")
    assert ranks.ddp(f"import ddp_notebook\n{fixed}{then}").lines == []
    assert ranks.assert_equal("(epoch, digest(small))")[0] == 4


@pytest.mark.parametrize("waits", ["", "1"], ids=["waiting", "running ahead"])
def test_a_mean_after_the_loop_leaves_the_weights_of_the_last_whole_step(ranks, waits):
    ranks.ddp(f"torch.manual_seed(0){PREPARE}for _ in range(3): one_epoch()")
    expected = ranks.assert_equal("digest(small)")
    ranks.ddp(f"torch.manual_seed(0){PREPARE}os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = {waits!r}")
    report = ranks.fail(f"%%ddp\n{BREAK}dn.mean(1)").traceback
    ranks.ddp("del os.environ['DDP_NOTEBOOK_RUN_AHEAD']")
    assert "deadlock" in report
    assert ranks.assert_equal("digest(small)") == expected


def test_uneven_batches_under_an_averaged_loss_get_their_own_hint(ranks):
    ranks.ddp(PREPARE + "batches = [torch.ones(2, 8)] * (2 if rank else 1)")
    code = BREAK.replace("evaluate(epoch)", "dn.mean(evaluate(epoch))")
    report = ranks.fail(f"%%ddp\n{code}").traceback
    assert "Give all as many batches" in report
    assert "left the loop" not in report


@pytest.mark.parametrize(
    ("name", "arguments", "for_all"),
    [("mean", "5", "5, weight=rank == 0"), ("all_gather", "x[:1] * 5", "x[: rank == 0] * 5")],
)
def test_a_helper_on_one_rank_is_named_with_its_line(ranks, name, arguments, for_all):
    code = f"if rank == 0: dn.{name}({arguments})"
    report = ranks.fault(code, "deadlock", ranks.all[1:])
    assert f"never joined ddp_notebook.{name}" in report
    assert f"line 2: {code}" in report
    [hint] = hints(report)
    assert f"Every rank must call ddp_notebook.{name}" in hint
    assert ranks.assert_equal(f"float(dn.{name}({for_all}))") == 5


def test_a_rank_that_dies_while_its_peers_wait_in_mean(ranks):
    ranks.follow(ranks.fault("if rank == 0: os._exit(1)\ndn.mean(1)", "died", [0]), "%ddp sync")
    assert ranks.assert_equal("dn.mean(rank)") == ranks.last / 2
