"""A state that training has spoiled never replaces a good one. Infinities on purpose do save."""

import types

import pytest
import torch
from torch import inf, nan, nn

import ddp_notebook as dn

pytestmark = pytest.mark.usefixtures("own_group")


def trained(dtype=torch.float32):
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).to(dtype)
    net.register_buffer("average", torch.zeros(3, dtype=dtype))
    net.register_parameter("scale", nn.Parameter(torch.tensor(1.0, dtype=dtype)))
    opt = torch.optim.Adam(net.parameters(), eps=1e-3)
    (net(torch.randn(4, 2, dtype=dtype)) * net.scale).float().sum().backward()
    opt.step()
    net.average += 1
    return net, opt


PLACES = {
    "model.0.weight": lambda net, opt: net[0].weight,
    "model.1.running_var": lambda net, opt: net[1].running_var,
    "model.average": lambda net, opt: net.average,
    "opt.state.0.exp_avg": lambda net, opt: opt.state[net.scale]["exp_avg"],
    "opt.state.1.exp_avg_sq": lambda net, opt: opt.state[net[0].weight]["exp_avg_sq"],
}


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("path", PLACES)
def test_a_spoiled_tensor_is_named_and_both_pieces_of_advice_work(tmp_path, path, value):
    net, opt = trained()
    dn.save(tmp_path / "ckpt", model=net, opt=opt)
    before = sorted(tmp_path.rglob("*"))
    PLACES[path](net, opt).data.view(-1)[0] = value
    with pytest.raises(ValueError, match=rf"{path} has a.*Load that one, or save to a new path"):
        dn.save(tmp_path / "ckpt", model=net, opt=opt)
    assert sorted(tmp_path.rglob("*")) == before
    dn.save(tmp_path / "new", model=net, opt=opt)
    dn.load(tmp_path / "ckpt", model=net, opt=opt)
    assert PLACES[path](net, opt).isfinite().all()
    dn.save(tmp_path / "ckpt", model=net, opt=opt)


@pytest.mark.parametrize("path", ["model.0.weight", "model.1.running_var"])
def test_it_does_not_replace_the_checkpoint_of_another_model_either(tmp_path, path):
    dn.save(tmp_path, other=nn.Linear(1, 1))
    net, opt = trained()
    PLACES[path](net, opt).data.view(-1)[0] = inf
    with pytest.raises(ValueError, match=f"{path} has an infinity"):
        dn.save(tmp_path, model=net)


@pytest.mark.parametrize("form", ["state dicts", "wrapper", "average"])
def test_weights_are_checked_in_whatever_form_they_are_given(tmp_path, form):
    net, opt = trained()
    states = {"net": net.state_dict(), "opt": opt.state_dict(), "loss": torch.tensor(nan)}
    state = [*map(torch.detach, net.parameters())] if form == "average" else states
    run = types.SimpleNamespace(state_dict=lambda: state, load_state_dict=print)
    dn.save(tmp_path, run=(run := states if form == "state dicts" else run))
    for tensor in (net[0].weight, opt.state[net.scale]["exp_avg"])[: 2 - (form == "average")]:
        tensor.data.fill_(nan)
        with pytest.raises(ValueError, match=r"run\..* has a NaN"):
            dn.save(tmp_path, run=run)
        tensor.data.zero_()


class Average:
    def __init__(self, net):
        self.shadow = {name: each.detach().clone() for name, each in net.named_parameters()}
        self.scores = torch.full([3], nan)


@pytest.mark.parametrize("given", [lambda ema: ema, lambda ema: ema.shadow])
def test_a_copy_of_the_weights_in_a_plain_value_is_checked_and_filled(tmp_path, given):
    net, _ = trained()
    dn.save(tmp_path, model=net, ema=given(ema := Average(net)))
    (shadow := ema.shadow["0.weight"]).fill_(nan)
    with pytest.raises(ValueError, match=r"ema.* has a NaN"):
        dn.save(tmp_path, model=net, ema=given(ema))
    dn.load(tmp_path, model=net, ema=given(ema))
    assert shadow.equal(net[0].weight)


@pytest.mark.filterwarnings("ignore")
def test_an_observer_that_was_reset_saves(tmp_path):
    from torch.ao.quantization import MinMaxObserver

    (observer := MinMaxObserver())(torch.ones(2))
    dn.save(tmp_path, model=observer)
    observer.reset_min_max_vals()
    dn.save(tmp_path, model=observer)
    dn.load(tmp_path, model=observer)
    assert observer.min_val == inf


def test_a_first_save_of_nans_says_so(tmp_path, capsys):
    nn.init.constant_((net := nn.Linear(1, 1)).bias, nan)
    dn.save(tmp_path, model=net)
    assert "model.bias has a NaN. It was saved" in capsys.readouterr().err


def test_values_that_are_not_finite_on_purpose_save_again_and_again(tmp_path):
    net, opt = trained(torch.float16)
    causal = torch.full((4, 4), -inf).triu(1)
    net.register_buffer("mask", torch.zeros(4, 4))
    net.register_buffer("alibi", causal - torch.arange(4))
    net.register_buffer("best", torch.tensor(nan))
    net.register_buffer("large", torch.full((9,), 6e4, dtype=torch.float16))
    net.transitions = nn.Parameter(causal + 1)
    for step in range(3):
        dn.save(tmp_path, model=net, opt=opt, loss=torch.tensor(nan), lowest=inf)
        net.mask[step] = -inf
        net.transitions.data += 1
        net.register_buffer(f"later{step}", causal + 2)
    net.transitions.data[1, 0] = -inf
    with pytest.raises(ValueError, match=r"model\.transitions has an infinity"):
        dn.save(tmp_path, model=net)
