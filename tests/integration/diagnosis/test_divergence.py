"""Replicas that diverge while a cell trains, and correct code that looks like that."""

import pytest

FOLD = """
def fold(steps=10, after=lambda step, own: None, make=torch.optim.SGD, **settings):
    net = dn.wrap(Net(8), compile=False)
    own = make(net.parameters(), **{'lr': 0.1, **settings})
    for step in range(1, steps + 1):
        train(net, own, 1, 8)
        after(step, own)
    return net
def fit_alone(net):
    train(net, torch.optim.SGD(net.parameters(), 0.1), 2, 8)
def evaluate_own(net):
    net.module.load_state_dict({k: t + rank for k, t in net.module.state_dict().items()})
    with torch.no_grad(): net(batch(8))
def halve(at):
    def after(step, own):
        if step == at and rank == 1: own.param_groups[0]['lr'] /= 2
    return after
"""
HALVED = "0.05 on rank 1"


def test_a_model_in_a_function_is_reported_while_the_cell_runs(ranks):
    cell = ranks.begin(f"%%ddp{FOLD}fold(20, halve(5)); hold('seen')").wait_for("have diverged")
    ranks.open("seen")
    [line] = cell.finish().lines
    assert line.startswith("The replicas of a Net model have diverged: layers.0.weight on rank 1")
    assert "after step 16, and not after step 4. In that step the learning rate was 0.1 on" in line
    assert HALVED in line


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("fold(weight_decay=rank / 2);", "after step 1. In that step weight_decay was 0.0 on"),
        ("fold(10, halve(8));", "after step 10, and not after step 4"),
        ("fold(10, halve(8)); fold(); fold();", HALVED),
        ("fold(3, lr=torch.tensor(0.5 + rank));", "1.5 on rank 1"),
        ("kept = fold(10, halve(2))", HALVED),
        ("evaluate_own(fold());", "after step 10"),
        ("net = DDP(Net(8).to(device))\nfit_alone(net.module); del net", "after step 2."),
        ("for _ in range(5): fold(2, halve(1))", "The same happened to 4 more models."),
    ],
)
def test_it_is_said_once(ranks, code, words):
    text = ranks.ddp(FOLD + code).text
    assert text.count("have diverged") == 1
    assert words in text
    assert ranks.ddp("kept = None").lines == []


def test_it_outlasts_an_interrupt_and_an_error(ranks):
    code = f"{FOLD}fold(6, halve(1)); x.cpu(); dist.barrier(); print('ready'); time.sleep(600)"
    assert ranks.interrupted(code).count(HALVED) == 1
    text = ranks.fault("kept = fold(6, halve(1)); x.cpu(); 1 / 0", "raised", ranks.all)
    assert (text.count("have diverged"), text.count(HALVED)) == (1, 1), text


def test_the_advice_for_a_scheduler_works(ranks):
    code = """
def plateau(average):
    schedulers = {}
    def after(step, own):
        loss = torch.tensor(step * (2.0 * (rank == 1) - 1), device=device)
        if average: dist.all_reduce(loss)
        if not schedulers:
            schedulers[0] = torch.optim.lr_scheduler.ReduceLROnPlateau(own, patience=1)
        schedulers[0].step(loss.item())
    fold(6, after)
plateau(False)"""
    assert "average that loss with dist.all_reduce" in ranks.ddp(FOLD + code).text
    assert ranks.ddp("plateau(True)").lines == []


CORRECT = {
    "join": """
    for _ in range(3):
        with net.join(): train(net, own, 3 + rank, 8)""",
    "accumulation": """
    for _ in range(5):
        with net.no_sync(): net(batch(8)).sum().backward()
        net(batch(8)).sum().backward(); own.step(); own.zero_grad()""",
    "local SGD under no_sync": """
    for _ in range(2):
        with net.no_sync(): train(net, own, 3, 8)
        average_parameters(net.parameters(), None)""",
    "local SGD on the module": """
    for _ in range(2):
        train(net.module, own, 4, 8); train(net, own, 1, 8)
        average_parameters(net.parameters(), None)""",
    "local SGD with torch's hook": """
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    alone, _ = dist.new_subgroups(1)
    net.register_comm_hook(local.PostLocalSGDState(None, alone, 1), local.post_localSGD_hook)
    train(net, own, 6, 8)
    average_parameters(net.parameters(), None)""",
    "ZeRO": """
    from torch.distributed.optim import ZeroRedundancyOptimizer
    train(net, ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam), 6, 8)""",
    "ignored parameters": """
    inner = Net(8).to(device)
    DDP._set_params_and_buffers_to_ignore_for_model(inner, ['layers.0.bias'])
    net = DDP(inner)
    train(net, torch.optim.SGD(inner.parameters(), 0.1), 6, 8)""",
    "subgroups": """
    groups = [dist.new_group([0]), dist.new_group(range(1, world_size))]
    net = DDP(Net(8).to(device), process_group=groups[rank > 0])
    train(net, torch.optim.SGD(net.parameters(), 0.1 if rank else 0.2), 6, 8)""",
    "one rank loads weights afterwards": """
    train(net, own, 6, 8)
    if rank == 0: net.module.load_state_dict(Net(8).state_dict())""",
}


@pytest.mark.parametrize("case", CORRECT)
def test_correct_code_gets_no_line(ranks, case):
    code = f"""
from torch.distributed.algorithms.model_averaging.utils import average_parameters
def run():
    net = DDP(Net(8).to(device))
    own = torch.optim.SGD(net.parameters(), 0.1){CORRECT[case]}
import gc
run(); gc.collect();"""
    assert "diverged" not in ranks.ddp(code).text


def test_a_later_fault_does_not_blame_what_had_diverged_before(ranks):
    made = "{0} = DDP(Net(8).to(device)); {0}_opt = torch.optim.Adam({0}.parameters(), {1})"
    ranks.ddp(made.format("fresh", 0.1))
    first = ranks.ddp(made.format("old", "0.1 + rank") + "\ntrain(old, old_opt, 2, 8)")
    assert "have diverged" in first.text
    fault = "\nif rank == 1: raise ValueError"
    for code in ("train(fresh, fresh_opt, 2, 8); x.cpu()", "old(batch(8)).cpu()"):
        assert "a step behind" not in ranks.fault(code + fault, "raised", [1])
    # Once a cell updates it, the fault may be the cause.
    code = "train(fresh, fresh_opt, 1, 8); x.cpu()" + fault
    code += "\nfor p, q in zip(old.parameters(), fresh.parameters()): p.data.lerp_(q.data, 0.5)"
    assert "Not repaired: old on rank" in ranks.fault(code, "raised", [1])
    ranks.ddp("del old, old_opt, fresh, fresh_opt; p = q = None")
