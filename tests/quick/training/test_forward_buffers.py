"""What a pause undoes in the buffers of the user's own layers."""

import contextlib

import pytest
import torch
from torch import nn

from ddp_notebook.training.state import forward_buffers

X = torch.ones(2)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        for name in ("mean", "rebound", "rate"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("queue", torch.zeros(0))
        self.length = 0

    def forward(self, x):
        self.mean.data.add_(1)
        self.rebound = self.rebound + 1
        self.queue = torch.cat([self.queue, x.detach()])
        self.length += len(x)
        return x * self.weight + self.mean


def values(layer):
    return [each.tolist() for each in layer.buffers()]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiled", [False, True])
def test_forwards_are_undone_and_see_each_other(mode, compiled):
    net, call = nn.Sequential(layer := Norm()), nn.Module.__call__
    before, tensors = values(layer), list(layer.buffers())
    net = torch.compile(net, backend="eager") if compiled else net
    with forward_buffers.undone({id(layer)}), mode():
        assert [net(X).tolist(), layer(X).tolist()] == [[2, 2], [3, 3]]
    assert (values(layer), layer.length) == (before, 0)
    assert list(map(id, layer.buffers())) == list(map(id, tensors))
    assert nn.Module.__call__ is call


@pytest.mark.parametrize("name", ["mean", "rate"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_buffer_that_is_set_on_purpose_stays(name, place):
    layer = Norm()
    actions = [lambda: layer(X)] * 2
    actions.insert(place, lambda: getattr(layer, name).data.fill_(7))
    with forward_buffers.undone({id(layer)}):
        for action in actions:
            action()
    assert (getattr(layer, name), layer.rebound) == (7, 0)


def test_buffers_stay_with_weights_that_were_trained():
    layer = Norm()
    with forward_buffers.undone({id(layer)}):
        layer(X).sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
    assert layer.mean == 1
