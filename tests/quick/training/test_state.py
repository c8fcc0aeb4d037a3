"""The handlers of training state, the registry, `restore` and `track`, in one process."""

import argparse
import collections
import copy
import dataclasses
import functools
import gc
import random
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddp_notebook as dn
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.training import model_records, process, search
from ddp_notebook.training.state import declarations, nested
from ddp_notebook.training.state import registry as registry_module
from ddp_notebook.training.state.checksums import Checksum
from ddp_notebook.training.state.handler import restore
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.tracking import handler_by_type, handler_for


@pytest.fixture(scope="module", autouse=True)
def _group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _nothing_tracked(monkeypatch):
    monkeypatch.setattr(declarations, "_declared", {})
    monkeypatch.setattr(declarations, "on_new", [lambda *_: None])


class Average:
    """Its `load_state_dict` refuses a negative count, once it has taken the mean."""

    def __init__(self, count):
        self.count, self.mean = count, torch.full([2], float(count))

    def state_dict(self):
        return {"count": self.count, "mean": self.mean}

    def load_state_dict(self, state):
        self.mean.copy_(state["mean"])
        if state["count"] < 0:
            raise RuntimeError("a negative count")
        self.count = state["count"]


@dataclasses.dataclass
class Counts:
    step: int
    total: torch.Tensor


def trained(steps):
    torch.manual_seed(steps)
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    opt = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    for _ in range(steps):
        net(torch.randn(4, 2)).square().sum().backward()
        opt.step()
        schedule.step()
    return net, opt, schedule


MAKERS = {
    "module": lambda n: trained(n)[0],
    "optimizer": lambda n: trained(n)[1],
    "scheduler": lambda n: trained(n)[2],
    "scaler": lambda n: torch.amp.GradScaler("cpu", init_scale=2.0**n),
    "generator": lambda n: torch.Generator().manual_seed(n),
    "stateful": Average,
    "tensor": lambda n: nn.Parameter(torch.full([3], float(n))),
    "dict": lambda n: {"step": n, f"only {n}": None, "deep": {"t": (torch.ones(2) * n, "a" * n)}},
    "list": lambda n: [torch.ones(n), *range(n)],
    "counter": lambda n: collections.Counter(range(n)),
    "namespace": lambda n: types.SimpleNamespace(step=n, best=[n / 2]),
    "arguments": lambda n: argparse.Namespace(step=n),
    "dataclass": lambda n: Counts(n, torch.tensor(float(n))),
}


def sent(value):
    return copy.deepcopy(handler_for(value).read(shared_only=False))


def checksum(value):
    return int(Checksum(sent(value)))


@pytest.mark.parametrize("steps", [(0, 2), (3, 1), (2, 0)])
@pytest.mark.parametrize("kind", MAKERS)
def test_an_object_takes_the_state_of_another(kind, steps):
    target, source = (dn.track(MAKERS[kind](n)) for n in steps)
    assert checksum(target) != checksum(source)
    restore([(handler_for(target), sent(source))])
    assert checksum(target) == checksum(source)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_field_that_is_left_out_stays(kind):
    target = MAKERS[kind](1)
    before = checksum(target)
    restore([(handler_for(target), dict.fromkeys(sent(MAKERS[kind](2)), nested.LEFT))])
    assert checksum(target) == before


@pytest.mark.parametrize("kind", [k for k in MAKERS if k not in ("module", "optimizer", "scaler")])
def test_host_state_puts_back_what_was_changed_since(kind):
    target = MAKERS[kind](1)
    before, put_back = checksum(target), handler_for(target).host_state()
    restore([(handler_for(target), sent(MAKERS[kind](3)))])
    assert checksum(target) != before
    put_back()
    assert checksum(target) == before


def test_host_state_takes_an_optimizers_counts_and_rate_back():
    _, opt, schedule = trained(2)
    put_back = handler_for(opt).host_state()
    opt.step()
    schedule.step()
    put_back()
    assert {int(each["step"]) for each in opt.state.values()} == {2}
    assert opt.param_groups[0]["lr"] == 0.00025
    next(iter(opt.state.values()))["exp_avg"] = torch.zeros(2, 2)
    with pytest.raises(LookupError):
        put_back()


def test_tensors_and_inner_containers_keep_their_identity():
    total, inner = torch.zeros(2), []
    target = {"total": total, "inner": inner}
    restore([(handler_for(target), sent({"total": torch.ones(2), "inner": [1]}))])
    assert (total.tolist(), inner) == ([1, 1], [1])


def test_members_that_are_one_tensor_part_only_if_they_differ_on_the_source():
    shared = torch.zeros(())
    target = dict.fromkeys(["best", "tied", "last"], shared)
    source = {"best": torch.tensor(1.0), "tied": torch.tensor(1.0), "last": torch.tensor(2.0)}
    restore([(handler_for(target), sent(source))])
    assert target == source
    assert target["best"] is target["tied"] is shared


def test_what_is_a_ranks_own_is_left_out_of_a_container_and_a_module():
    def make(n):
        net = trained(n)[0]
        dn.track(net[1].running_mean.fill_(n), per_rank=True)
        counts = dn.track({"step": n, "seen": dn.track([n], per_rank=True)})
        counts["file"] = functools.partial(int, n)
        return dn.track(net), counts

    (net, counts), source = make(1), make(2)
    restore(zip(map(handler_for, (net, counts)), map(sent, source), strict=True))
    assert (counts["step"], counts["seen"], counts["file"]()) == (2, [1], 1)
    assert (net[1].running_mean.tolist(), net[1].num_batches_tracked) == ([1, 1], 2)


@pytest.mark.parametrize("misfit", [nn.Linear(2, 3), nn.Linear(2, 2, bias=False)])
def test_nothing_is_written_unless_everything_fits(misfit):
    first, net = Average(1), nn.Linear(2, 2)
    with pytest.raises(ArgumentError, match="net has other parameters here"):
        restore([(handler_for(first), sent(Average(2))), (handler_for(net, "net"), sent(misfit))])
    assert first.count == 1


def test_all_is_undone_if_an_object_refuses():
    targets = [trained(1)[0], {"step": 1}, Average(1), Average(1)]
    sources = [trained(2)[0], {"step": 2}, Average(2), Average(-1)]
    before = list(map(checksum, targets))
    with pytest.raises(RuntimeError, match="a negative count") as error:
        restore(zip(map(handler_for, targets), map(sent, sources), strict=True))
    assert list(map(checksum, targets)) == before
    assert error.value.__notes__ == ["Raised while assigning its Average."]


def test_a_load_that_a_module_refuses_assigns_nothing(tmp_path):
    class Picky(nn.Linear):
        version = 1

        def get_extra_state(self):
            return self.version

        def set_extra_state(self, version):
            if version != self.version:
                raise RuntimeError("another version")

    dn.save(tmp_path / "ckpt", net=trained(1)[0], average=Average(1), picky=Picky(2, 2))
    run = {"net": trained(2)[0], "average": Average(2), "picky": Picky(2, 2)}
    run["picky"].version = 2
    before = list(map(checksum, run.values()))
    with pytest.raises(ValueError, match=r"picky did not take .*another version"):
        dn.load(tmp_path / "ckpt", **run)
    assert list(map(checksum, run.values())) == before


def test_a_pause_keeps_generators_modes_and_statistics():
    numpy = pytest.importorskip("numpy")
    net = trained(1)[0]
    uses = [
        (net, lambda: [net(torch.ones(2, 2)), net[1].running_mean.tolist(), net.eval()][1]),
        (own := torch.Generator().manual_seed(0), lambda: torch.rand(1, generator=own).item()),
        (python := random.Random(0), python.random),
        (old := numpy.random.RandomState(0), old.random),
        (new := numpy.random.default_rng(0), new.random),
    ]
    for value, use in uses:
        with handler_by_type(value).kept(set()):
            inside = use()
        assert use() == inside


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        (3, r"type int in place.*track\(\{'step': 0\}\)"),
        ("best", "type str in place"),
        ((1, 2), "type tuple in place"),
        (object(), "type object in place"),
        ({"a": [nn.ReLU()]}, "a dict that holds a value of type ReLU.*track it first"),
    ],
)
def test_what_cannot_be_tracked_is_refused_with_advice(value, pattern):
    with pytest.raises(TypeError, match=pattern):
        dn.track(value)
    assert declarations.live() == []


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: [t], lambda t: types.SimpleNamespace(t=t)])
def test_tracking_keeps_nothing_alive(hold):
    reference = weakref.ref(tensor := torch.ones(1))
    value = dn.track(hold(tensor))
    assert list(map(id, declarations.live())) == [id(value)]
    del value, tensor
    assert declarations.live() == []
    assert reference() is None


@pytest.fixture
def rank(monkeypatch):
    """A rank's variables and objects, with no patch of torch: the test makes the DDP records."""
    unpatched = types.SimpleNamespace(constructors=types.SimpleNamespace(wrap=lambda _: None))
    monkeypatch.setattr(registry_module, "patches", unpatched)
    monkeypatch.setattr(model_records, "on_new", [])
    monkeypatch.setattr(model_records, "_records", records := weakref.WeakKeyDictionary())
    process.ensure_group()
    variables = {"model": DistributedDataParallel(nn.Linear(2, 2))}
    records[variables["model"]] = model_records.of_any(variables["model"])
    registry = registry_module.ObjectRegistry(modules=False)
    return variables, TrainingObjects(lambda: variables, registry)


def test_objects_are_found_by_type_by_guess_and_by_track(rank):
    variables, objects = rank
    opt = torch.optim.SGD(variables["model"].parameters())
    variables |= {
        "noam": types.SimpleNamespace(opt=opt, count=0),
        "shadow": [torch.ones(2)],
        "plain": {"step": 0},
        "own": dn.track({"shadow": [torch.ones(2)]}, per_rank=True),
    }
    unnamed = dn.track(Average(0))
    described = {h.name: (h.kind, h.tracked, h.per_rank) for h in objects.everything().values()}
    assert described == {
        "model": ("model", False, False),
        "noam.opt": ("optimizer", False, False),
        "shadow": ("tensors", False, False),
        "own": ("value", True, True),
        "": ("value", True, False),
    }
    assert objects.everything()[objects.registry.key(unnamed)].value is unnamed


def test_an_object_that_one_rank_alone_tracks_shifts_no_key(rank):
    registry, keys = rank[1].registry, []
    for alone in (True, False):
        registry.begin_job(7)
        if alone:
            dn.track({"best": 0})
        keys.append(registry.key(dn.track({"step": 0})))
    assert keys[0] is not None
    assert keys[0] == keys[1]


def test_a_model_lives_as_long_as_the_result_that_names_it(rank):
    variables, objects = rank
    reference, everything = weakref.ref(variables["model"]), objects.everything()
    variables.clear()
    gc.collect()
    [handler] = everything.values()
    assert list(handler.read(shared_only=True)) == ["weight", "bias"]
    del everything, handler
    gc.collect()
    assert reference() is None


def test_weights_that_ddp_averages_cannot_be_a_ranks_own(rank):
    model = rank[0]["model"]
    for value in (model, model.module, model.module.bias):
        with pytest.raises(ValueError, match="DDP keeps equal"):
            dn.track(value, per_rank=True)


def test_the_search_finds_the_tensors_of_a_long_dict_and_of_a_partial():
    held = {
        "ema": {n: torch.ones(1) for n in range(300)},
        "f": functools.partial(max, torch.ones(1)),
    }
    assert sum(len(search.tensors_held(value)) for _, value in search.walk(held)) == 301
