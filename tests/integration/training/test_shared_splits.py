"""Repeats of a block are compiled once, and blocks that only look alike are not."""

import pytest

DEFINITIONS = '''
import copy
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    """Four layers of 16 KiB, in 20 operations."""
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(4))
        self.scale, self.smooth = 0.5, True
    def forward(self, x):
        for layer, other in zip(self.layers, (torch.sin, torch.cos, torch.erf, torch.atan)):
            y = layer(x)
            x = x + other(y.tanh() if self.smooth else y.relu()) * self.scale
        return x

class Stack(nn.Module):
    def __init__(self, depth=6, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(8, 64), nn.ModuleList(Block() for _ in range(depth))
        self.head, self.checkpointed = nn.Linear(64, 2), checkpointed
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x).sin()

compiled = []
def counting(gm, examples):
    compiled.append(gm)
    return torch._dynamo.lookup_backend('aot_eager')(gm, examples)

def loss_of(model, rows=4):
    inputs = torch.arange(rows * 8.0, device=device).view(rows, 8).sin() + rank
    return model(inputs).square().mean()

def agrees(net, kib, rows=(4, 4, 4), backwards=1, **options):
    """Compare wrap with eager DDP, and return how many graphs the backend was given."""
    global stack
    compiled.clear()
    eager = DDP(copy.deepcopy(net).to(device))
    options = {'backend': lambda *a: counting(*a)} | options
    stack = dn.wrap(net, compile=options, bucket_cap_mb=kib / 1024)
    for n in rows:
        for each in (eager, stack):
            each.zero_grad()
            loss = loss_of(each, n)
            for left in reversed(range(backwards)):
                loss.backward(retain_graph=left > 0)
        gradients = ([p.grad for p in each.parameters()] for each in (stack, eager))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    return len(compiled)
'''


@pytest.fixture(scope="module")
def two(pair):
    pair.ddp(DEFINITIONS)
    return pair


def report(kernel):
    return kernel.value("_dn.current().splits('stack').to_dict()")


def code(kernel):
    return [split["code"] for split in report(kernel)["graphs"][0]["splits"]]


@pytest.mark.parametrize(
    ("kib", "expected", "buckets"),
    [
        (32, [0, *[1, 2] * 6, 13], 12),  # a block is larger than the cap
        (64, [0, *[1] * 6, 7], 6),
        (200, [0, *[1] * 6, 7], 2),  # it is smaller
    ],
)
def test_each_kind_of_split_is_compiled_once(two, kib, expected, buckets):
    assert two.values(f"agrees(Stack(), {kib})") == [len(set(expected))] * 2
    found = report(two)
    assert code(two) == expected
    assert len(found["buckets"]) - buckets in (0, 1)
    assert [each for each in found["findings"] if "Before torch 2.11" not in each["message"]] == []
    assert "split 1's" in two.run("%ddp splits stack").text


@pytest.mark.parametrize(("checkpointed", "dynamic"), [(True, None), (False, True)])
def test_blocks_share_code_over_changing_shapes(two, checkpointed, dynamic):
    two.ddp(f"agrees(Stack(checkpointed={checkpointed}), 64, (4, 3, 5), dynamic={dynamic})")
    assert code(two) == [0, *[1] * 6, 7]


@pytest.mark.parametrize(
    "change",
    [
        "odd.scale = 0.25",
        "odd.smooth = False",
        "odd.layers[1].register_forward_hook(lambda module, inputs, output: output * 2)",
        "odd.layers[2].weight = odd.layers[0].weight",
        "odd.layers[1].requires_grad_(False)",
    ],
)
def test_a_block_that_only_looks_alike_has_its_own_code(two, change):
    two.ddp(f"net = Stack(5); odd = net.blocks[2]\n{change}\nagrees(net, 64, (4, 4))")
    first_use = {}
    for split in report(two)["graphs"][0]["splits"]:
        for name in split["params"]:
            first_use.setdefault(name, split["code"])
    kinds = [first_use[f"blocks.{n}.layers.3.weight"] for n in range(5)]
    assert kinds[0] == kinds[1] == kinds[4] != kinds[2]


def test_frozen_blocks_share_code_too(two):
    two.ddp("net = Stack(); net.blocks.requires_grad_(False)\nagrees(net, 64)")
    assert code(two) == [0, *[1] * 6, 7]


def test_check_tune_and_profile(two):
    two.ddp("agrees(Stack(), 200, backend='aot_eager')\nassert dn.check(stack, loss_of).ok")
    two.ddp("assert 'compiled, one split' in repr(dn.tune(stack, loss_of, caps=[0.1]))")
    two.ddp("for _ in range(4): loss_of(stack).backward()", "--profile")
    spans = "_dn.current().profile()._overlap.steps[0][0].spans"
    numbers = two.value(f"[span.number for span in {spans} if span.kind == 'split']")
    assert numbers == list(reversed(range(8)))


def test_recovery(ranks):
    ranks.ddp(f"""{DEFINITIONS}
assert agrees(Stack(), 64) == 3
stack_opt = torch.optim.SGD(stack.parameters(), 0.01)
def train_stack(fail=False):
    for _ in range(2):
        stack_opt.zero_grad()
        loss = loss_of(stack)
        assert not fail
        loss.backward(); stack_opt.step()
train_stack()""")
    before = ranks.assert_equal("digest(stack, stack_opt)")
    ranks.fault("train_stack(fail=rank == last)", "raised", [ranks.last])
    ranks.ddp("train_stack()")
    assert ranks.assert_equal("digest(stack, stack_opt)") != before
    assert ranks.values("len(compiled)") == [3] * ranks.n
    assert code(ranks) == [0, *[1] * 6, 7]


INDUCTOR = """
from torch._inductor import compile_fx
donated, compile_inner = [], compile_fx._compile_fx_inner
def noting(gm, inputs, **options):
    if options.get('is_backward'):
        donated.append((len(inputs), torch._guards.TracingContext.get().fw_metadata))
    return compile_inner(gm, inputs, **options)
compile_fx._compile_fx_inner = noting
counts = torch._dynamo.utils.counters['aot_autograd']
"""


def test_inductor_with_donated_buffers_and_its_cache_after_a_restart(kernel, tmp_path):
    start = f"import ddp_notebook as dn\n{DEFINITIONS}\n{INDUCTOR}"
    step = "agrees(Stack(), 64, backend='inductor', mode='reduce-overhead')"
    kernel.run(f"%ddp start -n 1 --device cpu --env TORCHINDUCTOR_CACHE_DIR={tmp_path}/cache")
    kernel.ddp(f"{start}\n{step}", seconds=380)
    assert code(kernel) == [0, *[1] * 6, 7]
    # The head, a block and the first layer. Only the head may overwrite what it saved.
    found = kernel.values("[(len(m.input_info), bool(m.bw_donated_idxs)) for _, m in donated]")
    assert found == [[(3, True), (5, False), (3, False)]]

    # A backward that had been given buffers to overwrite could run only once.
    kernel.run("%ddp restart")
    kernel.ddp(f"{start}\n{step.replace('64', '64, backwards=2')}")
    assert kernel.values("[counts[f'autograd_cache_{n}'] for n in ('hit', 'miss')]") == [[2, 0]]


def test_a_custom_operators_new_backward_is_not_taken_from_the_cache(two):
    two.ddp("""
@torch.library.custom_op('tests::copied', mutates_args=())
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
copied.register_fake(torch.empty_like)
class Custom(nn.Sequential):
    def forward(self, x):
        return self[1](copied(self[0](x)))
for factor in (torch.clone, torch.neg):
    copied.register_autograd(lambda ctx, gradient: factor(gradient))
    torch.manual_seed(0)
    net = Custom(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    agrees(net, 0.25, [4], backend='inductor')""", seconds=380)  # fmt: skip
