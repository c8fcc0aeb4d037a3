"""`mean` and `all_gather` on real ranks: their results, their gradients and their errors."""

import math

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


@pytest.fixture
def ranks(ranks):
    ranks.ddp(CONTRASTIVE)
    return ranks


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
