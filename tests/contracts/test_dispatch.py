"""The dispatcher, and the private parts with which a step runs without its peers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddp_notebook._compat import c10d, dispatch, torch_ddp, torch_nn
from ddp_notebook.training import process

pytestmark = pytest.mark.usefixtures("own_group")


def test_a_handler_sees_each_operator_and_can_change_its_arguments():
    seen = {}

    def handler(operation: dispatch.Operation):
        group = operation.group_name() if operation.is_collective else None
        seen[operation.name] = operation.is_random, group
        return operation.run(p=1.0) if "p" in operation.arguments else operation.run()

    process.ensure_group()
    weight = torch.ones(9, requires_grad=True)
    with dispatch.Intercepted(handler):
        mask = torch.empty(9).bernoulli_(0.1)
        dist.all_reduce(mask)
        weight.relu().sum().backward()
    assert mask.tolist() == [1] * 9
    assert seen["bernoulli_"] == (True, None)
    assert seen["allreduce_"] == (False, dist.group.WORLD.group_name)
    assert "threshold_backward" in seen


def test_an_operation_says_what_it_writes():
    changed, read, written = torch.ones(1), torch.ones(1), []
    with dispatch.Intercepted(lambda each: written.extend(each.written) or each.run()):
        torch._foreach_add_([changed], [read + 1])
    assert list(map(id, written)) == [id(changed)]


def test_fake_peers_give_results_of_the_right_shape(monkeypatch):
    process.ensure_group()
    before, parts = dist.group.WORLD, [torch.zeros(1), torch.zeros(1)]
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with c10d.fake_peers():
        dist.all_gather(parts, torch.ones(1))
    assert (torch.cat(parts).tolist(), dist.group.WORLD) == ([1, 1], before)


def test_a_bypassed_wrapper_makes_no_collective():
    process.ensure_group()
    ddp, seen = DistributedDataParallel(nn.BatchNorm1d(2)), []

    def step():
        seen.clear()
        with dispatch.Intercepted(lambda each: seen.append(each.is_collective) or each.run()):
            ddp(torch.ones(2, 2)).sum().backward()
        return any(seen), torch_ddp.is_bypassed(ddp)

    assert torch_ddp.prevents_bypass(ddp) == ""
    with torch_ddp.bypassed(ddp):
        assert step() == (False, True)
    assert step() == (True, False)


def test_a_step_without_hooks_calls_none():
    layer, calls = nn.BatchNorm1d(1), []
    optimizer, layer.bias.grad = torch.optim.SGD(layer.parameters(), 1), torch.ones(1)
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        torch_nn.step_without_hooks(optimizer)
        assert (layer.bias.item(), calls) == (-1, [])
        optimizer.step()
    assert calls == ["global", "own"]
    assert torch_nn.own_buffers(layer)["running_mean"] is layer.running_mean
