"""Training that a clean run of the cells lacks, and what --now cells have changed."""

import ast
import re
import subprocess
import sys

import pytest
import torch
from faults import gpus
from harness import Kernel

DEFINE = """
import copy, os, threading, time, types
import ddp_notebook as dn
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))
        self.register_buffer('calls', torch.zeros(()))
        self.register_buffer('rate', torch.ones(()))
    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.rate
def rows(): return torch.randn(8, 4, device=device)
def train(steps, fail=False, pause=0):
    for _ in range(steps):
        opt.zero_grad(); model(rows()).square().mean().backward(); opt.step()
        time.sleep(pause)
    assert not fail
def set_lr(optimizer, lr):
    for group in optimizer.param_groups: group['lr'] = lr
@torch.no_grad()
def scale(factor):
    for p in model.parameters(): p.data.mul_(factor)"""
BUILD = """
torch.manual_seed(rank)
model = dn.wrap(Net(), compile=False)
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)"""
SAVE = "torch.save([p.detach().cpu() for p in model.parameters()], f'weights{rank}.pt')"


class Notebook:
    """Cells with ids, on ranks that outlast it. It begins with an empty journal."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.kernel.run("_dn.current()._session._journal.clear()")
        self.run("define", DEFINE)
        self.run("build", BUILD)

    def begin(self, cell_id, code, flags="", deleted=()):
        return self.kernel.begin(
            f"%%ddp {flags}\n{code}", {"cellId": cell_id, "deletedCells": list(deleted)}
        )

    def run(self, cell_id, code, flags="", *, fails=False, deleted=()):
        cell = self.begin(cell_id, code, flags, deleted).finish()
        assert bool(cell.error) == fails, cell.text + cell.traceback
        assert "could not" not in cell.text
        return cell

    def interrupt(self, cell_id):
        cell = self.begin(cell_id, "train(2); print('under way'); train(10**6, pause=0.01)")
        cell.wait_for("under way")
        self.kernel.interrupt()
        cell.finish()

    def stops(self):
        """Export. Returns the messages with which the script begins, which were also shown."""
        said = self.kernel.run("%ddp export train.py --force").text
        body = ast.parse((self.kernel.cwd / "train.py").read_text()).body
        stops = [node.exc.args[0].value for node in body if isinstance(node, ast.Raise)]
        assert all(stop in said for stop in stops)
        return stops

    def assert_same_weights(self):
        self.run("save", SAVE)
        assert self.stops() == []
        files = [self.kernel.cwd / f"weights{rank}.pt" for rank in range(2)]
        in_notebook = [torch.load(file) for file in files]
        for file in files:
            file.unlink()
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
        subprocess.run(command, cwd=self.kernel.cwd, check=True)
        torch.testing.assert_close([torch.load(file) for file in files], in_notebook)


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.nccl, pytest.mark.gpu])]
)
def _kernel(request, tmp_path_factory):
    if request.param == "cuda" and gpus() < 2:
        pytest.skip("needs two GPUs")
    with Kernel(tmp_path_factory.mktemp("lost")) as kernel:
        kernel.run(f"import ddp_notebook as _dn\n%ddp start -n 2 --device {request.param}")
        kernel.ddp("pass")
        yield kernel


@pytest.fixture
def nb(_kernel):
    return Notebook(_kernel)


def test_the_advice_works_and_whole_runs_are_repeated(nb):
    nb.run("train", "train(3, fail=True)", fails=True)
    nb.run("train", "train(3)")
    [stop] = nb.stops()
    assert re.match(r"In\[\d+\] raised as it trained, .* Build the model again", stop)

    nb.run("build", BUILD)
    nb.run("train", "train(3)")
    nb.run("train", "train(3)")
    nb.run("more", "set_lr(opt, 0.05)\ntrain(2); print(modle)\ntrain(7)", fails=True)
    nb.run("more", "train(1)")
    nb.run("last", "train(1)\n1 / 0", fails=True)
    if nb.kernel.values("device.type") == ["cpu"] * 2:
        nb.assert_same_weights()
    assert nb.stops() == []
    assert (nb.kernel.cwd / "train.py").read_text().count("the weights have this run's") == 3


@pytest.mark.parametrize("then", [None, "train(1)", SAVE, "model = dn.wrap(model, compile=False)"])
def test_a_cell_that_raised_as_it_trained_stops_the_script(nb, then):
    nb.run("train", "train(2)\ntrain(1, fail=True)", fails=True)
    if then:
        nb.run("then", then)
    [stop] = nb.stops()
    assert "raised as it trained" in stop


@pytest.mark.parametrize(
    "code",
    [
        "train(2)\nrows() / missing",
        "train(2)\nmodel(torch.ones(8, 4, device=device)).sum().backward() + 1",
        "def fit():\n    own = torch.optim.SGD(model.parameters()); own.step()\nfit() + 1",
        "model = dn.wrap(Net(), compile=False); model(rows()).sum().backward()\n"
        "with torch.no_grad():\n    for p in model.parameters(): p -= p.grad\n1 / 0",
    ],
    ids=["a draw", "a backward", "a local optimizer", "no optimizer"],
)
def test_so_does_any_part_of_training_in_the_statement_that_raised(nb, code):
    nb.run("train", code, fails=True)
    assert len(nb.stops()) == 1


@pytest.mark.parametrize("cell_id", ["train", "another"])
def test_training_that_goes_on_after_an_interrupt_stops_the_script(nb, cell_id):
    nb.interrupt("train")
    assert nb.stops() == []  # it runs to its end
    nb.run(cell_id, "train(1)")
    [stop] = nb.stops()
    assert "was interrupted as it trained" in stop


def test_other_runs_that_cannot_be_repeated(nb):
    nb.kernel.run("_dn.current().run('train(1)')")
    nb.run("train", "train(1)")
    [by_call] = nb.stops()
    assert "such as Cluster.run" in by_call
    nb.run("build", BUILD)
    for cell_id in ("rate", "train", "rate", "train", "gone"):
        nb.run(cell_id, "set_lr(opt, 0.1)" if cell_id == "rate" else "train(1)")
    nb.run("end", "pass", deleted=["gone"])
    changed, deleted = nb.stops()
    assert "trained before another cell ran again" in changed
    assert "no longer among the cells" in deleted


@pytest.mark.parametrize("where", ["build", "a new cell"])
@pytest.mark.parametrize("trains_again", [False, True])
def test_a_model_that_was_built_again_stops_nothing(nb, where, trains_again):
    nb.run("alias", "for p in model.parameters(): net = dn.unwrap(model)")
    nb.run("train", "train(3, fail=True)", fails=True)
    nb.run("look", "print(model)")
    nb.run(where, BUILD)
    if trains_again:
        nb.run("train", "train(3)")
    assert nb.stops() == []


def test_but_its_old_weights_count_if_a_variable_has_taken_them(nb):
    nb.run("train", "train(3, fail=True)", fails=True)
    nb.run("keep", "teacher = dn.unwrap(model)")
    nb.run("again", BUILD)
    assert len(nb.stops()) == 1
    nb.run("drop", "del teacher")
    assert nb.stops() == []


def test_a_failure_before_any_step_or_in_a_scratch_model_stops_nothing(nb):
    nb.run("train", "model(rows()).sum().backward(); 1 / 0", fails=True)
    scratch = "toy = nn.Linear(1, 1); torch.optim.SGD(toy.parameters()).step() + 1"
    nb.run("scratch", scratch, fails=True)
    nb.run("train", "train(1)")
    assert nb.stops() == []


STEERED = """
cfg, scores, done = types.SimpleNamespace(pause=0.01), [], threading.Event()
spare, weights = Net().to(device), torch.ones(2)
class Config: limit = 10**6"""
LOOP = """
train(1); print('under way')
while not done.is_set() and 0 < Config.limit * len(weights):
    train(1, pause=cfg.pause); scores.append(0)"""
LOOKS = [
    "model(rows()).sum().backward(); model.eval(); loss = model(rows())",
    "scores.append(model(rows()).sum().item()); shown = len(scores)",
    "dn.save('saved', model=model, opt=opt); torch.save(opt.state_dict(), f'opt{rank}.pt')",
    "scale(2); model(rows()); scale(0.5)",
    "spare.load_state_dict(dn.unwrap(model).state_dict()); spare(rows())",
    "model(rows()).missing",
]
CHANGES = {
    "set_lr(opt, 0.01)": "opt",
    "model(rows()).sum().backward(); opt.step()": "model, opt",
    "scale(0.5)": "model",
    "model.module.rate.fill_(0.5); model(rows())": "model",
    "setattr(model.module[2], 'p', 0.2)": "model",
    "vars(cfg).update(pause=0.005)": "cfg",
    "weights.mul_(2)": "weights",
    "setattr(Config, 'limit', 10**7)": "Config",
    "set_lr(opt, 0.02); 1 / 0": "opt",
    "done.set()": "done",
}


def test_a_now_cell_stops_the_script_only_if_it_changed_the_run(nb):
    nb.run("steered", STEERED)
    nb.begin("loop", LOOP, "--background").later("under way")
    for code in LOOKS:
        nb.run("now", code, "--now", fails="missing" in code)
        assert nb.stops() == [], code
    for count, (code, names) in enumerate(CHANGES.items(), 1):
        nb.run("now", code, "--now", fails="1 / 0" in code)
        stops = nb.stops()
        assert len(stops) == count, code
        assert re.match(rf"In\[\d+\] changed {names} with --now", stops[-1]), code
    nb.kernel.run("%ddp wait")

    nb.run("build", BUILD)
    nb.run("steered", STEERED)
    nb.run("loop", "train(1); set_lr(opt, 0.01); train(1)")
    assert nb.stops() == []


SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
model = fully_shard(Net().to(device), mesh=init_device_mesh(device.type, (world_size,)))
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)"""


def test_a_sharded_model(nb):
    nb.run("build", SHARDED)
    nb.run("train", "def fit(): train(2); model(rows()).missing\nfit()", fails=True)
    assert len(nb.stops()) == 1
    nb.run("build", SHARDED)
    nb.run("steered", STEERED)
    nb.begin("train", LOOP, "--background").later("under way")
    nb.run("now", "with torch.no_grad(): model(rows())", "--now")
    nb.run("now", "dn.save('shards', model=model, opt=opt)", "--now")
    assert nb.stops() == []
    nb.run("now", "scale(0.5); done.set()", "--now")
    nb.kernel.run("%ddp wait")
    [stop] = nb.stops()
    assert "changed done, model with --now" in stop
