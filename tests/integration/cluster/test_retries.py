"""`--retries`: what is run again, from which state, and what is said of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEADLINE, until

from ddp_notebook import logs

ROOT = Path(__file__).parents[3]
DEFINITIONS = """
import glob, random, shutil, types
import numpy as np

def once(name):
    try:
        os.close(os.open(f"{folder}/{name}", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def inject(step):
    who, what = faults.get(step, ((), None))
    if rank in who and once(f"{step}-{rank}"):
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise what

def state():
    tensors = [*net.buffers(), torch.get_rng_state(), own.noise.get_state(), own.sums]
    values = [t.tolist() for t in tensors], totals, own.seen, own.array.tolist(), random.random()
    return digest(net, sgd), hash(repr(values)), schedule.get_last_lr(), step
"""
# No name in the text says that `own` differs by rank.
SETUP = """
torch.manual_seed(0)
layers = [nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Linear(64, 64)]
net = dn.wrap(nn.Sequential(*layers, nn.Linear(64, 1)), compile=compiling)
sgd = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(sgd, 3, 0.9)
data = dn.loader(torch.randn(24 * world_size, 8), batch_size=4, shuffle=True, seed=0)
for _ in range(warm_steps):
    net(torch.randn(4, 8, device=device)).sum().backward()
torch.manual_seed(seed); random.seed(seed)
own = types.SimpleNamespace(sums=torch.zeros(()), seen=[])
own.noise = torch.Generator().manual_seed(seed)
own.array = np.random.default_rng(seed).random(1000)
totals = dn.track({"loss": 0.0}, per_rank=True)
"""
TRAIN = """
run = dict(net=net, sgd=sgd, schedule=schedule, data=data, own=own, totals=totals)
ckpt = f"{folder}/ckpt"
at = dn.load(ckpt, **run) if os.path.exists(f"{ckpt}/checkpoint.json") else dict(epoch=0, step=0)
step = at["step"]
for epoch in range(at["epoch"], 3):
    for x in data:
        inject(step)
        x = x + torch.randn(8, generator=own.noise) + float(own.array[step])
        loss = net(x.to(device)).square().mean()
        loss.backward(); sgd.step(); sgd.zero_grad(); schedule.step()
        totals["loss"] += loss.item(); own.sums += x.sum()
        own.seen.append(step); own.array *= 0.99
        dn.log(loss=loss)
        step += 1
        if step % every == 0:
            dn.save(ckpt, **run, epoch=epoch, step=step)
"""
LOSE_CONTEXT = """
def lose_context():
    try:
        total[torch.tensor([99], device=device)].cpu()
    except RuntimeError:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered") from None
"""
STEPS = "for step in range(5):\n    inject(step)\n    dist.barrier()"
RETRY = re.compile(r"^\w{3} \d\d \d\d:\d\d:\d\d: (.*)$", re.MULTILINE)


@pytest.fixture
def cell(ranks, tmp_path_factory):
    """A function that gives the ranks new faults, and a new folder."""
    ranks.ddp(DEFINITIONS)

    def prepare(faults="{}", code=""):
        folder = tmp_path_factory.mktemp("retries")
        ranks.ddp(f"folder, faults, seed = {str(folder)!r}, {faults}, 1 + rank\n{code}")
        return folder

    return prepare


def trained(ranks, cell, faults, flags="", every=5, warm_steps=0, compiling=False):
    cell(faults, f"every, warm_steps, compiling = {every}, {warm_steps}, {compiling}\n{SETUP}")
    output = ranks.ddp(TRAIN, flags)
    output = ranks.run("%ddp wait") if "--background" in flags else output
    chart = ranks.value("_dn.current().metrics().to_dict()['loss']")
    return ranks.values("state()"), chart, output


def test_with_checkpoints_a_run_ends_as_one_with_no_fault(ranks, cell):
    expected, points, _ = trained(ranks, cell, "{}")
    faults = "{3: ([last], 'kill'), 8: ([0], OSError(116, 'Stale file handle')), 13: ([0], 'kill')}"
    found, chart, output = trained(ranks, cell, faults, "--retries 3 --background")
    assert found == expected
    assert len(set(map(repr, found))) == ranks.n
    said = [
        f"rank {ranks.last} died (SIGKILL) at step 3 (epoch 0). Retry 1 of 3.",
        "rank 0 raised OSError ([Errno 116] Stale file handle) at step 8 (epoch 1). Retry 2 of 3.",
        "rank 0 died (SIGKILL) at step 13 (epoch 2). Retry 3 of 3.",
    ]
    assert RETRY.findall(output.text) == said
    assert "%ddp sync" not in output.text + ranks.run("%ddp status").text
    assert all(line in ranks.run("%ddp logs").text for line in said)
    assert points.pop("retries") == []
    *_, second, third = chart.pop("retries")  # on NCCL, the last values may not have been sent
    assert 4 <= second <= 7 < 9 <= third <= 12
    assert chart == points
    assert output.bundles("image/png")
    ranks.assert_sums()


def test_with_no_checkpoint_it_begins_again_and_keeps_the_compiled_code(ranks, cell):
    how = {"every": 100, "warm_steps": 1, "compiling": {"backend": "aot_eager"}}
    expected, _, _ = trained(ranks, cell, "{}", **how)
    compiles = ranks.values("compiles()")
    assert trained(ranks, cell, "{}", **how)[0] == expected
    compiles = [
        2 * now - then for now, then in zip(ranks.values("compiles()"), compiles, strict=True)
    ]
    faults = "{9: ([1], 'kill'), 14: ([0], TimeoutError())}"
    found, _, output = trained(ranks, cell, faults, "--retries 2", **how)
    assert found == expected
    assert len(RETRY.findall(output.text)) == 2
    assert ranks.values("compiles()")[0] == compiles[0]


def test_the_logs_count_and_the_wrappers_hooks_are_as_the_cell_began(ranks, cell):
    code = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
net, calls = dn.wrap(nn.Linear(2, 1), compile=False), []
sgd = torch.optim.SGD(net.parameters(), 0.01)
def train(steps):
    for step in steps:
        inject(step)
        net(torch.ones(2, device=device)).sum().backward(); sgd.step(); dn.log(loss=step)
train(range(3)); dn.save(f"{folder}/ckpt", net=net, sgd=sgd)
"""
    cell("{5: ([last], 'kill')}", code)
    ranks.ddp("dn.load(f'{folder}/ckpt', net=net, sgd=sgd)")
    hooks = "net.register_comm_hook(None, allreduce_hook)\n"
    hooks += "net.register_forward_hook(lambda *_: calls.append(1))\n"
    chart = "_dn.current().metrics().to_dict()['loss']"
    ranks.ddp(f"{hooks}train(range(3, 7))", "--retries 1")
    assert ranks.value(f"{chart}['steps']") == [3, 4, 5, 6]
    assert ranks.values("len(calls)") == [4] * ranks.n
    ranks.ddp("train([7]); dn.save(f'{folder}/ckpt', net=net, sgd=sgd)", "--retries 1")
    assert ranks.value(f"{chart}['steps']") == [0]
    ranks.ddp("dn.load(f'{folder}/ckpt', net=net, sgd=sgd); train([8])", "--retries 1")
    ranks.ddp("train([9])")
    assert ranks.value(f"{chart}['steps']") == [0]


def test_when_no_rank_survives_each_gets_its_own_and_the_rest_is_named(ranks, cell):
    code = "mine, lock, made = torch.full((5000,), seed, device=device), threading.Lock(), []"
    cell("{0: (range(world_size), 'kill')}", code)
    output = ranks.ddp("made.append(1); mine += 1; dist.barrier(); inject(0)", "--retries 3")
    assert f"Not restored on ranks 0-{ranks.last}: lock." in output.text
    found = ranks.values("(mine.sum().item(), made, 'lock' in dir())")
    assert found == [(5000 * (rank + 2), [1], False) for rank in ranks.all]
    assert not list(Path(ranks.roster().folder).glob("retries-*"))


@pytest.mark.parametrize(
    ("code", "kind", "retries", "reason"),
    [
        ("if rank == 1: open('absent')", "raised", 0, "the FileNotFoundError on rank 1 is no"),
        ("if rank: dist.barrier()", "deadlock", 0, "a deadlock comes from the code"),
        (
            "for step in range(3):\n    if step == 2 and rank == 1: raise ConnectionError",
            *("raised", 1, "the same error came twice in a row at step 2."),
        ),
        (STEPS, "raised", 2, "all 2 retries are used up."),
    ],
    ids=["bug", "deadlock", "same", "used up"],
)
def test_the_report_says_why_it_stops(ranks, cell, code, kind, retries, reason):
    cell("{step: ([1], ConnectionError()) for step in (1, 2, 3)}")
    failed = ranks.begin(f"%%ddp --retries 2\n{code}")
    report = ranks.judged(failed, kind, [0] if kind == "deadlock" else [1])
    assert f"Not retried: {reason}" in report
    assert len(RETRY.findall(failed.text)) == retries


def test_an_error_in_a_loaders_worker_is_retried(ranks, cell):
    code = "class Remote(list):\n    def __getitem__(self, n): inject(n); return n"
    cell("{1: ([0], OSError(5, 'Input/output error'))}", code)
    code = "got = list(torch.utils.data.DataLoader(Remote([0, 1]), num_workers=1))"
    [line] = RETRY.findall(ranks.ddp(code, "--retries 1").text)
    assert line.startswith("rank 0 raised OSError (OSError: [Errno 5] Input/output error) before")


def test_the_timeout_covers_all_attempts(ranks, cell):
    cell("{0: ([0], ConnectionError())}")
    report = ranks.fault(
        "if rank == 0: time.sleep(1); inject(0)", "timeout", [0], "--retries 5 --timeout 1.8"
    )
    assert "Not retried: --timeout has passed" in report


def test_an_interrupt_in_the_repair_leaves_the_survivors_as_the_fault_did(ranks, cell):
    code = """
class Slow:
    def __reduce__(self):
        return eval, (f"open('{folder}/loading', 'w').close() or open('{folder}/pipe').read()",)
slow, step = Slow(), -1
if rank == 0: os.mkfifo(f"{folder}/pipe")
"""
    folder = cell("{2: ([last], 'kill')}", code)
    log = Path(ranks.roster().folder, logs.FILE_NAME)
    earlier = log.read_text().count("has interrupted")
    running = ranks.begin(f"%%ddp --retries 3\n{STEPS}")
    until((folder / "loading").exists, "the new rank to load its variables")
    ranks.interrupt()
    until(lambda: log.read_text().count("has interrupted") > earlier, "the Interrupt to arrive")
    (folder / "pipe").write_text("")
    assert running.finish().error["ename"] == "KeyboardInterrupt"
    assert "Not retried: the cell was interrupted." in running.traceback
    assert ranks.values("globals().get('step')") == [2] * ranks.last + [None]
    ranks.ddp("del slow", "--ranks 0")
    ranks.follow(running.traceback, "%ddp sync")
    ranks.ddp("globals().pop('slow', 0)")


def test_an_iterator_that_cannot_be_put_back_stops_the_retry(ranks, cell):
    cell("{0: ([1], ConnectionError())}", "batches = iter(range(9))")
    failed = ranks.begin("%%ddp --retries 1\nnext(batches); inject(0)")
    report = ranks.judged(failed, "raised", [1])
    cause = "the cell uses batches, and an iterator cannot be put back"
    assert f"This cell cannot be retried: {cause}" in failed.text
    assert f"Not retried: on ranks 0-{ranks.last}, {cause}" in report
    ranks.ddp("del batches")


def test_variables_over_the_limit_stop_the_cell_before_it_runs(ranks, cell):
    cell(code="os.environ['DDP_NOTEBOOK_RETRY_GIB'] = '0.001'")
    report = ranks.fault("ran = True", "raised", ranks.all, "--retries 1")
    ranks.ddp("del os.environ['DDP_NOTEBOOK_RETRY_GIB']")
    assert "they have more than 1.02 MiB" in report
    assert ranks.values("'ran' in dir()") == [False] * ranks.n


def test_bad_flags_are_refused(ranks):
    assert "--now and --retries do not go" in ranks.refuse("%%ddp --now --retries 1\npass")
    assert "give 0 or more" in ranks.refuse("%%ddp --retries -1\npass")


@pytest.mark.simulated
@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.parametrize("_shared_ranks", ["nccl"], indirect=True, ids=[""])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("simulate('network_error')", "NCCL reported an error on rank 1"),
        pytest.param("lose_context()", "uncorrectable ECC", marks=pytest.mark.needs_driver),
    ],
)
def test_a_fault_of_nccl_or_of_the_gpu_is_retried(ranks, cell, fault, said):
    cell(code=f"total = torch.full((3,), seed, device=device)\n{LOSE_CONTEXT}")
    code = f"if rank == 1 and once('fault'): {fault}\ndist.all_reduce(total); total.cpu()"
    assert said in ranks.ddp(code, "--retries 1").text
    assert ranks.values("total[0].item()") == [sum(ranks.all) + ranks.n] * ranks.n


def test_an_exported_script_ends_as_the_retried_cell(kernel):
    kernel.run("%ddp start -n 2 --device cpu")
    kernel.ddp("""
import os, ddp_notebook as dn
torch.manual_seed(0)
model = dn.wrap(torch.nn.Linear(4, 1), compile=False)
opt = torch.optim.SGD(model.parameters(), 0.1)
data = dn.loader(torch.randn(16, 4), batch_size=2, shuffle=True)
""")
    code = """
for epoch in range(3):
    if epoch == 2 and rank == 1 and not os.path.exists('died'):
        open('died', 'w').close(); os._exit(3)
    for x in data:
        opt.zero_grad(); model(x).square().mean().backward(); opt.step()
if rank == 0: print('weights', model.module.weight.tolist())
"""
    output = kernel.ddp(code, "--retries 1").text
    assert "rank 1 died (exit code 3) after step 8 of the attempt. Retry 1 of 1." in output
    kernel.run("%ddp export train.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--nproc-per-node", "2", "train.py"]
    ran = subprocess.run(command, cwd=kernel.cwd, capture_output=True, text=True, timeout=DEADLINE)
    assert re.search("weights .*", output)[0] in ran.stdout, ran.stderr


@pytest.mark.slow
def test_the_overnight_soak_passes(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/overnight.py", "--faults", "4", "--ranks", "2"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)
    assert '"faults": 4' in ran.stdout, ran.stderr
