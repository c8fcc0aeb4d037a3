"""find_batch_size, check and tune's report, in one plain process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import ddp_notebook as dn
from ddp_notebook import limits
from ddp_notebook.records.trials import Alone, Timing
from ddp_notebook.reports.tuning import Tuning
from ddp_notebook.training import process
from ddp_notebook.training.checks import isolation

pytestmark = pytest.mark.usefixtures("own_group")


def step(model, n):
    return model(torch.ones(n, 256)).square().mean()


@pytest.fixture
def little_ram(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 8 << 20)


@pytest.mark.usefixtures("little_ram")
def test_a_cpu_stops_at_half_of_the_free_ram_and_counts_the_optimizer():
    model = nn.Linear(256, 256)
    plain = dn.find_batch_size(model, step)
    with_adam = dn.find_batch_size(model, step, optimizer=torch.optim.Adam(model.parameters()))
    assert 256 < with_adam < plain < 2048  # a row's input and output alone take 2 KiB
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("kind", "foreach"), [("AdamW", True), ("Adafactor", False), ("Adagrad", False)]
)
def test_training_goes_on_as_if_it_had_not_been_called(kind, foreach):
    def trained(interlude):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 4), nn.Dropout(), nn.BatchNorm1d(4))
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.1, foreach=foreach)
        schedule, calls = torch.optim.lr_scheduler.StepLR(optimizer, 1), []
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))
        model[0].bias.register_post_accumulate_grad_hook(lambda _: calls.append("gradient"))
        for _ in range(3):
            step(model, 5).backward()
            interlude(model, optimizer)
            optimizer.step()
            schedule.step()
        return {name: each.tolist() for name, each in model.state_dict().items()}, calls

    found = trained(lambda model, opt: dn.find_batch_size(model, step, optimizer=opt, limit=4))
    assert found == trained(lambda *_: None)


def test_what_a_forward_writes_to_weights_is_put_back_and_no_gradient_is_left_outside():
    model = nn.ModuleList([nn.Embedding(4, 8, max_norm=0.1), nn.Linear(8, 8), nn.Linear(8, 8)])
    scale, before = nn.Parameter(torch.ones(())), copy.deepcopy(model.state_dict())

    def with_teacher(model, n):
        table, student, teacher = model
        teacher.weight.data.lerp_(student.weight.data, 0.5)
        teacher.bias.data = teacher.bias.data + 1
        return scale * student(table(torch.arange(n) % 4)).sum()

    dn.find_batch_size(model, with_teacher, limit=4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert scale.grad is None


def test_data_that_runs_out_is_named_and_its_length_works_as_the_limit():
    model, data = nn.Embedding(9, 2, sparse=True), torch.zeros(100, dtype=torch.long)
    given = {"step": lambda m, n: m(data[:n]).sum()}
    given["optimizer"] = torch.optim.SparseAdam(model.parameters())
    with pytest.raises(ValueError, match="its data's length as limit"):
        dn.find_batch_size(model, **given)
    assert dn.find_batch_size(model, **given, limit=len(data)) == 100


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"limit": 0}, ValueError, "limit=0"),
        ({"limit": 2.5}, ValueError, "limit=2.5"),
        ({"optimizer": torch.optim.Adam}, TypeError, "optimizer=<class"),
        ({"step": lambda m: 0}, TypeError, r"step\(model, n\)"),
        ({"step": lambda m, n: step(m, n).item()}, TypeError, "must return the loss"),
        ({"step": lambda m, n: step(m, n) + 1 // (8 - n)}, ZeroDivisionError, "zero"),
    ],
)
def test_bad_input_raises_and_changes_nothing(keywords, error, words):
    model = dn.wrap(nn.BatchNorm1d(256), compile=False)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=words):
        dn.find_batch_size(model, **{"step": step, **keywords})
    torch.testing.assert_close(model.state_dict(), before)
    assert model.module.weight.grad is None
    assert model.require_backward_grad_sync


def test_check_says_what_it_has_compared():
    model, x = dn.wrap(nn.Linear(2, 2), compile={"backend": "eager"}), torch.ones(3, 2)
    report = dn.check(model, lambda m: m(x).sum())
    assert (report.ok, report.to_dict()["one_process"]) == (True, None)
    assert "were not compared with one process" in repr(report)
    report = dn.check(model, lambda m, b: m(b).sum(), batch=x)
    assert report.ok
    assert "only one rank" in repr(report)
    assert "compiled and eager DDP agree" in repr(report)
    with pytest.raises(TypeError, match=r"step\(model, batch\)"):
        dn.check(model, lambda m: m(x).sum(), batch=x)


def tuning(eager, alone):
    ways = {"eager": ({"compile": False}, eager), "compiled, 5 MiB": ({"bucket_cap_mb": 5}, (3, 3))}
    return repr(Tuning([Timing(label, *way) for label, way in ways.items()], alone=alone))


@pytest.mark.parametrize(
    ("alone", "verdict", "advice"),
    [
        (0.5, "2 ranks are 3.0 times slower than one", "train on one rank"),
        (1.5, "2 ranks are no faster than one", "train on one rank"),
        (2.0, "2 ranks are 1.3 times as fast as one", "To come nearer to 2 times"),
        (2.85, "2 ranks are 1.9 times as fast as one", None),
    ],
)
def test_tune_advises_what_fits_the_speedup(alone, verdict, advice):
    text = tuning((9, 9), Alone(2, (alone,)))
    assert text.startswith("Fastest: compiled, 5 MiB.\n")
    assert verdict in text
    assert advice in text if advice else "larger batch" not in text


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_modules_are_put_back_however_they_were_changed():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    net.append(torch.jit.script(torch.nn.Dropout()))
    before, x = copy.deepcopy(net.state_dict()), torch.randn(3, 2)
    with isolation.modules_kept(net):
        net(x)
        net[1].running_mean.data = net[1].running_mean + 1
        net[1].running_var = net[1].running_var * 2
        net.eval()
    assert list(net.state_dict()) == list(before)
    torch.testing.assert_close(net.state_dict(), before)
    assert all(each.training for each in net.modules())


def test_a_module_that_was_restructured_still_runs_and_keeps_its_hooks():
    net, seen = nn.Sequential(nn.Linear(2, 2), parametrizations.weight_norm(nn.Linear(2, 2))), []
    with isolation.modules_kept(net):
        prune.l1_unstructured(net[0], "weight", 0.5)
        parametrize.remove_parametrizations(net[1], "weight")
        net.register_forward_hook(lambda *_: seen.append("called"))
    assert (net(torch.ones(2)).shape, seen) == ((2,), ["called"])


def test_a_lazy_module_stays_made():
    with isolation.modules_kept(net := torch.nn.LazyLinear(1)):
        net(torch.ones(2))
    assert (net.in_features, net(torch.ones(2)).shape) == (2, (1,))


def test_tune_claims_no_lead_that_is_noise():
    text = tuning((2.5, 4), Alone(2, obstacle="It needs a peer."))
    assert text.startswith("No way is clearly the fastest.")
    assert "compile=False does as well" in text
    assert "could not be timed. It needs a peer." in text


def test_a_rank_attribute_is_the_processs_only_if_it_is_on_every_rank():
    process.ensure_group()
    given, lora = {"rank": 0, "WORLD_SIZE": 1}, {"rank": 0}
    theirs = {(0, "rank"), (0, "WORLD_SIZE")}
    places = isolation.numbered_places([given, lora], lambda own: [own, theirs])
    assert sorted((each is given, name) for each, name in places) == [
        (True, "WORLD_SIZE"),
        (True, "rank"),
    ]
