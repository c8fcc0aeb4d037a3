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


def test_a_cell_that_spoils_its_weights_says_so_and_its_advice_finds_the_cause(ranks, tmp_path):
    objects = f"({str(tmp_path / 'good')!r}, net=net, adam=adam)"
    ranks.ddp(f"build(); run(steps=1); dn.save{objects}")
    text = ranks.ddp("run('forward')").text
    assert f"The logged loss was first nan at step 2, on rank {ranks.last}." in text
    assert f"On ranks 0-{ranks.last}, a NaN or an infinity is now in first.weight of net" in text
    [flag] = re.findall(r"%%ddp (--\w+)", text)
    again = ranks.fault("run('forward')", "nonfinite", [], flag)
    assert "was already in first.weight of net before this cell began" in again
    assert not re.search(r"step \d|Root|Linear|suspect", again), again
    for said in (text, again):
        assert "build the model and its optimizer again, or load both" in said
    for mend in (f"dn.load{objects}", "build()"):
        report = ranks.fault(f"{mend}; run('forward')", "nonfinite", [ranks.last], flag)
        assert re.search(r"in step 2, .* root \(Root\)", report), report


@pytest.mark.parametrize(
    ("wrap", "tensor", "value", "name"),
    [
        ("eager", "adam.state[small.head.bias]['exp_avg']", "inf", "the state of adam"),
        ("eager", "small.norm.running_var", "inf", "norm.running_var of net"),
        ("eager", "small.head.bias", "inf", "head.bias of net"),
        ("fsdp", "small.first.bias.to_local()", "nan", "first.bias of"),
    ],
)
def test_state_that_was_already_bad_on_one_rank_blames_nobody(ranks, wrap, tensor, value, name):
    ranks.ddp(f"build({wrap!r}); run(steps=1)")
    ranks.ddp(f"if rank == 0: {tensor}.data.fill_(float({value!r}))")
    text = ranks.fault("run()", "nonfinite", [], "--finite")
    assert f"was already in {name}" in text
    ranks.ddp("build()")
    assert_goes_on(ranks)


def test_an_update_that_spoils_the_weights_is_named_and_no_module(ranks):
    code = "build(); adam.param_groups[0]['lr'] = float('inf'); run()"
    text = ranks.fault(code, "nonfinite", [], "--finite")
    assert "an update before step 1 left a NaN or an infinity in first.weight of net" in text
    ranks.ddp("build()")


def test_a_weight_that_is_infinite_on_purpose_trains(ranks):
    code = """
masked = DDP(nn.Linear(4, 3).to(device)); masked.module.bias.data[2] = -float('inf')
sgd = torch.optim.SGD(masked.parameters(), 0.1)
for _ in range(2):
    masked(batch(4)).softmax(1)[:, 0].sum().backward(); sgd.step()"""
    assert "already" not in ranks.ddp(code, "--finite").text
    ranks.ddp("del masked, sgd")


LOOPS = """
def new():
    global a, b, opt_a, opt_b
    a, b = (DDP(nn.Linear(4, 4).to(device)) for _ in range(2))
    opt_a, opt_b = (torch.optim.SGD(each.parameters(), 0.01) for each in (a, b))
def of(n): return batch(4) * (float('nan') if (n, rank) == (6, last) else 1)
def update(loss, opt): opt.zero_grad(); loss.backward(); opt.step(); return loss
def teacher():
    for n in range(9): dn.log(loss=update((a(of(n)) - b(of(n)).detach()).square().mean(), opt_a))
def gan():
    for n in range(9):
        update(b(a(of(0)).detach()).mean(), opt_b)
        dn.log(loss=update(b(a(of(n))).mean(), opt_a))
def accumulated():
    for n in range(9):
        for part in range(3): (loss := a(of(n)).mean()).backward()
        opt_a.step(); opt_a.zero_grad(); dn.log(loss=loss)
def skipping():
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127, backoff_factor=2**-4)
    for n in range(9):
        opt_a.zero_grad(); scaler.scale(loss := a(of(n)).sum() * 1e3).backward()
        scaler.step(opt_a); scaler.update(); dn.log(loss=loss)
def from_one():
    for step in range(1, 9): dn.log(loss=update(a(of(step)).mean(), opt_a))
def resumed():
    step = 500
    for n in range(9):
        loss = update(a(of(n)).mean(), opt_a); step += 1
        if rank == 0: dn.log(lr=0.1)
        dn.log(loss=loss)
def given():
    for n in range(9):
        dn.log(loss=(loss := a(of(n)).mean()), step=1000 + n); update(loss, opt_a)
def epochs():
    for epoch in range(3):
        for step in range(4): dn.log(loss=update(a(of(4 * epoch + step)).mean(), opt_a))
"""
STEPS = dict.fromkeys(["teacher", "gan", "accumulated", "skipping", "from_one"], "step 6")
STEPS |= {"resumed": "step 507", "given": "step 1,006", "epochs": "step 2 (epoch 1)"}


@pytest.mark.parametrize("loop", STEPS)
def test_the_warning_and_finite_give_the_same_step_in_the_users_numbering(ranks, loop):
    code = f"{LOOPS}new(); {loop}()"
    assert f"was first nan at {STEPS[loop]}, on rank {ranks.last}" in ranks.ddp(code).text
    text = ranks.fault(code, "nonfinite", [ranks.last], "--finite")
    assert f"in {STEPS[loop]}, rank {ranks.last} had" in text
    ranks.ddp("del a, b, opt_a, opt_b")


def test_with_no_log_the_step_is_the_loops_variable_or_else_the_optimizers(ranks):
    body = "update((a(of({0})) - b(of({0})).detach()).square().mean(), opt_a)"
    for name, said in (("step", "in step 6, "), ("n", "in step 4 of the cell, ")):
        code = f"{LOOPS}new()\nfor {name} in range(3, 9): {body.format(name)}"
        assert said in ranks.fault(code, "nonfinite", [ranks.last], "--finite")
    ranks.ddp("del a, b, opt_a, opt_b")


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
    assert re.search(f"in step 2, rank {ranks.last} had .* {PLACES[fault]}\n", text)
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
