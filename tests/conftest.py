import contextlib
import functools
import os

import pytest
from faults import Ranks
from harness import Kernel
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cpu-for-gpu", action="store_true", help="run the one-GPU tests on the CPU, to check them"
    )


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


@pytest.fixture(
    scope="module",
    params=["gloo", *(pytest.param(p, marks=pytest.mark.gpu) for p in ("shared", "nccl"))],
)
def _shared_ranks(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def get():
            stack.close()
            folder, stand_in = (
                tmp_path_factory.mktemp("ranks"),
                request.config.getoption("--cpu-for-gpu"),
            )
            return stack.enter_context(Ranks(folder, request.param, stand_in))

        yield get


@pytest.fixture
def ranks(_shared_ranks, request):
    """Ranks with a compiled model in training, shared by a module's tests."""
    started, failures = _shared_ranks(), request.session.testsfailed
    yield started
    if started.busy or request.session.testsfailed > failures:  # do not fail the others too
        _shared_ranks.cache_clear()
