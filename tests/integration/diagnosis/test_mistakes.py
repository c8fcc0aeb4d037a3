"""The two mistakes that raise no error, and correct code that looks like them."""

import pytest

LOOP = """
def fit(net, inputs=lambda step: batch(8), target=lambda: 0, sync=None, steps=5):
    own = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(steps):
        own.zero_grad()
        (net(inputs(step)) - target()).square().mean().backward()
        for p in net.parameters() if sync else ():
            dist.all_reduce(p.grad)
        own.step()
def shared(step):
    return torch.arange(32.0, device=device).reshape(4, 8).sin() * (step + 1)
def wrapped(*more):
    return dn.wrap(nn.Sequential(Net(8), *more), compile=False)
"""


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        ("wrapped()", "shared"),
        ("wrapped()", "lambda step: shared(0)"),
        ("wrapped(nn.Dropout())", "shared"),
        ("dn.wrap(Net(8), compile={'backend': 'aot_eager'})", "shared"),
        ("torch.compile(DDP(Net(8).to(device)), backend='aot_eager')", "shared"),
    ],
)
def test_equal_batches_are_pointed_out_once(ranks, make, inputs):
    said = ranks.ddp(f"{LOOP}\ntorch.manual_seed(rank)\nnet = {make}\nfit(net, {inputs})").text
    assert said.count("All ranks trained net on the same batches") == 1
    assert ranks.ddp(f"fit(net, {inputs})").lines == []


def test_the_advice_for_equal_batches_works(ranks):
    code = "it = iter(dn.loader(torch.cat([shared(n) for n in range(20)]).cpu(), batch_size=4))"
    assert ranks.ddp(f"{LOOP}\n{code}\nfit(wrapped(), lambda _: next(it).to(device))").lines == []


def test_a_model_without_ddp_is_pointed_out_once(ranks):
    [line] = ranks.ddp(f"{LOOP}\nnet = Net(8).to(device)\nfit(net)").lines
    assert line.startswith("net trained on ranks 0-")
    assert ranks.ddp("fit(net)").lines == []
    ranks.ddp(f"{line.partition(': ')[2][:-1]}, compile=False)\nfit(net)")
    ranks.assert_equal("digest(net)")
    [line] = ranks.ddp("for _ in range(3): fit(Net(8).to(device)); dist.barrier()").lines
    assert line.startswith("A model trained on")


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        ("fit(wrapped(nn.Dropout()))", ""),
        ("fit(wrapped(), shared, target=lambda: rank)", ""),
        ("fit(wrapped(), lambda step: shared(0) if step < 3 else batch(8), steps=6)", ""),
        ("net = wrapped()\nfor _ in range(4): net(shared(0)).sum().backward()", ""),
        ("torch.manual_seed(0); fit(Net(8).to(device), sync=True)", ""),
        ("fit(Net(8).to(device))", "--ranks 0"),
        ("net = Net(8).to(device); fit(net); net = dn.wrap(net, compile=False)", ""),
        (
            "noise = nn.Parameter(torch.rand(3)); own = torch.optim.SGD([noise], 0.1)\n"
            "for _ in range(4): noise.sum().backward(); own.step()",
            "",
        ),
    ],
)
def test_correct_code_gets_no_line(ranks, code, flags):
    assert ranks.ddp(f"{LOOP}\n{code}", flags).lines == []


def test_a_share_that_one_rank_reads_alone_is_pointed_out(ranks):
    code = "val = dn.loader(range(24), batch_size=2%s)\nif rank == 0: seen = len(list(val))"
    [line] = ranks.ddp(code % "").lines
    assert line.startswith("Only rank 0 read the loader from cell ")
    assert ranks.ddp(code % ", shard=False, pad=False").lines == []
    assert ranks.ddp("assert seen == 12", "--ranks 0").lines == []
