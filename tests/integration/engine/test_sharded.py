"""FSDP2, DTensors and ZeRO: pull, --profile and Interrupt."""

import pytest

FSDP = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Shard, DTensor, distribute_tensor
mesh = init_device_mesh(device.type, (world_size,))
torch.manual_seed(0)
big = Net(7).to(device)
for part in (*big.layers[:2], big):
    fully_shard(part, mesh=mesh)
big_opt = torch.optim.Adam(big.parameters())
train(big, big_opt, 2, 7)
def whole(tensors):
    return [t.full_tensor().tolist() for t in tensors]
"""


def test_a_pulled_model_and_optimizer_are_whole_and_plain(ranks):
    ranks.ddp(FSDP)
    weights = ranks.assert_equal("whole(big.parameters())")
    means = ranks.assert_equal("whole(s['exp_avg'] for s in big_opt.state.values())")
    ranks.ddp("with torch.no_grad(): output = big(torch.ones(7, device=device))")
    ranks.run(f"%ddp pull big big_opt output --rank {ranks.last}")
    assert ranks.value("[p.tolist() for p in big.parameters()]") == weights
    assert ranks.value("[big_opt.state[p]['exp_avg'].tolist() for p in big.parameters()]") == means
    assert ranks.value("[type(m).__name__ for m in (big, big.layers[0])]") == ["Net", "Linear"]
    ranks.run("import torch\ntorch.testing.assert_close(big(torch.ones(7)), output)")
    ranks.run("big(torch.ones(7)).sum().backward(); big_opt.step(); big.state_dict()")
    assert ranks.ddp("train(big, big_opt, 2, 7)").lines == []


def test_a_path_into_a_sharded_model_is_gathered(ranks):
    ranks.ddp(f"{FSDP}\nrun = {{'net': big}}")
    weight, bias = ranks.assert_equal("whole(big.layers[2].parameters())")
    for path in ("layers[2]", "layers[2].weight", "layers[2].bias.data"):
        ranks.ddp("with torch.no_grad(): output = big(torch.ones(7, device=device))")
        ranks.run(f"%ddp pull part=run['net'].{path} --rank {ranks.last}")
        pulled = ranks.value("getattr(part, 'weight', part).tolist()")
        assert pulled == (bias if "bias" in path else weight)
    assert ranks.ddp("train(big, big_opt, 2, 7)").lines == []


@pytest.mark.parametrize("placement", ["Shard(0)", "Shard(1)"])
@pytest.mark.parametrize("shape", [(5, 9), (1, 2)])
def test_a_dtensor_is_gathered(ranks, placement, shape):
    ranks.ddp(f"""{FSDP}
full = torch.rand({shape})
parts = {{'t': distribute_tensor(full, mesh, [{placement}]), 'full': full,
         'sum': DTensor.from_local(torch.ones(3, device=device), mesh, [Partial()])}}""")
    ranks.run("%ddp pull parts")
    assert ranks.value("parts['t'].equal(parts['full'])")
    assert ranks.value("parts['sum'].tolist()") == [ranks.n] * 3


def test_a_gpu_holds_at_most_one_whole_tensor_more(ranks):
    if ranks.values("device.type")[0] == "cpu":
        pytest.skip("needs a device's allocator")
    ranks.ddp(f"""{FSDP}
many = [distribute_tensor(torch.ones(511, 511), mesh, [Shard(n % 2)]) for n in range(6)]
torch.cuda.reset_peak_memory_stats(); before = torch.cuda.memory_allocated()""")
    ranks.run("%ddp pull many")
    assert 0 < max(ranks.values("torch.cuda.max_memory_allocated() - before")) <= 511 * 511 * 4


def test_zero_arrives_as_its_plain_optimizer(ranks):
    ranks.ddp("""
from torch.distributed.optim import ZeroRedundancyOptimizer
small = dn.wrap(Net(8), compile=False)
zero = ZeroRedundancyOptimizer(small.parameters(), torch.optim.Adam, lr=0.5)
train(small, zero, 2, 8)
zero.consolidate_state_dict(0)
expected = zero.state_dict()['state'] if rank == 0 else None""")
    ranks.run("%ddp pull small zero expected\nimport torch")
    ranks.run("torch.testing.assert_close(zero.state_dict()['state'], expected)")
    assert ranks.value("(type(zero).__name__, zero.param_groups[0]['lr'])") == ("Adam", 0.5)
    ranks.run("w = small.layers[0].weight; old = w.clone(); w.sum().backward(); zero.step()")
    assert not ranks.value("w.equal(old)")


def test_shards_that_do_not_match_are_refused(ranks):
    ranks.ddp(f"{FSDP}\nsome = list(big.parameters())[:1 + (rank == 1)]\nif rank == 0: only = big")
    assert "not sharded on rank 1 as" in ranks.refuse("%ddp pull some")
    assert "no variable 'only'" in ranks.refuse("%ddp pull only")
    ranks.run("%ddp pull big")


@pytest.mark.parametrize("slow", ["time.sleep(0.3)", "time.sleep(0.3 * (rank == 0))"])
def test_interrupt_stops_between_two_steps(ranks, slow):
    ranks.ddp(f"{FSDP}\ndone = 0\nx7 = torch.ones(4, 7, device=device) + rank")
    step = "big_opt.zero_grad(); big(x7).square().sum().backward()"
    loop = f"""while True:
    {step}
    if done == 1: print('ready')
    {slow}
    big_opt.step(); done += 1"""
    report = ranks.interrupted(loop)
    assert "is sharded" not in report
    assert "not put back" not in report
    # On NCCL a rank's own count may have run ahead of its device.
    done = ranks.assert_equal("int(next(iter(big_opt.state.values()))['step']) - 2")
    assert ranks.ddp(f"for _ in range(2): {step}; big_opt.step()").lines == []
    resumed = ranks.assert_equal("whole(big.parameters())")
    ranks.ddp(f"{FSDP}\nfor _ in range({done + 2}): {step}; big_opt.step()")
    assert ranks.assert_equal("whole(big.parameters())") == resumed


def test_a_step_that_stops_while_it_accumulates_adds_nothing_to_the_next(ranks):
    step = "big.set_requires_gradient_sync({}); big(x7).sum().backward()"
    gradients = "whole(p.grad for p in big.parameters())"
    ranks.ddp(f"{FSDP}\nx7 = batch(7); big.zero_grad(); {step.format(True)}")
    expected = ranks.assert_equal(gradients)
    ranks.fail(f"%%ddp\n{step.format(False)}; 1 / 0")
    ranks.ddp(f"big.zero_grad(); {step.format(True)}")
    assert ranks.assert_equal(gradients) == expected


def test_a_rank_that_runs_ahead_into_a_long_optimizer_step_is_freed(ranks):
    ranks.ddp(FSDP)
    before = ranks.assert_equal("whole(big.parameters())")
    loop = """if rank == 0: 1 / 0
big(batch(7)).sum().backward()
for _ in range(1100): torch._foreach_mul_([p.grad for p in big.parameters()], 0.5)
big_opt.step()"""
    ranks.fault(loop, "raised", [0])
    assert ranks.assert_equal("whole(big.parameters())") == before


def test_training_goes_on_after_one_rank_has_raised(ranks):
    ranks.ddp(FSDP)
    ranks.fault("if rank == 0: 1 / 0\ntrain(big, big_opt, 1, 7)", "raised", [0])
    ranks.ddp("train(big, big_opt, 2, 7)")
    resumed = ranks.assert_equal("whole(big.parameters())")
    ranks.run("%ddp pull big")
    assert ranks.value("[p.tolist() for p in big.parameters()]") == resumed


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("big(x7)\n    if rank == 0: 1 / 0\n    big(x7)", "raised"),
        ("for _ in range(1 + (rank > 0)): big(x7)", "deadlock"),
        (
            "with big.layers[2].register_forward_hook(lambda *_: 1 / rank and None): big(x7)",
            "raised",
        ),
    ],
)
def test_training_goes_on_after_a_fault_in_evaluation(ranks, code, kind):
    ranks.ddp(f"{FSDP}\nx7 = batch(7)")
    ranks.fault(f"with torch.no_grad():\n    {code}", kind, [0])
    assert ranks.ddp("train(big, big_opt, 2, 7)").lines == []
    ranks.assert_equal("whole(big.parameters())")


@pytest.mark.slow
def test_the_profile_counts_fsdps_collectives(pair):
    pair.ddp("""
from torch.distributed.fsdp import fully_shard
big = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
for part in (*big, big):
    fully_shard(part)
opt = torch.optim.Adam(big.parameters())""")
    cell = pair.ddp(
        """for _ in range(8):
    if rank == 1: time.sleep(0.1)
    opt.zero_grad(); big(torch.rand(4, 64)).sum().backward(); opt.step()""",
        "--profile",
    )
    report = pair.value("_dn.current().profile().to_dict()")
    assert (report["model"], report["steps"], report["straggler"]) == ("big", 6, 1)
    waits = report["ranks"]["0"]
    assert waits["exposed_comm_ms"] > waits["compute_ms"] > waits["hidden_comm_ms"] == 0
    assert "All-gather and reduce-scatter" in cell.text
