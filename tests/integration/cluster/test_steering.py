"""`--now`: cells, pulls and pushes between two optimizer steps of a cell in the background."""

import os
import re
import signal

import pytest
from harness import slow_but
from long_runs import LOOP, finish, in_background, under_way

# A run that uses every generator, and has a fixed number of steps.
UNTIDY = """
import random, numpy
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 24 * world_size
    def __getitem__(self, i):
        return torch.randn(8) + random.random() + numpy.random.rand() + i / 50, i % 2
def build(wrap, **loading):
    torch.manual_seed(rank); random.seed(rank); numpy.random.seed(rank)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))
    net = wrap(net.to(device)); sgd = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    data = dn.loader(Noisy(), batch_size=4, shuffle=True, seed=0, **loading)
    return net, sgd, torch.optim.lr_scheduler.ExponentialLR(sgd, 0.99), data
def whole(net):
    own = (getattr(t, 'to_local', lambda: t)() for t in net.state_dict().values())
    return [t.double().sum().item() for t in own]
def sharded(net):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh
    mesh = init_device_mesh(device.type, (world_size,))
    return fully_shard(net, mesh=mesh)
"""
RUN = """
net, sgd, schedule, data = build(%s)
batches = (lambda: data) if %s else (lambda: list(data))
made = 0
for epoch in range(%s):
    for i, (inputs, labels) in enumerate(batches()):
        quiet = i %% 2 == 0 and hasattr(net, 'no_sync')
        with net.no_sync() if quiet else contextlib.nullcontext():
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == 'cpu'):
                loss = nn.functional.cross_entropy(net(inputs.to(device)), labels.to(device))
            loss.backward()
        if i %% 2:
            sgd.step(); sgd.zero_grad(); schedule.step(); made += 1
            if made == 3: print('under way')
    if %s: break
"""
LOOK = """
assert torch.is_grad_enabled() and not torch.is_autocast_enabled(device.type)
assert schedule.last_epoch == made
net(torch.randn(4, 8, device=device)).sum().backward()
net.eval(); torch.set_grad_enabled(False)
for inputs, labels in data:
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == 'cpu'):
        loss = net(inputs.to(device))
counts = [None] * world_size; dist.all_gather_object(counts, made)
print('steps', set(counts))
"""
WAYS = {
    "wrap": ("lambda n: dn.wrap(n, compile={'backend': 'aot_eager'})", True),
    "workers": ("DDP, num_workers=1, persistent_workers=True", True),
    "at the forward": ("DDP", False),
    "compiled outside": ("lambda n: torch.compile(DDP(n), backend='aot_eager')", False),
    "FSDP": ("sharded", False),
}


@pytest.fixture(autouse=True)
def _loop(ranks):
    ranks.ddp(f"import contextlib\n{LOOP}{UNTIDY}")


def step_of(cell):
    return int(re.search(r"After step ([\d,]+) of In", cell.text)[1].replace(",", ""))


@pytest.mark.parametrize("way", slow_but(WAYS, "wrap", "at the forward"))
def test_a_run_that_is_only_looked_at_ends_bit_for_bit_the_same(ranks, way):
    ranks.ddp("clear('stop')")
    under_way(ranks, RUN % (*WAYS[way], "10**9", "not go_on()"))
    for _ in range(2):
        looked = ranks.ddp(LOOK, "--now")
        assert f"steps {{{step_of(looked)}}}" in looked.text
        assert "running cell's loop uses them: inputs, labels, loss." in looked.text
        ranks.run("%ddp pull --now net")
    assert not re.search("diverged|could not|formed", finish(ranks).text)
    steered, [epoch, *_] = ranks.values("whole(net)"), ranks.values("epoch")
    ranks.ddp(RUN % (*WAYS[way], epoch + 1, False))
    assert ranks.values("whole(net)") == steered
    ranks.ddp("del net, sgd, schedule, data, loss; import gc; gc.collect();")


def test_a_worker_does_not_free_a_model_that_its_rank_has_replaced(ranks):
    """On a GPU that would abort the worker. The test above replaces a model, and then forks."""
    ranks.ddp("""
        import gc, weakref
        class Collecting(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, _):
                gc.collect()
                return replaced() is not None
        gc.disable()
        try:
            net = DDP(Net(4).to(device)); net(batch(4)).sum().backward()
            net.cycle, replaced = [net], weakref.ref(net); del net
            still_there = list(torch.utils.data.DataLoader(Collecting(), None, num_workers=1))
        finally:
            gc.enable()
        gc.collect()""")
    assert ranks.values("(still_there, replaced())") == [([True], None)] * ranks.n


def test_a_change_takes_effect_at_the_step_that_is_named(ranks):
    cell = under_way(ranks)
    changed = ranks.ddp(
        "opt.param_groups[0]['lr'] = 0; frozen = digest(model); print('set')", "--now"
    )
    ranks.run("note = 'hello'\n%ddp push --now note")
    pulled = ranks.run("%ddp pull --now step note model")
    assert step_of(changed) < step_of(pulled) == ranks.value("step")
    assert ranks.value("(note, type(model).__name__)") == ("hello", "Net")
    assert len(set(ranks.value("_dn.current().gather('step', now=True)"))) == 1
    assert "set" not in finish(ranks).text + cell.text
    assert ranks.values("digest(model) == frozen") == [True] * ranks.n
    ranks.ddp("opt.param_groups[0]['lr'] = 1e-3")
    assert "After step" not in ranks.ddp("print('plain')", "--now").text  # none is running


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("1 / 0", "raised"),
        ("assert rank\ndist.barrier()", "raised"),
        ("if rank: dist.all_reduce(x)", "deadlock"),
        ("loss = model(batch()).sum()\nif rank: loss.backward()", "deadlock"),
        ("import asyncio\nawait asyncio.sleep(0)", "raised"),
    ],
)
def test_an_error_does_not_end_the_run(ranks, code, kind):
    under_way(ranks)
    failed = ranks.fail(f"%%ddp --now\n{code}")
    assert ranks.value("sys.last_value.kind") == kind
    assert step_of(ranks.ddp("dist.barrier()", "--now")) > step_of(failed)
    assert finish(ranks).lines[-1].endswith("under way")
    ranks.assert_trains_on()


GAN = """
clear('stop'); made = 0
G, D = (DDP(nn.utils.spectral_norm(nn.Linear(4, 4)).to(device)) for _ in 'GD')
optG, optD = (torch.optim.SGD(each.parameters(), 0.01) for each in (G, D))
while go_on():
    fake = G(batch(4))
    optD.zero_grad(); D(fake.detach()).square().mean().backward(); optD.step()
    optG.zero_grad(); D(fake).mean().backward(); optG.step(); made += 1
    if made == 3: print('under way')
"""


def test_two_models_that_train_in_turn_are_paused_once_both_have_stepped(ranks):
    under_way(ranks, GAN)
    for _ in range(4):
        cell = ranks.fail("%%ddp --now\nprint('made', made)\nif rank: dist.barrier()")
        assert f"made {step_of(cell)}" in cell.text
    assert "diverged" not in finish(ranks).text
    ranks.assert_equal("(digest(G), digest(D))")
    ranks.ddp("del G, D, optG, optD, fake")


def test_buffers_generators_and_zeroed_gradients_are_put_back(ranks):
    code = """
clear('stop'); mine, theirs = numpy.random.default_rng(0), random.Random(0)
net = DDP(nn.utils.spectral_norm(nn.Linear(4, 4)).to(device)); best = nn.Linear(4, 4)
sgd = torch.optim.SGD(net.parameters(), 0.01); print('under way')
state = lambda: (net.module.weight_u.tolist(), net.module.bias.grad.tolist(),
                 mine.bit_generator.state, theirs.getstate())
looked = []
net.module.register_forward_pre_hook(
    lambda *_: kept.append(state() == looked.pop()) if looked and not inside else None, prepend=True
)
kept, inside = [], False
while go_on():
    net(batch(4)).sum().backward(); sgd.step(); sgd.zero_grad(set_to_none=False)
"""
    under_way(ranks, code)
    look = "inside = True; looked.append(state()); net(batch(4)).sum().backward()\n"
    look += "mine.random(); theirs.random(); nn.init.ones_(best.bias); inside = False"
    ranks.ddp(look, "--now")
    finish(ranks)
    assert ranks.values("kept") == [[True]] * ranks.n
    ranks.ddp("del net, sgd, state")


def test_an_evaluation_leaves_the_buffers_of_the_users_own_layer(ranks):
    code = """
class Centre(nn.Linear):
    def forward(self, x):
        self.mean.lerp_(x.mean(), 0.001); return super().forward(x - self.mean)
layer = Centre(4, 4); layer.register_buffer('mean', torch.zeros(()))
layer.register_buffer('rate', torch.zeros(()))
net = dn.wrap(layer, compile={'backend': 'aot_eager'}); sgd = torch.optim.SGD(net.parameters(), 0)
def advance(): net(torch.zeros(4, 4, device=device)).sum().backward(); sgd.step()
advance(); advance(); graphs = []; clear('stop'); print('under way')
while go_on(): advance()
"""
    under_way(ranks, code)
    look = "with torch.no_grad(): net(batch(4) + 99); layer(batch(4) + 99); layer.rate.fill_(2)"
    ranks.ddp(f"{look}\ngraphs = compiles()", "--now")
    finish(ranks)
    assert ranks.assert_equal("(layer.mean.item(), layer.rate.item())") == (0, 2)
    assert ranks.assert_equal("compiles() - graphs") == 0
    ranks.ddp("del net, sgd, layer")


@pytest.mark.parametrize("how", ["dn.wrap(net.module, compile=False)", "DDP(net.module)"])
@pytest.mark.slow
def test_wrapping_again_within_a_forward_stops_the_run_before_it_can_diverge(ranks, how):
    ranks.ddp("net = DDP(Net(4).to(device)); sgd = torch.optim.SGD(net.parameters(), 0.1)")
    loop = "clear('stop'); print('under way')\nwhile go_on(): train(net, sgd, width=4)"
    under_way(ranks, loop)
    ranks.ddp(f"net = {how}", "--now")
    text = ranks.fail("%ddp wait").traceback
    assert "Run its cell again" in text
    assert "A --now cell may have changed the run" in text
    under_way(ranks, f"import gc; gc.collect()\n{loop}")
    ranks.ddp("pass", "--now")
    finish(ranks)
    ranks.assert_equal("digest(net)")
    ranks.ddp("del net, sgd")


def test_a_failed_cell_holds_no_memory_once_the_run_goes_on(ranks):
    under_way(ranks)
    code = "import weakref\ndef look():\n    global freed\n    freed, big = [], torch.ones(9)\n"
    ranks.fail(
        f"%%ddp --now\n{code}    weakref.finalize(big, freed.append, True)\n"
        "    raise MemoryError\nlook()"
    )
    assert ranks.value("_dn.current().gather('freed', now=True)") == [[True]] * ranks.n
    finish(ranks)


def test_interrupting_a_now_cell_stops_only_that_and_the_run_can_still_be_stopped(ranks):
    under_way(ranks)
    cell = ranks.begin("%%ddp --now\nprint('ready')\nif rank: dist.barrier()\ntime.sleep(1000)")
    cell.wait_for("ready")
    ranks.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert step_of(ranks.ddp("pass", "--now")) > step_of(cell)
    assert "the cell was interrupted" in ranks.run("%ddp interrupt").text
    ranks.assert_trains_on()


def test_where_no_step_comes_it_says_so_and_can_be_interrupted(ranks):
    under_way(ranks, "clear('stop'); print('under way')\nhold('stop')\ntrain(model, opt, 3)")
    cell = ranks.begin("%%ddp --now\nran_now = True").wait_for("to make an optimizer step")
    assert "time.sleep(0.01)" in cell.text or "os.path.exists" in cell.text
    ranks.interrupt()
    assert "nothing was done" in cell.finish().traceback
    finish(ranks)
    assert ranks.values("'ran_now' in dir()") == [False] * ranks.n


@pytest.mark.slow
def test_if_the_run_ends_first_it_acts_as_without_the_flag(ranks):
    under_way(ranks, "clear('stop'); print('under way')\nhold('stop'); value = 1")
    cell = ranks.begin("%%ddp --now\nprint(value)").wait_for("to make an optimizer step")
    ranks.open("stop")
    assert cell.finish().lines[-1].endswith("1")
    in_background(ranks, "train(model, opt, 2 if rank else 0)")
    assert "That was In" in ranks.fail("%%ddp --now\ndist.barrier()").traceback
    ranks.assert_trains_on()


def test_an_optimizer_with_no_wrapper_is_steered_after_its_step(ranks):
    code = """
clear('stop'); w = torch.zeros(1, requires_grad=True); lone = torch.optim.SGD([w], 1.0)
print('under way')
while not os.path.exists('stop'):
    w.grad = -torch.ones(1); lone.step()
"""
    under_way(ranks, code)
    pulled = ranks.run("import ddp_notebook; seen = ddp_notebook.current().gather('w', now=True)")
    assert ranks.value("[int(each) for each in seen]") == [step_of(pulled)] * ranks.n
    finish(ranks)


@pytest.mark.slow
def test_a_death_in_a_pause_ends_the_run_and_costs_the_others_nothing(ranks):
    pid, cell = ranks.pids()[1], under_way(ranks)
    now = ranks.begin(
        "%%ddp --now\nkept = digest(model, opt); print('ready')\n"
        "hold('never') if rank == 1 else dist.barrier()"
    )
    now.wait_for("ready")
    os.kill(pid, signal.SIGKILL)
    assert "cannot join a running cell" in now.finish().traceback
    assert "rank 1 died" in cell.later(lambda cell: cell.error).traceback
    ranks.follow(ranks.fail("%%ddp\npass").traceback, "%ddp sync")
    assert ranks.values("digest(model, opt) == kept") == [True] * ranks.n


SCHEDULED = """
clear('stop'); net = DDP(Net(4).to(device)); sgd = torch.optim.SGD(net.parameters(), 1e-3)
run = dict(net=net, sgd=sgd, plan=torch.optim.lr_scheduler.LambdaLR(sgd, lambda _: 1))
made = dn.load('steered', **run)['made'] if %s else 0
while go_on():
    train(net, sgd, width=4); run['plan'].step(); made += 1
    sgd.param_groups[0]['weight_decay'] = 0
    dn.log(rate=sgd.param_groups[0]['lr'])
    if made == 3: print('under way')
    if %s: break
"""


def test_a_new_rate_and_the_charts_step_last_through_a_pause_and_a_checkpoint(ranks):
    def charted():
        return ranks.value("_dn.current().metrics().to_dict()")

    under_way(ranks, SCHEDULED % (False, False))
    change = "sgd.param_groups[0]['lr'] /= 2; sgd.param_groups[0]['weight_decay'] = 0.1"
    cell = ranks.ddp(f"{change}; dn.log(accuracy=1)", "--now")
    assert 'schedule of sgd.param_groups[0]["lr"] by 0.5.' in cell.text
    ranks.ddp("pass", "--now")
    ranks.ddp("pass", "--now")
    assert 'The run has set sgd.param_groups[0]["weight_decay"] to 0,' in finish(ranks).text
    chart, made = charted(), ranks.assert_equal("made")
    assert chart["accuracy"]["steps"] == [step_of(cell) - 1]
    assert (chart["rate"]["steps"][-1], chart["rate"]["mean"][-1]) == (made - 1, 5e-4)
    ranks.ddp("dn.save('steered', **run, made=made)")
    ranks.ddp(SCHEDULED % (True, True))
    assert (charted()["rate"]["steps"], charted()["rate"]["mean"]) == ([made], [5e-4])
    ranks.ddp("del net, sgd, run")
