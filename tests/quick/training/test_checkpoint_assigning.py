"""`load` assigns all or nothing, in place, and with little memory."""

import collections
import dataclasses
import random
import re
import subprocess
import sys
import tempfile
import types

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ConstantLR, SequentialLR

import ddp_notebook as dn
from ddp_notebook.training.checkpoints import archives, assignments, backups, reader
from ddp_notebook.training.state import declarations
from ddp_notebook.training.state.checksums import Checksum

pytestmark = pytest.mark.usefixtures("own_group")


@pytest.fixture(params=["staged", "in pieces"])
def _either_way(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(assignments, "STAGED_BYTES", 0)
        monkeypatch.setattr(backups, "IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(archives, "PIECE_BYTES", 20)


class Window:
    """It changes itself before it looks at the state."""

    def __init__(self, seed):
        self.recent, self.refuses = collections.deque([seed], 3), False

    def state_dict(self):
        return {"recent": self.recent}

    def load_state_dict(self, state):
        recent, self.loaded = list(state["recent"]), True
        self.recent.clear()
        self.recent.extend(recent)
        if self.refuses and recent == [0]:
            raise IndexError("another window")


def build(seed, phases=3):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    opt = torch.optim.Adam(net.parameters(), lr=0.1)
    parts = [ConstantLR(opt, 0.5) for _ in range(phases)]
    schedule = SequentialLR(opt, parts, milestones=[2, 4][: phases - 1])
    for _ in range(5 - seed):
        net(torch.randn(2, 3, 4, 4)).pow(3).sum().backward()
        opt.step()
        schedule.step()
    return {"model": net, "opt": opt, "window": Window(seed), "schedule": schedule}


def states(run):
    return [int(Checksum(each.state_dict())) for each in run.values()]


def once(*_):
    """A hook that raises, but not while its object is put back."""
    if not sys.exc_info()[0]:
        raise KeyError("another version")


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("culprit", ["model", "opt", "window", "schedule"])
def test_an_object_that_raises_is_named_and_nothing_is_assigned(tmp_path, culprit):
    dn.save(tmp_path, **build(0))
    run = build(1, phases=2 if culprit == "schedule" else 3)
    for name in ("model", "opt"):
        run[name].register_load_state_dict_post_hook(once if name == culprit else lambda *_: None)
    run["window"].refuses = culprit == "window"
    before, generator = states(run), torch.get_rng_state()
    with pytest.raises(ValueError, match=rf"{culprit} did not take.*leave it out") as error:
        dn.load(tmp_path, **run)
    assert error.value.__cause__ is not None
    assert states(run) == before
    assert torch.get_rng_state().equal(generator)
    assert not hasattr(run["window"], "loaded")
    del run[culprit]
    dn.load(tmp_path, **run)
    assert states(run) == states({name: each for name, each in build(0).items() if name in run})


class Clearing(nn.Embedding):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data.zero_().add_(state[f"{prefix}weight"])


@pytest.mark.usefixtures("_either_way")
def test_a_modules_own_code_is_not_given_its_own_tensors(tmp_path):
    saved, net = (nn.Sequential(Clearing(9, 9)) for _ in range(2))
    dn.save(tmp_path, model=saved, window=Window(0))
    before, (window := Window(1)).refuses = net[0].weight.clone(), True
    with pytest.raises(ValueError, match="window did not take"):
        dn.load(tmp_path, model=net, window=window)
    assert net[0].weight.equal(before)
    dn.load(tmp_path, model=net)
    assert net[0].weight.equal(saved[0].weight)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("make", [torch.inference_mode()(torch.ones), torch.ones(1).expand])
def test_a_buffer_that_cannot_be_written_leaves_the_model_as_it_was(tmp_path, make):
    saved, net = nn.Linear(3, 3), nn.Linear(3, 3)
    for each in (saved, net):
        each.register_buffer("fixed", make(3))
    dn.save(tmp_path, model=saved)
    before = net.weight.clone()
    with pytest.raises(ValueError, match="model did not take"):
        dn.load(tmp_path, model=net)
    assert net.weight.equal(before)


@pytest.mark.usefixtures("_either_way")
def test_a_new_optimizer_gets_state_with_its_parameters_strides(tmp_path):
    dn.save(tmp_path, **(saved := build(0)))
    dn.load(tmp_path, **(run := build(5)))
    assert states(run) == states(saved)
    weight = run["model"][0].weight
    assert run["opt"].state[weight]["exp_avg"].stride() == weight.stride()


@pytest.mark.usefixtures("_either_way")
def test_an_interrupt_leaves_no_model_of_two_halves(tmp_path, monkeypatch):
    dn.save(tmp_path, **(saved := build(0)))
    run, assign = build(1), assignments.Assignment.assign

    def interrupted(self):
        if self.handler.name == "opt":
            monkeypatch.setattr(assignments.Assignment, "assign", assign)
            raise KeyboardInterrupt
        assign(self)

    monkeypatch.setattr(assignments.Assignment, "assign", interrupted)
    with pytest.raises(KeyboardInterrupt, match="finished first"):
        dn.load(tmp_path, **run)
    assert states(run) == states(saved)


def test_no_room_for_a_backup_gets_advice_that_works(tmp_path, monkeypatch):
    monkeypatch.setattr(assignments, "STAGED_BYTES", 0)
    dn.save(tmp_path / "ckpt", **(saved := build(0)))
    (run := build(1))["model"].register_load_state_dict_post_hook(lambda *_: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError, match=r"No such file.*set tempfile\.tempdir.*Nothing was loaded"):
        dn.load(tmp_path / "ckpt", **run)
    assert states(run) == states(build(1))
    tempfile.tempdir = str(tmp_path)
    dn.load(tmp_path / "ckpt", **run)
    assert states(run) == states(saved)


def test_a_model_on_the_meta_device_gets_advice_that_works(tmp_path):
    dn.save(tmp_path, model=(saved := nn.Linear(2, 2)))
    with pytest.raises(ValueError, match=r"model\.weight is on the meta device.*to_empty"):
        dn.load(tmp_path, model=(net := nn.Linear(2, 2, device="meta")))
    with pytest.raises(TypeError, match=r"model\.weight is on the meta device"):
        dn.save(tmp_path, model=net)
    dn.load(tmp_path, model=net.to_empty(device="cpu"))
    assert net.weight.equal(saved.weight)


def test_blocks_of_any_shape_are_copied_where_they_overlap():
    draw, whole = random.Random(0), torch.arange(1, 43).view(6, 7)

    def block():
        (top, bottom), (left, right) = (sorted(draw.sample(range(n + 1), 2)) for n in whole.shape)
        return (top, left), (slice(top, bottom), slice(left, right))

    for _ in range(200):
        (at, source), (target_at, target) = block(), block()
        (expected := torch.zeros_like(whole))[source] = whole[source]
        reader._copy(whole[source], at, made := torch.zeros_like(whole[target]), target_at)
        assert made.equal(expected[target])


@dataclasses.dataclass
class Best:
    loss: float


def tracked_state(seed):
    inner = {"best": Best(seed), "window": Window(seed), "rng": random.Random(seed)}
    return types.SimpleNamespace(step=seed, inner=[inner], recent=collections.deque([seed]))


def test_the_objects_inside_a_container_keep_their_identity(tmp_path):
    dn.save(tmp_path, state=tracked_state(7))
    state = tracked_state(0)
    best, window, rng = state.inner[0].values()
    assert dn.load(tmp_path, state=state)["state"] is state
    assert list(map(id, state.inner[0].values())) == list(map(id, (best, window, rng)))
    assert (state.step, best.loss, [*window.recent], [*state.recent]) == (7, 7, [7], [7])
    assert rng.random() == random.Random(7).random()


def test_a_tracked_value_comes_back_tracked_and_one_that_is_left_out_is_named(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(declarations, "on_new", [lambda *_: None])  # as on a rank
    cell = {"__name__": "__main__", "dn": dn, "path": tmp_path, "opt": build(0)["opt"]}
    cell |= {"totals": dn.track({"loss": 2.0}, per_rank=True)}
    exec("dn.save(path, opt=opt); dn.save(path, opt=opt)", cell)
    [arguments] = re.findall("lacks totals, which you track.*`(.*)`", capsys.readouterr().err)
    exec(f"dn.save(path, opt=opt, {arguments}, plain=[1])", cell)
    back = dn.load(tmp_path)
    assert back["totals"] == {"loss": 2.0}
    assert declarations.of(back["totals"]).per_rank
    assert declarations.of(back["plain"]) is None


def test_a_wider_model_is_named_and_not_its_optimizer(tmp_path):
    first, wider = (
        {"opt": torch.optim.SGD((m := nn.Linear(n, n)).parameters()), "model": m} for n in (1, 2)
    )
    dn.save(tmp_path, **first)
    with pytest.raises(ValueError, match=r"model\.weight has the shape"):
        dn.load(tmp_path, **wider)


def test_a_metric_that_saves_nothing_gets_advice_that_works(tmp_path, capsys):
    make = pytest.importorskip("torchmetrics").SumMetric
    (total := make()).update(3)
    dn.save(tmp_path, total=total)
    [advice] = re.findall("none of it was saved. Call `(.*)`", capsys.readouterr().err)
    for each in (total, again := make()):
        exec(advice, {"total": each})
    dn.save(tmp_path, total=total)
    dn.load(tmp_path, total=again)
    again.update(1)
    assert again.compute() == 4


MEASURED = """
import re, sys, torch, ddp_notebook as dn
def mib(field):
    return int(re.search(field + r':\\s*(\\d+)', open('/proc/self/status').read())[1]) >> 10
def build(width):
    net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3)))
    opt = torch.optim.SGD(net.parameters(), momentum=0.9)
    opt.state.update({p: {'momentum_buffer': torch.ones_like(p)} for p in net.parameters()})
    return dict(model=net, opt=opt)
dn.save(sys.argv[1], **build(2)); dn.load(sys.argv[1], **build(2))
run = build(3072)  # 216 MiB
held = mib('VmRSS')
dn.save(sys.argv[1], **run); dn.load(sys.argv[1], **run)
run['opt'].state.clear(); dn.load(sys.argv[1], **run)
run['model'].register_load_state_dict_post_hook(lambda *_: None); dn.load(sys.argv[1], **run)
print(mib('VmHWM') - held)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_saving_and_loading_need_little_memory(tmp_path):
    assert int(subprocess.check_output([sys.executable, "-c", MEASURED, tmp_path / "ckpt"])) < 64
