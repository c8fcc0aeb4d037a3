"""NaNs: the warnings that every cell gets, and `--finite`."""

import re

import pytest

SETUP = """
import contextlib
class Root(nn.Module):
    def forward(self, x): return (x * self.factor).abs().sqrt()
class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.root = nn.Linear(4, 4), nn.BatchNorm1d(4), Root()
        self.head = nn.Linear(4, 1)
        self.root.register_buffer('factor', torch.ones(()), persistent=False)
    def forward(self, x): return self.head(self.root(self.norm(self.first(x))))
def sharded(net):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    mesh = init_device_mesh(device.type, (world_size,))
    fully_shard(net.first, mesh=mesh)
    return fully_shard(net, mesh=mesh)
WRAPS = {
    'eager': lambda net: DDP(net, broadcast_buffers=False),
    'compiled': lambda net: dn.wrap(net, compile={'backend': 'aot_eager'}, broadcast_buffers=False),
    'fsdp': sharded,
}
def build(wrap='eager'):
    global net, adam, small
    small = Small().to(device); net = WRAPS[wrap](small); adam = torch.optim.Adam(net.parameters())
def state():
    tensors = [*small.state_dict().values(), *(t for s in adam.state.values() for t in s.values())]
    return [getattr(t, 'to_local', t.detach)().tolist() for t in tensors]
def run(fault=None, steps=5, micro=1, scaler=None, clip=False):
    global before
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    for step in range(steps):
        before = state()
        for part in range(micro):
            bad = (rank, step, part) == (last, 2, 0) and fault
            small.root.factor.fill_({'forward': float('nan'), 'backward': 0.0}.get(bad, 1.0))
            inputs, target = batch(4), torch.zeros(4, 1, device=device)
            if bad == 'input': inputs[1, 2] = float('nan')
            if bad == 'loss': target[0] = float('inf')
            with net.no_sync() if part < micro - 1 else contextlib.nullcontext():
                loss = (net(inputs) - target).square().mean()
                scaler.scale(loss).backward()
        if clip and step == 2: small.head.bias.grad.data.mul_(float('inf'))
        scaler.step(adam); scaler.update(); adam.zero_grad()
        dn.log(loss=loss)
    small.root.factor.fill_(1.0)
"""
PLACES = {
    "input": "in forward, first in the model's input",
    "forward": r"in forward, first in the output of root \(Root\)",
    "loss": "in forward, in the loss after the model",
    "backward": r"in backward, first in the gradient of norm\.(weight|bias)",
}


@pytest.fixture(autouse=True)
def _setup(ranks):
    ranks.ddp(SETUP)


def assert_goes_on(ranks):
    assert "NaN" not in ranks.ddp("run()").text  # with no zero_grad before its first backward
    assert "nan" not in str(ranks.values("str(state())"))


def test_a_cell_that_spoils_its_weights_says_so_and_its_advice_finds_the_cause(ranks):
    text = ranks.ddp("build(); run('forward')").text
    assert f"The logged loss was first nan at step 2, on rank {ranks.last}." in text
    assert f"On ranks 0-{ranks.last}, a NaN or an infinity is now in first.weight of net" in text
    [flag] = re.findall(r"%%ddp (--\w+)", text)
    assert "root (Root)" in ranks.fault("build(); run('forward')", "nonfinite", [ranks.last], flag)


def test_an_interrupted_cell_and_a_model_with_no_wrapper_say_so_too(ranks):
    code = "w = torch.ones(2, device=device, requires_grad=True); lone = torch.optim.SGD([w], 1)\n"
    code += "(w / rank).sum().backward(); lone.step(); dist.barrier(); x.sum().item()\n"
    cell = ranks.begin(f"%%ddp\n{code}print('ready'); time.sleep(1000)").wait_for("ready")
    ranks.interrupt()
    assert "On rank 0, a NaN or an infinity is now in w." in cell.finish().text
    ranks.ddp("del w, lone")


@pytest.mark.parametrize("fault", PLACES)
@pytest.mark.parametrize("wrap", ["eager", "compiled"])
def test_finite_names_the_rank_the_step_and_the_module_and_keeps_the_state(ranks, wrap, fault):
    text = ranks.fault(f"build({wrap!r}); run({fault!r})", "nonfinite", [ranks.last], "--finite")
    assert re.search(f"in step 3 of the cell, rank {ranks.last} had .* {PLACES[fault]}\n", text)
    assert "its own loss and gradients were finite" in text
    assert ranks.values("state() == before") == [True] * ranks.n
    assert_goes_on(ranks)


@pytest.mark.parametrize(
    ("fault", "place"),
    [("input", r"output of first \(FSDPLinear\)"), ("backward", r"gradient of norm\.")],
)
def test_finite_works_under_fsdp(ranks, fault, place):
    text = ranks.fault(f"build('fsdp'); run({fault!r})", "nonfinite", [ranks.last], "--finite")
    assert re.search(place, text), text
    assert ranks.values("state() == before") == [True] * ranks.n
    assert_goes_on(ranks)
    ranks.ddp("build()")


def test_debug_opens_on_the_bad_batch_even_under_accumulation(ranks):
    text = ranks.fail("%%ddp --finite\nbuild(); run('input', micro=3)").traceback
    assert "%ddp debug opens on its batch" in text
    cell = ranks.begin("%ddp debug")
    prompts = ranks.answer("p (step, part, int(inputs.isnan().sum()))", "q")
    assert f"[rank {ranks.last}]" in prompts[0]
    assert "(2, 0, 1)" in cell.finish().text
    assert (
        ranks.values("state()[-1:] == before[-1:] and state()[:4] == before[:4]")
        == [True] * ranks.n
    )
    assert_goes_on(ranks)


def test_gradients_that_go_bad_after_backward_stop_the_step_too(ranks):
    text = ranks.fault("build(); run(clip=True)", "nonfinite", ranks.all, "--finite")
    assert "came after backward" in text
    assert "suspect" not in text
    assert ranks.values("state()[:4] == before[:4]") == [True] * ranks.n
    assert_goes_on(ranks)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflows_are_no_fault_and_a_nan_loss_under_it_is(ranks, fused):
    fused = fused and ranks.backend == "gloo"  # the simulator has no fused kernel
    start = "build(); nn.init.constant_(small.head.bias, 99)\n"
    start += f"adam = torch.optim.Adam(net.parameters(), fused={fused})\n"
    start += (
        "scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127, backoff_factor=2**-20)\n"
    )
    assert "NaN" not in ranks.ddp(f"{start}run(scaler=scaler)", "--finite").text
    assert ranks.assert_equal("scaler.get_scale()") < 2.0**127
    text = ranks.fault("run('forward', scaler=scaler)", "nonfinite", [ranks.last], "--finite")
    assert "root (Root)" in text
    ranks.assert_equal("(digest(net, adam), scaler.get_scale())")
    assert_goes_on(ranks)


def test_a_clean_run_is_the_same_under_finite_and_compiles_nothing(ranks):
    ranks.ddp("torch.manual_seed(rank); build('compiled'); run()")
    plain, compiles = ranks.values("state()"), ranks.values("compiles()")
    ranks.ddp("torch.manual_seed(rank); build('compiled'); run()", "--finite")
    assert (ranks.values("state()"), ranks.values("compiles()")) == (plain, compiles)
    hooks = "sum(len(p._backward_hooks or ()) for p in net.parameters())"
    assert ranks.values(hooks) == [0] * ranks.n
