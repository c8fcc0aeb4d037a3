"""Contract tests: each checks, on the installed packages, what an adapter in `_compat` assumes."""

import inspect
import os

import adapter_calls
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import patching


class Layers(nn.Sequential):
    def forward(self, x):  # Dynamo would skip torch's own
        return self[2](self[1](self[0](x)))


@pytest.fixture(scope="session", autouse=True)
def finished_files(tmp_path_factory):
    """The files of contract tests from which this process has run a test."""
    (path := tmp_path_factory.mktemp("adapters") / "calls").touch()
    os.environ[adapter_calls.VARIABLE] = str(path)
    return set()


@pytest.fixture(autouse=True)
def _note_adapter_calls(request, finished_files):
    with adapter_calls.noted():
        yield
    finished_files.add(request.node.path)


@pytest.fixture
def group(monkeypatch):
    """A default Gloo group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "512")  # in torch 2.10 the recorder is off without
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def ddp(group):
    """Three layers of 1 MiB each, under DDP with that cap."""
    layers = Layers(*(nn.Linear(512, 512, bias=False) for _ in range(3)))
    return DistributedDataParallel(layers, bucket_cap_mb=1)


@pytest.fixture
def restore(monkeypatch):
    """A function that has these attributes put back after the test.

    Until then they are without the patches that a `wrap` in an earlier test has applied.
    """

    def is_torchs(function):
        return getattr(getattr(function, "__code__", None), "co_filename", "") != patching.__file__

    def keep(owner, *names):
        for name in names:
            present = vars(owner).get(name, getattr(owner, name))
            monkeypatch.setattr(owner, name, inspect.unwrap(present, stop=is_torchs))

    yield keep
    torch.compiler.reset()


@pytest.fixture
def calls_through(restore):
    """A function that installs an `around_` adapter, and returns the list of calls that it sees."""

    def install(adapter, owner, name):
        restore(owner, name)
        seen = []
        adapter(lambda original, *a, **k: (seen.append((a, k)), original(*a, **k))[1])
        return seen

    return install
