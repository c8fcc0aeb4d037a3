"""Faults while the driver's lock is held, its queues are shared, or its memory is all cached."""

import pytest
from faults import MODEL, ON_NCCL, SETUP

pytestmark = ON_NCCL
simulated = pytest.mark.simulated
runs_ahead = pytest.mark.usefixtures("run_ahead")

PLAIN = """
own = DDP(Net().to(device)); own_opt = torch.optim.RMSprop(own.parameters())
then = digest(own)"""
AHEAD = "if rank == 0: 1 / 0\ntrain(model, opt, 2)\n"
TWO_GROUPS = """a, b = dist.new_group(), dist.new_group()
for g in (a, b) if rank else (b, a): dist.all_reduce(x, group=g)"""
UNSAVED = "could not be saved"


@pytest.fixture(autouse=True)
def _trained(ranks):
    # DDP itself waits, to time its first ten steps.
    ranks.ddp("train(model, opt, 10); then = digest(model, opt); x = torch.ones(3, device=device)")


def test_a_rank_that_raises_in_its_first_step(ranks):
    ranks.ddp(PLAIN)
    text = ranks.fault("if rank == 0: 1 / 0\ntrain(own, own_opt, 3)", "raised", [0])
    assert UNSAVED not in text
    assert ranks.assert_equal("digest(own) == then")


@pytest.mark.parametrize(
    "waiting",
    [
        "x.cpu()",
        "x.as_subclass(type('Own', (torch.Tensor,), {})).tolist()",
        "x.numpy(force=True)",
        "x.nextafter_(x); x.sum().item()",
    ],
)
@runs_ahead
def test_the_weights_are_saved_during_a_copy_or_a_first_launch(ranks, waiting):
    cell = ranks.begin(f"%%ddp\n{AHEAD}{waiting}")
    assert "have been undone" in ranks.judged(cell, "raised", [0])
    assert "ProcessGroupNCCL" not in cell.text
    assert ranks.assert_equal("digest(model, opt) == then")


@simulated
@runs_ahead
def test_an_error_that_the_watchdog_finds_during_an_abort_prints_no_frames(ranks):
    """An abort itself marks the communicator with an error, which the watchdog finds at times."""
    ranks.ddp(
        """
from ddp_notebook._compat import c10d
from ddp_notebook.engine.distributed.group import Group
def late(self, abort=Group.abort):
    global noticed
    Group.abort, deadline = abort, time.monotonic() + 10
    simulate('network_error')
    while not (noticed := c10d.error_of(dist.group.WORLD)) and time.monotonic() < deadline:
        time.sleep(0.01)
    abort(self)
Group.abort = late""",
        "--ranks 1",
    )
    cell = ranks.begin(f"%%ddp\n{AHEAD}x.cpu()")
    assert "have been undone" in ranks.judged(cell, "raised", [0])
    ranks.ddp("assert noticed", "--ranks 1")
    assert "ProcessGroupNCCL" not in cell.text
    assert ranks.assert_equal("digest(model, opt) == then")


@simulated
@runs_ahead
def test_the_weights_are_saved_while_triton_waits_to_load_a_kernel(ranks):
    ranks.ddp("""
from triton.compiler import CompiledKernel
from ddp_notebook._compat import cuda_calls
class Kernel:  # the simulator cannot build Triton's launcher, so this loads in its place
    module, _init_handles = None, CompiledKernel._init_handles
    def __getattr__(self, name): cuda_calls.load_a_kernel(); raise AttributeError(name)
import triton.compiler.compiler; triton.compiler.compiler.driver = Kernel()""")
    assert "have been undone" in ranks.fault(f"{AHEAD}Kernel()._init_handles()", "raised", [0])
    assert ranks.assert_equal("digest(model, opt) == then")


def test_the_wrapped_copy_to_the_host_compiles_and_takes_a_lazy_module(ranks):
    ranks.ddp("nn.LazyLinear(3).cpu()")
    ranks.ddp("moved = torch.compile(lambda t: (t + 1).cpu() * 2, backend='eager', fullgraph=True)")
    assert ranks.assert_equal("(moved(x).tolist(), moved(x).is_cpu)") == ([4, 4, 4], True)


LOOP = """
from ddp_notebook._compat.cuda_calls import load_a_kernel
import torch.distributed._functional_collectives as fc
net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(device)
own, own_opt = DDP(net, broadcast_buffers={buffers}), torch.optim.Adam(net.parameters())
def forward(model=own): net.zero_grad(); return model(batch(8)).square().mean()
def state(): return digest(net, own_opt), all(b.isfinite().all().item() for b in net.buffers())
train(own, own_opt, 12, 8)"""
BY_HAND = "forward(net).backward()\nfor p in net.parameters(): "
LOCKED_STEPS = {
    "copy": "forward().backward(); own_opt.step(); x.to('cpu')",
    "load in backward": "hook = net[0].weight.register_post_accumulate_grad_hook(lambda _: "
    "torch.autograd.Variable._execution_engine.queue_callback(load_a_kernel))\n"
    "try: loss = forward(); torch.cuda._sleep(10**8); loss.backward(); own_opt.step()\n"
    "finally: hook.remove()",
    "buffers": "torch.as_tensor(forward(), device='cpu')",
    "metric": "forward(net).backward(); dist.all_reduce(x); torch.empty(3)[0] = x[0]",
    "averaged weights": f"{BY_HAND}dist.all_reduce(p.data)\nx.to('cpu')",
    "update by hand": f"{BY_HAND}dist.all_reduce(p.grad, async_op=True).wait(); p.data -= p.grad\n"
    "x.to('cpu')",
    "functional": f"{BY_HAND}p.grad = fc.all_reduce(p.grad, 'sum', dist.group.WORLD) / 2\n"
    "own_opt.step(); x.to('cpu')",
}


def step_with_the_lock(name, fault):
    """A cell with a good step, a fault on rank 0, and a step that would hold the driver's lock."""
    good = "train(own, own_opt, 1, 8); then = state(); dist.barrier()"
    return f"{good}\nif rank == 0: {fault}\n{LOCKED_STEPS[name]}"


@simulated
def test_the_survivor_of_a_death_keeps_its_weights_though_it_would_hold_the_lock(ranks):
    ranks.ddp(LOOP.format(buffers=False))
    text = ranks.fault(step_with_the_lock("copy", "os._exit(1)"), "died", [0])
    ranks.ddp(SETUP + MODEL)
    ranks.ddp("assert state() == then", "--ranks 1")
    assert "suspect" not in text


@simulated
@pytest.mark.parametrize("name", list(LOCKED_STEPS)[1:])
def test_a_rank_that_would_hold_the_lock_needs_no_peers_weights(ranks, name):
    ranks.ddp(LOOP.format(buffers=name == "buffers"))
    text = ranks.fault(step_with_the_lock(name, "1 / 0"), "raised", [0])
    assert "suspect" not in text
    assert ranks.values("state() == then") == [True] * ranks.n


@simulated
def test_a_fault_while_ddp_rebuilds_its_buckets(ranks):
    ranks.ddp(PLAIN)
    code = "train(own, own_opt); then = digest(own)\nif rank == 0: 1 / 0\ntrain(own, own_opt)"
    assert "suspect" not in ranks.fault(code, "raised", [0])
    assert ranks.assert_equal("digest(own) == then")


@simulated
@runs_ahead
def test_a_rank_that_holds_the_drivers_lock_gets_a_peers_weights(ranks):
    ranks.ddp("""
import copy
net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(device)
net.register_buffer('mine', torch.zeros(1, device=device), persistent=False)
own, ema = DDP(net), copy.deepcopy(net); own_opt = torch.optim.SGD(own.parameters(), 0.1)
ema.requires_grad_(False).mine += rank
def steps(count):
    for _ in range(count):
        train(own, own_opt, 1, 8)
        for name, new in net.state_dict().items(): ema.state_dict()[name].copy_(new.data)
steps(12)""")
    # It is rank 0 whose buffers DDP would send to the others at the next forward.
    code = "if rank == last: steps(1); own(batch(8)); 1 / 0\nsteps(3); x.to('cpu')"
    text = ranks.fault(code, "raised", [ranks.last])
    assert f"waited for rank {ranks.last} in all_reduce (backward)" in text
    assert UNSAVED in text
    assert "whose own were suspect" in text
    assert "Copied own, ema from" in text
    ranks.assert_equal("(digest(own), digest(ema))")
    assert ranks.assert_equal("all(b.isfinite().all() for b in (*own.buffers(), *ema.buffers()))")
    assert ranks.values("ema.mine.item()") == ranks.all
    ranks.ddp("steps(1); del own, net, ema, own_opt")


@pytest.mark.parametrize(
    "code",
    [
        "if rank == 0: {slow}\ndist.all_reduce(x); x.to('cpu'); dist.all_reduce(x); x.to('cpu')",
        "dist.all_reduce(x)\nif rank == 0: {slow}; x.to('cpu')\ntrain(model, opt); x.to('cpu')",
        "if rank == 0: work = dist.all_reduce(x.clone(), async_op=True); {slow}; x.to('cpu')\n"
        "dist.all_reduce(x, group=other); x.to('cpu')\nif rank: dist.all_reduce(x.clone())",
    ],
)
def test_slow_ranks_that_all_hold_the_drivers_lock_are_left_alone(ranks, code):
    ranks.ddp("other = dist.new_group()")
    assert ranks.ddp(code.format(slow="torch.cuda._sleep(2 * 10**9)") + ";").lines == []
    ranks.ddp("dist.destroy_process_group(other)")


@pytest.fixture
def blocking(ranks):
    """Ranks on which every CUDA call blocks while a collective is stuck."""
    ranks.ddp("os.environ['SIMULATED_BLOCKING'] = '1'")
    yield ranks
    ranks.ddp(f"{SETUP}os.environ.pop('SIMULATED_BLOCKING', 0){MODEL}")


@simulated
@pytest.mark.parametrize(
    ("code", "kind", "culprits"),
    [
        ("if rank == 0: 1 / 0\nwhile True: train(model, opt); dn.log(x=x[0])", "raised", [0]),
        ("if rank: dist.all_reduce(x); 1 / 0", "raised", "others"),
        ("train(model, opt, 1 + rank); dist.all_reduce(x); x.cpu()", "deadlock", "all"),
        (TWO_GROUPS, "deadlock", "all"),
        ("if rank == 1: dist.irecv(x, 0)", "deadlock", [0]),
        ("if rank == 0: os._exit(1)\ntrain(model, opt, 1000)", "died", [0]),
    ],
)
def test_a_verdict_and_an_abort_need_no_cuda_call(blocking, code, kind, culprits):
    named = {"all": blocking.all, "others": blocking.all[1:]}
    text = blocking.fault(code, kind, named.get(str(culprits), culprits))
    if "train" in code and kind == "raised":
        assert blocking.assert_equal("digest(model, opt) == then")
    elif kind == "died":
        blocking.ddp("assert digest(model, opt) == then", "--ranks 1")
    elif "train" in code:
        blocking.assert_equal()
    if "train" in code:
        assert "suspect" not in text


def test_a_group_that_is_destroyed_behind_its_stuck_collective(ranks):
    code = (
        "g = dist.new_group()\nif rank: dist.all_reduce(x, group=g); dist.destroy_process_group(g)"
    )
    ranks.fault(code, "deadlock", [0])
    ranks.ddp("dist.destroy_process_group(g)")


def test_a_loop_on_a_stream_of_its_own(ranks):
    code = (
        "with torch.cuda.stream(torch.cuda.Stream()):\n  if rank: dist.all_reduce(x); x[0].item()"
    )
    ranks.fault(code, "deadlock", [0])


def test_log_holds_up_no_launch(ranks):
    ranks.ddp("""
scalars = sys.modules['ddp_notebook.training.metrics'].recorder
dn.log(slow=x.sum()); x.add_(0); torch.cuda.synchronize()
torch.cuda._sleep(3 * 10**9); slept = torch.cuda.Event(); slept.record(); dn.log(slow=x.sum())
while scalars._entries: time.sleep(0.01)  # until the thread that reads them is waiting
for _ in range(50): time.sleep(0.01); x.add_(0)
waited = slept.query()""")
    assert ranks.values("waited") == [False] * ranks.n
    assert ranks.value("_dn.current().metrics().to_dict()['slow']['mean']") == [3, 3]


@runs_ahead
def test_many_tensors_are_saved_though_streams_share_the_stuck_queue(ranks):
    ranks.ddp("""
own = DDP(nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))).to(device))
own_opt = torch.optim.SGD(own.parameters(), 0.1); train(own, own_opt, 12, 8); then = digest(own)""")
    text = ranks.fault("if rank == 0: 1 / 0\ntrain(own, own_opt, 2, 8)", "raised", [0])
    assert "have been undone" in text
    assert ranks.assert_equal("digest(own) == then")


def test_a_hook_whose_callbacks_take_every_queue_costs_no_weights(ranks):
    ranks.ddp("""
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
own = DDP(nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))).to(device), bucket_cap_mb=1e-4)
own.register_comm_hook(None, fp16_compress_hook); own_opt = torch.optim.SGD(own.parameters(), 0.1)
train(own, own_opt, 12, 8); then = digest(own)""")
    text = ranks.fault("if rank == 0: 1 / 0\ntrain(own, own_opt, 2, 8)", "raised", [0])
    assert "suspect" not in text
    assert ranks.assert_equal("digest(own) == then")


@runs_ahead
def test_an_overwritten_output_of_a_cuda_graph_does_not_stop_the_save(ranks):
    ranks.ddp("kept = torch.zeros(512, device=device)  # of a parameter's shape, as an EMA is")
    code = """train(model, opt); then = digest(model, opt)
torch._C._set_storage_data_ptr_access_error_msg(kept.untyped_storage()._cdata, 'overwritten')"""
    assert "have been undone" in ranks.fault(f"{code}\n{AHEAD}", "raised", [0])
    assert ranks.assert_equal("digest(model, opt) == then")
    ranks.ddp("del kept")


def test_a_save_a_sync_and_a_new_group_with_all_memory_in_torchs_cache(ranks):
    ranks.ddp("""
def fill_cache():
    held = []
    for size in (1 << 30, 1 << 25, 1 << 20):
        try:
            while True: held.append(torch.empty(size, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError: pass""")
    ranks.fault("fill_cache()\nif rank: dist.barrier()", "deadlock", [0])
    ranks.ddp("fill_cache(); dn.save('full', model=model, opt=opt); x += rank")
    ranks.run("%ddp sync x --from 0")
    assert ranks.assert_equal("x.tolist()") == [1, 1, 1]


@simulated
def test_weights_that_were_not_saved_are_named_before_a_lost_context_is_replaced(ranks):
    """It comes last, since it leaves the ranks without a group."""
    text = ranks.fail("""%%ddp
os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = '1'
if rank == 0: x[torch.tensor([99], device=device)].cpu()
train(model, opt, 2); x.to('cpu')""").traceback
    assert "The GPU context of rank 0 is lost" in text
    assert UNSAVED in text
