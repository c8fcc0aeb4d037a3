"""Which weights survive an abort, and repairs on a device that is full."""

import pytest
from faults import MODEL, ON_NCCL, SETUP

pytestmark = ON_NCCL
runs_ahead = pytest.mark.usefixtures("run_ahead")

WHOLE = """
import copy
net = nn.Sequential(Net(), nn.BatchNorm1d(512))
own = dn.wrap(net, compile=False)
own_opt = torch.optim.NAdam(own.parameters())
sched = torch.optim.lr_scheduler.ExponentialLR(own_opt, 0.5)
ema = copy.deepcopy(net).requires_grad_(False)
shadow = {'weights': [p.detach().clone() for p in net.parameters()]}

def steps(count):
    for _ in range(count):
        train(own, own_opt); sched.step()
        for copies in (ema.parameters(), shadow['weights']):
            for old, new in zip(copies, net.parameters()): old.data.lerp_(new.data, 0.1)
        dn.log(weight=net[1].weight.sum())

def state():
    finite = all(buffer.isfinite().all() for buffer in net.buffers())
    rest = shadow['weights'][0].sum().item(), sched.last_epoch, own_opt.param_groups[0]['lr']
    return digest(own, own_opt), digest(ema), rest, finite
"""


@pytest.fixture
def whole(ranks):
    ranks.ddp(WHOLE)
    return ranks


@pytest.mark.parametrize(("good_steps", "ahead"), [(0, False), (3, True), (12, True)])
def test_steps_behind_a_stuck_all_reduce_are_undone(whole, good_steps, ahead, request):
    if ahead:
        request.getfixturevalue("run_ahead")
    whole.ddp(f"steps({good_steps}); then = state()")
    text = whole.fault(f"if rank == 0: 1 / 0\nsteps({2 if ahead else 1000})", "raised", [0])
    assert ("have been undone" in text) == ahead
    assert "suspect" not in text
    assert "Copied" not in text
    assert "not put back" not in text
    assert whole.values("state()") == whole.values("then")
    assert whole.ddp("steps(2)").error is None
    whole.assert_equal("state()")


@runs_ahead
def test_a_rank_that_runs_ahead_until_its_queue_is_full_gets_a_peers_weights(whole):
    whole.ddp("steps(12); then = digest(own, own_opt)")  # DDP itself waits in its first ten steps
    text = whole.fault("if rank == 0: 1 / 0\nsteps(1000)", "raised", [0])
    assert "could not be saved" in text
    assert "whose own were suspect" in text
    assert whole.assert_equal("digest(own, own_opt) == then")


@runs_ahead
def test_survivors_of_a_death_keep_their_last_good_step(whole):
    whole.ddp("steps(1)")  # values that have not been read by the time of the abort are dropped
    code = "steps(3); then = state(); dist.barrier()\nif rank == 0: os._exit(1)\nsteps(1000)"
    assert "suspect" not in whole.fault(code, "died", [0])
    whole.ddp("assert state() == then", f"--ranks 1-{whole.last}")
    logged = whole.value("repr(_dn.current().metrics().to_dict()['weight']['mean'])")
    assert "nan" not in logged.lower()
    assert "None" not in logged
    whole.ddp(SETUP + MODEL)


@runs_ahead
def test_a_checkpoint_that_is_written_on_the_way_out_holds_the_last_good_step(whole):
    whole.ddp("steps(3); then = digest(net)")
    code = """
if rank == 0: 1 / 0
try: steps(1000)
finally: torch.save(net.state_dict(), f'last-{rank}.pt')"""
    whole.fault(code, "raised", [0])
    whole.ddp("ema.load_state_dict(torch.load('last-1.pt', 'cpu')); assert digest(ema) == then")


def test_uneven_batches_and_then_a_metric(whole):
    code = "steps(3 if rank == 0 else 4); dist.all_reduce(x); x.cpu()"
    assert "suspect" not in whole.fail(f"%%ddp\n{code}").traceback
    assert whole.assert_equal("state()")[2][1:] == (3, 0.00025)


def test_buffers_survive_an_aborted_broadcast(whole):
    whole.ddp("steps(2); own.eval(); then = [b.tolist() for b in net.buffers()]")
    code = "with torch.no_grad(): own(batch()).to('cpu')"
    whole.fault(code, "deadlock", [0], f"--ranks 1-{whole.last}")
    assert whole.values("then == [b.tolist() for b in net.buffers()]") == [True] * whole.n


def test_a_copy_that_is_made_behind_the_stuck_collective_is_left_alone(whole):
    whole.fault("if rank: dist.all_reduce(x)\nlater = copy.deepcopy(net)", "deadlock", [0])
    assert whole.values("digest(later) == digest(net)") == [True] * whole.n


@runs_ahead
def test_state_that_only_a_function_holds_is_kept(ranks):
    code = """
import copy
from torch.optim.lr_scheduler import ExponentialLR, SequentialLR
def main():
    global then, seen
    own = dn.wrap(nn.Linear(512, 4), compile=False); sgd = torch.optim.SGD(own.parameters(), 0.1)
    inner = [ExponentialLR(sgd, 0.9), ExponentialLR(sgd, 0.8)]
    outer = SequentialLR(sgd, inner, [2])
    def state(): return digest(ema), outer.last_epoch, inner[1].last_epoch
    try:
        for step in range(18):
            if step == 15: then = state()
            if step == 15 and rank == 0: 1 / 0
            train(own, sgd); outer.step()
            if step == 12: ema = copy.deepcopy(own.module)
            if step >= 12: ema.bias.data.lerp_(own.module.bias.data, 0.5)
        x.cpu()
    finally: seen = state()
main()"""
    ranks.fault(code, "raised", [0])
    assert ranks.values("seen == then") == [True] * ranks.n


@runs_ahead
def test_data_parallelism_by_hand_keeps_its_weights(ranks):
    code = """
torch.manual_seed(0); by_hand = Net().to(device)
for step in range(4 if rank else 2):
    by_hand.zero_grad(); by_hand(batch()).square().mean().backward()
    for p in by_hand.parameters(): dist.all_reduce(p.grad); p.data -= 0.01 * p.grad"""
    ranks.fault(code, "deadlock", [0])
    ranks.assert_equal("digest(by_hand)")


@runs_ahead
def test_an_average_that_is_assigned_anew_is_named(ranks):
    code = """
average = {name: p.detach().clone() for name, p in model.named_parameters()}
for step in range(15):
    if step == 12 and rank == 0: 1 / 0
    train(model, opt)
    average = {name: 0.9 * average[name] + 0.1 * p.data for name, p in model.named_parameters()}"""
    text = ranks.fault(code, "raised", [0])
    assert "average" in text.partition("were not put back, and may hold garbage: ")[2]
    ranks.ddp("del average")


UNUSUAL = {
    "compiled step": """
odd = torch.optim.Adam(plain.parameters())
step = torch.compile(lambda: odd.step(), backend='eager')""",
    "lists in its state": """
class Listed(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]['params']:
            state = self.state[p]
            state['count'] = state.get('count', 0) + 1
            [average] = state.setdefault('averages', [torch.zeros_like(p)])
            p -= 0.01 * average.lerp_(p.grad, 1 / state['count'])
odd = Listed(plain.parameters()); step = odd.step""",
}


@pytest.mark.parametrize("kind", UNUSUAL)
@runs_ahead
def test_the_state_of_an_unusual_optimizer_is_kept(ranks, kind):
    ranks.ddp(f"""
import copy
samples = [(i,) for i in range(2000)]
plain = dn.wrap(nn.Linear(512, 4), compile=False)
parts = {{'ema': copy.deepcopy(plain.module).requires_grad_(False)}}{UNUSUAL[kind]}
def go(count):
    for _ in range(count):
        plain.zero_grad(); plain(batch()).sum().backward(); step()
        parts['ema'].bias.lerp_(plain.module.bias.detach(), 0.5)
def held():
    tree = [*odd.state.values(), plain.module.bias, parts['ema'].bias]
    leaves = torch.utils._pytree.tree_leaves(tree)
    return [float(torch.as_tensor(leaf).detach().sum()) for leaf in leaves]
go(12); seen = then = held()""")
    code = "if rank == 0: 1 / 0\ntry: go(3); torch.cuda.synchronize()\nfinally: seen = held()"
    assert "suspect" not in ranks.fault(code, "raised", [0])
    assert ranks.values("held()") == ranks.values("then")
    assert ranks.values("seen") == ranks.values("then")
    ranks.ddp("del plain, odd, step, parts")


SHARE = "sys.modules['ddp_notebook.engine.recovery.rollback']._HOST_MEMORY_SHARE"


def test_without_a_copy_only_a_collective_on_the_state_makes_it_suspect(ranks):
    ranks.ddp(f"usual = {SHARE}; {SHARE} = 0")
    code = "train(model, opt); then = digest(model, opt)\nif rank == 0: 1 / 0\ndist.all_reduce({})"
    for tensor, suspect in [("x", False), ("next(model.parameters()).data", True)]:
        assert ("suspect" in ranks.fault(code.format(tensor), "raised", [0])) == suspect
        assert ranks.assert_equal("digest(model, opt) == then")
    ranks.ddp(f"{SHARE} = usual")


@runs_ahead
def test_with_no_room_on_the_host_the_weights_are_called_suspect(whole):
    whole.ddp(f"steps(2); then = digest(own, own_opt); usual = {SHARE}; {SHARE} = 0")
    text = whole.fault("if rank == 0: 1 / 0\nsteps(5)", "raised", [0])
    assert "could not be saved" in text
    assert "Copied own, own_opt, sched from rank 0" in text
    assert whole.assert_equal("digest(own, own_opt) == then")
    whole.ddp("ema.load_state_dict(net.state_dict()); steps(2)")
    text = whole.fault("if rank == 0: os._exit(1)\nsteps(5)", "died", [0])
    assert "The weights of own are suspect" in text
    assert "would copy suspect values" in text.partition("    %ddp sync --from 1")[0]
    assert "--finite" not in text
    whole.ddp(f"{SHARE} = usual", f"--ranks 1-{whole.last}")
    whole.ddp(SETUP + MODEL)


@pytest.mark.simulated
@runs_ahead
def test_a_step_that_runs_ahead_never_waits_for_the_device(ranks):
    code = """
torch.cuda._sleep(3 * 10**9); slept = torch.cuda.Event(); slept.record()
train(model, opt, 2)
waited = slept.query()"""
    ranks.ddp("train(model, opt, 12)")  # DDP itself waits, to time its first ten steps
    ranks.ddp(code)
    assert ranks.values("waited") == [False] * ranks.n


@pytest.mark.simulated
def test_a_step_does_not_wait_for_a_side_stream_or_without_a_collective(ranks):
    ranks.ddp("""
train(model, opt, 10)  # DDP itself waits, to time its first ten steps
side = torch.cuda.Stream(); torch.cuda._sleep(2 * 10**9); slept = torch.cuda.Event(); slept.record()
with model.no_sync(): model(batch()).sum().backward()
with torch.cuda.stream(side): side.wait_event(slept); dist.all_reduce(x)
waited = [slept.query()]
train(model, opt); waited.append(slept.query())""")
    assert ranks.values("waited") == [[False, True]] * ranks.n


LIMIT = """
torch.cuda.empty_cache()
total = torch.cuda.get_device_properties(device).total_memory
torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
def fill(held):
    for size in (1 << 20, 1 << 10):
        try:
            while True: held.append(torch.empty(size, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError as error: last = error
    raise last
"""


@pytest.mark.parametrize("holder", ["[]", "hoard"])
@pytest.mark.parametrize("views", [False, True])
def test_a_repair_after_running_out_of_memory(ranks, holder, views):
    ranks.ddp(f"""
big = dn.wrap(Net(1024), compile=False, gradient_as_bucket_view={views})
big_opt = torch.optim.Adam(big.parameters()); train(big, big_opt, 2, 1024); hoard = []{LIMIT}""")
    before = ranks.assert_equal("digest(big, big_opt)")
    text = ranks.fail(
        f"%%ddp\nif rank == 1: fill({holder})\ntrain(big, big_opt, 2, 1024)"
    ).traceback
    assert "rank 1 raised OutOfMemoryError" in text
    assert "formed again" in text
    assert "failed" not in text.partition("formed again")[2]
    ranks.ddp("del hoard; torch.cuda.set_per_process_memory_fraction(1.0)")
    assert ranks.assert_equal("digest(big, big_opt)") == before
    ranks.ddp("train(big, big_opt, 3, 1024)")
    assert ranks.assert_equal("digest(big, big_opt)") != before
    ranks.ddp("del big, big_opt")


def test_a_sync_needs_no_second_copy_on_the_device(ranks):
    ranks.ddp("""
big = dn.wrap(Net(2048), compile=False); big_opt = torch.optim.Adam(big.parameters())
train(big, big_opt, 1, 2048); big.module.layers[0].bias.data += rank
torch.cuda.reset_peak_memory_stats()""")
    ranks.run("%ddp sync big big_opt --from 0")
    extra = ranks.values("torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()")
    assert max(extra) < 20 * 2**20  # of 144 MiB
    ranks.assert_equal("digest(big, big_opt)")
    ranks.ddp("del big, big_opt")


def test_wrap_and_tune_keep_one_set_of_buckets(ranks):
    ranks.ddp("""
import gc; gc.collect()
def peak(call):
    torch.cuda.reset_peak_memory_stats(); before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / (3 * 4 * 1024**2)
big = dn.wrap(Net(1024), compile={'backend': 'aot_eager'}, bucket_cap_mb=4)
first_forward = peak(lambda: big(batch(1024)).sum())
del big; gc.collect()
import ddp_notebook.training.checks.tune as tuning
big, tuning._ROUNDS = dn.wrap(Net(1024), compile={'backend': 'eager'}), 2
def tuned(): return peak(lambda: dn.tune(big, lambda m: m(batch(1024)).sum()))
roomy = tuned(); gc.collect()
tuning._memory_is_scarce = lambda *_: True
scarce = tuned()
del big""")
    # In sizes of the model. Tune tries five ways.
    assert max(ranks.values("first_forward")) < 0.5
    assert min(ranks.values("roomy - scarce")) > 3


def test_saving_in_a_loaders_worker_and_pickling_do_not_wait_for_the_gpu(ranks):
    ranks.ddp("""
import pickle
class Cached(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return torch.save(torch.ones(1), f'{rank}.cache') or index
assert len(list(torch.utils.data.DataLoader(Cached(), num_workers=1))) == 2
torch.cuda._sleep(2 * 10**9); pickle.dumps(torch.ones(1))
waited = torch.cuda.current_stream().query()""")
    assert ranks.values("waited") == [False] * ranks.n


def test_neither_log_nor_supervision_spoils_a_graph_capture(ranks):
    cell = ranks.begin("""%%ddp
graph, total = torch.cuda.CUDAGraph(), torch.zeros((), device=device)
scalars = sys.modules['ddp_notebook.training.metrics']
dn.log(total=total)
with torch.cuda.graph(graph):
    total += 1
    reader = threading.Thread(target=scalars.recorder.flush); reader.start(); reader.join()
    hold('captured')
graph.replay(); dn.log(total=total)""").wait_for("capturing a CUDA graph")
    ranks.open("captured")
    assert cell.finish().error is None
    assert ranks.value("_dn.current().metrics().to_dict()['total']['mean']") == [0, 1]


def test_check_allows_for_tf32_only_where_it_is_used(ranks):
    ranks.ddp("""
def tolerance(layer):
    inputs = torch.ones(2, 4, 4, device=device)
    report = dn.check(dn.wrap(layer, compile={'backend': 'eager'}), lambda m: m(inputs).sum())
    return report._compared[0].tolerance""")
    assert ranks.assert_equal("tolerance(nn.Linear(4, 4))") == 1e-3
    ampere = ranks.assert_equal("torch.cuda.get_device_capability() >= (8, 0)")
    assert ranks.assert_equal("tolerance(nn.Conv1d(4, 4, 1))") == (1e-2 if ampere else 1e-3)
