"""Compiled code is freed once the cache has dropped it and no wrapper runs it."""

import gc
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import dynamo
from ddp_notebook.training.wrapper import forward_cache

X = torch.ones(2)


@pytest.fixture
def compiled(monkeypatch):
    """A function that compiles a model of a new class. The cache remembers one kind."""

    def compiled(factor):
        class Scaled(torch.nn.Linear):
            def forward(self, x):
                return self.bias * 0 + x * factor

        ddp = DistributedDataParallel(Scaled(2, 2))
        forward = forward_cache.CompiledForward(ddp, {"backend": "eager"})
        assert forward(ddp.module, X).tolist() == [factor] * 2
        return forward, ddp.module

    monkeypatch.setattr(forward_cache, "_KINDS", 1)
    monkeypatch.setattr(forward_cache, "_cache", OrderedDict())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield compiled
    dist.destroy_process_group()


def test_a_redefined_class_is_freed_and_a_living_wrapper_keeps_its_code(compiled):
    (living, module), classes = compiled(1), []
    for factor in range(2, 6):
        classes.append(weakref.ref(type(compiled(factor)[1])))
        gc.collect()
    assert [each() for each in classes[:2]] == [None, None]
    before = dynamo.compile_count()
    assert living(module, X).tolist() == [1, 1]
    assert dynamo.compile_count() == before
