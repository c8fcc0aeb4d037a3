"""NCCL with one rank on one GPU."""

import re

import pytest
from faults import SETUP, gpus
from harness import Kernel

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]


@pytest.fixture(scope="module")
def device(request):
    if request.config.getoption("--cpu-for-gpu"):
        return "cpu"
    return "cuda" if gpus() else pytest.skip("needs a GPU, and there is none")


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("the CPU cannot stand in for this")


@pytest.fixture(scope="module")
def simulated(request):
    return bool(request.config.getoption("--simulated-gpus"))


@pytest.fixture
def real(simulated):
    if simulated:
        pytest.skip("the simulator runs neither Triton's kernels nor CUPTI")


@pytest.fixture(scope="module")
def one(device, simulated, tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("gpu")) as kernel:
        kernel.run(f"%ddp start -n 1 --device {device}")
        kernel.ddp(f"{SETUP}\nbackend = {'aot_eager' if simulated else 'inductor'!r}")
        kernel.ddp("""
            model = dn.wrap(Net(), compile={'backend': backend}, bucket_cap_mb=1)
            opt = torch.optim.Adam(model.parameters())
            fixed = batch()
            for _ in range(20):
                loss = model(fixed).square().mean()
                opt.zero_grad(); loss.backward(); opt.step()
                dn.log(loss=loss)""", seconds=300)  # fmt: skip
        yield kernel


def test_start(one, cuda):
    assert one.values("(dist.get_backend(), str(device))") == [("nccl", "cuda:0")]
    [row] = one.value("_dn.current().status().to_dict()['ranks']")
    assert 0 < row["memory"]["device_reserved"] < row["memory"]["device_total"]


def test_inductor_training_and_its_splits(one):
    losses = one.value("_dn.current().metrics().to_dict()['loss']['mean']")
    assert losses[19] < losses[0] / 2
    splits = one.value("_dn.current().splits('model').to_dict()")
    assert (len(splits["graphs"][0]["splits"]), len(splits["buckets"])) == (3, 3)


def test_shared_splits_under_cuda_graphs(one, real):
    one.ddp("""
        import copy
        blocks = (nn.TransformerEncoderLayer(64, 2, 64, 0, batch_first=True) for _ in range(8))
        eager = nn.Sequential(*blocks).to(device)
        options = {'mode': 'reduce-overhead'}
        graphed = dn.wrap(copy.deepcopy(eager), compile=options, bucket_cap_mb=0.1)
        for _ in range(5):  # it warms up, records and replays
            tokens = torch.randn(2, 8, 64, device=device)
            for each in (eager, graphed):
                each.zero_grad(); each(tokens).sin().sum().backward()
            gradients = ([p.grad for p in each.parameters()] for each in (graphed, eager))
            torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)
    """, seconds=300)  # fmt: skip
    splits = one.value("_dn.current().splits('graphed').to_dict()")["graphs"][0]["splits"]
    assert len({each["code"] for each in splits}) < len(splits)


def test_the_recorder_sees_collectives(one):
    one.fail("%%ddp\ndist.all_reduce(x); x.sum().item(); 1 / 0")
    kinds = one.value("[op.kind for op in sys.last_value._verdict.ranks[0].operations]")
    assert kinds[-1] == "all_reduce"


def test_log_does_not_synchronise(one, cuda):
    one.ddp("""
        torch.cuda._sleep(2_000_000_000)
        dn.log(late=x.sum())
        waited = torch.cuda.current_stream().query()""")
    assert one.values("waited") == [False]
    assert one.value("_dn.current().metrics().to_dict()['late']['mean']") == [3]


def test_profile_and_check(one, real):
    one.ddp("train(model, opt, 5)", "--profile")
    found = one.value("_dn.current().profile().to_dict()")
    assert found["steps"] == 4  # the first only gives the second its start
    assert 0 < found["compute_ms"] <= found["step_ms"]
    assert one.values("dn.check(model, lambda m: m(fixed).square().mean()).ok") == [True]


def test_abort_and_a_new_group(one, device, simulated):
    one.ddp("import weakref; old = weakref.ref(dist.group.WORLD)")
    text = one.run("%ddp doctor", seconds=400).text
    assert "ok      recovery drill" in text
    assert device == "cpu" or ("ok      stuck stream" in text and "ok      driver's lock" in text)
    # The simulator has neither Triton's kernels nor CUPTI.
    expected = ["Inductor", "profiler"] if simulated else []
    assert re.findall(r"(?m)^FAILED +([^:]+):", text) == expected, text
    before = one.values("compiles()")
    one.ddp("train(model, opt, 3); dist.all_reduce(x)")
    assert one.values("(old() is dist.group.WORLD, compiles())") == [(False, before[0])]


@pytest.fixture
def timed(one, cuda):
    """Gives the rank `second`, the GPU's clock cycles in one."""
    one.ddp("""
        began = time.perf_counter(); torch.cuda._sleep(10**9); torch.cuda.synchronize()
        second = int(10**9 / (time.perf_counter() - began))""")


@pytest.fixture
def run_ahead(one):
    one.ddp("os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = '1'")
    yield
    one.ddp("del os.environ['DDP_NOTEBOOK_RUN_AHEAD']")


@pytest.mark.parametrize("fills_the_queue", [False, True])
def test_a_stream_that_is_really_stuck(one, timed, run_ahead, fills_the_queue):
    """The rank must answer either way. With a full queue, the driver lets no copy be made."""
    one.ddp("train(model, opt, 12); then = digest(model, opt)")  # DDP waits in its first ten steps
    one.ddp("dn.save('before', model=model, opt=opt);")
    cell = one.begin(f"""%%ddp
        torch.cuda._sleep(15 * second)
        dist.all_reduce(x)
        train(model, opt, {10**6 if fills_the_queue else 2}); x.cpu()""")
    cell.wait_for("waiting in all_reduce")
    one.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert ("suspect" in cell.traceback) == fills_the_queue
    assert ("load a checkpoint" if fills_the_queue else "have been undone") in cell.traceback
    if fills_the_queue:
        one.ddp("dn.load('before', model=model, opt=opt);")
    assert one.values("digest(model, opt) == then") == [True]
    one.ddp("train(model, opt, 3)")


def test_the_weights_are_saved_while_a_new_triton_kernel_is_loaded(one, real, timed, run_ahead):
    one.ddp("""
        import triton, triton.language as tl
        @triton.jit
        def seven(pointer): tl.store(pointer, 7.0)
        assert seven.warmup(x, grid=(1,)).module is None  # compiled, and not loaded
        train(model, opt, 12); then = digest(model, opt)""")
    cell = (
        one.begin("""%%ddp
        torch.cuda._sleep(15 * second)
        dist.all_reduce(x)
        train(model, opt, 2); print('launching')
        seven[(1,)](x.clone())""")
        .wait_for("launching")
        .wait_for("waiting in all_reduce")
    )
    one.interrupt()
    assert "have been undone" in cell.finish().traceback
    assert one.values("digest(model, opt) == then") == [True]


def test_pull_gives_the_notebook_no_context(one):
    one.run("%ddp pull model opt fixed device\nimport torch")
    found = (
        "({p.device.type for p in [*model.parameters(), fixed]}, str(device), type(model).__name__)"
    )
    assert one.value(found) == ({"cpu"}, "cpu", "Net")
    assert one.value("torch.cuda.is_initialized()") is False
    assert (
        one.value("model.layers[0].bias.tolist()")
        == one.values("model.module.layers[0].bias.tolist()")[0]
    )


def test_out_of_memory(one, cuda):
    [before] = one.values("torch.cuda.memory_allocated()")
    text = one.fail("""%%ddp
        def fill():
            held = []
            while True: held.append(torch.empty(1 << 30, dtype=torch.uint8, device=device))
        fill()""").traceback
    assert "OutOfMemoryError" in text
    one.ddp("train(model, opt); torch.cuda.empty_cache()")
    assert one.values("torch.cuda.memory_allocated()")[0] < before + (1 << 29)


def test_out_of_memory_halfway_through_backward(one, cuda):
    one.ddp("""
        hoard, eager = [], dn.wrap(Net(), compile=False)
        def fill(_):
            for size in (1 << 30, 1 << 20):
                try:
                    while True: hoard.append(torch.empty(size, dtype=torch.uint8, device=device))
                except torch.OutOfMemoryError as error: last = error
            raise last
        hook = eager.module.layers[0].weight.register_hook(fill)""")
    text = one.fail("%%ddp\neager(batch()).sum().backward()").traceback
    assert "OutOfMemoryError" in text
    assert "The group was formed again" in text
    one.ddp("hook.remove(); hoard.clear(); torch.cuda.empty_cache()")
    one.ddp("eager(batch()).sum().backward(); train(model, opt)")


def test_a_device_side_assert(one, cuda):
    text = one.fail("%%ddp\nx[torch.tensor([99], device=device)].cpu()").traceback
    assert "device-side assert" in text
    assert "%ddp restart --ranks 0" in text
    one.run("%ddp restart --ranks 0")
    assert one.values("torch.ones(2, device=device).sum().item()") == [2]


def test_starting_after_the_notebook_has_used_the_gpu(kernel, device):
    kernel.run(f"import torch\nours = torch.arange(3.0, device={device!r})")
    kernel.run(f"%ddp start -n 1 --device {device}")
    kernel.ddp("dist.all_reduce(ours)", "--push ours")
    assert kernel.values("(ours.device == device, ours.tolist())") == [(True, [0, 1, 2])]
