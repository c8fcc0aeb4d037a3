import os

import pytest
from faults import Ranks
from harness import Kernel
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_ipython_folder(tmp_path_factory):
    os.environ["IPYTHONDIR"] = str(tmp_path_factory.mktemp("ipython"))


@pytest.fixture
def kernel(tmp_path):
    """A kernel of the test's own, with no ranks yet."""
    with Kernel(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A kernel with two CPU ranks, shared by a module's tests."""
    with Kernel(tmp_path_factory.mktemp("pair")) as started:
        started.run("%ddp start -n 2 --device cpu")
        started.ddp("import os, sys, time\nimport ddp_notebook as dn\nfrom torch import nn")
        yield started


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def ranks(request, tmp_path_factory):
    """Ranks with a compiled model in training, shared by a module's tests."""
    with Ranks(tmp_path_factory.mktemp("ranks"), request.param) as started:
        yield started
