"""The private parts of FSDP2."""

import pickle

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

from ddp_notebook._compat import fsdp, kineto


@pytest.fixture
def model(group):
    mesh, made = init_device_mesh("cpu", (1,)), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for part in (made[0], made):
        fully_shard(part, mesh=mesh)
    return made


def test_only_the_outermost_forward_is_announced(model, restore):
    restore(FSDPState, "_root_pre_forward")
    seen = []
    assert fsdp.before_root_forward(seen.append)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    assert seen == [model, model]


def test_an_unfinished_step_can_be_abandoned(model):
    def stop(*_):
        raise KeyboardInterrupt

    with model[1].register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        model(torch.ones(2))
    assert not isinstance(model[1].weight, DTensor)
    assert set(fsdp.gathered_copies(model.modules())) == {model[1].weight, model[1].bias}
    model[1].bias.grad = torch.ones(2)
    fsdp.abandon_step(model)
    assert isinstance(model[1].weight, DTensor)
    model(torch.ones(2)).sum().backward()
    assert model[1].bias.grad.full_tensor().tolist() == [1, 1]


def test_gradients_that_await_their_average_can_be_dropped(model):
    model.set_requires_gradient_sync(False)
    model(torch.ones(2)).sum().backward()
    fsdp.drop_unaveraged_gradients(model)
    model.set_requires_gradient_sync(True)
    model(torch.ones(2)).sum().backward()
    assert model[1].bias.grad.full_tensor().tolist() == [1, 1]


def test_what_sharding_adds_to_a_module_can_be_left_out(model):
    model.register_forward_hook(print)
    plain = fsdp.without_sharding(model)
    assert (fsdp.is_module(model), fsdp.is_module(plain), type(plain)) == (
        True,
        False,
        nn.Sequential,
    )
    assert list(plain._forward_hooks.values()) == [print]
    assert len(model._forward_hooks) == 2
    assert b"fsdp" not in pickle.dumps({**vars(plain), "_modules": None})


def test_the_profilers_names_for_its_collectives(group):
    whole, part = torch.ones(1), torch.ones(1)
    with profile(activities=[ProfilerActivity.CPU]) as session:
        group._allgather_base(whole, part).wait()
        group._reduce_scatter_base(part, whole).wait()
    calls = [e.name for e in kineto.events_of(session) if e.name.startswith(kineto.COLLECTIVE)]
    assert list(map(kineto.sharding_collective, calls)) == ["all-gather", "reduce-scatter"]
