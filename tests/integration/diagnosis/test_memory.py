"""`%ddp memory`, running out of memory, and the status of a cell that trains."""

import json
import os
import re
import signal

import pytest
from harness import until
from long_runs import LOOP, finish, under_way

MIB = 1 << 20
BIG = """
big = dn.wrap(nn.Linear(2048, 2048, bias=False), compile=False%s)
adam = torch.optim.Adam(big.parameters())
train(big, adam, 3, 2048)
"""
WEIGHTS = 16 * MIB
DELETION = re.compile(r" +%%ddp --ranks .*\n +del .*")


def report(ranks):
    return json.loads(ranks.value("__import__('json').dumps(_dn.current().memory().to_dict())"))[
        "ranks"
    ]


def grown(after, before, *keys):
    return [[round((a[k] - b[k]) / MIB) for k in keys] for a, b in zip(after, before, strict=True)]


@pytest.fixture(autouse=True)
def _clean(ranks):
    yield
    if not ranks.busy:
        ranks.ddp("big = adam = data = view = lists = None; import gc; gc.collect()\n%reset -f out")


@pytest.mark.parametrize("as_view", [False, True])
def test_the_figures_match_known_sizes(ranks, as_view):
    before = report(ranks)
    code = "data = torch.ones(rank + 1, 1 << 20, device=device); view = data[0, :9]\n"
    code += "lists = {'a': [data, torch.ones(1 << 19, device=device)]}"
    ranks.ddp(BIG % f", gradient_as_bucket_view={as_view}" + code)
    after = report(ranks)
    parts = grown(after, before, "parameters", "gradients", "optimizer", "buckets", "tensors")
    assert parts == [[16, 0 if as_view else 16, 32, 16, 6 + 4 * rank] for rank in ranks.all]
    for rank, each in enumerate(after):
        sizes = each["variables"]
        assert (each["rank"], sizes["data"], sizes["lists"]) == (
            rank,
            4 * MIB * (rank + 1),
            2 * MIB,
        )
        assert (sizes["big"], sizes["adam"] // MIB, "view" in sizes) == (2 * WEIGHTS, 32, False)
        assert each["peak"] >= (4 if as_view else 5) * WEIGHTS
        assert each["capacity"] > each["peak"]
    text = ranks.run("%ddp memory").text
    assert not re.search("del .*data", text)  # which `view` and `lists` would still hold
    assert re.search(r"\nadam +32 MiB +32 MiB", text)
    assert ("the notebook" if ranks.backend == "gloo" else "the driver") in text


@pytest.mark.slow
def test_the_peak_includes_activations_that_are_gone(ranks):
    ranks.ddp("train(model, opt, 3)")
    [small, *_] = report(ranks)
    code = "for _ in range(2):\n"
    code += "    model(torch.ones(1 << 14, 512, device=device)).sum().backward(); opt.step()"
    ranks.ddp(f"opt.param_groups[0]['lr'] = 0\n{code}\nopt.param_groups[0]['lr'] = 1e-3")
    assert report(ranks)[0]["peak"] - small["peak"] > 3 * 32 * MIB
    ranks.ddp("train(model, opt, 3)")
    if ranks.backend == "nccl":  # on the CPU, malloc may keep what was freed
        assert report(ranks)[0]["peak"] - small["peak"] < MIB


def test_what_only_an_output_a_traceback_or_an_old_wrapper_holds_is_stale(ranks):
    ranks.ddp("import weakref; data = torch.ones(8 << 20, device=device); ref = weakref.ref(data)")
    ranks.ddp("globals().pop('data')")
    ranks.ddp(BIG % "" + "import gc; gc.disable()")
    ranks.ddp("big.cycle = [big]; del big, adam")
    code = "def fail():\n    local = torch.ones(1 << 20, device=device)\n    1 / 0\nfail()"
    ranks.fail(f"%%ddp\n{code}")
    for each in report(ranks):
        stale = {holder: round(n / MIB) for holder, n in each["stale"].items()}
        assert stale == {"output": 32, "traceback": 4, "wrapper": 48}
    text = ranks.run("%ddp memory").text
    ranks.ddp("gc.enable(); gc.collect()\n" + re.search("%reset.*", text)[0])
    assert [each["stale"] for each in report(ranks)] == [{}] * ranks.n
    assert ranks.values("ref() is None") == [True] * ranks.n


@pytest.mark.parametrize("how", ["False", "{'backend': 'aot_eager'}"])
@pytest.mark.slow
def test_building_the_model_twenty_times_does_not_grow_memory(ranks, how):
    cell = f"""
class Wide(nn.Linear): pass
big = dn.wrap(Wide(1024, 1024), compile={how}); adam = torch.optim.Adam(big.parameters())
train(big, adam, 2, 1024); big.cycle = [big]
made[big.module.weight] = 0"""
    ranks.ddp("import gc; gc.disable(); made = torch.utils.weak.WeakIdKeyDictionary()")
    used = []
    for number in range(20):
        ranks.fail(f"%%ddp{cell}\n1 / 0") if number > 15 else ranks.ddp(cell)
        used.append(report(ranks)[0]) if len(used) < 3 else None
    ranks.ddp("gc.enable()")
    assert ranks.values("len(made)") == [1] * ranks.n
    assert report(ranks)[0]["stale"] == {}
    most = used[-1]["other"] + (MIB if ranks.backend == "nccl" else 100 * MIB)

    def is_back():
        # torch keeps a finished NCCL call's buffer until a collective after its watchdog's poll.
        ranks.assert_sums()
        return report(ranks)[0]["other"] < most

    until(is_back, "the memory to be as after the third model")


def test_running_out_names_what_holds_the_memory_and_each_step_works(ranks):
    ranks.ddp(BIG % "" + "data = torch.ones(32 << 20, device=device)")
    step = (
        "def step(n):\n    big(torch.ones(n, 2048, device=device)).sum().backward(); adam.step()\n"
    )
    text = ranks.fault(f"{step}step(1 << 34)", "raised", ranks.all)
    assert re.search(r"Rank \d held .*128 MiB of other variables", text)
    assert "Use a smaller batch, and accumulate" in text
    before = report(ranks)
    ranks.run(DELETION.search(text)[0])
    assert "wrap the model again with gradient_as_bucket_view=True" in text
    ranks.ddp("big = dn.wrap(big, compile=False, gradient_as_bucket_view=True); step(4); step(4)")
    assert (
        grown(report(ranks), before, "tensors", "gradients", "buckets")
        == [[-128, -16, 0]] * ranks.n
    )
    ranks.assert_equal("digest(big, adam)")


UNTIDY = """
def block(): return torch.ones(8 << 20, device=device)
if rank == 0: first_only = block()
ring = [block()]; ring.append(ring)
class Cache: kept = block()
in_class = Cache.kept
def fail(argument): 1 / 0
"""


def test_the_cells_that_delete_variables_free_what_they_say(ranks):
    ranks.ddp(f"import gc; gc.disable(){UNTIDY}")
    ranks.fail("%%ddp\nfail(ring)")
    before, text = report(ranks), ranks.run("%ddp memory").text
    assert "32 MiB on rank 0, if you no longer need first_only," in text
    assert f"32 MiB on each of ranks 0-{ranks.last}, if you no longer need ring," in text
    first, second = DELETION.findall(text)
    assert (ranks.run(first).lines, ranks.run(second).lines) == ([], [])
    after = report(ranks)
    assert grown(after, before, "tensors") == [[-64]] + [[-32]] * ranks.last
    assert all(other < 16 for [other] in grown(after, before, "other"))  # so they are not there
    ranks.ddp("gc.enable(); del Cache, in_class")


GRAPHED = """
graphed, data = torch.compile(lambda x: x * 2 + 1, backend='cudagraphs'), []
for _ in range(4):
    data.append(graphed(x).detach())
view = torch.ones(1 << 20, device=device)
"""


def test_a_cuda_graphs_overwritten_outputs_hold_nothing(ranks):
    if ranks.backend != "nccl":
        pytest.skip("needs CUDA graphs")
    ranks.ddp(GRAPHED)
    assert "overwritten by a subsequent run" in ranks.fail("%%ddp\ndata[0] + 1").traceback
    assert report(ranks)[0]["variables"]["view"] == 4 * MIB
    text = ranks.fault("torch.empty(1 << 45, device=device)", "raised", ranks.all)
    assert re.search(r"Rank \d held .* of other variables", text)
    assert re.search(r"data cannot be pickled .*Keep a clone\(\)", ranks.refuse("%ddp pull data"))


@pytest.mark.slow
def test_a_kill_carries_a_survivors_summary(ranks):
    ranks.ddp(BIG % "" + LOOP)
    pid, cell = ranks.pids()[1], under_way(ranks)
    cell.later("steps/s")
    os.kill(pid, signal.SIGKILL)
    text = ranks.fail("%ddp wait").traceback
    assert re.search(
        r"When last seen, rank 1 had [\d.]+ .iB of RAM.\n  Rank 0 holds .* of optimizer", text
    )
    ranks.follow(text, "%ddp sync")


SLOW_DATA = """
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 10**6
    def __getitem__(self, i): time.sleep(0.1 * (rank == 1)); return torch.ones(512)
clear('stop'); print('under way')
for inputs in torch.utils.data.DataLoader(Slow()):
    opt.zero_grad(); model(inputs.to(device)).sum().backward(); opt.step()
    if not go_on(): break
"""
# A stand-in for NVML, which the simulated machine does not have.
NVML = """
from unittest.mock import Mock
from ddp_notebook.engine.runtime import memory_totals as totals
fake = Mock(NVMLError=KeyError); fake.nvmlDeviceGetUtilizationRates.return_value.gpu = 37
fake.nvmlDeviceGetComputeRunningProcesses.return_value = [
    Mock(pid=pid, usedGpuMemory=5 << 20) for pid in (os.getpid(), os.getppid(), %d)
]
sys.modules['pynvml'] = fake; totals._nvml.cache_clear()
"""


def test_the_status_has_each_ranks_pace_and_names_the_one_that_waits_for_data(ranks):
    ranks.ddp(LOOP + NVML % ranks.process.pid)
    cell = under_way(ranks, SLOW_DATA).later("is a wait for data")
    assert re.search(r"On rank 1, \d+% of a step", cell.text)
    rates = re.findall(r"rank \d +([\d.]+) steps/s +[\d.]+ .iB", cell.text)
    assert len(rates) == ranks.n
    assert all(0 < float(rate) <= 10 for rate in rates)
    others = report(ranks)[0]["other_processes"]  # which does not wait for the run
    if ranks.backend == "nccl":
        cell.later("GPU 37%")
        assert (others["the notebook"], len(others)) == (5 * MIB, 3)
    assert "steps/s" not in finish(ranks).text
    ranks.ddp("del sys.modules['pynvml']; totals._nvml.cache_clear()")
