"""--profile, check and tune."""

import json
import re
import subprocess
import sys

import pytest

SETUP = """
import copy, random, numpy
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))
        self.norm, self.drop = nn.BatchNorm1d(256), nn.Dropout()
    def forward(self, x):
        for layer in self.layers: x = self.drop(layer(x).tanh())
        return self.norm(x)

def wrapped(backend='aot_eager'):
    return dn.wrap(Net(), compile={'backend': backend}, bucket_cap_mb=0.25)

x = torch.randn(16, 256)
def step(m): return (m(x) * x).square().mean() * (1 + random.random() + numpy.random.rand())

def train(model, opt, n, pause=0):
    for _ in range(n):
        time.sleep(pause); opt.zero_grad(); step(model).backward(); opt.step()

def everything():
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    tensors.append(torch.get_rng_state())
    tensors += [t for state in opt.state.values() for t in state.values()]
    randoms = random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]
    config = torch._dynamo.config.optimize_ddp, torch._inductor.config.fallback_random
    return [t.tolist() for t in tensors], randoms, config

model = wrapped(); opt = torch.optim.Adam(model.parameters())
"""


@pytest.fixture(scope="module")
def two(pair):
    pair.run("import ddp_notebook as _dn")
    pair.ddp(SETUP + "train(model, opt, 2)")
    return pair


def profile(two):
    return two.value("_dn.current().profile().to_dict()")


def test_a_profile_names_the_slow_rank_and_has_every_form(two):
    assert "There is no profile" in two.fail("_dn.current().profile()", "ClusterError").traceback
    cell = two.ddp("train(model, opt, 30, pause=0.08 * rank)", "--profile")
    found = profile(two)
    assert (found["steps"], found["straggler"], found["model"]) == (24, 1, "model")
    assert "wait for rank 1" in found["advice"]
    assert re.search(r"Rank 0 waits [\d.]+ ms in other collectives", cell.text)  # for the buffers
    assert found["exposed_comm_ms"] == max(r["exposed_comm_ms"] for r in found["ranks"].values())
    assert two.run("_dn.current().profile().plot()").bundles("image/png")
    two.run("for name in ('p.json', 'p.html'): _dn.current().profile().save(name)")
    events = json.loads((two.cwd / "p.json").read_text())["traceEvents"]
    first = [e for e in events if e["ph"] == "X" and e["pid"] == 1 and e["args"]["step"] == 2]
    assert {e["name"] for e in first} - {"collective"} == {
        *("forward", "backward", "optimizer"),
        *(f"{kind} {number}" for kind in ("split", "bucket") for number in range(3)),
    }
    assert "wait for rank 1" in (two.cwd / "p.html").read_text()


def test_a_profile_skips_compiles_and_changes_nothing(two):
    run = """
        torch.manual_seed(rank); random.seed(0); numpy.random.seed(0)
        fresh, calls = wrapped(), []
        def hook(_, bucket):
            calls.append(bucket.index())
            work = dist.all_reduce(bucket.buffer(), async_op=True)
            return work.get_future().then(lambda f: f.value()[0])
        fresh.register_comm_hook(None, hook)
        sgd = torch.optim.SGD(fresh.parameters(), 0.01)
        train(fresh, sgd, 3); whole, x = x, x[:8]; train(fresh, sgd, 3); x = whole
        result = len(calls), fresh.module.layers[0].bias.tolist()"""
    two.ddp(run)
    expected = two.values("result")
    two.ddp("torch.compiler.reset()")
    two.ddp(run, "--profile")
    assert two.values("result") == expected
    assert profile(two)["steps"] == 3
    assert two.values("torch.autograd._profiler_enabled()") == [False] * 2
    assert "No step was profiled" in two.ddp("pass", "--profile").text
    assert "There is no profile" in two.fail("_dn.current().profile()", "ClusterError").traceback


@pytest.mark.parametrize("optimizer", ["opt.step()", "pass"])
def test_a_profile_counts_optimizer_steps_and_agrees_with_the_clock(two, optimizer):
    two.ddp(
        f"""
        ends = []
        for i in range(7):
            time.sleep(0.6 if rank == 1 and i % 3 == 2 else 0)
            with model.no_sync():
                for _ in range(3): step(model).backward()
            step(model).backward(); {optimizer}
            ends.append(time.perf_counter())
            opt.zero_grad()""",
        "--profile",
    )
    found, clock = profile(two), two.values("(ends[-1] - ends[0]) / 6 * 1000")[0]
    assert (found["steps"], found["step_ms"]) == (6, pytest.approx(clock, rel=0.1))
    assert found["stalls"][0]["rank"] == 1
    assert "rank 1" in found["advice"]
    assert int(re.search(r"(\d+)%", found["advice"])[1]) <= 100


def test_a_failed_or_interrupted_cell_keeps_its_steps(two):
    cell = two.fail("%%ddp --profile\ntrain(model, opt, 4)\n1 / rank\ntrain(model, opt, 1)")
    assert "ms a step" in cell.text
    assert profile(two)["steps"] == 3
    code = "train(model, opt, 6); print('ready')\nwhile True: time.sleep(0.01)"
    cell = two.begin(f"%%ddp --profile\n{code}").wait_for("ready")
    two.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert profile(two)["steps"] in (4, 5)  # a rank may be stopped before its last one has ended
    assert two.values("torch.autograd._profiler_enabled()") == [False] * 2


WRONG = """
def wrong(gm, inputs):
    for node in gm.graph.nodes:
        if node.target == 'tanh' and {condition}: node.target = 'sin'
    gm.recompile()
    return gm
"""


@pytest.mark.parametrize(
    ("condition", "wrapping", "fine_unsplit"),
    [
        ("True", "torch.compile(nn.parallel.DistributedDataParallel(Net()), backend=wrong)", False),
        ("torch._dynamo.config.optimize_ddp", "wrapped(wrong)", True),
    ],
)
def test_check_catches_a_wrong_backend(two, condition, wrapping, fine_unsplit):
    cell = two.ddp(WRONG.format(condition=condition) + f"found = dn.check({wrapping}, step); found")
    ours, theirs = two.values("found.to_dict()")
    assert ours == theirs
    assert (ours["ok"], ours["ok_without_ddp_optimizer"]) == (False, fine_unsplit)
    assert {d["name"]: d["split"] for d in ours["differences"]}["layers.0.weight"] == 0
    assert ("goes away" if fine_unsplit else "stays") in cell.text


def test_check_blames_a_step_that_changes_and_refuses_a_wrong_one(two):
    two.ddp("n = iter(range(1, 9)); found = dn.check(model, lambda m: step(m) * next(n))")
    assert two.values("(found.ok, found.to_dict()['repeatable'])") == [(False, False)] * 2
    for call, words in {
        "check(model, lambda m: step(m).item())": "must return the loss",
        "check(model, 3)": "needs a function",
        "tune(model, step, caps=[0])": "caps=[0]",
    }.items():
        assert words in two.fail(f"%%ddp\ndn.{call}").traceback


@pytest.mark.slow
def test_check_passes_bert_with_dropout_under_inductor_in_one_process():
    code = """
import torch, transformers as t, ddp_notebook as dn
config = t.BertConfig(
    vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)
ids = torch.randint(99, (2, 8))
print(dn.check(t.BertForMaskedLM(config), lambda m: m(ids, labels=ids).loss))"""
    assert "\nOK: " in "\n" + subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.slow
def test_check_and_tune_leave_everything_as_it_was(two):
    two.ddp("train(model, opt, 1); before = everything()")
    two.ddp("""
        def low(m):
            with torch.autocast('cpu'): return step(m)
        checked, tuned = dn.check(model, low), dn.tune(model, step, caps=[0.25])""")
    cell = two.begin("""%%ddp
        def slow(m):
            print('ready'); time.sleep(0.2)
            return step(m)
        dn.tune(model, slow)""").wait_for("ready")
    two.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert two.values("(checked.ok, everything() == before)") == [(True, True)] * 2
    ours, theirs = two.values("(tuned.best, tuned.to_dict())")
    assert ours == theirs
    assert [way["label"] for way in ours[1]["ways"]] == [
        "eager",
        "compiled, one split",
        "compiled, 0.25 MiB",
    ]
    assert two.ddp("train(model, opt, 2)").lines == []
    two.ddp("train(best := dn.wrap(Net(), **tuned.best), torch.optim.SGD(best.parameters()), 1)")
